"""One worker process, as the main process sees it: start it, watch it, end it, examine it."""

import fcntl
import multiprocessing
import os
import signal
import socket
import time
import weakref
from contextlib import suppress
from typing import Any

import psutil

from robustload._faults.report import Death
from robustload._fetch import crumb
from robustload._workers import child, memory
from robustload._workers.channel import Channel
from robustload._workers.leases import Kept, Leases
from robustload._workers.messages import DropSlab, Identity, NewSlab

_EVIDENCE_BYTES = 16384
_ABORT_WAIT = 1.0
_KILL_WAIT = 5.0
_ours: "weakref.WeakSet[WorkerProcess]" = weakref.WeakSet()


def _disown_after_fork() -> None:
    """A forked child that held a worker's lifeline would keep that worker alive."""
    for worker in list(_ours):
        worker.release()


os.register_at_fork(after_in_child=_disown_after_fork)


class WorkerProcess:
    def __init__(self, context: Any, identity: Identity, kept: Kept) -> None:
        self.number = identity.number
        self.leases = Leases(kept)
        self._descriptors: list[int] = []
        self._forwarded = 0
        self._rss = 0
        self.progress = [crumb.SETUP, 0, 0]
        """The crumb's phase, position and beat at the last look."""
        self.stalled = 0.0
        """Seconds for which the supervisor has seen no progress."""
        ours, theirs = socket.socketpair()
        self.channel = Channel(ours, blocking=False)
        _ours.add(self)
        try:
            with theirs:
                self._hand_over_descriptors()
                self._process = context.Process(
                    target=child.main, args=(theirs, [identity]), daemon=True
                )
                _start(self._process)
        except BaseException:
            self.release()
            raise
        self.pid: int = self._process.pid

    def _hand_over_descriptors(self) -> None:
        their_lifeline, lifeline = os.pipe()
        self._descriptors.append(lifeline)
        try:
            self._record = memory.create(crumb.SIZE)  # the crumb, and after it the stack
            self._descriptors.append(self._record)
            self._stderr = memory.create()
            self._descriptors.append(self._stderr)
            fcntl.fcntl(self._stderr, fcntl.F_SETFL, os.O_APPEND)
            window = memory.Mapping(self._record, crumb.SIZE).window()
            self.crumb = crumb.Crumb(memory.view_of(window))
            self.channel.send(None, [their_lifeline, self._record, self._stderr])
        finally:
            os.close(their_lifeline)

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
                self.leases.add(message.number, message.size, self.channel.descriptors.popleft())
            elif isinstance(message, DropSlab):
                del self.leases.mappings[message.number]
            else:
                return message
        return None

    def has_exited(self) -> bool:
        """A grandchild can hold the socket open, so the end of the socket does not tell."""
        # Where SIGCHLD is ignored, a child vanishes without leaving an exit code.
        return self._process.exitcode is not None or not psutil.pid_exists(self.pid)

    def observe(self, seconds: float) -> None:
        """Add `seconds` to the time without progress, unless the crumb has moved."""
        progress = self.crumb.slots[:3].tolist()
        self.stalled = self.stalled + seconds if progress == self.progress else 0.0
        self.progress = progress
        self.forward_stderr()
        with suppress(psutil.Error):
            self._rss = max(self._rss, psutil.Process(self.pid).memory_info().rss)

    def is_stopped(self) -> bool:
        try:
            return bool(psutil.Process(self.pid).status() == psutil.STATUS_STOPPED)
        except psutil.Error:
            return False

    def forward_stderr(self) -> None:
        """The worker's stderr goes to a file, for crash reports, and from there to ours."""
        start = self._forwarded
        while text := os.pread(self._stderr, 2**16, self._forwarded):
            self._forwarded += len(text)
            with suppress(OSError):
                while text:
                    text = text[os.write(2, text) :]
        if self._forwarded >> 20 > start >> 20:
            memory.discard(self._stderr, self._forwarded - _EVIDENCE_BYTES)

    def examine(self, hung_for: float | None, indices: Any) -> Death:
        """End the process if it still runs, and say what it was doing. `indices` is its task, or
        `None` for a stream. Its last messages can still be read afterwards."""
        stopped = hung_for is not None and self.is_stopped()
        if hung_for is not None:
            self._signal(signal.SIGABRT)  # for the stack
            self._signal(signal.SIGCONT)
        self._end(_ABORT_WAIT)
        phase, position = self.crumb.slots[crumb.PHASE], self.crumb.slots[crumb.POSITION]
        index = None
        if phase == crumb.NAMED:
            index = self.crumb.read_index()
        elif phase == crumb.SAMPLE and indices is None:
            index = position
        elif phase == crumb.SAMPLE and position < len(indices):
            index = indices[position]
        reading, decoder = self.crumb.read_reading() if index is not None else (None, None)
        size = os.fstat(self._stderr).st_size
        code = self._process.exitcode
        return Death(
            worker=self.number,
            pid=self.pid,
            exit_code=-signal.SIGKILL if code is None else code,
            hung_for=hung_for,
            stopped=stopped,
            phase=crumb.PHASE_NAMES[phase],
            index=index,
            reading=reading,
            decoder=decoder,
            opened=self.crumb.read_opened() if phase == crumb.NAMED else (),
            traceback=_text(os.pread(self._record, 4 * _EVIDENCE_BYTES, crumb.SIZE)),
            stderr=_text(os.pread(self._stderr, _EVIDENCE_BYTES, max(0, size - _EVIDENCE_BYTES))),
            rss=max(self._rss, self.crumb.slots[crumb.PEAK_RSS]) or None,
        )

    def dismiss(self) -> None:
        """Ask the worker to leave once it has finished the batch in hand."""
        with suppress(OSError):
            self.channel.socket.shutdown(socket.SHUT_RDWR)

    def close(self, patience: float = 0.0) -> None:
        if self._descriptors:
            try:
                self._end(patience)
                self.forward_stderr()
            finally:
                self.release()
            if self._process.exitcode is not None:
                self._process.close()

    def release(self) -> None:
        """Let go of this process's descriptors and idle slabs. Leased slabs stay mapped."""
        _ours.discard(self)
        self.channel.close()
        self.leases.mappings.clear()
        while self._descriptors:
            os.close(self._descriptors.pop())

    def _end(self, patience: float) -> None:
        if not self._wait(patience):
            self._signal(signal.SIGKILL)
            self._wait(_KILL_WAIT)  # it may be stuck in the kernel, on a dead mount

    def _wait(self, seconds: float) -> bool:
        end, pause = time.monotonic() + seconds, 0.0005
        while not self.has_exited():
            if time.monotonic() >= end:
                return False
            time.sleep(pause)
            pause = min(1.3 * pause, 0.02)
        return True

    def _signal(self, number: int) -> None:
        if not self.has_exited():
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)


def _start(process: Any) -> None:
    """A daemonic process may have no children, lest they be orphaned. Ours die with it."""
    current = multiprocessing.current_process()
    if not current.daemon:
        process.start()
        return
    current.daemon = False
    try:
        process.start()
    finally:
        current.daemon = True


def _text(data: bytes) -> str:
    return data.decode("utf-8", "backslashreplace")
