"""Heat spreads over a plate whose rim is held at a fixed temperature. Each tile owns a strip of rows.

A strip is stored with one more row above and one below, its halo, which its neighbours refresh before every step.
"""

import numpy as np

from ipusim.tiles import ComputeSet, Copy, Graph, Repeat


def relax(plate):
    """Every inner point becomes the mean of its four neighbours."""
    return (plate[:-2, 1:-1] + plate[2:, 1:-1] + plate[1:-1, :-2] + plate[1:-1, 2:]) / 4


def heat(rows, columns, steps, device="tiny"):
    """`rows` counts the inner rows of one strip."""
    graph = Graph(device, "heat")
    strips = graph.spread(graph.tensor("strips", (graph.num_tiles, rows + 2, columns)), axis=0)

    step = ComputeSet("relax")
    for tile, strip in enumerate(strips):
        step.add(tile, relax, strip, strip[1:-1, 1:-1], cycles=100 + 2 * rows * columns)
    # The two copies are independent, so they share one exchange.
    halos = [Copy(strips[:-1, -2], strips[1:, 0]), Copy(strips[1:, 1], strips[:-1, -1])]
    return graph.compile(Repeat(steps, [halos, step]), inputs=strips, outputs=strips, host_io=False)


def cut(plate, rows):
    return np.stack([plate[top : top + rows + 2] for top in range(0, len(plate) - 2, rows)])


if __name__ == "__main__":
    rows, steps = 8, 50
    plate = np.zeros((4 * rows + 2, 32), np.float32)
    plate[:, 0] = plate[0] = 100
    executable = heat(rows, 32, steps)
    strips = executable.run({"strips": cut(plate, rows)}, tile_exact=True)["strips"]
    for _ in range(steps):
        plate[1:-1, 1:-1] = relax(plate)
    print("Matches NumPy:", np.allclose(np.concatenate(strips[:, 1:-1]), plate[1:-1]))
    print(executable.profile())
