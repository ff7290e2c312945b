import dataclasses
import datetime
import errno
import io
import itertools
import random
import time
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import loader as support
from support import released
from support.loader import Clean, CleanStream, Faulty, assert_same, ids, seed_all
from torch.utils import data

from robustload import DataLoader, LoadError

FIXTURES = Path(__file__).parents[1] / "fixtures"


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


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
def test_out_of_order_delivery_resumes_with_each_sample_once():
    def make():
        return DataLoader(Clean(60), 4, shuffle=True, num_workers=2, in_order=False)

    loader, resumed = make(), make()
    consumed = ids(itertools.islice(loader, 6))
    resumed.load_state_dict(loader.state_dict())
    assert sorted(consumed + ids(resumed)) == list(range(60))


@pytest.mark.slow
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
        ({"drop_last": True}, "drop_last False"),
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
    saved = torch.load(FIXTURES / "state-format-1.pt", weights_only=True)
    loader = DataLoader(Clean(24), 4, shuffle=True, num_workers=2)
    loader.load_state_dict(saved["state"])
    assert_same(list(loader), saved["remaining batches"])


@pytest.mark.slow
@pytest.mark.parametrize("setup", released.SETUPS)
@pytest.mark.parametrize("format", [1, 2])
def test_states_that_a_release_saved_mid_epoch_give_its_batches(setup, format, monkeypatch):
    if "two ranks" in setup:
        monkeypatch.setenv("WORLD_SIZE", "2")
        monkeypatch.setenv("RANK", "0")
    saved = torch.load(FIXTURES / f"states-format-{format}.pt", weights_only=True)[setup]
    loader = DataLoader(batch_size=4, **released.SETUPS[setup]())
    loader.load_state_dict(saved["state"])
    assert_same(list(released.steps(loader)), saved["rest"])


class BrieflyAway(Clean):
    """Sample 6 is bad, and sample 0 fails a read that begins before `back_at`."""

    back_at = 0.0

    def __getitem__(self, index):
        if index == 0 and (left := self.back_at - time.monotonic()) > 0:
            time.sleep(left)
            raise OSError(errno.EIO, "away")
        return None if index == 6 else super().__getitem__(index)


@pytest.mark.slow
def test_a_passing_fault_in_the_substitute_changes_no_batch_of_a_resume():
    loader, resumed = (DataLoader(BrieflyAway(12), on_error="replace") for _ in range(2))
    list(itertools.islice(unbroken := iter(loader), 6))
    resumed.load_state_dict(loader.state_dict())
    rest = list(unbroken)
    resumed.dataset.back_at = time.monotonic() + 1
    assert_same(list(resumed), rest)


class WithoutReplacement(data.Sampler):
    """Each draw depends on all the earlier ones."""

    def __iter__(self):
        left = list(range(200))
        while left:
            yield left.pop(torch.randint(len(left), ()).item())


class WithReplacement(data.Sampler):
    def __iter__(self):
        return (torch.randint(200, ()).item() for _ in range(200))


@pytest.mark.parametrize(
    ("sampler", "stop", "refused"),
    [(WithoutReplacement, 30, False), (WithoutReplacement, 90, True), (WithReplacement, 90, False)],
)
def test_a_sampler_that_draws_between_the_loops_draws_is_exact_or_refused(sampler, stop, refused):
    loader, resumed = (DataLoader(Clean(200), 2, sampler=sampler()) for _ in range(2))
    unbroken = released.steps(loader)
    list(itertools.islice(unbroken, stop))
    state, rest = loader.state_dict(), list(unbroken)
    resumed.load_state_dict(through_a_file(state))
    with pytest.raises(ValueError, match="other indices") if refused else nullcontext():
        assert_same(list(released.steps(resumed)), rest)


@pytest.mark.slow
def test_out_of_order_delivery_resumes_though_one_batch_is_far_behind(tmp_path):
    def make():
        dataset = Faulty(120, "hang", (4,), times=1, folder=tmp_path)
        return DataLoader(dataset, 2, num_workers=2, in_order=False)

    loader, resumed = make(), make()
    consumed = ids(itertools.islice(loader, 30))
    resumed.load_state_dict(loader.state_dict())
    assert sorted(consumed + ids(resumed)) == list(range(120))


@dataclasses.dataclass(slots=True)
class Slotted:
    value: object


HOLDERS = {
    "an attribute": lambda rng: (Slotted(rng), lambda held: held.value),
    "containers": lambda rng: ({"train": [(rng,)]}, lambda held: held["train"][0][0]),
    "a closure": lambda rng: (lambda: rng, lambda held: held()),
    "a partial": lambda rng: (partial(max, rng, rng, key=id), lambda held: held()),
    "a bound method": lambda rng: (rng.random, lambda held: held.__self__),
}


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("workers", [0, 1])
def test_a_generator_is_found_under_any_name(holder, workers):
    class Augmenting(Clean):
        def __init__(self):
            super().__init__(16)
            self.tfms, self.find = HOLDERS[holder](random.Random(0))

        def __getitem__(self, index):
            return self.find(self.tfms).random()

    loader, resumed = (DataLoader(Augmenting(), 4, num_workers=workers) for _ in range(2))
    batches = iter(loader)
    next(batches)
    resumed.load_state_dict(loader.state_dict())
    assert_same(list(resumed), list(batches))


@pytest.mark.parametrize(
    "make",
    [
        lambda i: Path(str(i)),
        Slotted,
        lambda i: (torch.full((4,), i, dtype=torch.bfloat16), 0),
        lambda i: np.eye(1, 4096, 5 * i + 1, np.uint8),
        lambda i: datetime.date.fromordinal(i + 1),
        lambda i: {i},
    ],
)
def test_a_stream_of_any_type_resumes_if_it_replays_the_same_and_else_is_refused(make):
    class Stream(data.IterableDataset):
        def __init__(self, first):
            self.first = first

        def __iter__(self):
            return map(make, range(self.first, self.first + 12))

    loader, same, other = (DataLoader(Stream(first), 4, collate_fn=list) for first in (0, 0, 20))
    next(iter(loader))
    for resumed in (same, other):
        resumed.load_state_dict(loader.state_dict())
    assert len(list(same)) == 2
    with pytest.raises(LoadError, match="cannot be resumed"):
        list(other)


def places(node):
    """Each container and key in a state, with only the ends of long lists."""
    keys = node if isinstance(node, dict) else {0, len(node) - 1} if node else ()
    for key in list(keys):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places(node[key])


@pytest.mark.slow
@pytest.mark.parametrize("damage", ["lost", "changed"])
def test_a_state_with_any_value_lost_or_changed_is_refused(damage):
    loader = DataLoader(Clean(40), 4, shuffle=True, num_workers=2)
    list(itertools.islice(loader, 3))
    state, tried = loader.state_dict(), 0
    for node, key in places(state):
        if (key, damage) in (("checksum", "lost"), ("sampler_iterator", "changed")):
            continue  # the first release wrote no checksum, and a sampler's state may be anything
        whole = node.copy()
        if damage == "lost":
            del node[key]
        else:
            node[key] = node[key] + 1 if type(node[key]) is int else "other"
        with pytest.raises(ValueError, match=r"damaged|no state|upgrade"):
            loader.load_state_dict(state)
        node.clear()
        (node.update if isinstance(node, dict) else node.extend)(whole)
        tried += 1
    assert tried > 80


@pytest.mark.slow
def test_a_replacement_worker_gets_the_dataset_that_the_dead_one_had(tmp_path):
    class Transformed(Faulty):
        def __getitem__(self, index):
            return self.transform.value, super().__getitem__(index)[1]

    dataset = Transformed(40, "kill", (21,), times=1, folder=tmp_path)
    dataset.file, dataset.transform = tmp_path / "unused.png", Slotted("train")
    batches = iter(DataLoader(dataset, 2, num_workers=2))
    str(dataset.file)  # A path then keeps its text, which is no change.
    dataset.transform.value = "validate"
    batches = list(batches)
    assert ids(batches) == list(range(40))
    assert {value for values, _ in batches for value in values} == {"train"}


@pytest.mark.parametrize("counts_itself", [False, True])
def test_a_sampler_whose_state_holds_only_its_epoch_resumes_at_its_place(counts_itself):
    class Seeded(data.Sampler):
        passes = 3

        def __iter__(self):
            self.passes += counts_itself
            yield from np.random.default_rng(self.passes).permutation(40).tolist()

        def state_dict(self):
            return {"passes": self.passes}

        def load_state_dict(self, state):
            self.passes = state["passes"]

    first, second, third = (DataLoader(Clean(40), 4, sampler=Seeded()) for _ in range(3))
    consumed = ids(itertools.islice(first, 3))
    second.load_state_dict(first.state_dict())
    consumed += ids(itertools.islice(second, 2))
    third.load_state_dict(second.state_dict())
    assert sorted(consumed + ids(third)) == list(range(40))


@pytest.mark.slow
def test_arrays_of_indices_are_still_arrays_after_a_resume():
    class Buckets:
        batch_size = np.int64(2)

        def __iter__(self):
            return iter(np.arange(12).reshape(6, 2))

    class Typed(Clean):
        def __getitem__(self, index):
            return type(index).__name__

    loader, resumed = (DataLoader(Typed(12), batch_sampler=Buckets(), num_workers=1) for _ in "ab")
    next(iter(loader))
    resumed.load_state_dict(through_a_file(loader.state_dict()))
    assert list(resumed) == [["int64"] * 2] * 5


@pytest.mark.slow
def test_generators_of_a_class_and_of_a_hundred_joined_datasets_come_back():
    class Part(Clean):
        shared = random.Random(0)

        def __init__(self):
            super().__init__(2)
            self.own = random.Random(1)

        def __getitem__(self, index):
            return self.shared.random(), self.own.random()

    loader, resumed = (
        DataLoader(data.ConcatDataset([Part() for _ in range(100)]), 3, num_workers=1) for _ in "ab"
    )
    batches = iter(loader)
    list(itertools.islice(batches, 61))
    resumed.load_state_dict(loader.state_dict())
    assert_same(list(resumed), list(batches))


@pytest.mark.parametrize(("workers", "stop"), [(0, 2), (1, 2), (0, None)])
def test_a_generator_that_is_made_on_first_use_comes_back(workers, stop):
    class Late(Clean):
        rng = None

        def __getitem__(self, index):
            self.rng = self.rng or random.Random(0)
            return self.rng.random()

    loader, resumed = (DataLoader(Late(16), 4, num_workers=workers) for _ in range(2))
    batches = iter(loader)
    list(itertools.islice(batches, stop))
    resumed.load_state_dict(loader.state_dict())
    assert_same(list(resumed), list(batches if stop else loader))
