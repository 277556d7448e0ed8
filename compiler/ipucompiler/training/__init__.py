"""Turns an inference graph into a training step."""
