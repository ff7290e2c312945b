import io
import itertools
import logging
import os
import signal
import sys
import time

import numpy as np
import pytest
import torch
from PIL import Image
from support import loader as support
from support.loader import Clean, Faulty, FaultyBatched, ids, records
from torch.utils import data
from torchvision.io import decode_image

from robustload import DataLoader, LoadError
from robustload._faults import policy

pytestmark = pytest.mark.slow

IN_PROCESS = {
    "exception": "error",
    "unpicklable": "error",
    "stop_iteration": "error",
    "sys_exit": "error",
    "none": "error",
    "eio": "error",
    "shape": "shape",
    "none_field": "shape",
}
DEADLY = dict.fromkeys(["segv", "bus", "abort", "exit0", "kill"], "crash")
KINDS = IN_PROCESS | DEADLY | {"hang": "hang", "hang_gil": "hang"}


def lost(loader):
    return [(f.index, f.kind, f.action) for f in loader.faults if f.action != "retried"]


def timeout_for(fault):
    return 1 if fault.startswith("hang") else 120


@pytest.mark.parametrize("kind", [Faulty, FaultyBatched])
@pytest.mark.parametrize("fault", KINDS)
def test_one_bad_sample_costs_that_sample_and_no_other(fault, kind):
    loader = DataLoader(
        kind(16, fault, (6,)),
        4,
        num_workers=2,
        persistent_workers=True,
        sample_timeout=timeout_for(fault),
    )
    for _ in range(2):
        assert ids(loader) == [index for index in range(16) if index != 6]
    assert lost(loader) == [(6, KINDS[fault], "skipped")] * 2
    assert [fault.epoch for fault in loader.faults][-2:] == [0, 1]


@pytest.mark.parametrize("fault", IN_PROCESS)
def test_without_workers_a_bad_sample_is_replaced_and_named(fault):
    seen = []
    loader = DataLoader(Faulty(16, fault, (6,)), 4, shuffle=True, on_fault=seen.append)
    delivered = ids(loader)
    (fault,) = seen
    assert (fault.index, fault.action) == (6, "replaced")
    assert sorted(delivered) == sorted([*range(6), *range(7, 16), fault.substitute])
    assert loader.faults == seen
    assert loader.fault_counts == {"replaced": 1}


@pytest.mark.parametrize("size", [None, 1, 2, 4])
@pytest.mark.parametrize("fault", ["exception", "none", "segv"])
@pytest.mark.parametrize("how", [{"num_workers": 2}, {"isolate": True}])
def test_a_bad_start_still_gives_every_batch_in_replace_mode(how, fault, size):
    loader = DataLoader(Faulty(24, fault, (0, 1, 2, 3)), size, on_error="replace", **how)
    batches = [torch.as_tensor(batch[1]).reshape(-1).tolist() for batch in loader]
    assert [len(batch) for batch in batches] == [size or 1] * len(loader)
    assert {index for batch in batches for index in batch} == set(range(4, 24))
    assert [index for index, _, _ in lost(loader)] == [0, 1, 2, 3]


@pytest.mark.parametrize("size", [2, 3])
def test_an_odd_shape_in_the_first_small_batch_is_found(size):
    loader = DataLoader(Faulty(12, "shape", (0,)), size)
    assert ids(loader) == list(range(1, 12))
    assert "has shape (5, 5), where the other samples have shape (3, 4)" in loader.faults[0].message


def test_samples_that_agree_on_no_shape_stop_the_run():
    loader = DataLoader([torch.zeros(size) for size in range(1, 40)], 8, num_workers=1)
    with pytest.raises(RuntimeError, match=r"(?s)equal size.*agree on no shape"):
        list(loader)


def test_substitutes_come_only_from_what_the_sampler_yields():
    sampler = data.SubsetRandomSampler(range(0, 200, 2))
    loader = DataLoader(
        Faulty(200, "exception", tuple(range(0, 200, 8))), 2, sampler=sampler, max_bad=None
    )
    assert set(ids(loader)) == {index for index in range(0, 200, 2) if index % 8}


def test_substitutes_are_the_same_however_far_the_workers_are_ahead():
    def epoch(**how):
        dataset = Faulty(600, "exception", tuple(range(0, 600, 7)))
        shuffle = torch.Generator().manual_seed(1)
        return ids(DataLoader(dataset, 8, True, generator=shuffle, max_bad=None, **how))

    close_behind = epoch(num_workers=2, prefetch_factor=1)
    assert epoch(num_workers=2, prefetch_factor=40) == close_behind
    assert len(set(close_behind)) == 600 - 86


def test_after_the_first_loss_a_worker_finds_its_substitute_while_the_user_is_busy(tmp_path):
    class Marking(Faulty):
        def __getitem__(self, index):
            (tmp_path / str(index)).touch()
            return super().__getitem__(index)

    support.seed_all(0)  # under a few seeds the first spare is the bad sample 1
    dataset = Marking(40, "exception", (1, 21))
    batches = iter(DataLoader(dataset, 4, num_workers=1, on_error="replace"))
    for _ in range(5):  # the next two have been handed out, and hold samples 20 to 27
        next(batches)
    deadline = time.monotonic() + 60
    while not (tmp_path / "27").exists():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_under_a_batch_sampler_a_substitute_comes_from_the_same_batch():
    buckets = [[0, 1, 2], [3, 4, 5], [6, 7], [8, 9, 10]]
    loader = DataLoader(
        Faulty(40, "exception", (4, 6, 7)), batch_sampler=buckets, num_workers=1, on_error="replace"
    )
    batches = [batch[1].tolist() for batch in loader]
    assert set(batches[1]) == {3, 5}
    assert set(batches[2]) == {3, 5}
    assert [len(batch) for batch in batches] == [3, 3, 2, 3]


def test_a_batch_sampler_that_fills_one_list_again_gives_substitutes_from_the_same_batch():
    def buckets():
        batch = []
        for start in range(0, 40, 4):
            batch[:] = range(start, start + 4)
            yield batch

    loader = DataLoader(Faulty(40, "exception", (6,)), batch_sampler=buckets(), num_workers=1)
    assert set(list(loader)[1][1].tolist()) == {4, 5, 7}


def test_a_skipped_batch_is_dropped_alone_but_replaced_among_several_ranks():
    dataset = Faulty(40, "exception", (0, 2))
    assert len(list(DataLoader(dataset, 2, sampler=range(0, 40, 2)))) == 9
    shard = data.DistributedSampler(dataset, num_replicas=2, rank=0, shuffle=False)
    assert len(list(DataLoader(dataset, 2, sampler=shard, on_error="skip"))) == 10


def test_getitems_that_returns_a_finished_batch_loses_only_the_bad_sample():
    class Table(Faulty):
        def __getitems__(self, indices):
            return torch.tensor([self[index][1] for index in indices])

    loader = DataLoader(Table(12, "segv", (5,)), 4, num_workers=1, collate_fn=lambda batch: batch)
    assert [batch.tolist() for batch in loader] == [[0, 1, 2, 3], [4, 6, 7], [8, 9, 10, 11]]


def test_indices_that_are_not_numbers_are_named_too():
    class ByName(data.Dataset):
        def __getitem__(self, name):
            return support.FAULTS[name]() if name in support.FAULTS else name

    loader = DataLoader(
        ByName(), 2, sampler=["a", "b", "segv", "c", "none", "d", "e", "f"], num_workers=1
    )
    assert {name for batch in loader for name in batch} == set("abcdef")
    assert lost(loader) == [("segv", "crash", "skipped"), ("none", "error", "skipped")]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("max_bad", [0.01, None])
@pytest.mark.parametrize(
    ("fault", "error"),
    [
        ("exception", ValueError),
        ("name_error", NameError),
        ("enoent", FileNotFoundError),
        ("none", LoadError),
    ],
)
def test_a_bug_in_every_sample_raises_its_own_exception(
    fault, error, max_bad, workers, tmp_path, monkeypatch
):
    monkeypatch.setattr(policy, "MISSING_WAIT", 0.1)
    paths = support.write_files(tmp_path / "data", 200, dict.fromkeys(range(200), fault))
    loader = DataLoader(
        support.NamedFiles(paths),
        2,
        True,
        num_workers=workers,
        max_bad=max_bad,
        quarantine_dir=tmp_path / "q",
    )
    with pytest.raises(error, match=r"sample \d+") as raised:
        next(iter(loader))
    assert ".txt" in str(raised.value) or fault in ("enoent", "name_error")
    assert not (tmp_path / "q").exists()
    assert support.workers_alive() == []


def test_a_name_error_in_one_sample_is_a_bug():
    with pytest.raises(NameError, match="sample 9"):
        list(DataLoader(Faulty(100, "name_error", (9,)), 4, num_workers=1))


@pytest.mark.parametrize(
    ("fault", "advice"), [("segv", "SIGSEGV"), ("hang", "spawn"), ("kill", "out-of-memory")]
)
def test_a_dataset_that_kills_every_worker_stops_with_advice(fault, advice, tmp_path):
    paths = support.write_files(tmp_path / "data", 200, dict.fromkeys(range(200), fault))
    loader = DataLoader(
        support.NamedFiles(paths),
        4,
        num_workers=1,
        sample_timeout=timeout_for(fault),
        quarantine_dir=tmp_path,
    )
    with pytest.raises(LoadError, match=advice):
        next(iter(loader))
    assert records(tmp_path, "entries") == []


@pytest.mark.parametrize("hook", ["collate_fn", "worker_init_fn"])
@pytest.mark.parametrize(("fault", "error"), [("exception", ValueError), ("segv", LoadError)])
def test_a_fault_in_a_hook_stops_the_run(hook, fault, error):
    loader = DataLoader(Clean(40), 4, num_workers=2, **{hook: lambda _: support.FAULTS[fault]()})
    with pytest.raises(error, match=r"bad sample|SIGSEGV"):
        next(iter(loader))


@pytest.mark.parametrize(
    ("fault", "error"),
    [
        ("exception", ValueError),
        ("unpicklable", RuntimeError),
        ("stop_iteration", LoadError),
        ("sys_exit", LoadError),
        ("shape", RuntimeError),
        ("segv", LoadError),
    ],
)
def test_raise_mode_stops_at_the_sample_and_can_go_on(fault, error):
    loader = DataLoader(Faulty(12, fault, (5,)), 4, num_workers=2, on_error="raise")
    batches = iter(loader)
    assert ids([next(batches)]) == [0, 1, 2, 3]
    with pytest.raises(error, match="sample 5"):
        next(batches)
    assert ids(batches) == [8, 9, 10, 11]
    assert lost(loader) == [(5, KINDS[fault], "raised")]


def test_an_exception_class_defined_in_a_function_keeps_its_type():
    class Local(Exception):
        pass

    class Raising(Clean):
        def __getitem__(self, index):
            raise Local("mine")

    with pytest.raises(Local, match="mine"):
        list(DataLoader(Raising(4), num_workers=1))


@pytest.mark.parametrize(
    ("max_bad", "samples", "allowed"),
    [(0.01, 8, 2), (0.01, 100, 10), (0.01, 2000, 20), (0.5, 2, 1), (3, 100, 3), (0, 100, 0)],
)
def test_the_budget_allows_exactly_its_number_of_losses(max_bad, samples, allowed):
    def epoch(bad):
        dataset = Faulty(samples, "exception", tuple(range(samples - bad, samples)))
        return ids(DataLoader(dataset, 64, max_bad=max_bad))

    assert len(epoch(allowed)) == samples - allowed
    with pytest.raises(ValueError, match=r"max_bad|Every sample"):
        epoch(allowed + 1)


def test_a_budget_spent_on_several_causes_names_the_commonest(tmp_path):
    paths = support.write_files(tmp_path, 40, {1: "none", 2: "exception", 3: "exception"})
    with pytest.raises(LoadError, match=r"commonest cause \(2 of them\).*002.txt.*bad sample"):
        list(DataLoader(support.NamedFiles(paths), 4, max_bad=2))


class Outage(Clean):
    """Every read fails for some seconds from the first time that sample 8 is asked for."""

    def __init__(self, folder, fault, seconds):
        super().__init__(24)
        self.began, self.fault, self.seconds = folder / "began", fault, seconds

    def __getitem__(self, index):
        if index == 8 and not self.began.exists():
            self.began.touch()
        if self.began.exists() and time.time() < self.began.stat().st_mtime + self.seconds:
            support.FAULTS[self.fault]()
        return super().__getitem__(index)


@pytest.mark.parametrize("fault", ["eio", "enoent"])
def test_storage_that_is_down_for_a_while_costs_nothing(fault, tmp_path):
    loader = DataLoader(
        Outage(tmp_path, fault, 1.5),
        4,
        num_workers=2,
        sample_timeout=1,
        quarantine_dir=tmp_path / "q",
    )
    assert ids(loader) == list(range(24))
    assert {(fault.kind, fault.action) for fault in loader.faults} == {("error", "retried")}
    assert not (tmp_path / "q").exists()


def test_storage_that_stays_down_stops_the_run_and_quarantines_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(policy, "STORAGE_WAIT", 0.5)
    loader = DataLoader(
        Outage(tmp_path, "eio", 1e6), 4, num_workers=2, quarantine_dir=tmp_path / "q"
    )
    with pytest.raises(OSError, match="storage seems to be down"):
        list(loader)
    assert not (tmp_path / "q").exists()


def test_reads_that_fail_at_random_on_a_shared_handle_blame_no_file(tmp_path):
    table = tmp_path / "table.bin"
    np.arange(400, dtype=np.int64).tofile(table)

    class SharedHandle(data.Dataset):
        def __len__(self):
            return 400

        def __getitem__(self, index):
            os.lseek(handle, 8 * index, os.SEEK_SET)
            if index % 40 == 7 and not (tmp_path / f"{index}").exists():
                (tmp_path / f"{index}").mkdir()
                os.lseek(handle, 0, os.SEEK_SET)  # as another worker's read does
            if int.from_bytes(os.read(handle, 8), "little") != index:
                raise ValueError("wrong record")
            return 0, index

        def sample_path(self, index):
            return table

    handle = os.open(table, os.O_RDONLY)
    loader = DataLoader(SharedHandle(), 8, num_workers=2, retries=8, quarantine_dir=tmp_path / "q")
    assert ids(loader) == list(range(400))
    os.close(handle)
    assert loader.fault_counts["retried"] >= 10
    assert records(tmp_path / "q", "entries") == []


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM])
def test_a_signal_from_outside_costs_nothing(number, tmp_path):
    loader = DataLoader(
        Clean(200, "large"), 4, num_workers=2, sample_timeout=1, quarantine_dir=tmp_path
    )
    delivered = []
    for step, batch in enumerate(loader):
        delivered += batch[1].tolist()
        if step in (5, 25):
            support.workers_alive()[0].send_signal(number)
    assert delivered == list(range(200))
    assert loader.fault_counts == {"retried": 2}
    assert records(tmp_path, "entries") == []
    assert all(report["memory"]["system_total"] for report in records(tmp_path, "crashes"))


def test_a_sample_that_only_crashes_after_another_loses_nothing():
    class HeapDamage(Clean):
        damaged = False

        def __getitem__(self, index):
            if index == 6 and self.damaged:
                support.FAULTS["segv"]()
            self.damaged = self.damaged or index == 4
            return super().__getitem__(index)

    loader = DataLoader(HeapDamage(12), 4, num_workers=1)
    assert ids(loader) == list(range(12))
    assert set(loader.fault_counts) == {"retried"}


def test_a_crash_is_seen_though_a_grandchild_holds_the_socket():
    class Forking(Clean):
        def __getitem__(self, index):
            if index == 2:
                if os.fork() == 0:
                    time.sleep(5)
                    os.kill(os.getpid(), signal.SIGKILL)
                os.abort()
            return super().__getitem__(index)

    loader = DataLoader(Forking(8), 4, num_workers=1, sample_timeout=4)
    assert ids(loader) == [0, 1, 3, 4, 5, 6, 7]
    assert lost(loader) == [(2, "crash", "skipped")]


def test_a_slow_batch_of_quick_samples_and_a_slow_consumer_are_no_hang():
    class Slow(Clean):
        def __getitem__(self, index):
            time.sleep(0.1)
            return super().__getitem__(index)

    loader = DataLoader(Slow(24), 12, num_workers=1, sample_timeout=1)
    for _ in loader:
        time.sleep(1.1)
    assert loader.faults == []


def test_torchs_timeout_raises_as_in_torch():
    with pytest.raises(RuntimeError, match=r"DataLoader timed out after 0\.2 seconds"):
        list(DataLoader(Faulty(4, "hang", (0,)), num_workers=1, timeout=0.2))


@pytest.mark.parametrize("workers", [0, 1])
def test_the_summary_is_logged_with_the_last_batch(workers, caplog):
    loader = DataLoader(
        Faulty(64, "exception", tuple(range(1, 64, 4))), 8, num_workers=workers, max_bad=None
    )
    batches = iter(loader)
    with caplog.at_level(logging.WARNING, "robustload"):
        for _ in range(len(loader)):
            next(batches)
    assert "sample 1 skipped: ValueError: bad sample" in caplog.messages[0]
    assert "epoch 0: 16 skipped; used 48 of 64 samples, without sample 1," in caplog.messages[-1]
    assert len(caplog.messages) == 11


class OwnGenerator(Clean):
    def __init__(self):
        super().__init__(8)
        self.rng = np.random.default_rng(0)

    def __getitem__(self, index):
        return self.rng.random()


def reseed(worker):
    data.get_worker_info().dataset.rng = np.random.default_rng(worker + 1)


@pytest.mark.parametrize(("init", "warnings"), [(None, 1), (reseed, 0)])
def test_a_generator_that_all_workers_copy_is_pointed_out(init, warnings, caplog):
    arguments = {"batch_size": 2, "num_workers": 2, "worker_init_fn": init}
    support.assert_same(
        list(DataLoader(OwnGenerator(), **arguments)),
        list(data.DataLoader(OwnGenerator(), **arguments)),
    )
    assert caplog.text.count("dataset.rng is a random generator") == warnings


@pytest.mark.parametrize(
    "bad",
    [
        {"on_error": "ignore"},
        {"retries": -1},
        {"max_bad": 1.5},
        {"max_bad": True},
        {"sample_timeout": 0},
    ],
)
def test_a_bad_argument_is_refused_by_name(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        DataLoader(Clean(1), **bad)


@pytest.mark.parametrize("kind", [Faulty, FaultyBatched, support.FaultyStream])
def test_a_signal_handlers_exit_is_not_taken_for_a_bad_sample(kind, monkeypatch):
    monkeypatch.setitem(support.FAULTS, "signal", lambda: signal.raise_signal(signal.SIGUSR1))
    before = signal.signal(signal.SIGUSR1, lambda *_: sys.exit(3))
    try:
        with pytest.raises(SystemExit, match="3"):
            list(DataLoader(kind(12, "signal", (5,)), 4))
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_a_reader_that_crashes_on_bytes_from_no_file_is_rescued():
    file = io.BytesIO()
    Image.fromarray(np.full((4, 4), 9, np.uint8)).save(file, "PNG")
    good = bytearray(file.getvalue())
    bad = good.copy()
    bad[-13] ^= 1  # the checksum of the pixel data

    class Blobs(list):
        def __getitem__(self, index):
            return decode_image(torch.frombuffer(super().__getitem__(index), dtype=torch.uint8))

    loader = DataLoader(Blobs([good, bad, good, good]), 4, num_workers=1)
    assert torch.equal(next(iter(loader)), torch.full((4, 1, 4, 4), 9, dtype=torch.uint8))
    assert [(fault.index, fault.action) for fault in loader.faults] == [(1, "rescued")]


def test_an_unlucky_random_draw_costs_no_sample():
    class Unlucky(Clean):
        def __getitem__(self, index):
            return support.FAULTS["exception"]() if torch.rand(()) < 0.03 else (0, index)

    support.seed_all(0)
    loader = DataLoader(Unlucky(2000), 50, shuffle=True)
    assert sorted(ids(loader)) == list(range(2000))
    assert set(loader.fault_counts) == {"retried"}


def test_tensor_indices_travel_without_the_list_that_they_are_views_of():
    sampler = itertools.islice(torch.arange(200_000), 12)
    loader = DataLoader(Faulty(200_000, "segv", (5,)), 4, sampler=list(sampler), num_workers=1)
    assert set(ids(loader)) == set(range(12)) - {5}
    assert loader.faults[0].index.untyped_storage().nbytes() == 8


def test_a_loss_does_not_stick_to_an_index_that_now_means_another_file(tmp_path):
    dataset = support.NamedFiles(support.write_files(tmp_path, 8, {2: "exception"}))
    loader = DataLoader(dataset, 4, on_error="skip")
    list(loader)
    dataset.paths.reverse()
    assert ids(loader) == [7, 6, 5, 4, 3, 1, 0]


def test_images_with_more_boxes_than_most_are_not_dropped():
    dataset = [(0, {"boxes": torch.ones(1 + (index == 5), 4)}) for index in range(16)]
    with pytest.raises(RuntimeError, match="collate_detection"):
        list(DataLoader(dataset, 8))
