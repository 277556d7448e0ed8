"""NumericsReport: how alike two trainings have changed the weights of a model."""

import numpy as np
from onnx import numpy_helper

from popart import model_files
from popart.exceptions import popart_exception
from popart.model_files import ModelSource

_TINY = 1e-8


class NumericsReport:
    """With dA = A1 - A0 and dB = B1 - B0, a weight's relative error is |dA - dB|^2 / (|dA| |dB|)."""

    def __init__(self, A0: ModelSource, A1: ModelSource, B0: ModelSource, B1: ModelSource) -> None:
        graphs = [model_files.load_model(source).graph for source in (A0, A1, B0, B1)]
        self._errors = {}
        for name in (tensor.name for tensor in graphs[0].initializer):
            a0, a1, b0, b1 = (
                numpy_helper.to_array(model_files.find_initializers(graph, [name])[0]).astype(float) for graph in graphs
            )
            if len({a0.shape, a1.shape, b0.shape, b1.shape}) > 1:
                raise popart_exception(f"The four models do not agree on the shape of '{name}'.")
            sizes = np.linalg.norm(a1 - a0) * np.linalg.norm(b1 - b0)
            self._errors[name] = float(np.square((a1 - a0) - (b1 - b0)).sum() / (sizes + _TINY))

    def getRelativeErrors(self) -> dict[str, float]:
        return dict(self._errors)

    def report(self, tensorId: str) -> str:
        if tensorId not in self._errors:
            raise popart_exception(f"No report available for {tensorId}")
        return f"{tensorId}: |dA - dB|^2 / (|dA| |dB|) = {self._errors[tensorId]:g}"

    def fullReport(self) -> str:
        return "\n".join(map(self.report, self._errors))
