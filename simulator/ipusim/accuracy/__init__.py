"""Compares the simulator with published measurements."""
