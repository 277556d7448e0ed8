"""Data loading. A batch here is what one call consumes: the micro-batch times the device iterations and so on.

Simulated time does not include the host's work, so the asynchronous modes give the same batches without a process of
their own.
"""

import itertools
from collections.abc import Iterable, Iterator, Sized
from typing import Any

import torch
import torch.utils.data
from torch.utils._pytree import tree_leaves, tree_map

from poptorch._logging import logger
from poptorch._option_group import checked, whole_number
from poptorch.enums import DataLoaderMode, SharingStrategy
from poptorch.errors import require
from poptorch.options import Options


class DataLoader(torch.utils.data.DataLoader):
    """`batch_size` is that of one micro-batch. Incomplete batches are dropped by default, as shapes are static."""

    def __init__(
        self,
        options: Options,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        num_workers: int = 0,
        drop_last: bool = True,
        persistent_workers: bool | None = None,
        auto_distributed_partitioning: bool = True,
        mode: DataLoaderMode = DataLoaderMode.Sync,
        async_options: dict[str, Any] | None = None,
        rebatched_worker_size: int | None = None,
        batch_sampler: Iterable[list[int]] | None = None,
        **kwargs: Any,
    ) -> None:
        checked("options", options, Options)._freeze()
        self._options = options
        self._rebatch_size: int | None = None
        self._drop_last = drop_last
        is_iterable = isinstance(dataset, torch.utils.data.IterableDataset)
        is_shared = auto_distributed_partitioning and options.Distributed.numProcesses > 1
        require(isinstance(mode, DataLoaderMode), f"mode must be a poptorch.DataLoaderMode, not {mode!r}.")
        require(not (is_shared and is_iterable), "auto_distributed_partitioning not supported for IterableDataset")
        kwargs |= {
            "num_workers": num_workers,
            "persistent_workers": num_workers > 0 if persistent_workers is None else persistent_workers,
        }
        self._combined_batch_size = None
        if batch_sampler is not None:
            require(batch_size == 1, "batch_size and batch_sampler cannot be used together.")
            require(not is_shared, "auto_distributed_partitioning is not supported with a batch_sampler.")
            combined_sampler = _CombinedBatchSampler(batch_sampler, options.micro_batches, drop_last)
            super().__init__(dataset, shuffle=shuffle, batch_sampler=combined_sampler, **kwargs)
            return

        size = None if batch_size is None else whole_number("batch_size", batch_size) * options.micro_batches
        self._combined_batch_size = size
        if is_shared:
            require(size, "batch_size=None not allowed for auto_distributed_partitioning.")
            require("sampler" not in kwargs, "With a sampler of your own, turn auto_distributed_partitioning off.")
            kwargs["sampler"] = _ProcessShare(len(dataset), size or 1, options, bool(shuffle), drop_last)
            shuffle = False
        if is_iterable and mode == DataLoaderMode.AsyncRebatched and size:
            # Each worker ends with an incomplete batch of its own, and these are joined.
            self._rebatch_size, size, drop_last = size, rebatched_worker_size or size, False
        elif not is_iterable and size and not drop_last and len(dataset) % size:
            logger.warning(
                "The number of elements in the dataset (%d) is not divisible by the number of elements processed per "
                "step (%d) and drop_last=False. The last batch will be smaller, and a compiled model will refuse it.",
                len(dataset),
                size,
            )
        super().__init__(dataset, size, shuffle, drop_last=drop_last and size is not None, **kwargs)

    @property
    def combinedBatchSize(self) -> int | None:
        return self._combined_batch_size

    @property
    def options(self) -> Options:
        return self._options

    def terminate(self) -> None:
        """Lets persistent workers end."""
        self._iterator = None

    def __iter__(self) -> Any:
        batches = super().__iter__()
        return _rebatched(batches, self._rebatch_size, self._drop_last) if self._rebatch_size else batches

    def __len__(self) -> int:
        if self._rebatch_size:
            return _batch_count(len(self.dataset), self._rebatch_size, self._drop_last)  # type: ignore[arg-type]
        return super().__len__()


class AsynchronousDataAccessor:
    """Iterates over a data set or a loader. Its settings tune a prefetching process, and change no batch."""

    def __init__(
        self,
        dataset: Any,
        buffer_size: int = 3,
        miss_sleep_time_in_ms: float = 0.1,
        load_indefinitely: bool = True,
        early_preload: bool = True,
        sharing_strategy: SharingStrategy = SharingStrategy.ForkServer,
        rebatched_size: int | None = None,
    ) -> None:
        self._dataset = dataset
        self._rebatched_size = rebatched_size
        self._batches: Iterator[Any] | None = None

    def terminate(self) -> None:
        self._batches = None

    def __len__(self) -> int:
        return len(self._dataset)

    def __iter__(self) -> Iterator[Any]:
        dataset = self._dataset
        if isinstance(dataset, torch.utils.data.IterableDataset) or hasattr(dataset, "__iter__"):
            batches = iter(dataset)
        else:
            batches = (dataset[index] for index in range(len(dataset)))
        self._batches = _rebatched(batches, self._rebatched_size, drop_last=False) if self._rebatched_size else batches
        return self._batches

    def __next__(self) -> Any:
        return next(self._batches or iter(self))


def _batch_count(elements: int, size: int, drop_last: bool) -> int:
    return elements // size if drop_last else -(-elements // size)


class _CombinedBatchSampler:
    """Joins the micro-batches of a user's sampler."""

    def __init__(self, sampler: Iterable[list[int]], count: int, drop_last: bool) -> None:
        self._sampler, self._count, self._drop_last = sampler, count, drop_last

    def __iter__(self) -> Iterator[list[int]]:
        micro_batches = iter(self._sampler)
        while group := list(itertools.islice(micro_batches, self._count)):
            if len(group) == self._count or not self._drop_last:
                yield [index for micro_batch in group for index in micro_batch]

    def __len__(self) -> int:
        if not isinstance(self._sampler, Sized):
            raise TypeError("The batch sampler has no length.")
        return _batch_count(len(self._sampler), self._count, self._drop_last)


class _ProcessShare(torch.utils.data.Sampler[int]):
    """This process's indices. All processes shuffle alike, and get the same number of whole batches."""

    def __init__(self, elements: int, batch_size: int, options: Options, shuffle: bool, drop_last: bool) -> None:
        require(
            not shuffle or options.exists("random_seed"),
            "When using auto_distributed_partitioning you must set poptorch.Options.randomSeed() "
            "to ensure that tensors are in the same order in all processes.",
        )
        process, processes = options.Distributed.processId, options.Distributed.numProcesses
        share = elements // (batch_size * processes) * batch_size
        leftovers = torch.arange(share * processes, share * processes if drop_last else elements)
        own = torch.arange(process * share, (process + 1) * share)
        self._positions = torch.cat([own, leftovers.tensor_split(processes)[process]])
        self._elements = elements
        self._generator = torch.Generator().manual_seed(options.random_seed) if shuffle else None

    def __len__(self) -> int:
        return len(self._positions)

    def __iter__(self) -> Iterator[int]:
        if self._generator is None:
            return iter(self._positions.tolist())
        return iter(torch.randperm(self._elements, generator=self._generator)[self._positions].tolist())


def _rebatched(batches: Iterable[Any], size: int, drop_last: bool) -> Iterator[Any]:
    pending, count = [], 0
    for batch in batches:
        pending.append(batch)
        count += len(next(leaf for leaf in tree_leaves(batch, _is_column) if _is_column(leaf)))
        while count >= size:
            whole = _concatenate(pending)
            yield _rows(whole, slice(size))
            pending, count = [_rows(whole, slice(size, None))], count - size
    if count and not drop_last:
        yield _concatenate(pending)


def _is_column(value: Any) -> bool:
    """Collation stacks numbers into a tensor, but leaves strings in a sequence."""
    is_strings = isinstance(value, list | tuple) and all(isinstance(item, str) for item in value)
    return is_strings or isinstance(value, torch.Tensor)


def _concatenate(batches: list[Any]) -> Any:
    def join(*columns: Any) -> Any:
        return torch.cat(columns) if isinstance(columns[0], torch.Tensor) else list(itertools.chain(*columns))

    return tree_map(join, *batches, is_leaf=_is_column)


def _rows(batch: Any, rows: slice) -> Any:
    return tree_map(lambda column: column[rows], batch, is_leaf=_is_column)
