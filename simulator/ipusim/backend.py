"""ipusim as an ONNX backend, so that tools written for `onnx.backend.base`, its test suite among them, can drive it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from ipucompiler.errors import Error
from ipucompiler.importer.inputs import has_fixed_shape
from ipucompiler.importer.support import check_supported
from ipusim.executable import Executable, compile


class BackendRep(base.BackendRep):
    """A model with open dimensions is compiled for the shapes that it is run on."""

    def __init__(self, model: onnx.ModelProto, target: Any, options: Mapping[str, Any]) -> None:
        self._model, self._target, self._options = model, target, options
        stored = {initialiser.name for initialiser in model.graph.initializer}
        streams = [declared for declared in model.graph.input if declared.name not in stored]
        self._names = [declared.name for declared in streams]
        is_bound = "dims" in options or "shapes" in options
        self._open = [declared.name for declared in streams if not (is_bound or has_fixed_shape(declared))]
        self._shapes: dict[str, tuple[int, ...]] = {}
        self.executable: Executable | None = None if self._open else compile(model, target, **options)
        """The latest compilation, for its profile."""

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Inputs are a dict, a list in the model's order, or one array. Outputs can be indexed by name too."""
        if not isinstance(inputs, Mapping):
            arrays = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
            if len(arrays) != len(self._names):
                raise Error(f"the model takes the inputs {self._names}, and is given {len(arrays)}.")
            inputs = dict(zip(self._names, arrays, strict=True))
        shapes = {name: np.shape(inputs[name]) for name in self._open if name in inputs}
        if self.executable is None or shapes != self._shapes:
            self.executable, self._shapes = compile(self._model, self._target, shapes=shapes, **self._options), shapes
        outputs = self.executable.run(inputs, **kwargs)
        names = (
            list(outputs) if "outputs" in self._options else [declared.name for declared in self._model.graph.output]
        )
        return base.namedtupledict("Outputs", names)(*(outputs[name] for name in names))


class Backend(base.Backend):
    """ONNX's `device` is where the simulator itself runs. `target` names the simulated one; other keywords are
    those of `ipusim.compile`.
    """

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            check_supported(model)
        except Error:
            return False
        edges = (*model.graph.input, *model.graph.output)
        return cls.supports_device(device) and all(x.type.WhichOneof("value") in (None, "tensor_type") for x in edges)

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", target: Any = "mk2", **kwargs: Any) -> BackendRep:
        if not cls.supports_device(device):
            raise Error(f"the simulator runs on 'CPU', not {device!r}. Choose the simulated device with target=.")
        # ONNX's test runner passes its tolerances along.
        return BackendRep(model, target, {key: value for key, value in kwargs.items() if key not in ("rtol", "atol")})

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[Any] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """`outputs_info` is not needed: the compiler works out every shape and type."""
        names = list(filter(None, node.input))
        if not isinstance(inputs, Mapping) and len(inputs) != len(names):
            raise Error(f"the node takes the inputs {names}, and is given {len(inputs)}.")
        given = inputs if isinstance(inputs, Mapping) else dict(zip(names, inputs, strict=True))
        feeds = {name: np.asarray(value) for name, value in given.items()}
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feeds.items()
        ]
        results = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = helper.make_opsetid(node.domain, kwargs.pop("opset_version", onnx.defs.onnx_opset_version()))
        model = helper.make_model(helper.make_graph([node], node.op_type, declared, results), opset_imports=[opset])
        return cls.run_model(model, feeds, device, **kwargs)


# ONNX's tools take a module that has these as readily as a class.
is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
