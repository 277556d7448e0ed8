"""The box geometry, against brute force over single elements."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ipucompiler.tiles import mapping, views
from ipucompiler.tiles.traffic import Need, traffic

TILES = 14
shapes = st.lists(st.integers(1, 12), min_size=1, max_size=4).map(tuple)
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)


def owners(layout):
    owner = np.full(layout.shape, -1)
    for box, tile in enumerate(layout.tile):
        assert (owner[layout.region(box)] == -1).all()
        owner[layout.region(box)] = tile
    assert (owner >= 0).all()
    return owner


@pytest.mark.parametrize(("floats", "tiles"), [(62, 1), (1000, 30), (184 * 256, 1472)])
def test_linear_mapping_uses_as_many_tiles_as_poplibs(floats, tiles):
    assert np.count_nonzero(mapping.linear((floats,), 4, 1472).elements) == tiles


@seeded
@given(shapes, st.data())
def test_views_leave_every_element_on_its_tile(shape, data):
    layout = mapping.even_grid(shape, TILES)
    other = tuple(data.draw(st.permutations(shape)))
    if (reshaped := views.reshaped(layout, other)) is not None:
        np.testing.assert_array_equal(owners(reshaped), owners(layout).reshape(other))
    cuts = tuple(data.draw(st.slices(size)) for size in shape)
    ranges = tuple(range(size)[cut] for size, cut in zip(shape, cuts, strict=True))
    np.testing.assert_array_equal(owners(views.sliced(layout, ranges)), owners(layout)[cuts])


@seeded
@given(shapes)
def test_traffic_counts_the_elements_that_change_tile(shape):
    home, wanted = mapping.linear(shape, 4, TILES), mapping.even_grid(shape, TILES)
    source, destination = owners(home), owners(wanted)
    moves, flow = source != destination, traffic(home, Need.exactly(wanted))
    assert (flow is None) == (not moves.any())
    if flow:
        np.testing.assert_array_equal(flow.sent, np.bincount(source[moves], minlength=TILES))
        np.testing.assert_array_equal(flow.received, np.bincount(destination[moves], minlength=TILES))


@seeded
@given(shapes, st.integers(1, 20))
def test_best_splits_give_the_smallest_largest_box(shape, most):
    def largest(splits):
        return math.prod(-(-size // parts) for size, parts in zip(shape, splits, strict=True))

    every = [
        splits for splits in itertools.product(*(range(1, size + 1) for size in shape)) if math.prod(splits) <= most
    ]
    assert largest(mapping.best_splits(shape, most)) == min(map(largest, every))
