"""Splits a graph over the IPUs of a replica: by its annotations, at given cuts, or automatically."""
