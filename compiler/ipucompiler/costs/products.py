"""Vertices that multiply and accumulate. Sizes are one tile's, already padded to the vertex's grains.

Workers take turns, so a tile takes `workers` cycles for each issue slot of its busiest worker.
"""

import numpy as np

from ipucompiler.formats import VECTOR_BYTES, Format
from ipucompiler.target import MatrixUnit

Sizes = np.ndarray

_WEIGHT_BYTES_PER_OUTPUT = 32


def weight_load_cycles(unit: MatrixUnit) -> float:
    return _WEIGHT_BYTES_PER_OUTPUT * unit.out_channels / VECTOR_BYTES


def matrix_unit_cycles(
    positions: Sizes,
    in_channels: Sizes,
    out_channels: Sizes,
    groups: Sizes,
    unit: MatrixUnit,
    formats: tuple[Format, Format],
    workers: int,
) -> Sizes:
    """A 1x1 kernel: for each block of weights, load it and stream every position through it."""
    in_blocks, out_blocks = in_channels / unit.in_channels, out_channels / unit.out_channels
    load = weight_load_cycles(unit)
    first, later = (load + cycles for cycles in _pass_cycles(positions, unit, formats, workers))
    if formats[0] == "quarter":
        return 46 + groups * (21 + out_blocks * (177 + first + (in_blocks - 1) * (108 + later)))
    plain = formats == ("half", "half") and unit.out_channels < 16
    loop = 0 if plain else 1
    pipelined = 42 + 18 * (in_blocks * groups - 1) if formats[0] == "half" and not plain else 0
    first_block = 23 + loop + out_blocks * (26 - loop + first)
    return 50 + pipelined + groups * (first_block + (in_blocks - 1) * (16 - loop + out_blocks * (25 + later)))


def _pass_cycles(positions: Sizes, unit: MatrixUnit, formats: tuple[Format, Format], workers: int) -> list[Sizes]:
    """The workers' time for one block: on the first pass, which also clears the partials, and on later ones."""
    # Slots for one position, for two, and beyond the streaming for more; then the first pass's extra slots.
    if formats[0] == "quarter":
        one, two, overhead, clear, clear_each = 35, 40, 32, -5, 0.0
    elif formats[0] == "float":
        one, two, overhead, clear, clear_each = 47, 46, 22, 2, unit.out_channels / 2
    elif formats[1] == "half" and unit.out_channels < 16:
        one, two, overhead, clear, clear_each = 39, 40, 29, 2, 2.0
    else:
        one, two, overhead, clear, clear_each = 26, 35, 19, -1, 0.0
    most = np.ceil(positions / workers)
    slots = np.where(most > 2, unit.cycles_per_position * most + overhead, np.where(most == 2, two, one))
    # When all workers finish together, the supervisor's own instructions show.
    later = workers * slots + 14 * (most * workers == positions)
    return [later + workers * (clear + clear_each * most), later]


def matrix_unit_window_cycles(
    positions: Sizes, rows: Sizes, passes: Sizes, partials: Sizes, rows_at_once: int, unit: MatrixUnit, workers: int
) -> Sizes:
    """A real kernel: one pass for each block of weights at each kernel position, row by row."""
    slots = 17 + unit.cycles_per_position * np.ceil(positions / workers) + 16 * np.ceil(rows / workers)
    supervisor = {1: 30, 2: 61, 4: 75}[rows_at_once]
    return 250 + partials / 2 + passes * (workers * slots + weight_load_cycles(unit) + supervisor)


def sliding_window_cycles(positions: Sizes, rows: Sizes, passes: Sizes, slots_each: float, workers: int) -> Sizes:
    """SLIC: each pass takes four taps of four channels."""
    row_pieces = np.ceil(rows / workers)
    slots = 17 + 10 * row_pieces + slots_each * (np.ceil(positions / workers) + 10 * row_pieces)
    return 250 + passes * (workers * slots + 100)


def dot_product_cycles(
    positions: Sizes, rows: Sizes, length: Sizes, passes: Sizes, formats: tuple[Format, Format], workers: int
) -> Sizes:
    """HMAC: one dot product for each position and pass. With half partials a pass gives two outputs."""
    width, overhead = (2, 7) if formats[0] != "half" else (4, 10 if formats[1] == "half" else 6)
    vectors = np.ceil(length / width)
    dot = overhead + vectors * np.where(vectors * width == length, 1, 2)
    return 150 + workers * passes * ((dot + 7) * np.ceil(positions / workers) + 19 * np.ceil(rows / workers))


def across_groups_cycles(positions: Sizes, width: Sizes, passes: Sizes, partials: Format, workers: int) -> Sizes:
    """VMAC: four groups at once, one kernel row a pass."""
    slots = 13 + 2 * (width - 1) + 2 * (partials == "float")
    return 250 + workers * np.ceil(positions * passes / workers) * slots


def outer_product_cycles(positions: Sizes, vectors: Sizes, inputs: Format, workers: int) -> Sizes:
    return 150 + workers * np.ceil(positions / workers) * vectors * (20 if inputs == "half" else 14)


def lookup_cycles(indices: Sizes, hit_rate: Sizes, hit_slots: Sizes, workers: int) -> Sizes:
    """A tile examines every index of its share, since it cannot know in advance which rows are its own."""
    return workers * (30 + np.ceil(indices / workers) * (hit_rate * (19 + hit_slots) + (1 - hit_rate) * 8))
