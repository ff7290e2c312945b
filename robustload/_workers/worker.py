"""One of a pool's workers. Its process may be replaced; its tasks and its state remain."""

from collections import deque
from collections.abc import Generator
from typing import Any

from robustload._faults import policy
from robustload._faults.crash_report import WorkerExit
from robustload._faults.event import FaultEvent
from robustload._fetch import progress
from robustload._fetch.config import WorkerState
from robustload._workers.process import WorkerProcess
from robustload._workers.protocol import Begin, Learn, Trial, Tried, WorkerConfig
from robustload._workers.task import Task

Trials = Generator[Trial, Tried | WorkerExit, None]
"""Yields each sample to load alone, and is sent the answer, or the exit of the process."""


class Worker:
    def __init__(self, config: WorkerConfig, timeout: float | None) -> None:
        self.config = config
        self.process: WorkerProcess | None = None
        self.tasks: deque[Task] = deque()
        """Unanswered, oldest first."""
        self.state = WorkerState()
        """As of the last answer."""
        self.exits: list[policy.Failure] = []
        """Since the last sign of progress."""
        self.unreported: list[FaultEvent] = []
        """Exits that cost no sample. The next answer carries them to the log."""
        self.trials: Trials | None = None
        """While an exit is being looked into, the worker gets trials in place of its tasks."""
        self.trial: Trial | None = None
        """The next trial, until it is sent."""
        self.last_trial: Trial | None = None
        """The one that is under way, or waits for a process."""
        self.forked = False
        """Of its latest process."""
        self.patience: float | None = None
        """Set while its process is to be replaced: the seconds that this process gets to leave."""
        self._timeout = timeout
        self._pipe_seed: int | None = None
        self._sent = 0
        """How many of the tasks the present process has been given."""
        self._files_version = 0
        self._peak_memory = 0

    def begin(self, state: WorkerState, pipe_seed: int | None) -> None:
        """A process that is running goes on from the state that it has."""
        self.state, self._pipe_seed = state.copy(), pipe_seed
        if self.process is not None:
            self.share_knowledge()
            self.process.send(Begin({}, pipe_seed))

    def take_on(self, process: WorkerProcess) -> None:
        self.process, self._sent, self.patience = process, 0, None
        self.forked = process.start_method == "fork"
        self._files_version = self.config.known.files_version
        self.process.send(Begin(self.state, self._pipe_seed))

    def send_work(self) -> None:
        """Give the process the next trial, or else the tasks that it does not have yet."""
        if (process := self.process) is None or self.patience is not None:
            return
        if self.trial is not None:
            process.send(self.trial)
            self.trial = None
        while self.trials is None and self._sent < len(self.tasks):
            task = self.tasks[self._sent]
            self._sent += 1
            process.send((task.indices, task.spares, process.leases.returned(), task.extras))

    def share_knowledge(self) -> None:
        if self.process is not None:
            known = self.config.known
            self.process.send(Learn(known.update_for(self._files_version)))
            self._files_version = known.files_version

    def answered(self) -> Task:
        """Take out the oldest task, whose answer has come."""
        assert self.process is not None
        self._sent -= 1
        self.process.answers += 1
        if self.exits:
            self.exits.clear()
        return self.tasks.popleft()

    @property
    def task_in_hand(self) -> Task | None:
        """The task that the process is at, which is past those whose answers are on their way."""
        if self.process is None or self.trials is not None:
            return None
        number = self.process.unread_answers
        return self.tasks[number] if number < len(self.tasks) else None

    @property
    def in_spawned_trial(self) -> bool:
        return self.trials is not None and self.last_trial is not None and self.last_trial.spawned

    def hung_for(self) -> float | None:
        """The time limit, once the process has gone past it without progress."""
        process, timeout = self.process, self._timeout
        if self.trials is not None and self.last_trial is not None:
            timeout = self.last_trial.timeout or timeout
        if process is None or timeout is None or process.stalled < timeout:
            return None
        if process.is_suspended():
            return timeout
        if process.phase == progress.SETUP:  # imports and worker_init_fn take what they need
            overdue = self.in_spawned_trial and process.stalled >= policy.SPAWN_WAIT
            return policy.SPAWN_WAIT if overdue else None
        whole_batch = process.phase in (progress.GETITEMS, progress.COLLATE, progress.IDLE)
        if whole_batch and (task := self.task_in_hand) is not None:
            timeout = policy.batch_timeout(timeout, len(self.config.fetch.members(task.indices)))
        return timeout if process.stalled >= timeout else None

    @property
    def peak_memory(self) -> int:
        if self.process is not None:
            self._peak_memory = max(self._peak_memory, self.process.peak_memory)
        return self._peak_memory

    def index_at(self, position: int) -> Any:
        """The index of the sample at a position in the task in hand, or in the stream."""
        if (fetch := self.config.fetch).stream:
            return position
        members = fetch.members(task.indices) if (task := self.task_in_hand) else []
        return members[position] if position < len(members) else None

    def examine(self, hung_for: float | None) -> tuple[WorkerExit, Task | None]:
        """End the dead or hung process. Returns how it ended, and the task that it was at."""
        process = self.process
        assert process is not None
        try:
            return process.examine(self.config.number, hung_for, self.index_at), self.task_in_hand
        finally:
            self.process = None
            process.close()

    def retire(self) -> None:
        """End a process that is to be replaced. Its unread answers are made again by the next."""
        self._peak_memory = self.peak_memory
        process, self.process = self.process, None
        if process is not None:
            try:
                process.channel.hang_up()
            finally:
                process.close(self.patience or 0.0)

    def reset(self) -> WorkerProcess | None:
        """Drop all work. Returns the process, for the caller to end."""
        self._peak_memory = self.peak_memory
        process, self.process, self.trials, self.trial = self.process, None, None, None
        self.tasks.clear()
        self.exits.clear()
        return process
