"""Sessions: a model compiled for a device, with PopART's order of calls."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx
from onnx import numpy_helper

from popart import model_files, session_model
from popart.compiled_model import CompiledModel
from popart.dataflow import DataFlow
from popart.devices import DeviceInfo
from popart.dot_files import dot_writer
from popart.enums import DataType, IrSerializationFormat, TileSet
from popart.exceptions import OutOfMemoryException as OutOfMemoryException
from popart.exceptions import errors_as, not_supported, popart_exception, popart_runtime_error, with_advice
from popart.ir_json import serialize_ir
from popart.node_checks import check_nodes
from popart.optimizers import Optimizer
from popart.options import SessionOptions
from popart.patterns import Patterns
from popart.step_io import IStepIO, PyWeightsIO
from popart.tensor_info import InputShapeInfo, TensorInfo, numpy_type, onnx_type

if TYPE_CHECKING:
    import pva

_EXPORT_FORMAT_VERSION = 1


class InferenceSession:
    def __init__(
        self,
        fnModel: model_files.ModelSource,
        dataFlow: DataFlow,
        deviceInfo: DeviceInfo,
        inputShapeInfo: InputShapeInfo | None = None,
        patterns: Patterns | None = None,
        userOptions: SessionOptions | None = None,
        name: str = "inference",
    ) -> None:
        if not isinstance(deviceInfo, DeviceInfo):
            raise popart_exception("Must pass a valid deviceInfo to InferenceSession. DeviceManager() makes them.")
        if not isinstance(dataFlow, DataFlow):
            raise popart_exception(f"dataFlow must be a popart.DataFlow, not a {type(dataFlow).__name__}.")
        if any(dataFlow.art(anchor).tileSet() is TileSet.IO for anchor in dataFlow.anchors()):
            raise not_supported("An anchor with TileSet.IO", "I/O tiles")
        self.dataFlow = dataFlow
        self.replicationFactor = self.accumulationFactor = 1
        self._options = options = (userOptions or SessionOptions()).model_copy(deep=True)
        self._model = model_files.load_model(fnModel)
        graph = self._model.graph

        session_model.bind_input_shapes(graph, inputShapeInfo or InputShapeInfo())
        session_model.check_anchors(graph, dataFlow.anchors())
        session_model.check_device_types({tensor.name: tensor.data_type for tensor in graph.initializer}, options)
        check_nodes(self._model)
        self._nodes_as_given = onnx.GraphProto(node=graph.node)
        session_model.apply_options(graph, options)
        updates = session_model.variable_updates(graph)
        all_weights = [] if options.constantWeights else [tensor.name for tensor in graph.initializer]
        self._variables = list(dict.fromkeys([*all_weights, *options.updatableNamedBuffers, *updates]))
        self._compiled = CompiledModel(
            self._model,
            deviceInfo,
            dataFlow,
            options,
            name,
            variables=self._variables,
            updates=updates,
            disable_passes=(patterns or Patterns()).disabled_passes(),
            on_pass=dot_writer(options),
        )
        self._compiled.without_effect += session_model.annotations_without_effect(graph)
        self._executable = self._compiled.executable
        with errors_as():  # The compiler waits for a run if a shape depends on values, but anchors need shapes now.
            ops = self._executable.graph.ops
        if not dataFlow.anchors() and not ops:
            raise with_advice("All operations in the main graph were pruned, nothing to compute", "Add an anchor.")

        self._infos = self._tensor_infos()
        used = {tensor for tensor, readers in self._executable.graph.consumers().items() if readers}
        self._inputs = {name: self._infos[name] for name, x in self._executable.graph.inputs.items() if x in used}
        self._host_weights: dict[str, np.ndarray] = {}  # Those that differ from the model's initialisers.
        self._run_names: list[str] = []
        self._prepared = False

    def _tensor_infos(self) -> dict[str, TensorInfo]:
        graph = self._executable.graph
        tensors = {x.name: x for op in graph.ops for x in (*op.inputs, *op.outputs)} | graph.inputs | graph.outputs
        infos = {x.name: TensorInfo(onnx.helper.tensor_dtype_to_np_dtype(x.data_type), x.dims) for x in self._weights()}
        infos |= {name: TensorInfo(tensor.dtype, tensor.shape) for name, tensor in tensors.items()}
        for name in session_model.int32_indices(self._model.graph) & infos.keys():
            if infos[name].dataType() is DataType.INT64:
                infos[name] = TensorInfo(DataType.INT32, infos[name].shape())
        return infos

    def _weights(self) -> list[onnx.TensorProto]:
        return list(self._model.graph.initializer)

    def _require_prepared(self, method: str) -> None:
        if not self._prepared:
            raise popart_runtime_error(
                f"Call prepareDevice() first: Devicex::prepare() must be called before Devicex::{method} is called."
            )

    # Compiling

    def prepareDevice(self, loadEngine: bool = True) -> None:
        if self._prepared:
            return
        streams = [*self._inputs, *self.dataFlow.anchors()]
        session_model.check_device_types({x: onnx_type(self._infos[x].dataType()) for x in streams}, self._options)
        self._compiled.prepare()
        self._prepared = True
        if loadEngine:
            self.loadEngineAndConnectStreams()

    def loadEngineAndConnectStreams(self) -> None:
        self._require_prepared("loadEngineAndConnectStreams()")
        self._compiled.device.attach()

    def _export(self) -> dict[str, Any]:
        """A compilation takes seconds, so the file only says what was compiled, and loading compiles again."""
        fingerprint = hashlib.sha256(self._serializeIr().encode()).hexdigest()
        return {"format": "ipusim-popart-executable", "version": _EXPORT_FORMAT_VERSION, "graph": fingerprint}

    def compileAndExport(self, filename: str) -> None:
        self.prepareDevice(loadEngine=False)
        self.saveExecutable(filename)

    def saveExecutable(self, path: str, savePopartMetadata: bool = True, saveVariables: bool = True) -> None:
        self._require_prepared("saveExecutable()")
        target = Path(path, "executable.popef") if Path(path).is_dir() else Path(path)
        model_files.write_whole(target, json.dumps(self._export()).encode())

    def loadExecutable(self, filename: str) -> None:
        try:
            saved = json.loads(Path(filename).read_bytes())
        except (OSError, ValueError) as error:
            raise popart_exception(f"Could not open file {filename} as an executable: {error}") from error
        if saved != self._export():
            raise popart_exception(f"{filename} was exported for another model or release. Export it again.")

    # Running

    def getInfo(self, id: str) -> TensorInfo:
        if id not in self._infos:
            raise popart_exception(f"No Ir::Tensor with TensorId '{id}'. If a pass removed it, anchor it to keep it.")
        return self._infos[id]

    def _returned_count(self, anchor: str) -> int:
        return int(np.prod(self._compiled.anchor_axes(anchor)))

    def initAnchorArrays(self) -> dict[str, np.ndarray]:
        arrays = {}
        for name in self.dataFlow.anchors():
            count, info = self._returned_count(name), self._infos[name]
            arrays[name] = np.zeros([count] * (count > 1) + info.shape(), numpy_type(info.dataType()))
        return arrays

    def run(self, stepio: IStepIO, debugName: str = "") -> None:
        self._require_prepared("run(const IStepIO &)")
        if not isinstance(stepio, IStepIO):
            raise popart_exception(f"run takes a PyStepIO or a PyStepIOCallback, not a {type(stepio).__name__}.")
        if not self._options.compileEngine:
            raise popart_runtime_error("Cannot run a session whose option compileEngine is False.")
        self._compiled.device.attach()
        anchors = [] if self._compiled.is_synthetic else self.dataFlow.anchors()
        for name in anchors:
            stepio.check_output(name, self._infos[name], self._returned_count(name))
        outputs = self._compiled.run({} if self._compiled.is_synthetic else self._read_inputs(stepio))
        for name in anchors:
            if list(outputs[name].shape[1:]) != self._infos[name].shape():
                raise popart_runtime_error(
                    f"The shape of anchor '{name}' depends on the values of the inputs, and a session's anchors have "
                    "fixed shapes. Anchor another tensor, or run the model with ipusim.compile."
                )
        for name in anchors:
            stepio.write(name, self._infos[name], outputs[name])
        self._run_names.append(debugName)

    def _read_inputs(self, stepio: IStepIO) -> dict[str, np.ndarray]:
        """An input that nothing reads need not be given."""
        batches = self._compiled.batches
        given = stepio.read(self._inputs, batches)
        return {
            name: given[name].astype(x.dtype, copy=False) if name in given else np.zeros((batches, *x.shape), x.dtype)
            for name, x in self._executable.inputs.items()
        }

    def setRandomSeed(self, seedValue: int) -> None:
        if not 0 <= seedValue < 2**64:
            raise popart_exception(f"The random seed must be an unsigned 64-bit integer, not {seedValue}.")
        self._compiled.random_state = (int(seedValue), 0)

    def getRandomSeed(self) -> int:
        return self._compiled.random_state[0]

    def getRNGState(self) -> list[int]:
        return np.array(self._compiled.random_state, np.uint64).view(np.uint32).tolist()

    def setRNGState(self, rngValue: Sequence[int]) -> None:
        if len(rngValue) != len(self.getRNGState()):
            raise popart_exception("Devicex::setRngStateValue received rngState of the wrong size: use getRNGState.")
        self._compiled.random_state = tuple(np.array(rngValue, np.uint32).view(np.uint64).tolist())

    # Weights. As on hardware, the host has its own copy, and only these two calls move it.

    def weightsFromHost(self) -> None:
        self._require_prepared("weightsFromHost()")
        for name in self._variables:
            self._executable.variables[name] = self._host_weight(name)

    def weightsToHost(self) -> None:
        self._require_prepared("weightsToHost()")
        self._host_weights |= {name: np.array(self._executable.variables[name]) for name in self._variables}

    def _host_weight(self, name: str) -> np.ndarray:
        if name in self._host_weights:
            return self._host_weights[name]
        return numpy_helper.to_array(model_files.find_initializers(self._model.graph, [name])[0])

    def _require_variables(self, method: str, names: list[str]) -> None:
        model_files.find_initializers(self._model.graph, names)
        if not set(names) <= set(self._variables):
            raise with_advice(f"Cannot call {method} when constantWeights is set", "Set the option to False.")

    def readWeights(self, weightsIo: PyWeightsIO) -> None:
        for name in weightsIo.arrays:
            value = self._host_weight(name)
            weightsIo.shaped(name, self._infos[name])[...] = value

    def writeWeights(self, weightsIo: PyWeightsIO) -> None:
        self._require_variables("writeWeights", list(weightsIo.arrays))
        self._host_weights |= {
            name: weightsIo.shaped(name, self._infos[name]).astype(numpy_type(self._infos[name].dataType()))
            for name in weightsIo.arrays
        }

    def resetHostWeights(
        self,
        modelProtoOrFilename: model_files.ModelSource,
        ignoreWeightsInModelWithoutCorrespondingHostWeight: bool = False,
    ) -> None:
        own = [tensor.name for tensor in self._weights()]
        self._require_variables("resetHostWeights", own)
        weights = {}
        for tensor in model_files.load_model(modelProtoOrFilename).graph.initializer:
            if tensor.name in own:
                weights[tensor.name] = numpy_helper.to_array(tensor)
                if (found := TensorInfo(weights[tensor.name])) != self._infos[tensor.name]:
                    raise popart_runtime_error(
                        f"Trying to reset weights using tensor with non matching tensor info. "
                        f"Tensor ID: {tensor.name}, {found} against {self._infos[tensor.name]}"
                    )
            elif not ignoreWeightsInModelWithoutCorrespondingHostWeight:
                raise popart_runtime_error(f"resetWeights, no tensor '{tensor.name}' in tensors")
        self._host_weights |= weights

    def modelToHost(self, filename: str) -> None:
        if self._prepared:
            self.weightsToHost()
        model = onnx.ModelProto()
        model.CopyFrom(self._model)
        model.graph.ClearField("node")
        model.graph.MergeFrom(self._nodes_as_given)
        for tensor in model_files.find_initializers(model.graph, self._host_weights):
            tensor.CopyFrom(numpy_helper.from_array(self._host_weights[tensor.name], tensor.name))
        model_files.write_whole(filename, model.SerializeToString())

    # Reports

    def _serializeIr(self, format: IrSerializationFormat = IrSerializationFormat.JSON) -> str:
        return serialize_ir(self._executable.graph, self._model.graph.name or "maingraph")

    def getSerializedGraph(self) -> bytes:
        self._require_report()
        return self._serializeIr().encode()

    def _require_report(self) -> None:
        if not self._prepared:
            raise popart_runtime_error("Session must have been prepared before a report can be fetched")

    def getSummaryReport(self, resetProfile: bool = True) -> str:
        self._require_report()
        return self._compiled.summary_report()

    def getReport(self) -> "pva.Report":
        import pva

        self._require_report()
        return pva.Report(self._compiled.profile, self._run_names)

    def getCycleCount(self, id: str = "") -> int:
        if not self._options.instrumentWithHardwareCycleCounter:
            raise popart_runtime_error(
                "SessionOption 'instrumentWithHardwareCycleCounter' must be set to true in order to measure cycle count"
            )
        if not self._run_names:
            raise popart_runtime_error("Must call run before getCycleCount.")
        return self._compiled.profile.cycles


class TrainingSession(InferenceSession):
    def __init__(
        self,
        fnModel: model_files.ModelSource,
        dataFlow: DataFlow,
        loss: str,
        optimizer: Optimizer,
        deviceInfo: DeviceInfo,
        inputShapeInfo: InputShapeInfo | None = None,
        patterns: Patterns | None = None,
        userOptions: SessionOptions | None = None,
        name: str = "training",
    ) -> None:
        raise not_supported("TrainingSession", "training")
