"""printtensor, and synthetic data, which can only be seen through it."""

import numpy as np
import pytest

import popart
from front_popart.driving import build, evaluate, floats, prepared, step
from popart.synthetic import synthetic_data

Mode = popart.SyntheticDataMode


@pytest.mark.parametrize(
    ("values", "settings", "expected"),
    [
        (np.int32([7, 10, 13]), {}, "input: [ 7 10 13]"),
        (np.float32([3, 0.25]), {"title": "t"}, "t: [3.0000000 0.2500000]"),
        (np.float16([-12.5, 1]), {"title": "t", "digits": 4}, "t: [-12.50   1.00]"),
        (np.float32([1e-6, 2]), {"title": "t", "digits": 3}, "t: [1.00e-06 2.00e+00]"),
        (np.float32([1e-6, 2]), {"title": "t", "digits": 3, "floatFormat": 1}, "t: [0.00 2.00]"),
        (np.float32([20]), {"title": "t", "digits": 2, "floatFormat": 2}, "t: [2.0e+01]"),
        (np.float32([0.5, 100]), {"title": "t", "digits": 0}, "t: [0.5 100]"),
        (np.array(True), {"title": "a\x1b"}, "a\\x1b: 1"),
        (np.int32([1, 2, 999, 4]), {"title": "t", "summariseThreshold": 3, "edgeItems": 1}, "t: [1 ... 4]"),
        (np.int32([1, 2, 3, 4]), {"title": "t", "maxLineWidth": 9}, "t: [1 2\n    3 4]"),
        (
            np.int32([[1, 2], [3, 4]]),
            {"title": "t", "separator": ",", "openBracket": "(", "closeBracket": ")"},
            "t: ((1,2),\n    (3,4))",
        ),
    ],
)
def test_formats(capsys, values, settings, expected):
    [result] = evaluate(lambda b, ids: b.aiGraphcore.printtensor(ids, **settings), values)
    assert capsys.readouterr().err == expected + "\n"
    np.testing.assert_array_equal(result, values, strict=True)


def test_an_unused_print_runs_for_every_batch(capsys):
    builder, [_, y], _ = build(lambda b, ids: [b.aiGraphcore.printtensor(ids), b.aiOnnx.neg(ids)], np.int32([0]))
    step(prepared(builder, [y], batches=2), {"input": np.int32([[1], [2]])})
    assert capsys.readouterr().err == "input: [1]\ninput: [2]\n"


@pytest.mark.parametrize("mode", [Mode.Zeros, Mode.RandomNormal, Mode.RandomUniform])
def test_synthetic_data_replaces_all_host_traffic(capsys, mode):
    builder, [y], _ = build(lambda b, ids: b.aiGraphcore.printtensor(ids, maxLineWidth=0), floats(6))
    session, untouched = prepared(builder, [y], batches=2, syntheticDataMode=mode), np.full((2, 6), 9, np.float32)
    session.run(popart.PyStepIO({}, {y: untouched}))
    first, second = capsys.readouterr().err.splitlines()
    assert first == second and (untouched == 9).all()
    assert (len(set(first.partition("[")[2].rstrip("]").split())) == 1) == (mode is Mode.Zeros)


@pytest.mark.parametrize(
    ("mode", "dtype", "mean", "deviation", "tolerance"),
    [
        (Mode.RandomNormal, "float32", 0, 1, 0.005),
        (Mode.RandomNormal, "float16", 0, 1, 0.005),
        (Mode.RandomUniform, "int8", 0, 255 / 12**0.5, 0.1),
        (Mode.RandomUniform, "uint8", 127.5, 256 / 12**0.5, 0.1),
        (Mode.RandomUniform, "bool", 0.5, 0.5, 0.005),
        (Mode.RandomUniform, "float16", 0, 65504 / 3**0.5, 50),
        (Mode.RandomUniform, "int32", 0, 2**31 / 3**0.5, 2**21),
    ],
)
def test_synthetic_statistics_hold_for_20_seeds(mode, dtype, mean, deviation, tolerance):
    for seed in range(20):
        values = synthetic_data(mode, (4000,), np.dtype(dtype), np.random.default_rng(seed)).astype(float)
        assert (values.mean(), values.std()) == pytest.approx((mean, deviation), abs=tolerance)
        assert abs(np.corrcoef(values[1:], values[:-1])[0, 1]) < 0.1
