"""Builds small ONNX models, and checks ipusim against onnxruntime."""

import warnings

import numpy as np
import onnx
import onnxruntime
from onnx import helper

import ipusim

onnxruntime.set_default_logger_severity(4)


class Net:
    """A model under construction, with a value for each of its inputs."""

    def __init__(self, seed=0, opset=21, dtype=np.float32):
        self.rng, self.opset, self.dtype = np.random.default_rng(seed), opset, dtype
        self.nodes, self.weights, self.feeds = [], [], {}

    def random(self, *shape):
        return self.rng.standard_normal(shape).astype(self.dtype)

    def feed(self, value):
        name = f"x{len(self.feeds)}"
        self.feeds[name] = np.asarray(value)
        return name

    def constant(self, value):
        self.weights.append(onnx.numpy_helper.from_array(np.asarray(value), f"w{len(self.weights)}"))
        return self.weights[-1].name

    def input(self, *shape):
        return self.feed(self.random(*shape))

    def weight(self, *shape, scale=1.0):
        return self.constant((self.random(*shape) * scale).astype(self.dtype))

    def op(self, op_type, *inputs, outputs=1, name=None, **attrs):
        """Inputs that are not names become constants."""
        name = name or f"{op_type.lower()}{len(self.nodes)}"
        results = [f"{name}:{index}" for index in range(outputs)]
        inputs = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        self.nodes.append(helper.make_node(op_type, inputs, results, name, **attrs))
        return results[0] if outputs == 1 else results

    def model(self, *outputs):
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)
            for name, value in self.feeds.items()
        ]
        results = [helper.make_empty_tensor_value_info(name) for name in outputs or self.nodes[-1].output]
        graph = helper.make_graph(self.nodes, "net", inputs, results, self.weights)
        opsets = [helper.make_opsetid("", self.opset)]
        opsets += [helper.make_opsetid(domain, 1) for domain in {node.domain for node in self.nodes} - {""}]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def onnxruntime_outputs(model, feeds):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return dict(zip([output.name for output in session.get_outputs()], session.run(None, feeds), strict=True))


def assert_match(actual, expected, tolerance=None):
    """Results match when they differ by at most 1e-4 of the largest value in float, and 1e-2 in half."""
    assert actual.keys() == expected.keys()
    for name, wanted in expected.items():
        assert (actual[name].shape, actual[name].dtype) == (wanted.shape, wanted.dtype), name
        share = tolerance or {"float16": 1e-2, "float32": 1e-4, "float64": 1e-4}.get(wanted.dtype.name, 0)
        wanted = wanted.astype(float)
        largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
        np.testing.assert_allclose(actual[name].astype(float), wanted, rtol=0, atol=share * largest, err_msg=name)


def device(tiles, **figures):
    return ipusim.Device.load("mk2", tiles_per_ipu=tiles, **figures)


def check(net, *outputs, target="tiny", **options):
    """Both depths must match onnxruntime. A tile-exact run also checks the bytes moved and held."""
    model = net.model(*outputs)
    expected = onnxruntime_outputs(model, net.feeds)
    executable = ipusim.compile(model, target, **options)
    with warnings.catch_warnings(action="ignore", category=ipusim.DoesNotFitWarning):
        for tile_exact in False, True:
            assert_match(executable.run(net.feeds, tile_exact=tile_exact), expected)
    return executable
