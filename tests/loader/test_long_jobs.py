"""Uneven streams, resuming on another number of workers or ranks, and slow batches."""

import itertools
import os
import time

import numpy as np
import pytest
import torch
from support import loader as support
from support.loader import Clean, assert_same, ids, seed_all
from support.ranks import on_ranks
from torch.utils import data

import robustload
from robustload import DataLoader
from robustload._epoch import ranks
from robustload._faults.quarantine import Entry, Quarantine

pytestmark = pytest.mark.slow


class Share(data.IterableDataset):
    def __init__(self, length):
        self.length = length

    def __iter__(self):
        return iter(range(self.length))


@pytest.mark.needs("fork")
def test_uneven_streams_take_equal_steps_in_every_epoch():
    def steps(rank):
        seen = {}
        for how, workers in itertools.product((True, "pad"), (0, 1)):
            options = {"num_workers": workers, "persistent_workers": bool(workers)}
            loader = DataLoader(Share(40 + 24 * rank), 8, equal_steps=how, **options)
            for _ in range(2):
                marks = [all(loader.last_batch.repeats) for _ in loader]
                seen.setdefault(how, set()).add((len(marks), sum(marks)))
        return seen

    assert on_ranks(2, steps) == [
        {True: {(5, 0)}, "pad": {(8, 3)}},
        {True: {(5, 0)}, "pad": {(8, 0)}},
    ]


@pytest.mark.needs("fork")
def test_the_ranks_wait_for_each_other_as_long_as_the_programs_collectives_do():
    def seconds(rank):
        return ranks.group()._get_backend(torch.device("cpu")).options._timeout.total_seconds()

    assert on_ranks(2, seconds) == [60, 60]


class Noisy(Clean):
    def __init__(self, length):
        super().__init__(length)
        self.rng = np.random.default_rng(0)

    def __getitem__(self, index):
        return torch.tensor([torch.rand(()), self.rng.random()]), index


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize(("before", "after"), [(2, 1), (1, 3), (0, 2), (2, 0)])
@pytest.mark.parametrize("in_order", [True, False])
def test_a_resume_under_other_workers_gives_each_sample_once_and_new_draws(
    before, after, in_order, caplog
):
    first, second = (
        DataLoader(Noisy(200), 10, True, num_workers=n, in_order=in_order) for n in (before, after)
    )
    seen = list(itertools.islice(first, 7))
    second.load_state_dict(first.state_dict())
    rest = list(second)
    assert sorted(ids(seen + rest)) == list(range(200))
    assert not set(seen[0][0].flatten().tolist()) & set(
        torch.cat([x for x, _ in rest]).flatten().tolist()
    )
    assert "augmentations may differ" in caplog.text
    assert sorted(ids(second)) == list(range(200))


def on_sampler_ranks(count, size, state=None, steps=None, **options):
    """The indices of each rank, and rank 0's state after them."""
    got, states = [], []
    for rank in range(count):
        sampler = data.DistributedSampler(range(101), count, rank, **{"seed": 1} | options)
        loader = DataLoader(range(101), size, sampler=sampler)
        loader.load_state_dict(state) if state else sampler.set_epoch(3)
        got.append([n for batch in itertools.islice(loader, steps) for n in batch.tolist()])
        states.append(loader.state_dict())
    return got, states[0]


@pytest.mark.parametrize("shuffle", [True, False])
def test_an_epoch_goes_on_through_two_changes_of_the_ranks(shuffle):
    first, state = on_sampler_ranks(2, 4, steps=3, shuffle=shuffle)
    second, state = on_sampler_ranks(3, 2, state, steps=5, shuffle=shuffle)
    third, state = on_sampler_ranks(3, 2, state, steps=2, shuffle=shuffle)
    last, _ = on_sampler_ranks(4, 3, state, shuffle=shuffle)
    delivered = [index for rank in first + second + third + last for index in rank]
    assert (set(delivered), len(delivered)) == (set(range(101)), 102)  # one is padding
    assert len(set(map(len, last))) == 1


def test_other_ranks_are_refused_where_the_order_is_not_the_same():
    _, state = on_sampler_ranks(2, 4, steps=3)
    with pytest.raises(ValueError, match="same seed"):
        on_sampler_ranks(3, 4, state, seed=2)
    with pytest.raises(ValueError, match="number of ranks"):
        DataLoader(range(101), 4, shuffle=True).load_state_dict(state)


def test_rank_zeros_state_never_repeats_another_ranks_first_draws(caplog):
    def make(rank):
        seed_all(rank)
        return DataLoader(
            Noisy(16), 2, sampler=data.DistributedSampler(range(16), 2, rank), num_workers=1
        )

    unbroken, first = list(make(1)), make(0)
    list(itertools.islice(first, 2))
    (resumed := make(1)).load_state_dict(first.state_dict())
    rest = list(resumed)
    assert ids(rest) == ids(unbroken[2:])
    assert not torch.isin(rest[0][0], unbroken[0][0]).any()
    assert "rank 1 resumes from rank 0's state" in caplog.text


def test_an_installed_loader_resumes_exactly():
    with robustload.install():
        first, second = (data.DataLoader(Clean(40), 4, True, num_workers=1) for _ in range(2))
        next(batches := iter(first))
        second.load_state_dict(first.state_dict())
        assert_same(list(batches), list(second))
    assert not hasattr(first, "state_dict")


class Waits(Clean):
    """Sample 8 waits until the other worker has gone past the batches that torch hands out."""

    def __init__(self, flag):
        super().__init__(80)
        self.flag = flag

    def __getitem__(self, index):
        if self.flag and index == 23:
            self.flag.touch()
        while self.flag and index == 8 and not self.flag.exists():
            time.sleep(0.01)
        return super().__getitem__(index)


def test_one_slow_batch_does_not_idle_the_other_worker_and_changes_no_batch(tmp_path):
    def epochs(kind, flag):
        seed_all(0)
        loader = kind(Waits(flag), 2, num_workers=2)
        return list(itertools.islice(loader, 5)), list(loader)

    assert_same(epochs(DataLoader, tmp_path / "flag"), epochs(data.DataLoader, None))


def test_a_new_batch_size_takes_effect_where_it_does_under_torch(tmp_path):
    def epoch(kind, flag):
        seed_all(0)
        loader = kind(Waits(flag), 2, num_workers=2)
        for number, batch in enumerate(loader):
            loader.batch_sampler.batch_size = 2 if number < 4 else 5
            yield batch

    assert_same(list(epoch(DataLoader, tmp_path / "flag")), list(epoch(data.DataLoader, None)))


class Counts(Clean):
    """Counts its worker's samples out of the loader's sight, as a library's own generator does."""

    def __getitem__(self, index):
        time.sleep(0.3 * (index == 8))
        os.environ["LOADED"] = str(int(os.environ.get("LOADED", 0)) + 1)
        return int(os.environ["LOADED"])


def test_persistent_workers_load_no_more_of_an_abandoned_epoch_than_torchs():
    def epochs(kind):
        loader = kind(Counts(80), 2, num_workers=2, persistent_workers=True)
        return [list(itertools.islice(loader, 5)) for _ in range(2)]

    assert_same(epochs(DataLoader), epochs(data.DataLoader))


def test_stats_are_flat_numbers():
    loader = DataLoader(support.Faulty(40, "exception", (5,)), 4, True, num_workers=1)
    list(loader)
    numbers = loader.stats.as_dict()
    assert {type(number) for number in numbers.values()} <= {int, float}
    assert numbers | {"samples": 40, "replaced": 1, "skipped": 0, "cache_hits": 0} == numbers
    assert numbers["worker_memory"] > 2**20


def test_of_many_entries_only_those_of_the_loaders_files_are_read(tmp_path, monkeypatch):
    paths, quarantine = support.write_files(tmp_path / "data", 8, {}), Quarantine(tmp_path / "q")
    status = paths[5].stat()
    for path in (str(paths[5]), *(f"/elsewhere/{number}" for number in range(1100))):
        quarantine.add(Entry(path, status.st_size, status.st_mtime_ns, "crash", "", "died", True))
    read, real = [], support.json.loads
    monkeypatch.setattr(support.json, "loads", lambda text: read.append(text) or real(text))
    assert 5 not in ids(DataLoader(support.NamedFiles(paths), 4, quarantine_dir=tmp_path / "q"))
    assert len(read) == 1
