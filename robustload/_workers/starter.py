"""Starts a loader's worker processes, and keeps spare ones that have imported the libraries.

A spare has run none of the user's code, and serves one epoch at most. So each epoch gets fresh
processes and the dataset as it then is, without waiting for Python to import torch.
"""

import multiprocessing.util
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from types import ModuleType
from typing import Any

from robustload import _platform, _torch
from robustload._transport.leases import HeldBuffers
from robustload._workers import memory, worker_main
from robustload._workers.process import WorkerProcess
from robustload._workers.protocol import WorkerConfig
from robustload._workers.start import boot, main_module, processes, sending
from robustload._workers.start.open_files import OpenFiles

_USUAL_SIZE = 300 * 2**20
"""Of a process that has imported torch."""
_RANKS_PER_MACHINE = 8


class Starter:
    """One for each loader, whose spares end when this object is collected."""

    def __init__(self) -> None:
        self.context: Any = None
        """The loader's `multiprocessing_context`."""
        self._spares: list[WorkerProcess] = []
        self._made_in: object = None
        """What the spares have taken from this process. They are stale once that has changed."""
        self._modules: frozenset[str] = frozenset()
        """Those that the dataset needed when it was last sent."""
        self._owner: int | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Starter, ()

    @property
    def _method(self) -> str:
        return processes.method_of(self.context) or "spawn"

    @property
    def forks(self) -> bool:
        return self._method == "fork"

    def start(
        self, configs: Sequence[WorkerConfig], held: HeldBuffers, replacing: bool
    ) -> list[WorkerProcess]:
        """A process for each of the configs, which differ only in their numbers. One that is
        `replacing` another does not import the user's script: torch would not, in mid-epoch."""
        started: list[WorkerProcess] = []
        try:
            if self.forks:
                files = OpenFiles.before_fork(configs[0].fetch.dataset)
                for config in configs:
                    started.append(
                        WorkerProcess("fork", held, worker_main.forked, ([config], files))
                    )
                return started
            by_value = replacing or self._method == "loky"
            script = main_module.MainModule(unguarded=True) if by_value else main_module.examine()
            for _ in configs:  # all of them first, so that their imports overlap
                started.append(self._take_spare() or self._launch(held, []))
                started[-1].tell_script(script, processes.default_method())
            pickled = None
            for process, config in zip(started, configs, strict=True):
                if pickled is None or not pickled.reusable:
                    with process.handing_over():
                        pickled = sending.pickle_config(replace(config, number=0), script)
                process.assign(config.number, pickled)
                self._modules |= pickled.modules
        except BaseException:
            for process in started:
                process.close()
            raise
        return started

    def keep_spares(self, count: int, held: HeldBuffers, size: int) -> None:
        """Have at least so many, as far as memory allows. `size` is that of a working process."""
        self._drop_stale()
        ranks = min(_torch.ranks()[0], _RANKS_PER_MACHINE)
        affordable = memory.affordable_spares(
            _platform.memory_room(), (size or _USUAL_SIZE) * ranks
        )
        with suppress(OSError):  # no process is to be had now, and none is needed yet
            for _ in range(min(count - len(self._spares), affordable)):
                self._spares.append(spare := self._launch(held, self._libraries()))
                spare.set_listed(False)

    def yield_memory(self) -> None:
        """End the spares if memory has run short."""
        if self._spares and memory.is_short(_platform.memory_room()):
            self.close()

    def close(self) -> None:
        if self._owner == os.getpid():
            _end(self._spares)

    def _libraries(self) -> list[str]:
        """The installed modules that the dataset or the script needs, in the program's order."""
        names = set(self._modules)
        for value in list(vars(sys.modules["__main__"]).values()):
            if isinstance(value, ModuleType | type) or type(value) is type(_end):
                names.add(value.__name__ if isinstance(value, ModuleType) else value.__module__)
        files = (
            (name, vars(one).get("__file__"))
            for name, one in list(sys.modules.items())
            if name in names
        )
        installed = [
            name for name, file in files if "-packages" in str(file) and name != "__main__"
        ]
        return [*installed, worker_main.__name__]

    def _drop_stale(self) -> None:
        if self._owner != os.getpid():  # the first use, or a forked copy
            self._spares, self._owner = [], os.getpid()
            multiprocessing.util.Finalize(self, _end, (self._spares,), exitpriority=10)
        now = self._method, dict(os.environ), os.getcwd(), list(sys.path), list(sys.argv)
        if now != self._made_in:
            self.close()
            self._made_in = now

    def _take_spare(self) -> WorkerProcess | None:
        self._drop_stale()
        while self._spares:
            if not (spare := self._spares.pop(0)).has_exited():
                spare.set_listed(True)
                return spare
            spare.close()
        return None

    def _launch(self, held: HeldBuffers, libraries: list[str]) -> WorkerProcess:
        return WorkerProcess(self._method, held, boot.main, (libraries,))


def _end(spares: list[WorkerProcess]) -> None:
    while spares:
        spares.pop().discard()
