"""Write a tile program by hand, in Poplar's terms. docs/tile-programs.md shows how."""

from ipusim.tiles.graph import Graph
from ipusim.tiles.programs import ComputeSet, Copy, Repeat
from ipusim.tiles.tensors import Tensor

__all__ = ["ComputeSet", "Copy", "Graph", "Repeat", "Tensor"]
