"""A prefix sum in three steps: each tile sums its own block, the totals are shared, and each tile adds its offset."""

import numpy as np

from ipusim.tiles import ComputeSet, Copy, Graph


def prefix_sum(device="tiny", block=256):
    graph = Graph(device, "prefix sum")
    tiles = graph.num_tiles
    x = graph.spread(graph.tensor("x", (tiles, block), np.int32), axis=0)
    # Row t is tile t's own copy of every block's total.
    totals = graph.spread(graph.tensor("totals", (tiles, tiles), np.int32), axis=0)

    within, across = ComputeSet("sum each block"), ComputeSet("add the earlier blocks")
    for tile in range(tiles):
        within.add(tile, np.cumsum, x[tile], x[tile], cycles=100 + 6 * block)
        across.add(tile, add_totals, [x[tile], totals[tile, :tile]], x[tile], cycles=100 + tile + block)

    # Each total is sent once, and heard by every tile.
    return graph.compile([within, Copy(x[:, -1], totals), across], inputs=x, outputs=x, host_io=False)


def add_totals(block, earlier_totals):
    return block + earlier_totals.sum()


if __name__ == "__main__":
    executable = prefix_sum()
    x = np.random.default_rng(0).integers(10, size=(4, 256), dtype=np.int32)
    result = executable.run({"x": x}, tile_exact=True)["x"]
    print("Matches NumPy:", np.array_equal(result.ravel(), np.cumsum(x)))
    print(executable.profile())
