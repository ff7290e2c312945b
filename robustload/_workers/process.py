"""One worker process, as the main process sees it: start it, watch it, end it, examine it."""

import multiprocessing.process
import pickle
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any

import psutil

from robustload import _platform
from robustload._faults.crash_report import WorkerExit
from robustload._fetch import progress
from robustload._transport.buffers import DropSlab, NewSlab
from robustload._transport.leases import HeldBuffers, Leases
from robustload._workers.start import processes
from robustload._workers.start.code_pickler import CodePickler
from robustload._workers.start.main_module import MainModule
from robustload._workers.start.messages import Assignment, Deferred, Piece, Script
from robustload._workers.start.sending import Pickled
from robustload._workers.task import TICK

_STACK_WAIT = 1.0
_KILL_WAIT = 5.0
_PIECE = 2**22
_mapped: dict[int, memoryview] = {}
"""Of each open process. The garbage collector must not unmap that before it closes the pool."""


class WorkerProcess:
    """The process runs `main(its end of the link, *arguments)`."""

    def __init__(
        self, method: str, held: HeldBuffers, main: Callable[..., None], arguments: tuple[Any, ...]
    ) -> None:
        self.start_method: str = method
        self.leases = Leases(held)
        self.answers = 0
        """How many tasks' answers have been read."""
        self.phase = progress.SETUP
        """At the last look."""
        self.stalled = 0.0
        """Seconds for which the supervisor has seen no progress."""
        self._seen: list[int] = []
        self._rss = 0
        self._closed = False
        self._link = link = _platform.WorkerLink(progress.SIZE)
        self.channel, self._progress = link.channel, progress.Progress(link.progress)
        _mapped[id(self)] = link.progress
        self._script: MainModule | None = None
        """Set in a process that was not forked, and so may lack the program's classes."""
        try:
            self._process = processes.start(method, main, (link.child_end, *arguments))
        except BaseException:
            link.started(None)
            link.close()
            del _mapped[id(self)]
            raise
        self.pid: int = self._process.pid
        link.started(self.pid)

    def set_listed(self, listed: bool) -> None:
        """A spare stays out of `multiprocessing.active_children()`, which programs wait for."""
        children = vars(multiprocessing.process)["_children"]
        (children.add if listed else children.discard)(self._process)

    def handing_over(self) -> AbstractContextManager[None]:
        return _platform.handing_over(self._process, self.channel)

    def tell_script(self, script: MainModule, start_method: str) -> None:
        self._script = script
        self.channel.send(Script(script, start_method))

    def assign(self, number: int, pickled: Pickled) -> None:
        """Give a process that was not forked its dataset. As under torch, this waits for the
        process to take a large one, which so is not held in memory once for each worker."""
        data, channel = pickled.data, self.channel
        for start in range(0, len(data), _PIECE):
            channel.send(Piece(data[start : start + _PIECE]))
            while channel.unsent and not self.has_exited():
                _platform.wait((), [channel], TICK)
                channel.flush()
        channel.send(Assignment(number, pickle.dumps(pickled.settings)))

    def send(self, message: Any) -> None:
        if self._script is not None and not self.answers:
            message = Deferred(CodePickler(self._script).dumps(message))
        self.channel.send(message)

    def receive(self) -> bool:
        if not self.channel.receive():
            return False
        self.stalled = 0.0
        return True

    def next_message(self) -> Any:
        """The next message that is not about slabs, or `None`."""
        messages = self.channel.messages
        while messages:
            message = messages.popleft()
            if isinstance(message, NewSlab):
                slab = _platform.SharedBuffer.attach(message.token, self.channel)
                self.leases.slabs[message.number] = slab
            elif isinstance(message, DropSlab):
                del self.leases.slabs[message.number]
            else:
                return message
        return None

    @property
    def unread_answers(self) -> int:
        """Tasks that the process has finished, and whose answers have not been read."""
        return self._progress.slots[progress.ANSWERED] - self.answers

    def has_exited(self) -> bool:
        """A grandchild can hold the socket open, so the end of the socket does not tell."""
        if self._process.exitcode is not None:
            return True
        # A fork server's child vanishes too, but its code is on the way.
        return self.start_method != "forkserver" and _platform.has_vanished(self.pid)

    def observe(self, seconds: float) -> None:
        """Add `seconds` to the time without progress, unless there has been some."""
        seen = self._progress.slots[:3].tolist()
        self.stalled = self.stalled + seconds if seen == self._seen else 0.0
        self._seen, self.phase = seen, seen[progress.PHASE]
        self.forward_output()
        with suppress(psutil.Error):
            self._rss = max(self._rss, psutil.Process(self.pid).memory_info().rss)

    def is_hung(self, limit: float) -> bool:
        """Imports and `worker_init_fn` take what they need."""
        return self.stalled >= limit and (self.phase != progress.SETUP or self.is_suspended())

    def is_suspended(self) -> bool:
        try:
            return bool(psutil.Process(self.pid).status() == psutil.STATUS_STOPPED)
        except psutil.Error:
            return False

    def forward_output(self) -> None:
        """The worker's stderr goes to a file, for crash reports, and from there to ours."""
        self._link.forward_output()

    def sample_in_hand(self, index_at: Callable[[int], Any]) -> Any:
        """The index of the sample that is loading, or `None`. `index_at` gives the index at a
        position in the batch or the stream."""
        slots = self._progress.slots
        if slots[progress.PHASE] == progress.NAMED:
            return self._progress.read_index()
        in_loop = slots[progress.PHASE] == progress.SAMPLE
        return index_at(slots[progress.POSITION]) if in_loop else None

    def live_stack(self) -> str:
        return self._link.live_stack()

    def examine(
        self, worker: int, hung_for: float | None, index_at: Callable[[int], Any]
    ) -> WorkerExit:
        """End the process if it still runs, and say what it was doing."""
        suspended = hung_for is not None and self.is_suspended()
        if hung_for is not None and not self.has_exited():
            self._link.abort()
        self._end(_STACK_WAIT)
        steps, slots = self._progress, self._progress.slots
        phase, index = slots[progress.PHASE], self.sample_in_hand(index_at)
        if slots[progress.REHEARSING]:
            phase, index = progress.REPLAY, None
        reading, decoder = steps.read_reading() if index is not None else (None, None)
        return WorkerExit(
            worker=worker,
            pid=self.pid,
            exit=_platform.classify_exit(self._process.exitcode),
            hung_for=hung_for,
            suspended=suspended,
            phase=progress.PHASE_NAMES[phase],
            index=index,
            position=slots[progress.POSITION],
            key=steps.read_key(),
            reading=reading,
            decoder=decoder,
            opened=steps.read_opened() if phase == progress.NAMED else {},
            traceback=self._link.stack(),
            stderr=self._link.last_output(),
            rss=self.peak_memory or None,
        )

    @property
    def peak_memory(self) -> int:
        return max(self._rss, self._progress.slots[progress.PEAK_RSS])

    def discard(self) -> None:
        """End a process that never got work. What it printed on its way concerns nobody."""
        self.close(forward_output=False)

    def close(self, patience: float = 0.0, *, forward_output: bool = True) -> None:
        """End the process, after `patience` seconds. Slabs that the user holds stay mapped."""
        if self._closed:
            return
        try:
            self._end(patience)
            if forward_output:
                self.forward_output()
        finally:
            self._closed = True
            self._link.close()
            _mapped.pop(id(self), None)
            self.leases.slabs.clear()
        if self._process.exitcode is not None:
            self._process.close()

    def _end(self, patience: float) -> None:
        if not self._wait(patience):
            self._link.kill()
            self._wait(_KILL_WAIT)  # it may be stuck in the kernel, on a dead mount

    def _wait(self, seconds: float) -> bool:
        end, pause = time.monotonic() + seconds, 0.0005
        while not self.has_exited():
            if time.monotonic() >= end:
                return False
            time.sleep(pause)
            pause = min(1.3 * pause, 0.02)
        return True
