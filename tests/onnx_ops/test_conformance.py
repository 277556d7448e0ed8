"""ONNX's own node tests. Each must pass or be refused: none may give a wrong value, and none may crash."""

import warnings
from functools import cache

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests

import ipusim

RANDOM_OPS = {"Bernoulli", "RandomUniform", "RandomUniformLike", "RandomNormal", "RandomNormalLike", "Multinomial"}


@cache
def cases():
    with warnings.catch_warnings(action="ignore"):
        return load_model_tests(kind="node")


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def is_random(model, feeds):
    """These are judged here by shape and type, and in test_random.py by their statistics."""
    return any(
        node.op_type in RANDOM_OPS or (node.op_type == "Dropout" and len(node.input) == 3 and feeds[node.input[1]] > 0)
        for node in model.graph.node
    )


def check_case(case, tile_exact):
    """With the suite's own tolerances. Its runner allows bfloat16 two units in the last place."""
    executable = ipusim.compile(case.model, "tiny")
    for inputs, outputs in case.data_sets:
        feeds = {declared.name: as_array(x) for declared, x in zip(case.model.graph.input, inputs, strict=False)}
        results = executable.run(feeds, tile_exact=tile_exact)
        for actual, expected in zip(results.values(), map(as_array, outputs), strict=True):
            assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
            if is_random(case.model, feeds):
                continue
            if "float" not in expected.dtype.name:
                np.testing.assert_array_equal(actual, expected)
            else:
                rtol = max(case.rtol, 2**-6) if expected.dtype.name == "bfloat16" else case.rtol
                np.testing.assert_allclose(actual.astype(float), expected.astype(float), rtol, case.atol)
    assert executable.profile().to_dict()["cycles"]["total"] >= 0


def outcomes(chosen, tile_exact=False):
    refused, failed = {}, {}
    for case in chosen:
        try:
            with warnings.catch_warnings(action="ignore", category=ipusim.DoesNotFitWarning):
                check_case(case, tile_exact)
        except ipusim.Error as refusal:
            refused[case.name] = str(refusal)
        except Exception as failure:
            failed[case.name] = f"{type(failure).__name__}: {failure}"
    return refused, failed


@pytest.mark.parametrize("tile_exact", [False, True])
def test_node_tests_pass_or_are_refused(tile_exact):
    # The expanded cases repeat the others with more nodes, so the slower depth leaves them out.
    chosen = [case for case in cases() if not (tile_exact and "_expanded" in case.name)]
    refused, failed = outcomes(chosen, tile_exact)
    print(f"{len(chosen) - len(refused) - len(failed)} of {len(chosen)} pass, {len(refused)} are refused")
    assert not failed
    assert len(refused) <= 0.1 * len(chosen), refused
