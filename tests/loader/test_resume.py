import io
import itertools
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import loader as support
from support.loader import Clean, CleanStream, Faulty, assert_same, ids, seed_all
from torch.utils import data

from robustload import DataLoader


class Counting(data.Sampler):
    """Shuffles in a way that only its own state can bring back."""

    def __init__(self, length):
        self.length, self.passes, self.position = length, 0, 0

    def __iter__(self):
        order = np.random.default_rng(self.passes).permutation(self.length)
        while self.position < self.length:
            self.position += 1
            yield order[self.position - 1]
        self.passes, self.position = self.passes + 1, 0

    def state_dict(self):
        return {"passes": self.passes, "position": self.position}

    def load_state_dict(self, state):
        vars(self).update(state)


class Lazy(data.Sampler):
    """Draws from the global generator as it goes, between the training loop's draws."""

    def __iter__(self):
        return (torch.randint(14, ()).item() for _ in range(14))


class Remembering(Clean):
    calls = 0

    def __getitem__(self, index):
        self.calls += 1
        return super().__getitem__(index)[0] + self.calls, index

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


class Unreadable(Clean):
    def __getitem__(self, index):
        return None if index in (3, 8) else super().__getitem__(index)


class Shuffling(data.Sampler):
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __iter__(self):
        return iter(self.rng.permutation(14).tolist())


SETUPS = {
    "sampler's generator": lambda: {"dataset": Clean(14), "sampler": Shuffling()},
    "shuffled": lambda: {"dataset": Clean(14), "shuffle": True},
    "generator": lambda: {
        "dataset": Clean(14),
        "shuffle": True,
        "generator": torch.Generator().manual_seed(torch.randint(99, ()).item()),
    },
    "own sampler state": lambda: {"dataset": Clean(14), "sampler": Counting(14)},
    "lazy sampler": lambda: {"dataset": Clean(14), "sampler": Lazy()},
    "own dataset state": lambda: {"dataset": Remembering(14)},
    "stream": lambda: {"dataset": CleanStream(14)},
    "substitutes": lambda: {"dataset": Unreadable(14), "shuffle": True},
}


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@settings(max_examples=50)
@given(
    setup=st.sampled_from(sorted(SETUPS)),
    how=st.sampled_from(
        [{}, {"isolate": True}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]
    ),
    stop=st.integers(0, 11),
)
def test_a_resumed_run_gives_the_batches_of_an_unbroken_one(setup, how, stop):
    def steps(loader):
        """Three epochs; `None` marks the end of each."""
        for _ in range(3):
            for batch in loader:
                # In the main process a stream is replayed without the loop's own draws.
                yield batch, support.noise() if setup != "stream" or "num_workers" in how else 0
            yield None

    seed_all(1)
    loader = DataLoader(batch_size=4, **SETUPS[setup](), **how)
    unbroken = steps(loader)
    list(itertools.islice(unbroken, stop))
    state = through_a_file(loader.state_dict())
    expected = list(itertools.islice(unbroken, 7))

    seed_all(2)
    resumed = DataLoader(batch_size=4, **SETUPS[setup](), **how)
    resumed.load_state_dict(state)
    assert_same(list(itertools.islice(steps(resumed), len(expected))), expected)


@pytest.mark.parametrize("workers", [0, 2])
def test_resuming_loads_nothing_that_was_consumed(workers, tmp_path):
    loader = DataLoader(Clean(40), 4, shuffle=True, num_workers=workers)
    consumed = ids(itertools.islice(loader, 6))
    dataset = Faulty(40, "segv", tuple(consumed), times=0, folder=tmp_path)
    resumed = DataLoader(dataset, 4, shuffle=True, num_workers=workers)
    resumed.load_state_dict(loader.state_dict())
    iter(resumed)  # as frameworks do before the iterator that they use
    assert sorted(consumed + ids(resumed)) == list(range(40))
    assert list(tmp_path.iterdir()) == []


def test_out_of_order_delivery_resumes_with_each_sample_once():
    def make():
        return DataLoader(Clean(60), 4, shuffle=True, num_workers=2, in_order=False)

    loader, resumed = make(), make()
    consumed = ids(itertools.islice(loader, 6))
    resumed.load_state_dict(loader.state_dict())
    assert sorted(consumed + ids(resumed)) == list(range(60))


@pytest.mark.parametrize("workers", [0, 2])
def test_rank_zeros_state_resumes_another_rank_on_its_own_shard(workers):
    def make(rank, epoch):
        sampler = data.DistributedSampler(range(48), num_replicas=2, rank=rank)
        sampler.set_epoch(epoch)
        return DataLoader(Clean(48), 4, sampler=sampler, num_workers=workers)

    first, other = make(0, epoch=3), make(1, epoch=0)
    list(itertools.islice(first, 2))
    other.load_state_dict(first.state_dict())
    assert ids(other) == ids(make(1, epoch=3))[8:]


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"dataset": Clean(21)}, "dataset length 20"),
        ({"batch_size": 5}, "batch_size 4"),
        ({"num_workers": 1}, "num_workers 0"),
    ],
)
def test_a_state_from_another_loader_is_refused_by_name(change, name):
    arguments = {"dataset": Clean(20), "batch_size": 4}
    loader = DataLoader(**arguments)
    next(iter(loader))
    with pytest.raises(ValueError, match=name):
        DataLoader(**arguments | change).load_state_dict(loader.state_dict())


@pytest.mark.parametrize(
    ("state", "why"), [({}, "no state"), ({"format": 99}, "upgrade"), ({"format": 1}, "damaged")]
)
def test_what_is_no_usable_state_is_refused(state, why):
    with pytest.raises(ValueError, match=why):
        DataLoader(Clean(4)).load_state_dict(state)


def test_a_sampler_that_cannot_be_brought_back_is_refused():
    class Rotating(data.Sampler):
        turns = 0

        def __iter__(self):
            self.turns += 1
            return iter(np.roll(range(20), self.turns).tolist())

    loader, resumed = (DataLoader(Clean(20), 4, sampler=Rotating()) for _ in range(2))
    list(loader)
    next(iter(loader))
    resumed.load_state_dict(loader.state_dict())
    with pytest.raises(ValueError, match="other indices"):
        iter(resumed)


def test_a_state_of_format_1_still_resumes():
    saved = torch.load(Path(__file__).parents[1] / "fixtures/state-format-1.pt", weights_only=True)
    loader = DataLoader(Clean(24), 4, shuffle=True, num_workers=2)
    loader.load_state_dict(saved["state"])
    assert_same(list(loader), saved["remaining batches"])
