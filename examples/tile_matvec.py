"""One matrix-vector product under two mappings. Each tile multiplies a block of rows, wherever the matrix lies."""

import numpy as np

from ipusim.tiles import ComputeSet, Copy, Graph


def matvec(matrix, mapped_by, device="tiny"):
    graph = Graph(device, f"matrix-vector product, mapped by {mapped_by}")
    tiles, (rows, columns) = graph.num_tiles, matrix.shape
    a = graph.spread(graph.tensor("A", matrix.shape, value=matrix), axis=["rows", "columns"].index(mapped_by))
    x = graph.spread(graph.tensor("x", columns), axis=0)
    y = graph.spread(graph.tensor("y", rows), axis=0)
    copies = graph.spread(graph.tensor("copies of x", (tiles, columns)), axis=0)

    gather = [Copy(x, copies)]
    if mapped_by == "columns":
        # The matrix is not where the work is, so most of it must cross the exchange on every run.
        moved = graph.spread(graph.tensor("rows of A", matrix.shape), axis=0)
        gather.append(Copy(a, moved))
        a = moved

    multiply = ComputeSet("multiply")
    for tile in np.unique(y.tiles):
        own = np.flatnonzero(y.tiles == tile)
        block = slice(own[0], own[-1] + 1)
        # Two floats a cycle: the data path is 64 bits wide.
        multiply.add(tile, np.matmul, [a[block], copies[tile]], y[block], cycles=100 + len(own) * columns / 2)
    return graph.compile([gather, multiply], inputs=x, outputs=y, host_io=False)


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    matrix, x = rng.standard_normal((256, 256), np.float32), rng.standard_normal(256, np.float32)
    for mapped_by in "columns", "rows":
        executable = matvec(matrix, mapped_by)
        y = executable.run({"x": x}, tile_exact=True)["y"]
        print("Matches NumPy:", np.allclose(y, matrix @ x, atol=1e-3))
        print(executable.profile(), end="\n\n")
