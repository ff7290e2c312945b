"""The warnings for a repeated stream and for a sampler whose epoch is never set."""

from itertools import islice

import pytest
import torch
from torch.utils.data import BatchSampler, DistributedSampler, IterableDataset, get_worker_info

import robustload
from robustload import DataLoader


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples(get_worker_info().id))


@pytest.mark.slow
@pytest.mark.parametrize(("length", "batch_size"), [(100, 8), (100, None), (3, 8), (2, 1)])
def test_a_stream_that_every_worker_repeats_gets_one_warning(length, batch_size, caplog):
    loader = DataLoader(Stream(lambda _: torch.arange(length)), batch_size, num_workers=2)
    for _ in range(2):
        list(loader)
    (message,) = caplog.messages
    assert "all 2 workers read the same samples from Stream" in message
    assert "get_worker_info()" in message


@pytest.mark.parametrize(
    "samples",
    [
        pytest.param(lambda worker: islice(range(100), worker, None, 2), id="a share each"),
        pytest.param(lambda worker: range(0 if worker else 100), id="one worker reads"),
        pytest.param(lambda _: torch.zeros(100), id="all samples alike"),
        pytest.param(lambda _: torch.randint(2, (100,)), id="random bits"),
        pytest.param(lambda worker: [0, 1, *range(2 + worker, 100, 2)], id="the same header"),
    ],
)
def test_workers_that_repeat_nothing_get_no_warning(samples, caplog):
    list(DataLoader(Stream(samples), 2, num_workers=2, generator=torch.Generator()))
    assert caplog.messages == []


def sampler_for(data, **options):
    return DistributedSampler(data, num_replicas=2, rank=0, **options)


@pytest.mark.parametrize("form", ["sampler", "batch sampler", "persistent", "install"])
def test_a_sampler_whose_epoch_is_never_set_gets_one_warning(form, caplog):
    sampler = sampler_for(data := range(20))
    options = {
        "batch sampler": {"batch_sampler": BatchSampler(sampler, 1, drop_last=False)},
        "persistent": {"sampler": sampler, "num_workers": 1, "persistent_workers": True},
    }.get(form, {"sampler": sampler})
    with robustload.install():
        loader = (torch.utils.data.DataLoader if form == "install" else DataLoader)(data, **options)
        orders = [[int(batch) for batch in loader]]
        assert caplog.messages == []
        orders += [[int(batch) for batch in loader] for _ in range(2)]
    assert orders == [list(sampler_for(data))] * 3
    (message,) = caplog.messages
    assert "sampler.set_epoch(epoch)" in message


def twice_in_each_epoch(loader):
    for epoch in range(2):
        loader.sampler.set_epoch(epoch)
        list(loader), list(loader)


def statistics_first(loader):
    list(loader)
    twice_in_each_epoch(loader)


def a_look_first(loader):
    next(iter(loader))
    list(loader)


def new_seeds(loader):
    for loader.sampler.seed in range(3):
        list(loader)


def unshuffled(loader):
    loader.sampler.shuffle = False
    list(loader), list(loader)


@pytest.mark.parametrize(
    "program", [twice_in_each_epoch, statistics_first, a_look_first, new_seeds, unshuffled]
)
def test_a_sampler_that_is_used_rightly_gets_no_warning(program, caplog):
    program(DataLoader(range(20), sampler=sampler_for(range(20))))
    assert caplog.messages == []
