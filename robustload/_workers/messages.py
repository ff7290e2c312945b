"""What the main process and a worker say to each other.

The two messages that every batch needs are plain tuples, which pickle fastest:

    to the worker:    (indices, spare indices, slab numbers handed back, Extras or None)
    from the worker:  (status, Parcel or None, incidents, changes to the mark, error)

A worker answers tasks in the order that it gets them.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from robustload._faults.incident import Known
from robustload._fetch.job import Job, Mark


@dataclass(frozen=True)
class Identity:
    """What a worker process is started with."""

    job: Job
    number: int
    workers: int
    """0 for the child that stands in for the main process: it is neither seeded nor a worker."""
    base_seed: int
    init: Callable[[int], None] | None
    spare_slabs: int


@dataclass(frozen=True)
class Begin:
    """Start an epoch, or take over from a dead worker."""

    known: Known
    mark: Mark
    shared_seed: int | None


@dataclass(frozen=True)
class Learn:
    known: Known


@dataclass
class Extras:
    rng: Mark = field(default_factory=dict)
    singly: bool = False
    given: dict[Hashable, bytes] = field(default_factory=dict)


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
    """Load one sample alone. With `keep`, send it back."""

    index: Any
    keep: bool = False


@dataclass(frozen=True)
class Tried:
    loaded: bool
    rescued: bool
    opened: tuple[str, ...]
    sample: bytes | None


@dataclass(frozen=True)
class NewSlab:
    """Comes with the slab's descriptor."""

    number: int
    size: int


@dataclass(frozen=True)
class DropSlab:
    number: int
