"""The next epoch's processes are started ahead, and each epoch still gets fresh ones."""

import multiprocessing
import os
import time

import psutil
import pytest
from support.loader import Faulty
from support.workers import NEW_PROCESS

from robustload import DataLoader, _platform

pytestmark = pytest.mark.slow

served = []


class Witness:
    """Says which process loads it, and what that process has been through."""

    value = 0

    def __len__(self):
        return 2

    def __getitem__(self, index):
        served.append(index)
        return os.getpid(), self.value, len(served), os.getcwd()


def descendants():
    return {child.pid for child in psutil.Process().children(recursive=True)}


def spares(loader):
    return [spare.pid for spare in loader._robustload.starter._spares]


def loader_of(dataset, **how):
    if how.get("isolate"):
        return DataLoader(dataset, None, **how)
    return DataLoader(dataset, None, num_workers=1, multiprocessing_context=NEW_PROCESS, **how)


@pytest.fixture
def _default_is_not_fork():
    before = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method(NEW_PROCESS, force=True)
    yield
    multiprocessing.set_start_method(before, force=True)


@pytest.mark.usefixtures("_default_is_not_fork")
@pytest.mark.parametrize("isolate", [False, True])
def test_a_later_epoch_has_a_fresh_process_from_earlier_and_the_dataset_of_now(isolate):
    loader = loader_of(Witness(), isolate=isolate)
    first = list(loader)
    running = descendants()
    assert multiprocessing.active_children() == []
    loader.dataset.value = 5
    second = list(loader)
    assert [sample[1:3] for sample in first + second] == [[0, 1], [0, 2], [5, 1], [5, 2]]
    assert first[0][0] != second[0][0] in running
    (spare,) = spares(loader)
    del loader
    assert spare not in descendants()


def test_a_spare_that_is_stale_or_dead_is_not_used(tmp_path, monkeypatch):
    loader = loader_of(Witness())
    list(loader)
    monkeypatch.chdir(tmp_path)
    assert {sample[3] for sample in loader} == {str(tmp_path)}
    spare = psutil.Process(spares(loader)[0])
    spare.kill()
    while not loader._robustload.starter._spares[0].has_exited():
        time.sleep(0.01)
    assert (len(list(loader)), loader.faults) == (2, [])


def test_no_spare_is_started_for_persistent_workers_or_where_memory_is_short(monkeypatch):
    persistent, short = loader_of(Witness(), persistent_workers=True), loader_of(Witness())
    list(persistent)
    monkeypatch.setattr(_platform, "memory_room", lambda: _platform.MemoryRoom(2**33, 2**30))
    list(short)
    assert spares(persistent) == spares(short) == []


def test_the_processes_that_a_crash_needs_start_side_by_side(tmp_path):
    class Noting(Faulty):
        def __getitem__(self, index):
            (tmp_path / f"pid-{os.getpid()}").touch()
            return super().__getitem__(index)

    loader = loader_of(Noting(4, "segv", (1,)), persistent_workers=True)
    batches = iter(loader)
    pool = batches._epoch.runner
    while not spares(loader):
        pool.wait(0.1)
    started_with_the_first_replacement = descendants()
    assert [index for _, index in batches] == [0, 2, 3]
    used = {int(file.name[4:]) for file in tmp_path.glob("pid-*")}
    assert len(used & started_with_the_first_replacement) == 2


@pytest.mark.skipif(NEW_PROCESS != "forkserver", reason="this system has no fork server")
def test_the_programs_own_processes_still_draw_their_own_numbers_from_a_preloaded_server():
    list(loader_of(Witness(), persistent_workers=True))
    context = multiprocessing.get_context("forkserver")
    queue = context.SimpleQueue()
    script = "import numpy, torch; queue.put((numpy.random.random(), torch.rand(()).item()))"
    for _ in range(2):
        (process := context.Process(target=exec, args=(script, {"queue": queue}))).start()
        process.join()
    assert len({*queue.get(), *queue.get()}) == 4
