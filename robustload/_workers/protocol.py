"""What the main process and a worker say to each other. A worker takes its messages in order.

    to the worker                                from the worker
    Begin      start an epoch, or take over      StartFailed, if it has no dataset
    Learn      changes to the known faults
    Rehearse   rebuild a dead worker's state
    a task     (number, indices, slab numbers    the fields of a BatchResult, whose batch is packed;
               handed back, Orders or None)      before it any of Ask, Drifted, NewSlab, DropSlab;
                                                 or Grown in its place
    Offer      the answer to Ask
    Alone      load one sample, for a trial      Tried

The two messages that every batch needs are plain tuples, which pickle fastest.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from robustload._faults.event import Notice
from robustload._faults.known import Change, KnownFaults
from robustload._faults.remote import RemoteError
from robustload._faults.rules import Rules
from robustload._fetch.config import FetchConfig, Orders, Where, WorkerState
from robustload._user.drift import Rebound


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
    max_memory: float | Literal["auto"] | None = "auto"
    rebound: Sequence[Rebound] = ()
    """For a process that takes another's place: attributes to set back to what that one saw."""


@dataclass(frozen=True)
class StartFailed:
    error: RemoteError


@dataclass(frozen=True)
class Begin:
    rules: Rules
    state: WorkerState
    pipe_seed: int | None


@dataclass(frozen=True)
class Learn:
    changes: Sequence[Change]


@dataclass(frozen=True)
class Drifted:
    """The dataset keeps state in these attributes. The rest is about the batch that follows."""

    attributes: Sequence[str]
    digest: int | None
    """`None` for a batch that had faults."""
    seconds: float


class Past(NamedTuple):
    """A task that a worker has answered."""

    number: int
    indices: Any
    orders: Orders | None
    before: WorkerState
    drifted: Drifted | None


@dataclass(frozen=True)
class Rehearse:
    """Do these tasks again for nothing. The last batch that has a digest must come out the same."""

    tasks: Sequence[Past]


@dataclass(frozen=True)
class Ask:
    """For some of the sampler's indices, such as those that may stand in for a lost batch."""

    where: Where


@dataclass(frozen=True)
class Offer:
    indices: list[Any]


@dataclass(frozen=True)
class Alone:
    index: Any
    suspect: bool = False
    keep: bool = False
    """Send the sample back."""


@dataclass(frozen=True)
class Tried:
    loaded: bool = False
    sample: bytes | None = None
    seconds: float = 0.0


@dataclass(frozen=True)
class Grown:
    """News of a worker's memory. With `replace`, the worker does no more work."""

    notice: Notice | None
    replace: str | None
    """The message of the fault that counts the replacement."""
