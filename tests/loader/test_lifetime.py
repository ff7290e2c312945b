"""Batches stay as they were delivered, and nothing outlives the loader."""

import gc
import os
import signal
import threading
import time

import numpy as np
import psutil
import pytest
import torch
from support import loader as support
from support.loader import Clean, footprint, start_script
from torch.utils.data import Dataset, default_collate

from robustload import DataLoader
from robustload._platform.posix import memory

pytestmark = pytest.mark.slow


class Numbered(Dataset):
    def __init__(self, length, side=64):
        self.length, self.side = length, side

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return torch.full((self.side, self.side), float(index)), index


def intact(batch):
    return bool((batch[0] == batch[1].view(-1, 1, 1)).all())


@pytest.mark.parametrize(
    "keep",
    [
        lambda images: images,
        lambda images: images[1:, 3],
        lambda images: images.numpy()[1:],
        lambda images: np.frombuffer(images.numpy().data, np.float32),
        lambda images: torch.empty(0).set_(images.untyped_storage()),
    ],
)
def test_any_view_that_the_user_keeps_never_changes(keep):
    kept = []
    for images, _ in DataLoader(Numbered(400), 4, num_workers=2):
        view = keep(images)
        kept.append((view, np.array(np.asarray(view))))
    assert all(np.array_equal(np.asarray(view), copy) for view, copy in kept)


def test_a_kept_numpy_batch_never_changes():
    kept = list(
        DataLoader(Numbered(60, 128), 2, num_workers=1, collate_fn=lambda s: s[0][0].numpy())
    )
    assert [np.unique(array).tolist() for array in kept] == [[n] for n in range(0, 60, 2)]


def test_a_batch_that_collate_fn_keeps_and_changes_arrives_as_it_was():
    earlier = []

    def collate(samples):
        for batch in earlier:
            batch[0].fill_(-1)
        earlier.append(default_collate(samples))
        return earlier[-1]

    assert all(map(intact, list(DataLoader(Numbered(40), 4, num_workers=1, collate_fn=collate))))


def test_a_batch_that_a_forked_child_holds_never_changes():
    batches = iter(DataLoader(Numbered(200), 4, num_workers=1))
    batch = next(batches)
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        os.read(reader, 1)
        os._exit(0 if batch[0].numpy()[:, 0, 0].tolist() == [0, 1, 2, 3] else 1)
    del batch
    assert all(intact(batch) for batch in batches)
    os.write(writer, b".")
    assert os.waitpid(child, 0)[1] == 0
    os.close(reader), os.close(writer)


def test_each_tensor_has_a_storage_of_its_own():
    dataset = [(torch.ones(100, 100), torch.ones(90, 90), 1)] * 4
    for tensor in next(iter(DataLoader(dataset, 4, num_workers=1))):
        assert tensor.untyped_storage().nbytes() == tensor.nbytes


def test_slabs_are_recycled_while_sizes_vary():
    dataset = [torch.full((5000 + 997 * (index % 50),), index) for index in range(600)]
    before = footprint()[2]
    for index, batch in enumerate(DataLoader(dataset, num_workers=1)):
        assert torch.equal(batch[0], dataset[index])
        assert footprint()[2] - before <= 10


def test_what_the_user_keeps_holds_a_bounded_number_of_slabs():
    dataset = [(torch.ones(300, 300), torch.ones(4500))] * 40
    loader = DataLoader(dataset, num_workers=1)
    gc.collect()
    before = footprint()[2]
    labels = [batch[1] for batch in loader]
    assert footprint()[2] == before
    batches = [list(loader) for _ in range(3)]
    assert footprint()[2] - before <= 32 < len(labels) == len(batches[-1])


@pytest.mark.parametrize("fault", ["exception", "shape"])
def test_slabs_are_recycled_through_faults(fault):
    class Spoiled(Numbered):
        def __getitem__(self, index):
            return support.FAULTS[fault]() if index % 8 == 3 else super().__getitem__(index)

    inodes = set()
    for _ in DataLoader(Spoiled(320), 8, num_workers=1, max_bad=None):
        with open("/proc/self/maps") as maps:
            inodes.update(line.split()[4] for line in maps if "memfd:robustload" in line)
    assert len(inodes) < 15


def test_batches_arrive_where_there_is_no_memfd(monkeypatch):
    monkeypatch.setattr(memory, "_memfd", lambda: -1)
    assert all(map(intact, DataLoader(Numbered(40), 4, num_workers=2)))


def test_batches_arrive_when_shared_memory_runs_out(monkeypatch):
    def limit(_):
        import resource

        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (20000, 20000))
        with pytest.raises(OSError, match="too large"):
            memory.unnamed_memory(2**20)

    assert all(map(intact, DataLoader(Numbered(40, 300), 4, num_workers=2, worker_init_fn=limit)))


def test_600_kept_batches_fit_128_descriptors_and_80_mb_fit_a_small_dev_shm(tmp_path):
    script = """
        import resource, torch
        from torch.utils.data import default_collate
        from robustload import DataLoader

        torch.multiprocessing.set_start_method("fork")
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        data = [torch.full((64, 64), float(n)) for n in range(1200)]
        kept = list(DataLoader(data, 2, num_workers=2))
        assert torch.equal(torch.cat(kept), torch.stack(data)) and len(kept) == 600

        for collate in (None, lambda samples: default_collate(samples)):
            big = [torch.ones(5 * 2**20)] * 12
            for batch in DataLoader(big, 4, num_workers=2, collate_fn=collate):
                assert batch.nbytes == 80 * 2**20 and batch.all()
                assert "/dev/shm" not in open("/proc/self/maps").read()
        print("done")
    """
    out, err = start_script(
        tmp_path, script, before=support.with_small_disk("/dev/shm", "64m")
    ).communicate()
    assert out == "done\n", err


def leave_by_break(loader):
    for _ in loader:
        break


def leave_by_exception(loader):
    with pytest.raises(ZeroDivisionError):
        for _ in loader:
            raise ZeroDivisionError


def leave_by_ctrl_c(loader):
    main, batches = threading.main_thread().ident, iter(loader)  # a fork can swallow Ctrl-C
    timer = threading.Timer(0.3, signal.pthread_kill, (main, signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        list(batches)
    timer.join()


@pytest.mark.parametrize("leave", [leave_by_break, leave_by_exception, leave_by_ctrl_c])
def test_leaving_the_loop_leaves_nothing_behind(leave):
    class Stuck(Numbered):
        def __getitem__(self, index):
            return support.FAULTS["hang_gil"]() if index == 9 else super().__getitem__(index)

    gc.collect()
    before = footprint()
    loader = DataLoader(Stuck(100), 4, num_workers=2)
    leave(loader)
    assert footprint()[:2] == before[:2]
    gc.collect()
    assert footprint() == before


def test_persistent_workers_end_with_their_loader_and_outlive_their_thread():
    gc.collect()
    before = footprint()
    loader = DataLoader(Numbered(16), 4, num_workers=2, persistent_workers=True)
    thread = threading.Thread(target=list, args=(loader,))
    thread.start()
    thread.join()
    workers = support.workers_alive()
    assert support.ids(loader) == list(range(16))
    assert (support.workers_alive(), loader.faults) == (workers, [])
    del loader
    assert footprint() == before


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_workers_die_with_a_killed_parent_even_if_they_hold_the_gil(method, tmp_path):
    script = f"""
        import multiprocessing, os, pathlib, time
        from support.loader import Faulty
        from robustload import DataLoader

        if __name__ == "__main__":
            data = Faulty(8, "hang_gil", (1,), folder=pathlib.Path({str(tmp_path)!r}))
            batches = iter(DataLoader(data, num_workers=1, multiprocessing_context={method!r}))
            next(batches)
            (worker,) = multiprocessing.active_children()
            if (bystander := os.fork()) == 0:
                time.sleep(60)
            print(worker.pid, bystander, flush=True)
            next(batches)
    """
    with start_script(tmp_path, script) as parent:
        worker, bystander = (psutil.Process(int(pid)) for pid in parent.stdout.readline().split())
        while not (tmp_path / "tries-1").exists():
            time.sleep(0.05)
        parent.kill()
    try:
        for _ in range(200):
            if not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE:
                break
            time.sleep(0.05)
        else:
            worker.kill()
            pytest.fail("the worker outlived its parent")
    except psutil.NoSuchProcess:
        pass
    finally:
        bystander.kill()


def test_a_suspended_job_is_no_hang_and_ctrl_c_ends_it_with_one_traceback(tmp_path):
    script = """
        import multiprocessing, time
        from robustload import DataLoader

        multiprocessing.set_start_method("fork")

        class Slow(list):
            def __getitem__(self, index):
                time.sleep(0.05)
                return index

        for batch in DataLoader(Slow(range(9999)), num_workers=2, sample_timeout=1):
            print(batch.item(), flush=True)
    """
    with start_script(tmp_path, script, start_new_session=True) as job:
        job.stdout.readline()
        workers = psutil.Process(job.pid).children()
        os.killpg(job.pid, signal.SIGSTOP)
        time.sleep(2)
        os.killpg(job.pid, signal.SIGCONT)
        assert [int(job.stdout.readline()) for _ in range(20)] == list(range(1, 21))
        os.killpg(job.pid, signal.SIGINT)
        errors = job.communicate()[1]
    assert errors.count("Traceback") == 1
    assert "robustload:" not in errors
    assert not any(worker.is_running() for worker in workers)


def test_tasks_larger_than_the_socket_do_not_block():
    batches = [list(range(200_000))] * 3
    loader = DataLoader(range(200_000), batch_sampler=batches, num_workers=1)
    assert [batch.sum().item() for batch in loader] == [sum(batches[0])] * 3


def test_a_batch_that_cannot_be_pickled_is_an_error_and_no_hang():
    with pytest.raises(TypeError, match="must be picklable"):
        list(DataLoader(Clean(4), num_workers=1, collate_fn=lambda _: threading.Lock()))
