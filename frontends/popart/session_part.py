"""What every part of a session knows."""

import onnx

from popart.compiled_model import CompiledModel
from popart.exceptions import popart_runtime_error
from popart.options import SessionOptions


class SessionPart:
    _model: onnx.ModelProto
    _options: SessionOptions
    _compiled: CompiledModel
    _prepared = False

    def _require_prepared(self, method: str) -> None:
        if not self._prepared:
            raise popart_runtime_error(
                f"Call prepareDevice() first: Devicex::prepare() must be called before Devicex::{method} is called."
            )
