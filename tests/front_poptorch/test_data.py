"""DataLoader."""

import pytest
import torch

import poptorch
from poptorch import DataLoaderMode


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        return ({"value": number, "name": str(number)} for number in range(worker.id, 10, worker.num_workers))


@pytest.mark.parametrize("mode", DataLoaderMode)
def test_batches_are_what_one_call_consumes(mode):
    options = poptorch.Options().deviceIterations(2).replicationFactor(2)
    options.Training.gradientAccumulation(3)
    loader = poptorch.DataLoader(options, range(50), batch_size=2, mode=mode)
    assert loader.combinedBatchSize == 24
    assert len(loader) == 2
    assert [batch.tolist() for batch in loader] == [list(range(24)), list(range(24, 48))]


def test_incomplete_batch_is_kept_with_a_warning(capfd):
    loader = poptorch.DataLoader(poptorch.Options(), range(5), batch_size=2, drop_last=False)
    assert [len(batch) for batch in poptorch.AsynchronousDataAccessor(loader)] == [2, 2, 1]
    assert "not divisible" in capfd.readouterr().err


def test_rebatching_joins_the_workers_leftovers():
    loader = poptorch.DataLoader(poptorch.Options(), Stream(), 3, num_workers=2, mode=DataLoaderMode.AsyncRebatched)
    batches = list(loader)
    loader.terminate()
    assert [len(batch["value"]) for batch in batches] == [3, 3, 3]
    assert all(list(map(int, batch["name"])) == batch["value"].tolist() for batch in batches)


def test_batch_sampler_gives_micro_batches():
    loader = poptorch.DataLoader(
        poptorch.Options().deviceIterations(2), range(9), batch_sampler=[[8, 1], [2, 3], [4, 5]]
    )
    assert [batch.tolist() for batch in loader] == [[8, 1, 2, 3]]


@pytest.mark.parametrize(("drop_last", "count"), [(True, 18), (False, 23)])
def test_processes_share_each_shuffled_epoch(drop_last, count):
    loaders = []
    for process in range(3):
        options = poptorch.Options().randomSeed(1)
        options.Distributed.configureProcessId(process, 3)
        loaders.append(poptorch.DataLoader(options, range(23), 2, shuffle=True, drop_last=drop_last))
    epochs = [torch.cat([batch for loader in loaders for batch in loader]).tolist() for _ in range(2)]
    assert [(len(epoch), len(set(epoch))) for epoch in epochs] == [(count, count)] * 2
    assert epochs[0] != epochs[1]
