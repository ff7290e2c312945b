"""One batch from the sampler to its delivery, and what runs such tasks."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol

import torch

from robustload._faults.event import key_of
from robustload._faults.log import EpochLog
from robustload._fetch import rng
from robustload._fetch.config import BatchResult, WorkerState
from robustload._platform import Channel
from robustload._workers import serialize
from robustload._workers.leases import Leases
from robustload._workers.protocol import Extras

TICK = 0.1
"""Seconds between two looks at the workers."""


class Task:
    result: BatchResult | None = None
    """`None` until the task is answered."""
    lease: tuple[Leases, dict[int, Any]] | None = None
    """Where the result's batch is still packed: the slabs that it lies in."""
    extras: Extras | None = None
    random: rng.Snapshot | None = None
    """Where its samples draw from the main process's generators: their state as it is submitted."""
    spares: Sequence[Any] = ()
    """The first substitutes, which save a worker from waiting for the main process's answer."""
    prepared: Any = None
    """What the iterator has made of the result ahead of its delivery."""

    def __init__(self, number: int, worker: int, indices: Any) -> None:
        self.number, self.worker, self.indices = number, worker, indices

    def take_batch(self) -> Any:
        """The batch, of which the task then holds nothing."""
        assert self.result is not None
        batch, self.result = self.result.batch, BatchResult(self.result[0], None, *self.result[2:])
        if self.lease is None:
            return batch
        (data, spans), (leases, windows), self.lease = batch, self.lease, None
        return serialize.unpack(data, leases.buffers(spans, windows) if spans else [])

    def forget_answer(self) -> None:
        self.result = self.lease = self.prepared = None


Substitutes = Callable[[Task, list[Any], set[Hashable]], list[Any]]
"""From a task, its substitutes so far and the keys of bad samples: the next substitute, in a list
that is empty when there is none."""


class Runner(Protocol):
    """Turns tasks into results, in this process or in workers."""

    @property
    def closed(self) -> bool:
        """`begin` must be called before any further task."""

    def begin(
        self,
        log: EpochLog,
        substitutes: Substitutes,
        states: Sequence[WorkerState],
        pipe_seed: int | None = None,
    ) -> None:
        """Start an epoch, or go on with one from each worker's state."""

    def submit(self, task: Task) -> None: ...

    def wait(self, seconds: float) -> None:
        """Make progress on the tasks, waiting at most so long for a worker."""

    def channels(self) -> list[Channel]: ...

    def receive_answers(self) -> None: ...

    def share_knowledge(self) -> None:
        """Tell the workers what the loader has learned since they began."""

    def forward_output(self) -> None: ...

    def describe_stall(self, task: Task) -> str: ...

    def memory(self) -> tuple[int, ...]: ...

    def close(self) -> None:
        """End the workers. Their unanswered tasks are dropped."""


def next_spare(spares: Sequence[Any], taken: list[Any], bad: set[Hashable]) -> list[Any]:
    """The spare whose turn it is, in a list that is empty if there is none or it will not do."""
    if len(taken) >= len(spares):
        return []
    key = key_of(spares[len(taken)])
    return [] if key in bad or key in map(key_of, taken) else [spares[len(taken)]]


def detached(indices: Any) -> Any:
    """A tensor that is a view of a long list of indices would be pickled with all of that list."""
    if type(indices) is not list:
        return indices.clone() if isinstance(indices, torch.Tensor) else indices
    if indices and type(indices[0]) is not int and isinstance(indices[0], torch.Tensor):
        return [detached(index) for index in indices]
    return indices
