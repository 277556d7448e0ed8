from ipucompiler.graph import Graph
from ipucompiler.options import Options
from ipucompiler.target import Device


def differentiate(graph: Graph, device: Device, options: Options) -> None:
    pass
