"""Writes ONNX models in few words."""

import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from ipucompiler.importer.model_files import Model

OPSET = 21


class Sketch:
    def __init__(self, name: str) -> None:
        self.proto = helper.make_model_gen_version(
            helper.make_graph([], name, [], []), opset_imports=[helper.make_opsetid("", OPSET)]
        )
        self.graph = self.proto.graph
        self.generated: dict[str, Callable[[], np.ndarray]] = {}

    def input(self, name: str, shape: Sequence[int | str], element_type: int = onnx.TensorProto.FLOAT) -> str:
        self.graph.input.append(helper.make_tensor_value_info(name, element_type, shape))
        return name

    def weight(self, name: str, shape: Sequence[int], deviation: float, mean: float = 0) -> str:
        """Uniformly distributed, and seeded by its name."""

        def generate() -> np.ndarray:
            values = np.random.default_rng(zlib.crc32(name.encode())).random(shape, np.float32)
            values -= 0.5
            values *= deviation * 12**0.5
            values += mean
            return values

        self.graph.initializer.add(name=name, dims=shape, data_type=onnx.TensorProto.FLOAT)
        self.generated[name] = generate
        return name

    def constant(self, name: str, value: Any) -> str:
        array = np.asarray(value)
        self.graph.initializer.append(
            onnx.numpy_helper.from_array(array.astype("f4" if array.dtype.kind == "f" else "i8"), name)
        )
        return name

    def node(self, op_type: str, name: str, *inputs: str, **attrs: Any) -> str:
        """The node's result has the node's name."""
        self.graph.node.append(helper.make_node(op_type, inputs, [name], name, **attrs))
        return name

    def finish(self, outputs: dict[str, Sequence[int | str]], **default_dims: int) -> Model:
        self.graph.output.extend(
            helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape) for name, shape in outputs.items()
        )
        return Model(self.graph.name, self.proto, generated=self.generated, default_dims=default_dims)
