"""Saved models: a zip file of the ONNX graph, a JSON manifest and the weights as .npy files. Nothing is pickled."""

import contextlib
import dataclasses
import enum
import io
import json
import os
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from google.protobuf.message import DecodeError
from pydantic_core import to_jsonable_python

from popart.model_files import write_whole
from poptorch import _trees
from poptorch._arguments import Signature
from poptorch._captured import Captured, Placement
from poptorch._optimizer_record import OptimizerRecord
from poptorch._replica_groups import ReplicaGroups
from poptorch.errors import Error, UsageError
from poptorch.options import Options

FileName = str | os.PathLike[str]

_FORMAT = "ipusim-poptorch"
_VERSION = 1
_PLAIN_FIELDS = ("weights", "parameters", "inputs", "outputs", "updates", "loss", "has_checkpoints", "without_effect")


@dataclass
class Archive:
    captured: Captured
    options: Options
    rng_state: list[int] | None
    weights: dict[str, np.ndarray] | None = None
    optimizer: OptimizerRecord | None = None


class SavedWeights(torch.nn.Module):
    """Stands in for the module of a loaded model: it has that one's parameters and buffers, and none of its code."""

    def __init__(self, weights: Mapping[str, np.ndarray], parameters: list[str]) -> None:
        super().__init__()
        for path, array in weights.items():
            *scopes, name = path.split(".")
            owner: Any = self
            for scope in scopes:
                owner = owner._modules.setdefault(scope, torch.nn.Module())
            tensor = torch.tensor(array)
            if path in parameters:
                owner._parameters[name] = torch.nn.Parameter(tensor, tensor.is_floating_point())
            else:
                owner._buffers[name] = tensor


def _path(filename: FileName) -> Path:
    return Path(filename, "model.poptorch") if Path(filename).is_dir() else Path(filename)


def write(filename: FileName, archive: Archive) -> None:
    captured, optimizer = archive.captured, archive.optimizer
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
        "replica_groups": {name: vars(groups) for name, groups in captured.replica_groups.items()},
        "placement": vars(captured.placement),
        "rng_state": archive.rng_state,
        "optimizer": optimizer and {"settings": optimizer.settings, "state": list(optimizer.state)},
    }
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as file:
        file.writestr("manifest.json", json.dumps(manifest))
        file.writestr("model.onnx", captured.model.SerializeToString())
        if archive.weights is not None:
            _write_arrays(file, "weights", (archive.weights[name] for name in captured.weights))
        if optimizer:
            _write_arrays(file, "optimizer", optimizer.state.values())
    path = _path(filename)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Error(f"Cannot make the folder for '{path}': {error.strerror}.") from error
    write_whole(path, content.getvalue())


def _write_arrays(file: zipfile.ZipFile, folder: str, arrays: Iterable[np.ndarray]) -> None:
    for index, array in enumerate(arrays):
        with file.open(f"{folder}/{index}.npy", "w", force_zip64=True) as member:
            np.save(member, array, allow_pickle=False)


def _read_arrays(file: zipfile.ZipFile, folder: str, names: Iterable[str]) -> dict[str, np.ndarray]:
    return {name: np.load(file.open(f"{folder}/{index}.npy"), allow_pickle=False) for index, name in enumerate(names)}


@contextlib.contextmanager
def reading(filename: FileName) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, zipfile.BadZipFile, DecodeError, LookupError, TypeError, ValueError) as error:
        raise UsageError(
            f"Invalid file {filename}: {error}. Only files from ipusim's save or compileAndExport can be loaded."
        ) from error


def read(filename: FileName) -> Archive:
    with reading(filename), zipfile.ZipFile(_path(filename)) as file:
        manifest = json.loads(file.read("manifest.json"))
        if (manifest["format"], manifest["version"]) != (_FORMAT, _VERSION):
            raise ValueError(f"its format is {manifest['format']} {manifest['version']}, not {_FORMAT} {_VERSION}")
        captured = _captured(manifest, onnx.load_model_from_string(file.read("model.onnx")))
        archive = Archive(captured, _options(manifest["options"]), manifest["rng_state"])
        if manifest["has_weights"]:
            archive.weights = _read_arrays(file, "weights", captured.weights)
        if saved := manifest["optimizer"]:
            archive.optimizer = OptimizerRecord(saved["settings"], _read_arrays(file, "optimizer", saved["state"]))
        return archive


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
        replica_groups={name: ReplicaGroups(**groups) for name, groups in manifest["replica_groups"].items()},
        placement=Placement(**manifest["placement"]),
        **{field: manifest[field] for field in _PLAIN_FIELDS},
    )


def _options(record: Mapping[str, dict[str, Any]]) -> Options:
    options = Options()
    for prefix, group in options.groups().items():
        for key, default in group._DEFAULTS.items():
            value = record[prefix][key]
            group._store(**{key: type(default)(value) if isinstance(default, enum.Enum) else value})
    return options.setAvailableMemoryProportion({f"IPU{i}": p for i, p in options.available_memory_proportion.items()})
