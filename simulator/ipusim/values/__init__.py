"""Computes a Program's outputs, on whole tensors or tile by tile."""
