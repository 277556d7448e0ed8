"""Refuses, before it starts, work that the host's memory cannot hold."""

from collections.abc import Iterable

import numpy as np

from ipucompiler.errors import Error
from ipucompiler.formats import held_as
from ipucompiler.graph import Tensor

_NOT_WORTH_ASKING_BYTES = 2**27


def host_bytes(tensor: Tensor) -> int:
    return tensor.size * held_as(tensor.dtype).itemsize


def require(tensors: Iterable[Tensor], task: str) -> None:
    require_bytes(sum(map(host_bytes, tensors)), task)


def require_bytes(needed_bytes: int, task: str) -> None:
    if needed_bytes < _NOT_WORTH_ASKING_BYTES:
        return
    import psutil

    free_bytes = psutil.virtual_memory().available
    if needed_bytes > free_bytes:
        raise Error(
            f"{task} needs about {needed_bytes / 2**30:,.1f} GiB of host memory, and {free_bytes / 2**30:,.1f} GiB"
            " is free. Use smaller shapes, or profile without computing values."
        )


def keep_freed_pages() -> None:
    """Otherwise the pages of each op's result go back to the system, and faulting them in again takes a third of a run.

    glibc keeps twice as much as the largest block, of up to 32 MiB, that was freed so far (see mallopt(3)).
    """
    np.empty(31 * 2**20, np.uint8)
