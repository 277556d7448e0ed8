"""Recognises what exporters decompose."""

from ipucompiler.graph import Graph


def fuse_patterns(graph: Graph) -> None:
    pass
