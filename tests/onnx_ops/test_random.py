import numpy as np
import pytest
from scipy import stats

import ipusim
from oracles import Net

F, COUNT = np.float32, 20_000


def draw(net):
    executable = ipusim.compile(net.model(), "tiny")
    (first,), (second,) = (executable.run(net.feeds).values() for _ in range(2))
    assert not np.array_equal(first, second)
    return first


@pytest.mark.parametrize("like", [False, True])
@pytest.mark.parametrize(
    ("op_type", "settings", "law"),
    [
        ("RandomUniform", {"low": -1.0, "high": 3.0}, stats.uniform(-1, 4)),
        ("RandomNormal", {"mean": 2.0, "scale": 3.0}, stats.norm(2, 3)),
    ],
)
def test_distributions(op_type, settings, law, like):
    net = Net()
    net.op(op_type + "Like", net.input(COUNT), **settings) if like else net.op(op_type, shape=[COUNT], **settings)
    assert stats.kstest(draw(net), law.cdf).pvalue > 1e-3


def test_bernoulli():
    net = Net()
    net.op("Bernoulli", net.feed(np.tile(F([0, 0.2, 1]), (COUNT, 1))))
    np.testing.assert_allclose(draw(net).mean(axis=0), [0, 0.2, 1], atol=0.01)


def test_multinomial():
    net = Net()
    net.op("Multinomial", net.feed(np.log(F([[1, 2, 7]]))), sample_size=COUNT)
    np.testing.assert_allclose(np.bincount(draw(net)[0]) / COUNT, [0.1, 0.2, 0.7], atol=0.015)


def test_dropout_keeps_the_mean():
    net = Net()
    net.op("Dropout", net.feed(np.ones(COUNT, F)), net.feed(F(0.75)), net.feed(True))
    values = draw(net)
    assert set(values) == {0, 4}
    assert values.mean() == pytest.approx(1, abs=0.05)
