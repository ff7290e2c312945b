"""Loaders run one whole epoch each, in turns of 50 ms, so that a noisy machine slows them alike.

Each runs in a process group of its own, which is stopped outside its turn. Its workers stop with
it, so it cannot prefetch on another's time, and its clock leaves those pauses out. A sleep does
go on through a pause, so this suits only work that is bound by the CPU.
"""

import math
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import ExitStack, suppress
from typing import Any, TypeVar

import psutil
from _measure import Child, touch

TURN = 0.05
_PATIENCE = 30
_Name = TypeVar("_Name", bound=Hashable)


class _Runner:
    def __init__(self, make: Callable[[], Iterable[Any]]) -> None:
        self._paused = multiprocessing.RawValue("d")
        self._given = 0.0
        self.child = Child(lambda: self._run(make))

    def await_loader(self) -> None:
        process, end = psutil.Process(self.child.pid), time.monotonic() + _PATIENCE
        while process.status() != psutil.STATUS_STOPPED and not self.child.wait(0.02):
            if time.monotonic() > end:
                raise RuntimeError(f"no loader was made within {_PATIENCE} s")
        self._stopped_at = time.perf_counter()

    def _clock(self) -> float:
        while True:
            paused, now = self._paused.value, time.perf_counter()
            if paused == self._paused.value:
                return now - paused

    def _run(self, make: Callable[[], Iterable[Any]]) -> float:
        self._loader = make()
        os.killpg(0, signal.SIGSTOP)
        start = self._clock()
        samples = sum(map(touch, self._loader))
        return samples / (self._clock() - start)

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
    rivals: Mapping[_Name, Callable[[], Iterable[Any]]], *, winner_only: bool = False
) -> dict[_Name, float]:
    """Each rival's samples a second, from `iter(loader)` to the end of the loop. NaN for one that
    hung or died."""
    with ExitStack() as stack:
        racing = {}
        for name, make in rivals.items():
            racing[name] = _Runner(make)
            stack.callback(racing[name].child.kill)
            racing[name].await_loader()
        rates = {}
        while racing and not (winner_only and rates):
            for name in [name for name, runner in racing.items() if not runner.take_turn()]:
                rates[name] = racing.pop(name).child.result()
    for name, rate in rates.items():
        if not isinstance(rate, float):
            print(f"{name} {rate}", file=sys.stderr)
    return {name: rate if isinstance(rate, float) else math.nan for name, rate in rates.items()}
