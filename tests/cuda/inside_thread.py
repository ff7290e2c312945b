"""The pinning thread works while the user is busy, and changes nothing else."""

import gc
import itertools
import os
import signal
import sys
import threading
import time
import weakref

import pytest
import torch
from support import loader as support
from support.cuda import pin_threads, until
from support.loader import Clean, CleanStream, Faulty, assert_same, footprint, seed_all

from robustload import DataLoader

HOWS = pytest.mark.parametrize("how", [{"device": "cuda"}, {"pin_memory": True}], ids=str)


class Hooked:
    """A batch whose pinning calls `Hooked.hook` with its first index."""

    def __init__(self, indices):
        self.index = indices[0]

    def pin_memory(self):
        Hooked.hook(self.index)
        return self


@pytest.fixture
def hooked(monkeypatch):
    def loader(hook, dataset=range(12), **options):
        monkeypatch.setattr(Hooked, "hook", hook, raising=False)
        options = {"num_workers": 2, "pin_memory": True, **options}
        return DataLoader(dataset, collate_fn=Hooked, **options)

    return loader


@pytest.fixture(autouse=True)
def _no_thread_is_left():
    yield
    if pin_threads():
        gc.collect()
    assert not pin_threads()


def on_host(batches):
    return [[tensor.cpu() for tensor in batch] for batch in batches]


@HOWS
@pytest.mark.parametrize("dataset", [Clean(22, "large"), CleanStream(22)], ids=["map", "stream"])
def test_the_batches_of_persistent_workers_are_torchs(dataset, how):
    def epochs(kind, **options):
        seed_all(0)
        shuffle = isinstance(dataset, Clean)
        loader = kind(dataset, 3, shuffle, num_workers=2, persistent_workers=True, **options)
        return on_host([*loader, *loader])

    assert_same(epochs(DataLoader, **how), epochs(torch.utils.data.DataLoader))


@pytest.mark.parametrize("how", [{}, {"pin_memory": False, "device": "cuda"}], ids=str)
def test_every_batch_that_arrives_between_two_steps_is_pinned_then(hooked, how):
    pinned = []
    batches = iter(hooked(pinned.append, range(40), prefetch_factor=4, **how))
    for step in (1, 2, 3):
        until(lambda step=step: len(pinned) == 8 * step)
        assert sorted(pinned) == list(range(8 * step))
        for _ in range(8):
            next(batches)


@HOWS
def test_a_pinned_batch_does_not_wait_for_the_pinning_of_a_later_one(hooked, how):
    begun, release, released = threading.Event(), threading.Event(), []

    def hook(index):
        if index == 2:
            begun.set()
            released.append(release.wait(5))

    batches = iter(hooked(hook, num_workers=1, prefetch_factor=4, **how))
    assert begun.wait(20)
    assert [next(batches).index, next(batches).index] == [0, 1]
    release.set()
    assert ([batch.index for batch in batches], released) == (list(range(2, 12)), [True])


def test_later_batches_are_pinned_while_the_user_waits_for_a_slow_one(hooked, tmp_path):
    class Slow(list):
        def __getitem__(self, index):
            until(lambda: index or (tmp_path / "3").exists())
            return index

    loader = hooked(lambda index: (tmp_path / str(index)).touch(), Slow(range(6)), on_error="raise")
    assert [batch.index for batch in loader] == list(range(6))


@HOWS
def test_out_of_order_a_slow_batch_is_overtaken(how, tmp_path):
    class Slow(list):
        def __getitem__(self, index):
            until(lambda: index or (tmp_path / "go").exists())
            return index

    seen = []
    for batch in DataLoader(Slow(range(12)), num_workers=2, in_order=False, **how):
        seen.append(batch.cpu().item())
        if len(seen) == 6:
            (tmp_path / "go").touch()
    assert sorted(seen) == list(range(12)) and seen.index(0) >= 6


@pytest.mark.parametrize(
    "options",
    [{"num_workers": 2}, {"num_workers": 2, "device": "meta"}, {"device": "cuda", "isolate": True}],
    ids=str,
)
def test_a_loader_with_nothing_to_pin_ahead_has_no_thread(options):
    threads = threading.enumerate()
    assert [threading.enumerate() for _ in DataLoader(range(8), 2, **options)] == [threads] * 4


def test_a_state_knows_nothing_of_the_batches_that_are_pinned_ahead(hooked):
    pinned = []
    dtypes = [torch.float32, torch.bool, torch.float64, torch.bool]

    def loader():
        def collate(indices):
            return torch.ones(1, dtype=dtypes[indices[0]]), Hooked(indices)

        made = hooked(pinned.append, range(4))
        made.collate_fn = collate
        return made

    first, resumed = loader(), loader()
    batches = iter(first)
    next(batches)
    until(lambda: len(pinned) == 4)
    resumed.load_state_dict(first.state_dict())
    for rest in (batches, resumed):
        assert [batch[0].dtype for batch in rest] == [torch.float32, torch.float64, torch.float64]


def test_an_error_in_pinning_comes_at_its_turn_and_the_loop_can_go_on(hooked):
    def hook(index):
        if index == 3:
            raise KeyError("the user's bug")

    batches = iter(hooked(hook, range(6)))
    assert [next(batches).index for _ in range(3)] == [0, 1, 2]
    with pytest.raises(KeyError, match="the user's bug"):
        next(batches)
    assert [batch.index for batch in batches] == [4, 5]


def test_an_error_in_reading_the_workers_reaches_the_user(hooked, monkeypatch):
    def fail():
        failed.set()
        raise OSError("too many open files")

    failed, batches = threading.Event(), iter(hooked(int))
    assert next(batches).index == 0
    with monkeypatch.context() as patch:
        patch.setattr(batches._epoch.runner, "receive_answers", fail)
        batches._epoch._pins.wake()
        assert failed.wait(20)
    until(lambda: not pin_threads())
    with pytest.raises(OSError, match="too many"):
        next(batches)
    assert [batch.index for batch in batches] == list(range(1, 12))


def test_the_timeout_covers_pinning(hooked):
    release, begun = threading.Event(), threading.Event()
    batches = iter(hooked(lambda _: (begun.set(), release.wait(20)), num_workers=1, timeout=0.2))
    assert begun.wait(20)
    with pytest.raises(RuntimeError, match=r"timed out .* still being pinned"):
        next(batches)
    release.set()


def test_a_dead_worker_is_noticed_while_every_batch_is_ready(hooked):
    class Dies(list):
        def __getitem__(self, index):
            return support.FAULTS["kill"]() if index == 6 else index

    pinned = []
    batches = iter(hooked(pinned.append, Dies(range(8)), num_workers=1, prefetch_factor=8))
    (worker,) = support.workers_alive()
    until(lambda: len(pinned) == 6 and worker.status() == "zombie")
    next(batches)
    assert not worker.is_running()


@pytest.mark.parametrize("fault", ["exception", "segv"])
def test_faults_are_handled_as_without_pinning(fault):
    def run(**options):
        seed_all(0)
        loader = DataLoader(Faulty(24, fault, (5, 17)), 2, True, num_workers=2, **options)
        batches = on_host(batch for batch in loader if not time.sleep(0.01))
        return batches, [(one.index, one.action) for one in loader.faults]

    assert_same(run(max_bad=None, device="cuda"), run(max_bad=None))


def next_until(batches, calls):
    """`next`, with a Ctrl-C at the given one of the places where Python looks for signals."""

    def watch(frame, event, _):
        nonlocal calls
        calls -= event in ("call", "c_return") and "robustload" in frame.f_code.co_filename
        if calls < 0:
            raise KeyboardInterrupt

    sys.setprofile(watch)
    try:
        return next(batches)
    finally:
        sys.setprofile(None)


def test_ctrl_c_at_any_instant_loses_and_repeats_nothing():
    loader = DataLoader(range(10**6), num_workers=1, device="cuda")
    batches, seen = iter(loader), []
    for calls in itertools.count(3, 7):
        seen.append(next(batches))
        until(lambda: batches._epoch._pins._next)  # so that `next` takes a short way
        try:
            seen.append(next_until(batches, calls))
            break
        except KeyboardInterrupt:
            assert not pin_threads()
    assert calls > 50
    assert [batch.cpu().item() for batch in seen] == list(range(len(seen)))


@pytest.mark.parametrize("fork", ["another loader", "the user"])
def test_nothing_forks_while_the_thread_holds_a_lock(hooked, fork):
    lock, held = threading.Lock(), threading.Event()

    def hook(_):
        with lock:
            held.set()
            time.sleep(0.2)

    batches = iter(hooked(hook))
    assert held.wait(20)
    if fork == "the user":
        if (child := os.fork()) == 0:
            os._exit(lock.locked())
        assert os.waitpid(child, 0)[1] == 0
    else:
        other = DataLoader(range(2), num_workers=2, collate_fn=lambda _: lock.locked())
        assert list(other) == [False, False]
    assert next(batches).index == 0


def test_ctrl_c_is_not_lost_while_a_new_worker_waits_for_the_thread(hooked):
    begun, release = threading.Event(), threading.Event()
    batches = iter(hooked(lambda _: (begun.set(), release.wait(20))))
    assert begun.wait(20)
    timer = threading.Timer(0.3, signal.pthread_kill, (threading.get_ident(), signal.SIGINT))
    timer.start()
    with pytest.raises(KeyboardInterrupt):
        iter(DataLoader(range(2), num_workers=1))
    timer.join()
    release.set()
    assert next(batches).index == 0


@HOWS
@pytest.mark.parametrize("persistent", [False, True])
def test_nothing_outlives_an_abandoned_epoch(how, persistent):
    gc.collect()
    before, memory = footprint(), torch.cuda.memory_allocated()
    loader = DataLoader(Clean(99, "large"), 2, num_workers=2, persistent_workers=persistent, **how)
    for _ in range(2):
        batches = iter(loader)
        next(batches)
        assert len(pin_threads()) == 1
        del batches
    del loader
    assert (footprint(), pin_threads(), torch.cuda.memory_allocated()) == (before, [], memory)


def test_persistent_workers_have_no_thread_between_epochs():
    loader = DataLoader(range(4), 2, num_workers=2, persistent_workers=True, pin_memory=True)
    batches = iter(loader)
    next(batches), next(batches)
    assert support.workers_alive() and not pin_threads()


def test_the_thread_keeps_no_batch_that_has_been_delivered(hooked):
    batches = iter(hooked(int))
    delivered = weakref.ref(next(batches))
    until(lambda: delivered() is None)


def test_the_collector_may_close_a_loader_from_the_thread_itself(hooked, capfd):
    dropped = threading.Event()
    cycle = [iter(hooked(lambda _: (dropped.wait(20), gc.collect())))]
    cycle.append(cycle)
    del cycle
    dropped.set()
    until(lambda: not pin_threads())
    assert (support.workers_alive(), capfd.readouterr().err) == ([], "")
