"""A worker's place in the pool. The process in it may change; its tasks and its mark remain."""

import select
import time
from collections import deque
from typing import Any

from robustload import _rescue
from robustload._faults import policy
from robustload._faults.incident import Incident, Known
from robustload._faults.report import Death
from robustload._fetch import crumb
from robustload._fetch.job import Mark
from robustload._workers.leases import Kept
from robustload._workers.messages import Begin, Identity, Trial, Tried
from robustload._workers.process import WorkerProcess
from robustload._workers.task import Task

TICK = 0.1
"""Seconds between two looks at the workers."""


class Clock:
    """Counts only time in which the supervisor ran: a suspended job is not a hung one."""

    def __init__(self) -> None:
        self.due = time.monotonic() + TICK

    def tick(self, now: float) -> float:
        seconds, self.due = min(now - self.due + TICK, 2.5 * TICK), now + TICK
        return seconds


class Seat:
    def __init__(
        self, context: Any, identity: Identity, known: Known, timeout: float | None, kept: Kept
    ) -> None:
        self.identity = identity
        self.known = known
        self.process: WorkerProcess | None = None
        self.tasks: deque[Task] = deque()
        """Unanswered, oldest first."""
        self.sent = 0
        """How many of them the present process has been given."""
        self.mark: Mark = {}
        """As of the last answer."""
        self.shared_seed: int | None = None
        self.deaths: list[Death] = []
        """Since the last sign of progress."""
        self.unclaimed: list[Incident] = []
        """Deaths between tasks, which the next task reports."""
        self._context, self._kept = context, kept
        self._timeout = timeout

    def start(self) -> WorkerProcess:
        if self.process is None:
            if self.known.wary:
                with _rescue.routing():  # its search of the heap is made once, for all forks
                    pass
            self.process, self.sent = WorkerProcess(self._context, self.identity, self._kept), 0
            self.process.channel.send(Begin(self.known, self.mark, self.shared_seed))
        return self.process

    def send(self, task: Task) -> None:
        if (process := self.process) is not None:
            returned = process.leases.returned()
            process.channel.send((task.indices, task.spares, returned, task.extras))
            self.sent += 1

    def indices_of(self, task: Task) -> list[Any]:
        return list(task.indices) if self.identity.job.batched else [task.indices]

    def hung_for(self) -> float | None:
        """The time limit, once the process has gone past it without progress."""
        process, timeout = self.process, self._timeout
        if process is None or timeout is None or process.stalled < timeout:
            return None
        phase = process.progress[crumb.PHASE]
        if process.is_stopped():
            return timeout
        if phase == crumb.SETUP:  # imports and worker_init_fn may take as long as they need
            return None
        if phase in (crumb.GETITEMS, crumb.COLLATE, crumb.IDLE) and self.tasks:
            timeout = policy.batch_timeout(timeout, len(self.indices_of(self.tasks[0])))
        return timeout if process.stalled >= timeout else None

    def examine(self, hung_for: float | None, *, on_trial: bool = False) -> Death:
        """Take the dead or hung process out of the seat."""
        process, self.process = self.process, None
        assert process is not None
        indices: list[Any] | None = None
        if not self.identity.job.stream:
            indices = self.indices_of(self.tasks[0]) if self.tasks and not on_trial else []
        try:
            death = process.examine(hung_for, indices)
        finally:
            process.close()
        self.deaths.append(death)
        return death

    def vacate(self) -> None:
        process, self.process = self.process, None
        if process is not None:
            process.dismiss()
            process.close(patience=1.0)

    def try_alone(self, trial: Trial) -> Tried | Death:
        """Have the seat's process, or a fresh one, load one sample, and wait for the result."""
        process, clock, poller = self.start(), Clock(), select.poll()
        channel = process.channel
        channel.send(trial)
        while True:
            poller.register(channel.socket, select.POLLIN | (select.POLLOUT * bool(channel.unsent)))
            poller.poll(1000 * TICK)
            channel.flush()
            exited = process.has_exited()
            received = process.receive()
            if isinstance(answer := process.next_message(), Tried):
                return answer
            if (channel.closed or exited) and not received:
                return self.examine(None, on_trial=True)
            if (now := time.monotonic()) >= clock.due:
                process.observe(clock.tick(now))
                if (hung_for := self.hung_for()) is not None:
                    return self.examine(hung_for, on_trial=True)
