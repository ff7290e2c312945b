"""What the main process and a worker say to each other.

The two messages that every batch needs are plain tuples, which pickle fastest:

    to the worker:    (indices, spare indices, slab numbers handed back, Extras or None)
    from the worker:  the fields of a BatchResult, whose batch is a PackedBatch

A worker answers its messages in the order that it gets them.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from robustload._faults import policy
from robustload._faults.known import KnownFaults
from robustload._faults.remote import RemoteError
from robustload._fetch.config import FetchConfig, WorkerState
from robustload._workers.growth import Size


@dataclass(frozen=True)
class WorkerConfig:
    """What a worker process is started with."""

    fetch: FetchConfig
    known: KnownFaults
    number: int = 0
    workers: int = 0
    """0 for the child that stands in for the main process: it is neither seeded nor a worker."""
    base_seed: int = 0
    init: Callable[[int], None] | None = None
    spare_slabs: int = 2
    max_memory: policy.MemoryLimit | None = "auto"


@dataclass(frozen=True)
class StartFailed:
    """The worker could not import the program or load the dataset."""

    error: RemoteError


@dataclass(frozen=True)
class Begin:
    """Start an epoch, or take over from a dead worker."""

    state: WorkerState
    pipe_seed: int | None


@dataclass(frozen=True)
class Learn:
    known: KnownFaults


@dataclass(frozen=True)
class Extras:
    random: Mapping[str, Any] | None = None
    """The main process's random state, for the child that stands in for it."""
    loaded: Mapping[Hashable, bytes] | None = None
    """Load the batch one sample at a time, apart from these, which are pickled already."""
    foreseen: Sequence[Any] = ()
    """For reading ahead: the indices of further batches that this worker is likely to get."""


@dataclass(frozen=True)
class Ask:
    """The worker waits for a substitute."""

    taken: list[Any]
    bad: set[Hashable]


@dataclass(frozen=True)
class Offer:
    indices: list[Any]


@dataclass(frozen=True)
class Trial:
    """Load one sample apart from any batch. With `keep`, send the sample back."""

    index: Any
    suspect: bool = False
    keep: bool = False
    spawned: bool = False
    """The process must be a spawned one, whatever the loader's start method."""
    whole_batch: bool = False
    """`index` is the next task's indices and extras. Make its batch, and keep that for the task."""
    timeout: float | None = None
    """In place of `sample_timeout`."""


@dataclass(frozen=True)
class Tried:
    loaded: bool = False
    rescued: bool = False
    opened: tuple[str, ...] = ()
    saw_all_reads: bool = False
    sample: bytes | None = None
    seconds: float = 0.0
    started: bool = True
    """False where no process could be given the dataset."""


@dataclass(frozen=True)
class Grown:
    """News of a worker's memory. After `Replace`, the worker does no more work."""

    decision: policy.Replace | policy.Warn
    growth: policy.Growth
    restorable: bool
    sizes: dict[str, Size]


@dataclass(frozen=True)
class NewSlab:
    number: int
    token: object


@dataclass(frozen=True)
class DropSlab:
    number: int
