from ipucompiler.graph import Graph
from ipucompiler.options import Options
from ipucompiler.target import Device


def stream_weights(graph: Graph, device: Device, options: Options) -> None:
    pass
