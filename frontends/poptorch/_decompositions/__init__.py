"""torch ops whose translation by the ONNX exporter is missing, wrong, or needs sequences and dynamic shapes.

Each is rewritten in simpler torch ops, or as one ONNX node. Returning NotImplemented keeps the exporter's translation.
"""

from poptorch._decompositions import arithmetic, indexing, layers
from poptorch._decompositions.table import TABLE

__all__ = ["LEFT_TO_TORCH", "TABLE", "arithmetic", "indexing", "layers"]

LEFT_TO_TORCH = frozenset(
    """
    atleast_1d atleast_2d atleast_3d hstack vstack broadcast_tensors meshgrid chunk conv1d conv2d conv3d
    cross_entropy_loss nll_loss nll_loss_forward log_sigmoid stack cross softmax log_softmax
    """.split()
)
"""Ops for which torch's own decomposition is the better one."""
