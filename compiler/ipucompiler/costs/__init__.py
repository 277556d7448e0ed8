"""Cycle estimates, as pure functions over arrays: of tiles when lowering, and of candidates when planning.

docs/cost-model.md explains them and gives their sources.
"""
