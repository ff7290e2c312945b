import itertools
import os
import random

import pytest
import torch
from support import loader as support
from support.loader import FaultyStream, Mapped, ids
from torch.utils.data import IterableDataset

from robustload import DataLoader, LoadError
from robustload._loader.dataloader import options_of

WORKERS = pytest.mark.parametrize("workers", [0, 2])


class Checkpointed(FaultyStream):
    """Counts its reads, and can go on from its own state."""

    start = position = 0

    def __iter__(self):
        self.position, self.start = self.start, 0
        for index in support.shard(self.length)[self.position :]:
            with open(self.trouble.folder / "reads", "ab") as reads:
                reads.write(b".")
            sample = self.trouble.sample(index)
            self.position += 1
            yield sample

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.start = self.position = state["position"]


@WORKERS
def test_a_generator_that_keeps_failing_raises_and_never_ends_quietly(workers):
    batches = iter(DataLoader(FaultyStream(40, "exception", (21,)), 4, num_workers=workers))
    with pytest.raises(ValueError, match=r"(?s)bad sample.*yield None"):
        list(batches)
    with pytest.raises((ValueError, LoadError)):
        list(batches)


@pytest.mark.slow
@WORKERS
@pytest.mark.parametrize(
    ("kind", "fault"),
    [(Mapped, "exception"), (Mapped, "eio"), (FaultyStream, "none"), (FaultyStream, "shape")],
)
def test_a_stream_that_can_go_on_loses_only_its_bad_samples(kind, fault, workers):
    loader = DataLoader(kind(40, fault, (0, 13, 22)), 4, num_workers=workers)
    batches = list(loader)
    assert sorted(ids(batches)) == [index for index in range(40) if index not in (0, 13, 22)]
    assert {len(batch[1]) for batch in batches[:8]} == {4}
    assert loader.fault_counts == {"skipped": 3}


def test_a_wrapper_round_a_dead_generator_is_not_taken_for_the_end():
    class Wrapped(FaultyStream):
        def __iter__(self):
            return map(tuple, super().__iter__())

    with pytest.raises(ValueError, match="rest of it may be missing"):
        list(DataLoader(Wrapped(40, "exception", (9,)), 4))


@WORKERS
def test_an_exception_that_passes_costs_nothing(workers, tmp_path):
    dataset = FaultyStream(40, "exception", (9, 30), times=1, folder=tmp_path)
    loader = DataLoader(dataset, 4, num_workers=workers)
    assert sorted(ids(loader)) == list(range(40))
    assert loader.fault_counts == {"retried": 2}


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["segv", "eio"])
def test_a_stream_with_its_own_state_is_not_read_again_from_the_start(fault, tmp_path):
    dataset = Checkpointed(100, fault, (90,), times=1, folder=tmp_path)
    assert ids(DataLoader(dataset, 4, num_workers=1)) == list(range(100))
    assert (tmp_path / "reads").stat().st_size == 103


@pytest.mark.parametrize(("fault", "error"), [("segv", LoadError), ("eio", OSError)])
def test_a_stream_that_replays_differently_is_refused(fault, error, tmp_path):
    class Unseeded(FaultyStream):
        def __iter__(self):
            for sample in super().__iter__():
                yield os.urandom(8), sample[1]

    with pytest.raises(error, match="cannot be resumed"):
        list(DataLoader(Unseeded(40, fault, (21,), times=1, folder=tmp_path), 4, num_workers=1))


def test_a_crash_that_recurs_in_a_stream_stops_the_run():
    with pytest.raises(LoadError, match=r"sample 21.*SIGSEGV again"):
        list(DataLoader(FaultyStream(40, "segv", (21,)), 4, num_workers=1))


@pytest.mark.slow
def test_a_timeout_applies_to_a_stream_only_when_it_is_given(tmp_path):
    dataset = FaultyStream(12, "hang", (5,), times=1, folder=tmp_path)
    assert options_of(DataLoader(dataset)).rules(stream=True).timeout is None
    assert options_of(DataLoader(dataset, sample_timeout=120.0)).rules(stream=True).timeout == 120
    loader = DataLoader(dataset, 4, num_workers=1, sample_timeout=1)
    assert ids(loader) == list(range(12))
    assert [(fault.kind, fault.action) for fault in loader.faults] == [("hang", "retried")]


def test_a_stream_may_always_lose_ten_samples_and_then_its_share():
    assert len(ids(DataLoader(FaultyStream(60, "none", tuple(range(0, 20, 2))), 4))) == 50
    with pytest.raises(LoadError, match="max_bad"):
        list(DataLoader(FaultyStream(60, "none", tuple(range(0, 22, 2))), 4))


@pytest.mark.slow
def test_an_endless_stream_of_bad_samples_stops():
    class Endless(IterableDataset):
        def __iter__(self):
            return iter(lambda: None, torch.nan)

    with pytest.raises(LoadError):
        list(DataLoader(Endless(), 4, max_bad=None))


@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize(("kind", "fault"), [(Mapped, "exception"), (FaultyStream, "none")])
def test_among_several_ranks_a_loss_leaves_the_number_of_steps(kind, fault, size, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    loader = DataLoader(kind(32, fault, (3, 8, 9, 10, 11, 31)), size, drop_last=True)
    delivered = ids(loader)
    assert len(delivered) == 32
    assert set(delivered) == set(range(31)) - {3, 8, 9, 10, 11}
    assert {(fault.action, fault.rank) for fault in loader.faults} == {("replaced", 1)}


@pytest.mark.parametrize("fault", ["segv", "eio"])
def test_a_fault_at_the_start_of_a_later_epoch_does_not_load_the_last_ones_end(fault, tmp_path):
    dataset = Checkpointed(12, fault, (1,), times=1, folder=tmp_path)
    (tmp_path / "tries-1").write_text("spent")
    loader = DataLoader(dataset, 4, num_workers=1, persistent_workers=True)
    assert ids(loader) == list(range(12))
    (tmp_path / "tries-1").unlink()
    assert ids(loader) == list(range(12))
    assert loader.fault_counts == {"retried": 1}


def test_a_state_from_after_an_epoch_does_not_make_the_next_one_empty(tmp_path):
    loader, resumed = (DataLoader(Checkpointed(12, "none", folder=tmp_path), 4) for _ in range(2))
    list(loader)
    resumed.load_state_dict(loader.state_dict())
    assert ids(resumed) == list(range(12))


@WORKERS
@pytest.mark.parametrize("state_dict", [lambda self, consumed: {}, lambda self: 1 / 0])
def test_a_state_dict_that_cannot_be_called_is_left_alone(state_dict, workers):
    methods = {"state_dict": state_dict, "load_state_dict": lambda self, state: None}
    dataset = type("Odd", (support.CleanStream,), methods)(12)
    assert sorted(ids(DataLoader(dataset, 4, num_workers=workers))) == list(range(12))


def test_a_state_that_holds_no_position_is_found_out(tmp_path):
    class Forgetful(Checkpointed):
        def __iter__(self):
            return ((0, sample[1]) for sample in super().__iter__())

        def load_state_dict(self, state):
            pass

    with pytest.raises(OSError, match="its first sample"):
        list(DataLoader(Forgetful(12, "eio", (9,), times=1, folder=tmp_path), 4))


def test_an_iterator_that_cannot_be_replayed_goes_on_by_itself():
    loader, delivered = DataLoader(Mapped(40, "exception", (21,)), 4), []
    for batch in loader:
        delivered += batch[1].tolist()
        torch.rand(1)  # as dropout does
    assert delivered == [index for index in range(40) if index != 21]
    assert loader.fault_counts == {"skipped": 1}


@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize("drop_last", [False, True])
def test_a_rank_whose_stream_begins_with_a_bad_batch_takes_every_step(size, drop_last, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    loader = DataLoader(FaultyStream(14, "none", tuple(range(size))), size, drop_last=drop_last)
    clean = DataLoader(FaultyStream(14, "none"), size, drop_last=drop_last)
    assert [len(batch[1]) for batch in loader] == [len(batch[1]) for batch in clean]
    assert loader.fault_counts == {"replaced": size}


@pytest.mark.slow
def test_a_passing_error_in_a_replay_is_retried(tmp_path):
    loader = DataLoader(FaultyStream(20, "eio"), 4, num_workers=1)
    list(itertools.islice(loader, 2))
    resumed = DataLoader(FaultyStream(20, "eio", (3,), times=1, folder=tmp_path), 4, num_workers=1)
    resumed.load_state_dict(loader.state_dict())
    assert ids(resumed) == list(range(8, 20))
    assert [(fault.index, fault.action) for fault in resumed.faults] == [(3, "retried")]


@pytest.mark.slow
@pytest.mark.parametrize("times", [1, None])
def test_crashes_in_a_replay_stop_the_run_only_at_the_same_place(times, tmp_path):
    loader = DataLoader(FaultyStream(20, "segv"), 4, num_workers=1)
    list(itertools.islice(loader, 2))
    stream = FaultyStream(20, "segv", (3, 6), times=times, folder=tmp_path)
    resumed = DataLoader(stream, 4, num_workers=1)
    resumed.load_state_dict(loader.state_dict())
    if times:
        assert ids(resumed) == list(range(8, 20))
        assert resumed.fault_counts == {"retried": 2}
    else:
        with pytest.raises(LoadError, match="same place"):
            list(resumed)


class Sized(FaultyStream):
    def __len__(self):
        return self.length


@pytest.mark.parametrize("kind", [Mapped, Sized])
def test_a_bad_last_sample_is_lost_like_any_other(kind, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    loader = DataLoader(kind(12, "exception", (11,)), 4)
    assert len(ids(loader)) == 12
    assert [(fault.index, fault.action) for fault in loader.faults] == [(11, "replaced")]


@pytest.mark.parametrize("fault", ["exception", "eio"])
@pytest.mark.parametrize("source", ["a list that is shuffled in place", "an iterator"])
def test_a_restart_never_spoils_the_iterator_that_is_in_use(source, fault):
    class Fragile(FaultyStream):
        def __iter__(self):
            if isinstance(self.items, list):
                random.shuffle(self.items)
            return map(self.trouble.sample, self.items)

    dataset = Fragile(200, fault, (77,))
    dataset.items = iter(range(200)) if source == "an iterator" else list(range(200))
    assert sorted(ids(DataLoader(dataset, 4))) == [index for index in range(200) if index != 77]


def test_a_dead_generator_is_noticed_though_the_stream_got_over_an_earlier_fault():
    class Layered(FaultyStream):
        def __iter__(self):
            return map(self.trouble.sample, (1 // (index != 20) * index for index in range(40)))

    with pytest.raises(ZeroDivisionError, match="rest of it may be missing"):
        list(DataLoader(Layered(40, "exception", (3,)), 4))


@pytest.mark.slow
def test_many_missing_files_do_not_have_a_stream_read_over_and_over():
    class Counted(Mapped):
        loads = 0

        def __iter__(self):
            return map(self.load, range(self.length))

        def load(self, index):
            self.loads += 1
            return self.trouble.sample(index)

    dataset = Counted(2000, "enoent", tuple(range(50, 2000, 100)))
    assert len(ids(DataLoader(dataset, 50, retries=1, max_bad=None))) == 1980
    assert dataset.loads < 6 * 2000


def test_after_an_error_in_collate_fn_a_stream_goes_on_with_the_next_batch():
    def collate(samples):
        return [1 // (index != 5) * index for _, index in samples]

    batches = iter(DataLoader(support.CleanStream(12), 4, num_workers=1, collate_fn=collate))
    next(batches)
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert list(batches) == [[8, 9, 10, 11]]


def test_leaving_the_loop_closes_a_stream_as_under_torch():
    class Closing(IterableDataset):
        def __iter__(self):
            try:
                yield from range(9)
            finally:
                closed.append(True)

    closed, loader = [], DataLoader(Closing())
    next(iter(loader))
    assert closed == [True]
