"""Reads and writes .npz files: inputs, outputs and checkpoints."""

import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from ipucompiler import host_memory
from ipucompiler.errors import Error
from ipusim.files import replacing


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    try:
        with zipfile.ZipFile(path) as archive:
            host_memory.require_bytes(sum(entry.file_size for entry in archive.infolist()), f"reading {path}")
        with np.load(path, allow_pickle=False) as arrays:
            return dict(arrays)
    except OSError as failure:
        raise Error(f"cannot read {path}: {failure.strerror}.") from None
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError, MemoryError) as failure:
        raise Error(f"{path} is not an .npz file of plain arrays ({failure}). Save it with numpy.savez.") from None


def write_arrays(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    # numpy.savez takes the names as keywords, and so cannot store an output called "file".
    with replacing(path) as stream, zipfile.ZipFile(stream, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                # .npy has no name for bfloat16, FP8 or the sub-byte types.
                np.save(entry, array if array.dtype.isbuiltin == 1 else array.astype(np.float32), allow_pickle=False)
