"""Chooses how a matmul, convolution, gather or scatter is split over tiles and over time.

`problem` says what is to be done, `methods` how a tile can do its share, `estimate` what a split costs,
`search` which split wins, and `steps` carries it out.
"""
