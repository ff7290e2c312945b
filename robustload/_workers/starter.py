"""Starts a loader's worker processes, and keeps spare ones that have done their imports.

A spare has no dataset yet, and serves one epoch at most. So each epoch gets fresh processes and
the dataset as it then is, without waiting for Python to import torch.
"""

import gc
import math
import multiprocessing
import multiprocessing.util
import os
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from robustload import _platform, _torch
from robustload._faults import policy
from robustload._workers import boot, main_module, sending, start_method, worker_main
from robustload._workers.leases import HeldBuffers
from robustload._workers.open_files import OpenFiles
from robustload._workers.process import WorkerProcess
from robustload._workers.protocol import WorkerConfig

_USUAL_SIZE = 300 * 2**20
"""Of a process that has imported torch, until one has been measured."""
_RANKS_PER_MACHINE = 8


class _Surroundings(NamedTuple):
    """What a new interpreter takes from this process. A spare is stale once that has changed."""

    context: Any
    script: main_module.MainModule
    environment: dict[str, str]
    folder: str
    search_path: list[str]
    arguments: list[str]
    sources: dict[str, int]
    """When the file of each module that a spare imports was last changed."""


class Starter:
    """One for each loader, whose spares end when this object is collected."""

    def __init__(self) -> None:
        self.chosen: Any = None
        """The loader's `multiprocessing_context`."""
        self.left_fork = False
        """Forked workers were found to hang."""
        self._spares: list[WorkerProcess] = []
        self._made_in: _Surroundings | None = None
        self._modules: frozenset[str] = frozenset()
        """Those that the dataset needed when it was last sent."""
        self._size = _USUAL_SIZE
        self._owner: int | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Starter, ()

    @property
    def fork(self) -> policy.Fork:
        if self.chosen is not None or start_method.is_chosen() or start_method.current() != "fork":
            return "settled"
        return "left" if self.left_fork else "default"

    def context(self, spawned_trial: bool = False) -> Any:
        if spawned_trial or self.fork == "left":
            return multiprocessing.get_context("spawn")
        return self.chosen or multiprocessing.get_context(start_method.current())

    def start(
        self, configs: Sequence[WorkerConfig], held: HeldBuffers, spawned_trial: bool = False
    ) -> list[WorkerProcess]:
        """A process for each of the configs, which differ only in their numbers."""
        context = self.context(spawned_trial)
        deadline = time.monotonic() + (policy.SPAWN_WAIT if spawned_trial else math.inf)
        processes: list[WorkerProcess] = []
        try:
            if context.get_start_method() == "fork":
                files = OpenFiles.before_fork(configs[0].fetch.dataset)
                for config in configs:
                    arguments = [config], files, gc.isenabled()
                    processes.append(WorkerProcess(context, held, worker_main.forked, arguments))
            else:
                now = self._surroundings(context)
                for _ in configs:  # all of them first, so that their imports overlap
                    processes.append(self._take_spare(now) or self._launch(now, held))
                self._send(processes, configs, now.script, deadline)
        except BaseException:
            for process in processes:
                process.close()
            raise
        return processes

    def measure(self, process: WorkerProcess) -> None:
        """Take a working process's size as that of a spare."""
        self._size = _platform.memory_use(process.pid).private or self._size

    def keep_spares(self, count: int, held: HeldBuffers) -> None:
        """Have at least so many, as far as memory allows."""
        if (context := self.context()).get_start_method() == "fork":
            return
        now = self._surroundings(context)
        self._drop_stale(now)
        ranks = min(_torch.ranks()[0], _RANKS_PER_MACHINE)
        affordable = policy.affordable_spares(_platform.memory_room(), self._size * ranks)
        with suppress(OSError):  # no process is to be had now, and none is needed yet
            for _ in range(min(count - len(self._spares), affordable)):
                self._spares.append(spare := self._launch(now, held))
                spare.set_listed(False)

    def yield_memory(self) -> None:
        """End the spares if memory has run short."""
        if self._spares and policy.is_short(_platform.memory_room()):
            self.close()

    def close(self) -> None:
        if self._owner == os.getpid():
            _end(self._spares)

    def _surroundings(self, context: Any) -> _Surroundings:
        sources = {}
        for name in self._modules | {"__main__"}:
            with suppress(KeyError, OSError, TypeError):
                sources[name] = os.stat(vars(sys.modules[name])["__file__"]).st_mtime_ns
        script, environment = main_module.examine(), dict(os.environ)
        return _Surroundings(
            context, script, environment, os.getcwd(), list(sys.path), list(sys.argv), sources
        )

    def _drop_stale(self, now: _Surroundings) -> None:
        if self._owner != os.getpid():  # the first use, or a forked copy
            self._spares, self._owner = [], os.getpid()
            multiprocessing.util.Finalize(self, _end, (self._spares,), exitpriority=10)
        if now != self._made_in:
            self.close()
            self._made_in = now

    def _take_spare(self, now: _Surroundings) -> WorkerProcess | None:
        self._drop_stale(now)
        while self._spares:
            if not (spare := self._spares.pop(0)).has_exited():
                spare.set_listed(True)
                return spare
            spare.close()
        return None

    def _launch(self, now: _Surroundings, held: HeldBuffers) -> WorkerProcess:
        arguments = now.script, start_method.current(), sorted(self._modules)
        return WorkerProcess(now.context, held, boot.main, arguments)

    def _send(
        self,
        processes: list[WorkerProcess],
        configs: Sequence[WorkerConfig],
        script: main_module.MainModule,
        deadline: float,
    ) -> None:
        pickled, in_place_of_fork = None, self.fork != "settled"
        for process, config in zip(processes, configs, strict=True):
            if pickled is None or not pickled.reusable:
                with process.handing_over():
                    pickled = sending.pickle_config(
                        replace(config, number=0), script, in_place_of_fork
                    )
            process.assign(config.number, pickled, script, deadline)
            self._modules |= pickled.modules


def _end(spares: list[WorkerProcess]) -> None:
    while spares:
        spares.pop().discard()
