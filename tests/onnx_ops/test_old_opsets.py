"""ONNX's node tests, relabelled with each older version of their op, against onnxruntime wherever it runs them."""

import copy
import warnings
from collections import defaultdict

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests

import ipusim
from oracles import assert_match, onnxruntime_outputs

RANDOM_OPS = {"Bernoulli", "RandomUniformLike", "Dropout"}
DISPUTED = (
    "averagepool_1d_dilations_same",
    "include_pad_is_1_ceil_mode_is_True",
    "mvn_zero_variance",
    "sce_small_loss",
)
"""onnxruntime does not give the answer that ONNX expects of these, which test_conformance.py checks."""
TOO_NEW = ("scatter_elements_mean", "scatternd_mean")
"""onnxruntime takes a reduction that it does not know to be none."""


def older_models():
    versions = defaultdict(set)
    for schema in onnx.defs.get_all_schemas_with_history():
        versions[schema.domain, schema.name].add(max(schema.since_version, 7))
    with warnings.catch_warnings(action="ignore"):
        cases = load_model_tests(kind="node")
    for case in cases:
        [node, *others], inputs = case.model.graph.node, case.data_sets[0][0]
        is_plain = all(isinstance(x, np.ndarray) and x.dtype.kind in "biuf" for x in (*inputs, *case.data_sets[0][1]))
        is_left_out = node.op_type in RANDOM_OPS or any(part in case.name for part in DISPUTED + TOO_NEW)
        if is_plain and not (others or node.domain or is_left_out or node.op_type.startswith("Optional")):
            for version in sorted(v for v in versions["", node.op_type] if v < case.model.opset_import[0].version):
                model = copy.deepcopy(case.model)
                model.opset_import[0].version, model.ir_version = version, 10
                yield (
                    f"{case.name}@{version}",
                    model,
                    {x.name: value for x, value in zip(model.graph.input, inputs, strict=False)},
                )


def test_old_opsets():
    compared, failed = 0, {}
    for name, model, feeds in older_models():
        try:
            expected = onnxruntime_outputs(model, feeds)
        except Exception:
            continue  # The case uses something that this version lacks.
        compared += 1
        try:
            assert_match(ipusim.compile(model, "tiny").run(feeds), expected)
        except (AssertionError, ipusim.Error) as failure:
            failed[name] = " ".join(str(failure).split())[:150]
    print(f"{compared} models compared")
    assert not failed
    assert compared > 1000
