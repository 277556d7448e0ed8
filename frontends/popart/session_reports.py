"""The part of a session that tells what was compiled: its IR, its reports and its exported executable."""

import hashlib
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from popart import model_files
from popart.enums import Instrumentation, IrSerializationFormat
from popart.exceptions import popart_exception, popart_runtime_error
from popart.ir_json import serialize_ir
from popart.session_part import SessionPart

if TYPE_CHECKING:
    import pva

_EXPORT_FORMAT_VERSION = 1


class SessionReports(SessionPart):
    _run_names: list[str]

    def _serializeIr(self, format: IrSerializationFormat = IrSerializationFormat.JSON) -> str:
        program = self._compiled.executable.program
        in_place = "in_place" not in program.options.disable_passes
        return serialize_ir(program.graph, self._model.graph.name or "maingraph", views_alias=in_place)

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
        counts, cycles, wanted = {}, self._compiled.profile.cycles, self._options.hardwareInstrumentations
        if Instrumentation.Outer in wanted:
            counts[""] = cycles
        if Instrumentation.Inner in wanted:
            ipus = range(self._compiled.device.numIpus // self._compiled.replicas)
            counts |= {f"inner_ipu_{ipu}": cycles * self._compiled.replicas // self._compiled.batches for ipu in ipus}
        if id not in counts:
            raise popart_runtime_error(f"Invalid id '{id}'. The option hardwareInstrumentations gives {list(counts)}.")
        return counts[id]

    def _export(self) -> dict[str, Any]:
        """A compilation takes seconds, so the file only says what was compiled, and loading compiles again."""
        nodes = b"".join(node.SerializeToString() for node in self._model.graph.node)
        fingerprint = hashlib.sha256(nodes + self._serializeIr().encode()).hexdigest()
        return {"format": "ipusim-popart-executable", "version": _EXPORT_FORMAT_VERSION, "graph": fingerprint}

    def saveExecutable(self, path: str, savePopartMetadata: bool = True, saveVariables: bool = True) -> None:
        self._require_prepared("saveExecutable()")
        target = Path(path, "executable.popef") if Path(path).is_dir() or str(path).endswith("/") else Path(path)
        model_files.make_folder(target.parent)
        model_files.write_whole(target, json.dumps(self._export()).encode())

    def loadExecutable(self, filename: str) -> None:
        try:
            saved = json.loads(Path(filename).read_bytes())
        except (OSError, ValueError) as error:
            raise popart_exception(f"Could not open file {filename} as an executable: {error}") from error
        if saved != self._export():
            raise popart_exception(f"{filename} was exported for another model or release. Export it again.")
