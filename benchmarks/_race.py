"""Loaders race in turns of a twentieth of a second, so that a noisy machine slows them all alike.

Each runs in a process group of its own, which is stopped outside its turn. Its workers stop with
it, so it cannot prefetch on another's time, and its clock leaves those pauses out. A sleep does
go on through a pause, so this suits only work that is bound by the CPU.
"""

import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import ExitStack, suppress
from itertools import islice
from typing import Any, NamedTuple, TypeVar

import psutil
from _measure import Child, touch

TURN = 0.05
WARM_UP = 10
"""Batches before the clock starts."""
_PATIENCE = 120
_Name = TypeVar("_Name", bound=Hashable)


class Run(NamedTuple):
    rate: float
    """Samples a second."""
    first_batch: float
    main_cpu: float
    """Seconds of CPU in the main process for each batch."""


class _Runner:
    def __init__(self, make: Callable[[], Iterable[Any]], seconds: float, batches: int) -> None:
        self._paused = multiprocessing.RawValue("d")
        self._given = 0.0
        self.child = Child(lambda: self._run(make, seconds, batches))

    def await_first_batch(self) -> None:
        process, end = psutil.Process(self.child.pid), time.monotonic() + _PATIENCE
        while process.status() != psutil.STATUS_STOPPED and not self.child.wait(0.02):
            if time.monotonic() > end:
                raise RuntimeError(f"no first batch came within {_PATIENCE} s")
        self._stopped_at = time.perf_counter()

    def _clock(self) -> float:
        while True:
            paused, now = self._paused.value, time.perf_counter()
            if paused == self._paused.value:
                return now - paused

    def _run(self, make: Callable[[], Iterable[Any]], seconds: float, least: int) -> Run:
        loader = make()
        start = time.perf_counter()
        batches = iter(loader)
        touch(next(batches))
        first_batch = time.perf_counter() - start
        os.killpg(0, signal.SIGSTOP)
        for batch in islice(batches, WARM_UP - 1):
            touch(batch)
        start, cpu = self._clock(), time.process_time()
        samples = 0
        for steps, batch in enumerate(batches, 1):
            samples += touch(batch)
            elapsed = self._clock() - start
            if elapsed >= seconds and steps >= least and not steps % 2:  # workers answer in pairs
                break
        run = Run(samples / elapsed, first_batch, (time.process_time() - cpu) / steps)
        self._loader = batches  # shutting it down is no part of the race
        return run

    def take_turn(self) -> bool:
        """Whether it has more to do."""
        self._paused.value += time.perf_counter() - self._stopped_at
        with suppress(ProcessLookupError):
            os.killpg(self.child.pid, signal.SIGCONT)
            ended = self.child.wait(TURN)
            os.killpg(self.child.pid, signal.SIGSTOP)
            self._stopped_at = time.perf_counter()
            self._given += TURN
            return not ended and self._given < _PATIENCE
        return False


def race(
    rivals: Mapping[_Name, Callable[[], Iterable[Any]]], seconds: float, batches: int = 30
) -> dict[_Name, Run]:
    """One run of each rival, of at least so many seconds and batches."""
    with ExitStack() as stack:
        runners = {}
        for name, make in rivals.items():
            runners[name] = _Runner(make, seconds, batches)
            stack.callback(runners[name].child.kill)
            runners[name].await_first_batch()
        racing = list(runners.values())
        while racing:
            racing = [runner for runner in racing if runner.take_turn()]
        runs = {name: runner.child.result() for name, runner in runners.items()}
    for name, run in runs.items():
        if not isinstance(run, Run):
            raise RuntimeError(f"{name} {run}")
    return runs
