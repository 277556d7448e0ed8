"""Sessions: a model compiled for a device, with PopART's order of calls."""

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from ipucompiler.graph import Graph
from ipucompiler.importer.specialisation import NeedsValues
from popart import initializers, model_files, replica_settings, session_model
from popart.compiled_model import CompiledModel
from popart.dataflow import DataFlow
from popart.devices import DeviceInfo
from popart.dot_files import dot_writer
from popart.enums import DataType
from popart.exceptions import OutOfMemoryException as OutOfMemoryException
from popart.exceptions import popart_exception, popart_runtime_error, with_advice
from popart.host_weights import HostWeights
from popart.node_checks import check_nodes
from popart.options import SessionOptions
from popart.patterns import Patterns
from popart.prefixes import reservedRestoredPrefix
from popart.saved_model import SavedModel
from popart.session_reports import SessionReports
from popart.session_weights import SessionWeights
from popart.step_io import IStepIO
from popart.system_checks import check_system
from popart.tensor_info import InputShapeInfo, TensorInfo, data_type_from_onnx, numpy_type, onnx_type


class Session(SessionWeights, SessionReports):
    _trains = False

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
            raise popart_exception(
                f"Must pass a valid deviceInfo to {type(self).__name__}. DeviceManager() makes them."
            )
        if not isinstance(dataFlow, DataFlow):
            raise popart_exception(f"dataFlow must be a popart.DataFlow, not a {type(dataFlow).__name__}.")
        self.dataFlow, self._device, self._name = dataFlow, deviceInfo, name
        self._options = options = (userOptions or SessionOptions()).model_copy(deep=True)
        self.replicationFactor = options.getGlobalReplicationFactor()
        self.accumulationFactor = options.getAccumulationFactor()
        group_values = self._read_model(fnModel, inputShapeInfo or InputShapeInfo())

        graph, updates = self._model.graph, initializers.variable_updates(self._model.graph)
        self._weights_are_constant = options.constantWeights and not self._trains
        writable = [] if self._weights_are_constant else initializers.writable(graph)
        self._variables = list(dict.fromkeys([*writable, *options.updatableNamedBuffers, *updates, *self._grouped]))
        self._compiled = self._compile(
            variables=self._variables,
            updates=updates,
            off_chip=initializers.off_chip(graph, options),
            disable_passes=(patterns or Patterns()).disabled_passes(),
            on_pass=dot_writer(options),
        )
        self._compiled.without_effect += session_model.annotations_without_effect(graph, self._trains)
        self._executable = self._compiled.executable
        if not self._compiled_graph().ops and not dataFlow.anchors():
            raise with_advice("All operations in the main graph were pruned, nothing to compute", "Add an anchor.")

        self._host = HostWeights(
            self._executable, graph.initializer, self._state_by_weight(), self._grouped, group_values
        )
        self._infos = self._tensor_infos()
        used = {tensor for tensor, readers in self._executable.graph.consumers().items() if readers}
        self._inputs = {name: self._infos[name] for name, x in self._executable.graph.inputs.items() if x in used}
        self._run_names: list[str] = []

    def _read_model(self, source: model_files.ModelSource, shapes: InputShapeInfo) -> dict[str, np.ndarray]:
        """Gives the values of the variables that differ between groups of replicas."""
        self._model, places = model_files.load_with_places(source)
        self._saved_model = SavedModel(self._model, places)
        graph, options = self._model.graph, self._options
        session_model.bind_input_shapes(graph, shapes)
        session_model.check_device_types({tensor.name: tensor.data_type for tensor in graph.initializer}, options)
        session_model.check_stored_integers(model_files.find_initializers(graph, initializers.writable(graph)))
        check_system(graph, options, self._device.numIpus, self.dataFlow.batchesPerStep(), self._trains)
        self._broadcast = replica_settings.metadata(self._model, replica_settings.BROADCAST)
        self._grouped = replica_settings.grouped_variables(self._model, self.replicationFactor)
        group_values = replica_settings.keep_first_groups(graph, self._grouped)
        self._scope = check_nodes(self._model)
        session_model.floor_old_resizes(self._model)
        session_model.apply_options(graph, options)
        return group_values

    def _compile(self, **keywords: Any) -> CompiledModel:
        return CompiledModel(self._model, self._device, self.dataFlow, self._options, self._name, **keywords)

    def _compiled_graph(self) -> Graph:
        """The compiler would wait for a run if a shape depends on values, but anchors need their shapes now."""
        try:
            return self._executable.graph
        except NeedsValues as error:
            advice = "A tensor that sets a shape must be of type Constant."  # The compiler's is for its command line.
            raise popart_exception(re.sub(r"Run the model[^.]*\.", advice, str(error)).rstrip(".")) from error

    def _host_anchors(self) -> dict[str, np.ndarray]:
        """The tensors that can be anchored, though it is the host that computes them."""
        return {}

    def _tensor_infos(self) -> dict[str, TensorInfo]:
        graph, stored = self._executable.graph, self._model.graph.initializer
        tensors = {x.name: x for op in graph.ops for x in (*op.inputs, *op.outputs)} | graph.inputs
        infos = {name: TensorInfo(tensor.dtype, tensor.shape) for name, tensor in tensors.items()}
        infos |= {x.name: TensorInfo(data_type_from_onnx(x.data_type), x.dims) for x in stored}
        infos |= {name: self._host.state_info(name) for name in self._host.state}
        infos |= {name: TensorInfo(value) for name, value in self._host_anchors().items()}
        for name, source in self._compiled.anchor_sources.items():
            infos[name] = TensorInfo(graph.outputs[source].dtype, graph.outputs[source].shape)
        for name in session_model.int32_indices(self._model.graph) & infos.keys():
            if infos[name].dataType() is DataType.INT64:
                infos[name] = TensorInfo(DataType.INT32, infos[name].shape())
        return infos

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

    def compileAndExport(self, filename: str) -> None:
        self.prepareDevice(loadEngine=False)
        self.saveExecutable(filename)

    # Running

    def getInfo(self, id: str) -> TensorInfo:
        if id not in self._infos:
            raise popart_exception(f"No Ir::Tensor with TensorId '{id}'. If a pass removed it, anchor it to keep it.")
        return self._infos[id]

    def getAllTensorIds(self) -> set[str]:
        return set(self._infos)

    def initAnchorArrays(self) -> dict[str, np.ndarray]:
        infos, axes = {name: self._infos[name] for name in self.dataFlow.anchors()}, self._compiled.anchor_axes
        return {name: np.zeros(axes(name) + x.shape(), numpy_type(x.dataType())) for name, x in infos.items()}

    def run(self, stepio: Any, debugName: Any = "", *after_program: str) -> None:
        """`run(stepio[, debugName])`, or with the name of another program in front."""
        if isinstance(stepio, str):
            self._run_program(stepio, debugName, *after_program)
        else:
            self._run(stepio, debugName)

    def _run(self, stepio: IStepIO, debugName: str) -> None:
        self._require_prepared("run(const IStepIO &)")
        if not isinstance(stepio, IStepIO):
            raise popart_exception(f"run takes a PyStepIO or a PyStepIOCallback, not a {type(stepio).__name__}.")
        if not self._options.compileEngine:
            raise popart_runtime_error("Cannot run a session whose option compileEngine is False.")
        compiled = self._compiled
        compiled.device.attach()
        counts = (
            {} if compiled.is_synthetic else {x: math.prod(compiled.anchor_axes(x)) for x in self.dataFlow.anchors()}
        )
        for name, count in counts.items():
            stepio.check_output(name, self._infos[name], count)
        outputs = compiled.run({} if compiled.is_synthetic else self._read_inputs(stepio))
        outputs |= {name: np.full(counts[name], self._host_anchors()[name]) for name in counts.keys() - outputs}
        for name in counts:
            if list(outputs[name].shape[1:]) != self._infos[name].shape():
                raise popart_runtime_error(
                    f"The shape of anchor '{name}' depends on the values of the inputs, and a session's anchors have "
                    "fixed shapes. Anchor another tensor, or run the model with ipusim.compile."
                )
        for name in counts:
            stepio.write(name, self._infos[name], outputs[name])
        self._run_names.append(debugName)

    def _run_program(self, program: str, stepio: IStepIO, debugName: str = "") -> None:
        raise popart_runtime_error(f"There is no program {program!r}. Call run(stepio).")

    def _read_inputs(self, stepio: IStepIO) -> dict[str, np.ndarray]:
        """An input that nothing reads need not be given. A broadcast one is given once for all the replicas."""
        batches, replicas = self._compiled.batches, self.replicationFactor
        counts = {name: batches // replicas if name in self._broadcast else batches for name in self._inputs}
        given = stepio.read(self._inputs, counts)
        given |= {name: given[name].repeat(replicas, axis=0) for name in given.keys() & self._broadcast}
        return {
            name: given[name].astype(x.dtype, copy=False) if name in given else np.zeros((batches, *x.shape), x.dtype)
            for name, x in self._executable.inputs.items()
        }

    def setRandomSeed(self, seedValue: int) -> None:
        if not 0 <= seedValue < 2**64:
            raise popart_exception(f"The random seed must be an unsigned 64-bit integer, not {seedValue}.")
        draws = any(op.type == "Random" for op in self._executable.graph.all_ops())
        if not self._prepared and (draws or self._options.enableStochasticRounding):
            message = "Devicex::prepare() must be called before Devicex::setRandomSeed(uint64_t) is called."
            raise with_advice(message, "Call prepareDevice() first.")
        self._compiled.random_state = (int(seedValue), 0)

    def getRandomSeed(self) -> int:
        return self._compiled.random_state[0]

    def getRNGState(self) -> list[int]:
        return np.array(self._compiled.random_state, np.uint64).view(np.uint32).tolist()

    def setRNGState(self, rngValue: Sequence[int]) -> None:
        if len(rngValue) != len(self.getRNGState()):
            raise popart_exception("Devicex::setRngStateValue received rngState of the wrong size: use getRNGState.")
        self._compiled.random_state = tuple(np.array(rngValue, np.uint32).view(np.uint64).tolist())


class InferenceSession(Session):
    def _compile(self, **keywords: Any) -> CompiledModel:
        tensors = session_model.tensor_names(self._model.graph)
        sources = {prefix + name: name for name in tensors for prefix in ("", reservedRestoredPrefix())}
        session_model.check_anchors(self.dataFlow.anchors(), sources, trains=False)
        return super()._compile(anchor_sources={name: sources[name] for name in self.dataFlow.anchors()}, **keywords)
