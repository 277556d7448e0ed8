"""Saved models: a zip file of the ONNX graph, a JSON manifest and the weights as .npy files. Nothing is pickled."""

import dataclasses
import enum
import io
import json
import os
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from pydantic_core import to_jsonable_python

from popart.model_files import write_whole
from poptorch import _trees
from poptorch._arguments import Signature
from poptorch._captured import Captured
from poptorch.errors import Error, UsageError
from poptorch.options import Options

FileName = str | os.PathLike[str]

_FORMAT = "ipusim-poptorch"
_VERSION = 1
_PLAIN_FIELDS = ("weights", "inputs", "outputs", "updates", "num_ipus", "without_effect")


@dataclass(frozen=True)
class Archive:
    captured: Captured
    options: Options
    weights: dict[str, np.ndarray] | None
    rng_state: list[int] | None


def _path(filename: FileName) -> Path:
    return Path(filename, "model.poptorch") if Path(filename).is_dir() else Path(filename)


def write(filename: FileName, archive: Archive) -> None:
    captured = archive.captured
    defaults = {name: _trees.to_record(_trees.flatten(v)[0]) for name, v in captured.signature.defaults.items()}
    manifest = {
        "format": _FORMAT,
        "version": _VERSION,
        **{field: getattr(captured, field) for field in _PLAIN_FIELDS},
        "signature": vars(captured.signature) | {"defaults": defaults},
        "arguments": _trees.to_record(captured.arguments),
        "results": _trees.to_record(captured.results),
        "options": to_jsonable_python({prefix: group._values for prefix, group in archive.options.groups().items()}),
        "has_weights": archive.weights is not None,
        "rng_state": archive.rng_state,
    }
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as file:
        file.writestr("manifest.json", json.dumps(manifest))
        file.writestr("model.onnx", captured.model.SerializeToString())
        for index, name in enumerate(captured.weights):
            if archive.weights is not None:
                with file.open(f"weights/{index}.npy", "w", force_zip64=True) as member:
                    np.save(member, archive.weights[name], allow_pickle=False)
    path = _path(filename)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Error(f"Cannot make the folder for '{path}': {error.strerror}.") from error
    write_whole(path, content.getvalue())


def read(filename: FileName) -> Archive:
    try:
        with zipfile.ZipFile(_path(filename)) as file:
            manifest = json.loads(file.read("manifest.json"))
            if (manifest["format"], manifest["version"]) != (_FORMAT, _VERSION):
                raise ValueError(f"its format is {manifest['format']} {manifest['version']}, not {_FORMAT} {_VERSION}")
            captured = _captured(manifest, onnx.load_model_from_string(file.read("model.onnx")))
            weights = None
            if manifest["has_weights"]:
                weights = {
                    name: np.load(file.open(f"weights/{index}.npy"), allow_pickle=False)
                    for index, name in enumerate(captured.weights)
                }
            return Archive(captured, _options(manifest["options"]), weights, manifest["rng_state"])
    except (OSError, EOFError, zipfile.BadZipFile, DecodeError, LookupError, TypeError, ValueError) as error:
        raise UsageError(
            f"Invalid file {filename}: {error}. Only files from ipusim's save or compileAndExport can be loaded."
        ) from error


def _captured(manifest: Mapping[str, Any], model: onnx.ModelProto) -> Captured:
    arguments = _trees.from_record(manifest["arguments"])
    if not isinstance(arguments, _trees.Branch):
        raise ValueError("its arguments are damaged")
    signature = Signature(**manifest["signature"])
    trees = {name: _trees.from_record(record) for name, record in signature.defaults.items()}
    # A default that holds tensors has to be passed, as its values are not saved.
    defaults = {
        name: _trees.unflatten(tree, iter(())) for name, tree in trees.items() if not any(_trees.named_leaves(tree, ""))
    }
    return Captured(
        model=model,
        signature=dataclasses.replace(signature, defaults=defaults),
        arguments=arguments,
        results=_trees.from_record(manifest["results"]),
        **{field: manifest[field] for field in _PLAIN_FIELDS},
    )


def _options(record: Mapping[str, dict[str, Any]]) -> Options:
    options = Options()
    for prefix, group in options.groups().items():
        for key, default in group._DEFAULTS.items():
            value = record[prefix][key]
            group._store(**{key: type(default)(value) if isinstance(default, enum.Enum) else value})
    return options.setAvailableMemoryProportion({f"IPU{i}": p for i, p in options.available_memory_proportion.items()})
