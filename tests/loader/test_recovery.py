"""Recovery changes no good sample, and a new worker gives the data of an undisturbed run."""

import collections
import functools
import os
import random
import time

import numpy as np
import pytest
import torch
from support import loader as support
from support.loader import Faulty, Trouble, ids, records

from robustload import DataLoader, LoadError, RobustDataset

pytestmark = pytest.mark.slow


class Boxes:
    """Turns a box's size into its corner in place, which is right once. A clip hides a third go."""

    def __init__(self, trouble):
        self.boxes, self.trouble = np.tile([10.0, 10, 5, 5], (200, 1)), trouble

    def __len__(self):
        return 200

    def __getitem__(self, index):
        box = self.boxes[index]
        box[2:] = np.minimum(box[2:] + box[:2], 20)
        self.trouble.sample(index)
        return box


def corners(batches):
    return {
        corner for batch in batches for corner in torch.as_tensor(batch)[..., 2].flatten().tolist()
    }


@pytest.mark.parametrize("size", [1, 3, 16])
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(("fault", "times"), [("exception", None), ("exception", 1), ("eio", 1)])
def test_a_dataset_that_edits_in_place_gives_no_wrong_box(fault, times, workers, size, tmp_path):
    dataset = Boxes(Trouble(fault, (0, 30, 31, 32, 199), times, tmp_path))
    loader = DataLoader(dataset, size, num_workers=workers, on_error="replace")
    batches = list(loader)
    assert (corners(batches), sum(map(len, batches))) == ({15}, 200)


def test_so_does_it_through_a_crash_and_under_another_loader():
    assert corners(DataLoader(Boxes(Trouble("segv", (5, 77))), 8, True, num_workers=2)) == {15}
    dataset = RobustDataset(Boxes(Trouble("exception", (5, 77))), on_error="replace")
    assert corners(torch.utils.data.DataLoader(dataset, 1)) == {15}


def test_a_batch_that_was_loaded_in_one_call_is_not_edited_again():
    class InOneCall(Boxes):
        def __getitems__(self, indices):
            return [self[index] for index in indices]

    with pytest.raises(ValueError, match="edit its data in place"):
        list(DataLoader(InOneCall(Trouble("exception", (5,))), 8, on_error="skip"))


@pytest.mark.parametrize("fault", ["exception", "none", "shape", "enoent"])
@pytest.mark.parametrize("collate", [None, support.list_collate])
def test_no_good_sample_is_loaded_twice(fault, collate):
    class Counting(Faulty):
        def __getitem__(self, index):
            self.loads[index] += 1
            return super().__getitem__(index)

    dataset = Counting(60, fault, (0, 1, 33))
    dataset.loads = collections.Counter()
    list(DataLoader(dataset, 2, collate_fn=collate, on_error="replace", retries=1))
    assert {index for index, count in dataset.loads.items() if count > 1} <= {0, 1, 33}


def test_a_collate_fn_that_edits_its_samples_gets_a_substitute_of_its_own():
    def from_zero(samples):
        for sample in samples:
            sample["label"] -= 1
        return [int(sample["label"]) for sample in samples]

    dataset = [None if index == 5 else {"label": torch.tensor(3)} for index in range(16)]
    assert set().union(*DataLoader(dataset, 4, collate_fn=from_zero, on_error="replace")) == {2}


def test_a_restarted_stream_edits_no_sample_of_its_batch_twice(tmp_path):
    class Edited(torch.utils.data.IterableDataset):
        def __iter__(self):
            return map(boxes.__getitem__, range(200))

    boxes = Boxes(Trouble("eio", (3, 50), 1, tmp_path))
    assert corners(DataLoader(Edited(), 8)) == {15}


STATE = {
    "a cursor": lambda self, index: next(vars(self).setdefault("kept", iter(range(10**6)))),
    "a counter": lambda self, index: (
        vars(self).update(kept=getattr(self, "kept", 0) + 1) or self.kept
    ),
    "a buffer": lambda self, index: (
        vars(self).setdefault("kept", []).append(index) or sum(self.kept)
    ),
}
HARMLESS = {
    "a memo": lambda self, index: vars(self).setdefault("kept", {}).setdefault(index, index),
    "a handle": lambda self, index: vars(self).setdefault("kept", open(__file__)) and index,  # noqa: SIM115
    "a process id": lambda self, index: vars(self).update(kept=os.getpid()) or index,
    "a count of calls": lambda self, index: STATE["a counter"](self, index) * 0 + index,
    "the open shard": lambda self, index: vars(self).update(kept=index // 7) or index,
}


class Stateful(Faulty):
    def __getitem__(self, index):
        super().__getitem__(index)
        return self.step(self, index)


def killed_at(index, length, step, tmp_path):
    dataset = Stateful(length, "kill", (index,), 1, tmp_path)
    dataset.step = step
    return DataLoader(dataset, 2, num_workers=1)


@pytest.mark.needs("fork")
@pytest.mark.parametrize("step", STATE | HARMLESS)
def test_a_new_worker_gives_the_data_of_an_undisturbed_run(step, tmp_path):
    run = functools.partial(killed_at, length=40, step=(STATE | HARMLESS)[step], tmp_path=tmp_path)
    support.assert_same(list(run(21)), list(run(-1)))


@pytest.mark.needs("fork")
@pytest.mark.parametrize("step", STATE | HARMLESS)
def test_late_in_an_epoch_state_that_matters_stops_the_run_by_name(step, tmp_path):
    loader = killed_at(901, 1000, (STATE | HARMLESS)[step], tmp_path)
    if step in HARMLESS:
        assert torch.cat(list(loader)).tolist() == list(range(1000))
    else:
        with pytest.raises(LoadError, match=r"dataset\.kept"):
            list(loader)


def test_a_list_that_was_shuffled_under_the_workers_is_restored_or_stops_the_run(tmp_path):
    loader = killed_at(21, 40, lambda self, index: self.order[index][0], tmp_path)
    loader.dataset.order = [[number] for number in range(40)]
    batches = iter(loader)
    random.Random(0).shuffle(loader.dataset.order)
    assert torch.cat(list(batches)).tolist() == list(range(40))

    (folder := tmp_path / "nested").mkdir()
    loader = killed_at(21, 40, lambda self, index: self.order["train"][index][0], folder)
    loader.dataset.order = {"train": [[number] for number in range(40)]}
    batches = iter(loader)
    random.Random(0).shuffle(loader.dataset.order["train"])
    with pytest.raises(LoadError, match=r"dataset\.order\['train'\] has been changed in place"):
        list(batches)


@pytest.mark.needs("fork")
def test_a_cursor_that_starts_to_move_late_is_rebuilt_too(tmp_path):
    def step(self, index):
        self.cursor += index >= 70
        return self.cursor

    loader = killed_at(101, 120, step, tmp_path)
    loader.dataset.cursor = 0
    assert torch.cat(list(loader))[70:].tolist() == list(range(1, 51))


@pytest.mark.parametrize("bad", [(40, 42, 44), tuple(range(41, 64))])
def test_however_many_samples_hang_a_batch_is_late_by_two_timeouts(bad, tmp_path):
    paths = support.write_files(tmp_path / "data", 256, dict.fromkeys(bad, "hang"))
    loader = DataLoader(
        support.NamedFiles(paths),
        32,
        num_workers=2,
        sample_timeout=3,
        max_bad=None,
        quarantine_dir=tmp_path / "q",
    )
    times, got = [time.monotonic()], []
    for batch in loader:
        times, got = [*times, time.monotonic()], got + ids([batch])
    assert max(np.diff(times)) < 2 * 3 + 2
    assert got == [index for index in range(256) if index not in bad]
    kept_out = {entry["index"] for entry in records(tmp_path / "q", "entries") if entry["keep_out"]}
    assert set(bad[:3]) <= kept_out <= set(bad)


class CrashesAroundAStep(support.Clean):
    """The second batch crashes once before the loop has the first, and once after its step."""

    def __init__(self, folder):
        super().__init__(16)
        self.reached, self.stepped = folder / "reached", folder / "stepped"

    def __getitem__(self, index):
        if index == 11:
            self.reached.touch()
        while index in (0, 11) and not (self.stepped if index else self.reached).exists():
            time.sleep(0.01)
        return support.FAULTS["segv"]() if index in (9, 11) else super().__getitem__(index)


@pytest.mark.needs("fork")
def test_a_long_step_between_two_crashes_costs_no_good_sample(tmp_path):
    loader = DataLoader(CrashesAroundAStep(tmp_path), 8, num_workers=2, sample_timeout=2)
    first = next(batches := iter(loader))
    time.sleep(4)
    loader.dataset.stepped.touch()
    assert set(ids([first, *batches])) == set(range(16)) - {9, 11}


def test_two_passing_hangs_in_one_batch_lose_nothing(tmp_path):
    dataset = Faulty(16, "hang", (2, 5), 1, tmp_path)
    loader = DataLoader(dataset, 8, num_workers=1, sample_timeout=2)
    assert ids(loader) == list(range(16))
    assert loader.fault_counts == {"retried": 2}
