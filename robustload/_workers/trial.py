"""A trial: the sample that a worker ended on is loaded alone, in a process of its own.

A good sample, the control, is loaded first. So an exit on the suspect is the suspect's doing, and
not that of storage that has stalled, or of a process that can load nothing.
"""

from collections import deque
from collections.abc import Iterable
from typing import Any

from robustload._faults import policy
from robustload._faults.crash_report import WorkerExit
from robustload._workers.process import WorkerProcess
from robustload._workers.protocol import Alone
from robustload._workers.task import Task
from robustload._workers.worker import Worker


class Trial:
    is_busy = True
    patience = None

    def __init__(
        self,
        worker: Worker,
        task: Task | None,
        death: WorkerExit,
        controls: Iterable[Any],
        keep: bool,
    ) -> None:
        self.worker, self.task, self.index, self.config = worker, task, death.index, worker.config
        self.process: WorkerProcess | None = None
        self.controls = deque(controls)
        self.proven = False
        """A control has loaded in the present process."""
        self.exits = [death]
        self.history: policy.History = ()
        self.holds_up = True
        """Its worker waits for the verdict. Otherwise the batch has gone on without the sample."""
        self._keep, self._begin = keep, worker.first_message

    @property
    def at_suspect(self) -> bool:
        return self.proven or not self.controls

    def take_on(self, process: WorkerProcess) -> None:
        self.process, self.proven = process, False
        process.send(self._begin)

    def send_work(self) -> None:
        if self.process is not None:
            self.process.send(
                Alone(self.index, True, self._keep) if self.at_suspect else Alone(self.controls[0])
            )

    def time_limit(self) -> float | None:
        return self._begin.rules.timeout

    def index_at(self, position: int) -> Any:
        return None

    def release(self) -> WorkerProcess | None:
        process, self.process = self.process, None
        return process
