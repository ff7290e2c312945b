"""A deadlock that comes from fork mends itself, unless the user chose fork."""

import multiprocessing
import sys
import threading
import time

import pytest
from support import workers as support
from support.loader import Clean, Faulty, assert_same, ids, records, seed_all
from torch.utils import data

from robustload import DataLoader, LoadError
from robustload._workers import start_method

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or sys.version_info >= (3, 14), reason="fork is not the default here"
)


@pytest.fixture(autouse=True)
def _no_method_chosen():
    before = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method(None, force=True)
    yield
    multiprocessing.set_start_method(before, force=True)


@pytest.fixture
def _lock_held():
    with support.LOCK:
        yield


class Locking(Clean):
    def __getitem__(self, index):
        with support.LOCK:
            return super().__getitem__(index)


def test_a_mere_use_of_the_default_is_no_choice_and_a_loader_fixes_nothing():
    list(DataLoader(Clean(2), num_workers=1))
    assert multiprocessing.get_start_method(allow_none=True) is None
    multiprocessing.RLock()  # as tqdm does
    assert multiprocessing.get_start_method(allow_none=True) == "fork"
    assert not start_method.is_chosen()
    multiprocessing.set_start_method("fork", force=True)
    assert start_method.is_chosen()


@pytest.mark.usefixtures("_lock_held")
def test_the_run_goes_on_with_spawn_and_loses_nothing(tmp_path, caplog):
    arguments = {"batch_size": 4, "shuffle": True, "num_workers": 1, "persistent_workers": True}
    loader = DataLoader(Locking(16), sample_timeout=1, quarantine_dir=tmp_path, **arguments)
    seed_all(0)
    batches = [list(loader), list(loader)]
    seed_all(0)
    torchs = data.DataLoader(Clean(16), **arguments)
    assert_same(batches, [list(torchs), list(torchs)])
    assert loader._history.starter.context().get_start_method() == "spawn"
    assert [(fault.kind, fault.action) for fault in loader.faults] == [("hang", "retried")]
    assert (len(records(tmp_path, "crashes")), records(tmp_path, "entries")) == (2, [])
    (warning,) = [message for message in caplog.messages if "now spawns" in message]
    assert "Globals that are set after import are not carried over" in warning
    assert "in __getitem__" in warning


@pytest.mark.usefixtures("_lock_held")
def test_a_stream_goes_on_with_spawn_too():
    class Stream(data.IterableDataset):
        def __iter__(self):
            yield from (Clean(8)[index] for index in range(4))
            yield from (Locking(8)[index] for index in range(4, 8))

    loader = DataLoader(Stream(), 2, num_workers=1, sample_timeout=0.5, persistent_workers=True)
    assert ids(loader) == list(range(8))
    assert loader.fault_counts == {"retried": 2}


def test_a_sample_that_hangs_anywhere_costs_two_timeouts_and_fork_stays(tmp_path):
    dataset = Faulty(8, "hang", (2,), folder=tmp_path)
    loader = DataLoader(dataset, 2, num_workers=1, sample_timeout=1, quarantine_dir=tmp_path)
    assert ids(loader) == [0, 1, 3, 4, 5, 6, 7]
    assert dataset.trouble.tries(2) == len(records(tmp_path, "crashes")) == 2
    assert loader._history.starter.fork == "default"


class NeedsAGlobal(Clean):
    def __getitem__(self, index):
        time.sleep(600 * (index == support.set_after_import))
        return super().__getitem__(index)


@pytest.mark.parametrize("difference", ["cannot be sent", "raises there"])
def test_a_dataset_that_is_not_the_same_under_spawn_is_no_evidence(difference, monkeypatch, caplog):
    monkeypatch.setattr(support, "set_after_import", 2, raising=False)
    dataset = NeedsAGlobal(8)
    dataset.env = threading.Lock() if difference == "cannot be sent" else None
    loader = DataLoader(dataset, 2, num_workers=1, sample_timeout=0.5)
    assert ids(loader) == [0, 1, 3, 4, 5, 6, 7]
    assert [(fault.index, fault.kind) for fault in loader.faults] == [(2, "hang")]
    assert "now spawns" not in caplog.text


@pytest.mark.usefixtures("_lock_held")
@pytest.mark.parametrize("by", ["argument", "set_start_method"])
def test_fork_stays_where_the_user_chose_it(by):
    if by == "set_start_method":
        multiprocessing.set_start_method("fork")
    context = "fork" if by == "argument" else None
    loader = DataLoader(
        Locking(8), num_workers=1, sample_timeout=0.2, multiprocessing_context=context
    )
    with pytest.raises(LoadError, match="every sample that was tried hangs"):
        list(loader)
