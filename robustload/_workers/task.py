"""One batch from the sampler to its delivery, and what runs such tasks."""

from collections.abc import Callable, Sequence
from typing import Any

from robustload._faults.event import Event, Incident
from robustload._faults.rules import Rules
from robustload._fetch.config import BatchResult, Orders, Where, WorkerState
from robustload._platform import Channel
from robustload._transport import serialize
from robustload._transport.leases import Leases
from robustload._user import rng

TICK = 0.1
"""Seconds between two looks at the workers."""


class Task:
    result: BatchResult | None = None
    """`None` until the task is answered."""
    lease: tuple[Leases, dict[int, Any]] | None = None
    """Where the result's batch is still packed: the slabs that it lies in."""
    size = 0
    """The bytes of shared memory that the batch takes."""
    orders: Orders | None = None
    random: rng.Snapshot | None = None
    """Where its samples draw from the main process's generators: their state as it is submitted."""

    def __init__(self, number: int, worker: int, indices: Any) -> None:
        self.number, self.worker, self.indices = number, worker, indices

    def ordered(self) -> Orders:
        """Its orders, for adding to."""
        self.orders = self.orders or Orders()
        return self.orders

    def batch(self) -> Any:
        """The result's batch. Call this once."""
        assert self.result is not None
        if self.lease is None:
            return self.result.batch
        (data, spans), (leases, windows), self.lease = self.result.batch, self.lease, None
        return serialize.unpack(data, leases.buffers(spans, windows) if spans else [])

    def forget_answer(self) -> None:
        self.result = self.lease = None


Candidates = Callable[[Task, Where], list[Any]]


class Runner:
    """Turns tasks into results, in this process or in workers. These are the answers of one that
    has no workers."""

    closed: bool = False
    """`begin` must be called before any further task."""
    news: list[Event]
    """What belongs to no task, such as a late verdict. The caller empties it."""

    def begin(
        self,
        rules: Rules,
        candidates: Candidates,
        states: Sequence[WorkerState],
        pipe_seed: int | None = None,
    ) -> None:
        """Start an epoch, or go on with one from each worker's state."""

    def submit(self, task: Task) -> None:
        raise NotImplementedError

    def wait(self, seconds: float) -> None:
        """Make progress on the tasks, waiting at most so long for a worker."""

    def finish_trials(self) -> None:
        """Wait for the verdicts that are still open."""

    def has_idle_worker(self) -> bool:
        return False

    def has_drifted(self) -> bool:
        """Whether the dataset keeps state in a worker, which loading further ahead would change."""
        return False

    def channels(self) -> list[Channel]:
        """Those on which `receive_answers` can find something."""
        return []

    def receive_answers(self) -> None:
        """Take in the answers that have arrived, and do nothing else: this starts no process and
        runs no sampler, so another thread may call it while no other method runs."""

    def forward_output(self) -> None:
        """Copy what the workers have written to their stderr to ours."""

    def describe_stall(self, task: Task) -> str:
        """Say which sample a task's worker is at, and show that worker's stack."""
        return ""

    def memory(self) -> tuple[int, ...]:
        """The most bytes that each worker has had resident."""
        return ()

    def unreported(self) -> list[Incident]:
        """The ends of processes that no result has told of yet."""
        return []

    def close(self) -> None:
        """End the workers. Their unanswered tasks are dropped."""
