"""One worker process, as the main process sees it: start it, watch it, end it, examine it."""

import gc
import multiprocessing
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psutil

from robustload import _platform
from robustload._faults.crash_report import WorkerExit
from robustload._fetch import progress
from robustload._workers import worker_main
from robustload._workers.leases import HeldBuffers, Leases
from robustload._workers.protocol import DropSlab, NewSlab, WorkerConfig

_STACK_WAIT = 1.0
_KILL_WAIT = 5.0


class WorkerProcess:
    def __init__(self, context: Any, config: WorkerConfig, held: HeldBuffers) -> None:
        self._number = config.number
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
        try:
            arguments = (link.child_end, [config], gc.isenabled())
            self._process = context.Process(target=worker_main.main, args=arguments, daemon=True)
            _start(self._process)
        except BaseException:
            link.started(None)
            link.close()
            raise
        self.pid: int = self._process.pid
        link.started(self.pid)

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
        # Where SIGCHLD is ignored, a child vanishes without leaving an exit code.
        return self._process.exitcode is not None or not psutil.pid_exists(self.pid)

    def observe(self, seconds: float) -> None:
        """Add `seconds` to the time without progress, unless there has been some."""
        seen = self._progress.slots[:3].tolist()
        self.stalled = self.stalled + seconds if seen == self._seen else 0.0
        self._seen, self.phase = seen, seen[progress.PHASE]
        self.forward_output()
        with suppress(psutil.Error):
            self._rss = max(self._rss, psutil.Process(self.pid).memory_info().rss)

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
        return self._link.live_stack(self.pid)

    def examine(self, hung_for: float | None, index_at: Callable[[int], Any]) -> WorkerExit:
        """End the process if it still runs, and say what it was doing."""
        suspended = hung_for is not None and self.is_suspended()
        if hung_for is not None and not self.has_exited():
            _platform.stop(self.pid, dump_stack=True)
        self._end(_STACK_WAIT)
        steps, slots = self._progress, self._progress.slots
        phase, index = slots[progress.PHASE], self.sample_in_hand(index_at)
        reading, decoder = steps.read_reading() if index is not None else (None, None)
        return WorkerExit(
            worker=self._number,
            pid=self.pid,
            exit=_platform.classify_exit(self._process.exitcode),
            hung_for=hung_for,
            suspended=suspended,
            phase=progress.PHASE_NAMES[phase],
            index=index,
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

    def close(self, patience: float = 0.0) -> None:
        """End the process, after `patience` seconds. Slabs that the user holds stay mapped."""
        if self._closed:
            return
        try:
            self._end(patience)
            self.forward_output()
        finally:
            self._closed = True
            self._link.close()
            self.leases.slabs.clear()
        if self._process.exitcode is not None:
            self._process.close()

    def _end(self, patience: float) -> None:
        if not self._wait(patience):
            _platform.stop(self.pid, dump_stack=False)
            self._wait(_KILL_WAIT)  # it may be stuck in the kernel, on a dead mount

    def _wait(self, seconds: float) -> bool:
        end, pause = time.monotonic() + seconds, 0.0005
        while not self.has_exited():
            if time.monotonic() >= end:
                return False
            time.sleep(pause)
            pause = min(1.3 * pause, 0.02)
        return True


def _start(process: Any) -> None:
    """A daemonic process may have no children, lest they be orphaned; ours die with it. And a
    forked child must not collect garbage before it has frozen what it inherits."""
    current, collecting = multiprocessing.current_process(), gc.isenabled()
    daemonic = current.daemon
    gc.disable()
    try:
        if daemonic:
            current.daemon = False
        _platform.between_steps(process.start)
    finally:
        if daemonic:
            current.daemon = True
        if collecting:
            gc.enable()
