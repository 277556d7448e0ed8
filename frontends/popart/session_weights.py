"""The part of a session that reads, writes and saves its weights."""

from onnx import numpy_helper

from popart import model_files
from popart.exceptions import popart_runtime_error, with_advice
from popart.host_weights import HostWeights
from popart.saved_model import SavedModel
from popart.session_part import SessionPart
from popart.step_io import PyWeightsIO
from popart.tensor_info import TensorInfo


class SessionWeights(SessionPart):
    _host: HostWeights
    _saved_model: SavedModel
    _weights_are_constant: bool
    _variables: list[str]

    def _require_writable(self, method: str, names: set[str]) -> None:
        if self._weights_are_constant and not names <= set(self._variables):
            raise with_advice(f"Cannot call {method} when constantWeights is set", "Set the option to False.")

    def _state_by_weight(self) -> dict[str, dict[str, str]]:
        """For each weight, the compiler's variable for each of PopART's tensors of optimiser state."""
        return {}

    def _saves(self, state: str) -> bool:
        return True

    def weightsFromHost(self) -> None:
        self._require_prepared("weightsFromHost()")
        self._host.upload()

    def weightsToHost(self) -> None:
        self._require_prepared("weightsToHost()")
        self._host.download()

    def readWeights(self, weightsIo: PyWeightsIO) -> None:
        for name in weightsIo.arrays:
            value = self._host.read(name)
            weightsIo.shaped(name, TensorInfo(value))[...] = value

    def writeWeights(self, weightsIo: PyWeightsIO) -> None:
        held = {name: self._host[name] for name in weightsIo.arrays}
        self._require_writable("writeWeights", set(held))
        self._host.write({name: weightsIo.shaped(name, TensorInfo(x)).astype(x.dtype) for name, x in held.items()})

    def resetHostWeights(
        self,
        modelProtoOrFilename: model_files.ModelSource,
        ignoreWeightsInModelWithoutCorrespondingHostWeight: bool = False,
    ) -> None:
        self._require_writable("resetHostWeights", set(self._host.initializers))
        weights = {}
        for tensor in model_files.load_model(modelProtoOrFilename).graph.initializer:
            if tensor.name in self._host:
                weights[tensor.name] = numpy_helper.to_array(tensor)
            elif not ignoreWeightsInModelWithoutCorrespondingHostWeight:
                raise popart_runtime_error(f"resetWeights, no tensor '{tensor.name}' in tensors")
        self._host.write(weights)

    def modelToHost(self, filename: str) -> None:
        if self._prepared:
            self.weightsToHost()
        by_weight = self._state_by_weight()
        weight_of = {name: weight for weight, state in by_weight.items() for name in state if self._saves(name)}
        names = [*(name for name in self._host.changed if name not in self._host.state), *weight_of]
        self._saved_model.write(filename, {name: self._host[name] for name in names}, weight_of)

    def updateExternallySavedTensorLocations(self, fromLocation: str, toLocation: str) -> None:
        self._saved_model.move_external_tensors(fromLocation, toLocation)
