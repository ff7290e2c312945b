"""One of a pool's workers. Its process may be replaced; its tasks and its state remain."""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from robustload._faults import policy
from robustload._faults.event import Event, Incident, key_of
from robustload._faults.rules import Rules
from robustload._fetch import progress
from robustload._fetch.config import BatchResult, WorkerState
from robustload._workers.process import WorkerProcess
from robustload._workers.protocol import Begin, Drifted, Learn, Past, Rehearse, WorkerConfig
from robustload._workers.task import Task

_KEPT_TASKS = 256
_TASKS_AFTER_A_LEAK = 2
_REHEARSAL_SECONDS = 30.0


class Worker:
    rules: Rules

    def __init__(self, config: WorkerConfig) -> None:
        self.config = config
        self.process: WorkerProcess | None = None
        self.tasks: deque[Task] = deque()
        """Unanswered, oldest first."""
        self.state = WorkerState()
        """As of the last answer."""
        self.history: policy.History = ()
        self.troubled_since: float | None = None
        """The time of the first exit since the last answer."""
        self.short_timeout: float | None = None
        """In place of `sample_timeout`, once the batch in hand has lost a whole one."""
        self.unreported: list[Incident] = []
        """Exits that have left no hole in a batch. The next answer carries them to the log."""
        self.has_given_up = False
        self.drifted: Drifted | None = None
        self.patience: float | None = None
        """Set while its process is to be replaced: the seconds that this process gets to leave."""
        self._past: deque[tuple[Any, ...]] = deque(maxlen=_KEPT_TASKS)
        """The fields of each `Past`."""
        self._pipe_seed: int | None = None
        self._sent = self._told = 0
        """How many of the tasks, and of the changes to what is known, the process has."""
        self._peak_memory = 0

    @property
    def first_message(self) -> Begin:
        """For a new process that is to stand where this worker does."""
        return Begin(self.rules, self.state, self._pipe_seed)

    def begin(self, rules: Rules, state: WorkerState, pipe_seed: int | None) -> None:
        """A process that is running has the dataset's state, and gets only the random ones."""
        self.rules, self.state, self._pipe_seed = rules, state, pipe_seed
        if self.process is not None:
            random: Any = {name: one for name, one in state.items() if name != "dataset"}
            self.process.send(Begin(rules, random, pipe_seed))

    def take_on(self, process: WorkerProcess) -> None:
        self.process, self._sent, self.patience = process, 0, None
        self._told, self.has_given_up = len(self.config.known.changes), False
        if past := self._to_rehearse():
            process.send(Begin(self.rules, past[0].before, self._pipe_seed))
            process.send(Rehearse(past))
        process.send(self.first_message)

    def _to_rehearse(self) -> list[Past]:
        """As many of the latest tasks as there is time for, where the dataset keeps state."""
        past = [Past(*fields) for fields in self._past]
        if not past or (drifted := past[-1].drifted) is None:
            return []
        seconds = min((self.rules.timeout or _REHEARSAL_SECONDS) / 2, _REHEARSAL_SECONDS)
        return past[-max(int(seconds / max(drifted.seconds, 1e-6)), 1) :]

    def forget_past(self) -> None:
        """The process has leaked, and a long rehearsal would make the next one leak as much."""
        while len(self._past) > _TASKS_AFTER_A_LEAK:
            self._past.popleft()

    def send_work(self) -> None:
        """Give the process the tasks that it does not have yet."""
        if (process := self.process) is None or self.patience is not None:
            return
        if self._told < len(changes := self.config.known.changes):
            process.send(Learn(changes[self._told :]))
            self._told = len(changes)
        while self._sent < len(self.tasks):
            task = self.tasks[self._sent]
            self._sent += 1
            process.send((task.number, task.indices, process.leases.returned(), task.orders))

    def answered(self, result: BatchResult) -> Task:
        """Give the oldest task the result that has come for it."""
        assert self.process is not None
        self._sent -= 1
        self.process.answers += 1
        task = self.tasks.popleft()
        self._past.append((task.number, task.indices, task.orders, self.state, self.drifted))
        if result.changes:
            self.state = self.state | result.changes
        if self.troubled_since is not None or self.unreported:
            deadly = WorkerState(deadly=self.state["deadly"]) if "deadly" in self.state else {}
            events, changes = (
                _joined(self.unreported, result.events),
                deadly | (result.changes or {}),
            )
            result = result._replace(events=events, changes=changes)
            self.forget_exits()
        task.result = result
        return task

    def forget_exits(self) -> None:
        self.history, self.troubled_since, self.short_timeout, self.unreported = (), None, None, []

    @property
    def task_in_hand(self) -> Task | None:
        """The task that the process is at, which is past those whose answers are on their way."""
        number = self.process.unread_answers if self.process else 0
        return self.tasks[number] if number < len(self.tasks) else None

    def time_limit(self) -> float | None:
        """Seconds that the process may go without progress, where it is now."""
        process, timeout, task = self.process, self.rules.timeout, self.task_in_hand
        if process is None or timeout is None or task is None:
            return timeout
        if process.phase == progress.SAMPLE and not process.unread_answers:
            return self.short_timeout or timeout
        if process.phase in (progress.GETITEMS, progress.COLLATE, progress.IDLE):
            return policy.batch_timeout(timeout, len(self.config.fetch.members(task.indices)))
        return timeout

    @property
    def is_busy(self) -> bool:
        return bool(self.tasks)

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

    def release(self) -> WorkerProcess | None:
        """Give up the process, for the caller to end. The next makes its unread answers again."""
        self._peak_memory = self.peak_memory
        process, self.process = self.process, None
        return process


def _joined(exits: list[Incident], events: Sequence[Event]) -> list[Event]:
    """A death is one fault with whatever the replay then said of the same sample."""
    joined, alone = list(events), []
    for death in exits:
        for position, event in enumerate(joined):
            if (
                isinstance(event, Incident)
                and death.index is not None
                and key_of(event.index) == key_of(death.index)
                and (event.is_loss or event.result == "rescued")
            ):
                blame = event.blame._replace(state=event.blame.state or death.blame.state)
                joined[position] = replace(
                    event,
                    cause=event.cause if event.is_loss else death.cause,
                    message=event.message
                    if event.exits
                    else f"{death.message}; then {event.message}",
                    blame=blame,
                    kind=None,
                    exits=(*death.exits, *event.exits),
                )
                break
        else:
            alone.append(death)
    return [*alone, *joined]
