"""Signals and Ctrl-C reach the user's code, and the state is right wherever they land."""

import bdb
import itertools
import signal
import sys

import pytest
from support import loader as support
from support.loader import Clean, CleanStream, Faulty, FaultyBatched, assert_same, seed_all
from torch.utils import data

from robustload import DataLoader


class Preempted(Exception):
    pass


def raising(error):
    def handler(*_):
        raise error

    return handler


@pytest.fixture
def on_signal(monkeypatch):
    """Sets the handler of the signal that the fault named "signal" raises."""
    monkeypatch.setitem(support.FAULTS, "signal", lambda: signal.raise_signal(signal.SIGTERM))
    before = signal.getsignal(signal.SIGTERM)
    yield lambda handler: signal.signal(signal.SIGTERM, handler)
    signal.signal(signal.SIGTERM, before)


@pytest.mark.parametrize("kind", [Faulty, FaultyBatched, support.FaultyStream])
def test_a_handlers_exception_reaches_the_user_who_can_go_on(kind, on_signal, tmp_path):
    on_signal(raising(Preempted))
    seed_all(0)
    loader = DataLoader(kind(12, "signal", (5,), times=1, folder=tmp_path), 4)
    batches = iter(loader)
    seen = [next(batches)]
    with pytest.raises(Preempted):
        next(batches)
    seen += batches
    seed_all(0)
    assert_same(seen, list(data.DataLoader(Clean(12), 4)))
    assert loader.faults == []


def test_a_handler_for_stopping_is_known_though_it_drops_its_frame_or_raises_a_timeout(on_signal):
    def handler(number, frame):
        del number, frame
        raise TimeoutError("the job's time is up")

    on_signal(handler)
    with pytest.raises(TimeoutError, match="time is up"):
        list(DataLoader(Faulty(12, "signal", (5,)), 4))


@pytest.mark.skipif(not hasattr(signal, "SIGALRM"), reason="this system has no alarm signal")
def test_a_timeout_from_an_alarm_is_the_samples_fault(monkeypatch):
    def ring():
        before = signal.signal(signal.SIGALRM, raising(TimeoutError))
        try:
            signal.raise_signal(signal.SIGALRM)
        finally:
            signal.signal(signal.SIGALRM, before)

    monkeypatch.setitem(support.FAULTS, "alarm", ring)
    loader = DataLoader(Faulty(12, "alarm", (5,)), 4, retries=0)
    assert len(support.ids(loader)) == 11
    assert [(fault.index, fault.action) for fault in loader.faults] == [(5, "skipped")]


def test_quitting_the_debugger_quits(monkeypatch):
    monkeypatch.setitem(support.FAULTS, "quit", raising(bdb.BdbQuit))
    with pytest.raises(bdb.BdbQuit):
        list(DataLoader(Faulty(12, "quit", (5,)), 4))


class Counted(data.Sampler):
    """Its state moves with every index, so it is wrong in the middle of a batch."""

    position = 0

    def __iter__(self):
        while self.position < 16:
            self.position += 1
            yield self.position * 7 % 16

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


SETUPS = {
    "shuffled": lambda: {"dataset": Clean(16), "shuffle": True},
    "sampler with a state": lambda: {"dataset": Clean(16), "sampler": Counted()},
    "stream": lambda: {"dataset": CleanStream(16)},
}


def next_with_a_handler_at(moment, batches, handler):
    """`next(batches)`, calling `handler` as the `moment`th Python function inside it starts, which
    is where the interpreter runs signal handlers."""
    calls = itertools.count()

    def on_call(frame, event, argument):
        # A signal in a finaliser is Python's to swallow.
        if next(calls) == moment and frame.f_code.co_name != "__del__":
            sys.settrace(None)
            handler()

    sys.settrace(on_call)
    try:
        return next(batches)
    finally:
        sys.settrace(None)


@pytest.mark.slow
@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize(("workers", "stride"), [(0, 1), (1, 11)])
@pytest.mark.parametrize("how", ["state in the handler", "state after Ctrl-C", "going on"])
def test_wherever_a_signal_lands_no_batch_is_lost_or_changed(setup, workers, stride, how):
    def make():
        return DataLoader(batch_size=4, num_workers=workers, **SETUPS[setup]())

    def handler():
        states.append(loader.state_dict())
        if how != "state in the handler":
            raise KeyboardInterrupt

    seed_all(0)
    expected = list(make())
    for moment in range(0, 400, stride):
        seed_all(0)
        loader, states = make(), []
        batches = iter(loader)
        seen = [next(batches)]
        try:
            next_with_a_handler_at(moment, batches, handler)
        except KeyboardInterrupt:
            states.append(loader.state_dict())
        if not states:
            break
        if how != "going on":
            batches = make()
            batches.load_state_dict(states[-1])
        assert_same(seen + list(batches), expected)
    assert moment > 10
