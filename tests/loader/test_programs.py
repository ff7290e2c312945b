"""Programs that work under torch work here."""

import gc
import multiprocessing
import os
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest
import torch
from support import loader as support
from support.loader import Clean, Faulty, ids

from robustload import DataLoader


def test_a_subclass_may_have_any_name_of_its_own():
    class Mine(DataLoader):
        def __init__(self, *arguments):
            self._history = []
            super().__init__(*arguments)
            self.faults, self.retries, self.on_error, self.gather = 0, "mine", print, None

        def _start(self):
            raise AssertionError

    loader = Mine(Faulty(8, "exception", (5,)), 4)
    assert len(ids(loader)) == 7
    assert (loader._history, loader.faults, loader.retries) == ([], 0, "mine")


@pytest.mark.parametrize("workers", [0, 2])
def test_threads_that_share_an_iterator_get_each_batch_once(workers):
    class Slow(Clean):
        def __getitem__(self, index):
            time.sleep(0.002)
            return 0, index

    batches = iter(DataLoader(Slow(40), 2, num_workers=workers))
    with ThreadPoolExecutor(4) as pool:
        assert sorted(ids(pool.map(lambda _: next(batches), range(20)))) == list(range(40))
    assert batches._num_yielded == 20


class Collects(Clean):
    def __getitem__(self, index):
        return gc.isenabled()


@pytest.mark.slow
def test_loaders_that_threads_start_at_once_keep_their_garbage_collectors():
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda _: all(DataLoader(Collects(1), num_workers=1)), range(24)))


class Clips(Clean):
    folder = None

    def __getitem__(self, index):
        self.folder = self.folder or tempfile.TemporaryDirectory()
        return self.folder.name, os.getpid()


def test_a_worker_lives_until_the_loop_asks_for_one_batch_more():
    for _, pids in DataLoader(Clips(4), 2, num_workers=1):
        assert int(pids[0]) in [worker.pid for worker in support.workers_alive()]
    assert support.workers_alive() == []


@pytest.mark.slow
def test_after_break_a_busy_worker_gets_torchs_time_to_finish(tmp_path):
    class Writes(Clean):
        def __getitem__(self, index):
            (tmp_path / f"{index} begun").touch()
            while not (tmp_path / "1 begun").exists():
                time.sleep(0.01)
            time.sleep(3 * index)
            (tmp_path / f"{index} done").touch()
            return index

    next(iter(DataLoader(Writes(2), num_workers=2)))
    assert (tmp_path / "1 done").exists()


@pytest.mark.slow
@pytest.mark.needs("fork")
def test_a_used_persistent_loader_works_in_a_forked_child():
    loader = DataLoader(Clean(8), 4, num_workers=1, persistent_workers=True)
    list(loader)
    child = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(len(ids(loader))))
    child.start()
    child.join()
    assert (child.exitcode, ids(loader)) == (8, list(range(8)))


@pytest.mark.slow
def test_joblibs_context_starts_workers():
    context = pytest.importorskip("joblib.externals.loky.backend.context").get_context("loky")
    assert ids(DataLoader(Clean(8), 4, num_workers=1, multiprocessing_context=context)) == list(
        range(8)
    )


@pytest.mark.slow
def test_workers_that_are_threads_are_left_to_torch(caplog, monkeypatch):
    class Thread(threading.Thread):
        pid = 0

    class Threads(multiprocessing.context.SpawnContext):
        Process = Thread

    monkeypatch.setattr("robustload._torch.WorkersIterator", lambda loader: iter(["torch's"]))
    assert list(DataLoader(Clean(8), num_workers=1, multiprocessing_context=Threads())) == [
        "torch's"
    ]
    assert "unprotected" in caplog.text


def test_a_filtered_table_without_reset_index_is_a_bug():
    class Rows(Clean):
        def __getitem__(self, index):
            return table["number"][index]

    table = pd.DataFrame({"number": range(1000)}).drop(index=[3])
    with pytest.raises(KeyError, match="reset_index"):
        list(DataLoader(Rows(999), 16, shuffle=True))


SCRIPT = """
import os, sys, torch
with open("imports", "a") as file:
    file.write(".")
class Numbers:
    def __len__(self): return 12
    def __getitem__(self, index):
        if index == 6 and not os.path.exists("died"):
            open("died", "w").close()
            os.abort()
        return index
if __name__ == "__main__":
    from robustload import DataLoader
    loader = DataLoader(Numbers(), 2, num_workers=1, multiprocessing_context="spawn")
    assert [torch.cat(list(loader)).tolist() for _ in range(2)] == [list(range(12))] * 2
"""


@pytest.mark.slow
def test_under_spawn_the_script_is_imported_only_as_each_epoch_starts(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    subprocess.run([sys.executable, "train.py"], cwd=tmp_path, check=True)
    assert (tmp_path / "imports").read_text() == "." * 3


@pytest.mark.needs("posix")
@pytest.mark.slow
def test_a_job_whose_standard_streams_are_closed_ends_with_its_own_status(tmp_path):
    job = "import torch; exit(len(list(torch.utils.data.DataLoader(range(7), num_workers=2))))"
    (tmp_path / "job.py").write_text(job)
    command = [
        "sh",
        "-c",
        '"$@" <&- >&- 2>&-',
        "sh",
        sys.executable,
        "-m",
        "robustload",
        "run",
        "job.py",
    ]
    assert subprocess.run(command, cwd=tmp_path).returncode == 7


def test_a_python_float_reaches_mps_as_float32():
    from robustload._device.stager import Stager

    class Seen(torch.Tensor):
        def to(self, device):
            return self.dtype

    assert (
        Stager(torch.device("mps"), False, None)._move(torch.zeros(1).double().as_subclass(Seen))
        is torch.float32
    )
