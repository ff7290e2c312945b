"""What a fetcher is asked to do, and what it answers."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypedDict

from robustload._cache import CacheUse
from robustload._faults.event import Event, Incident
from robustload._faults.remote import RemoteError
from robustload._faults.rules import Form, Rules
from robustload._faults.types import Cause
from robustload._fetch.format_1 import Picker
from robustload._labels.checker import LabelChecker
from robustload._user import rng

if TYPE_CHECKING:
    from robustload._cache.opening import Cache

BATCH, EMPTY, END, ERROR = range(4)
"""A result's status: a batch; no sample left of one; the end of a stream; a failure."""
Where = Literal["earlier", "later", "listed"]
"""Which of the sampler's indices: those before a batch, those after it, or some from all over a
sampler that is a list of them."""


@dataclass(frozen=True)
class FetchConfig:
    dataset: Any
    collate_fn: Callable[[Any], Any]
    batched: bool = True
    stream: bool = False
    drop_last: bool = False
    checker: LabelChecker | None = None
    check_finite: bool = False
    tracks_state: bool = True
    """Put the dataset's own `state_dict` in the `WorkerState`."""
    cache: "Cache | None" = None
    value_range: tuple[float, float] | None = None
    fuse: bool = False

    def members(self, indices: Any) -> list[Any]:
        """The index of each sample in what the sampler yielded."""
        return list(indices) if self.batched else [indices]


@dataclass
class Orders:
    """What there is to say about a batch besides its indices."""

    random: rng.Snapshot | None = None
    """The main process's random state, for the child that stands in for that process."""
    foreseen: Sequence[Any] = ()
    """For reading ahead: the indices of further batches that this fetcher is likely to get."""
    lost: dict[Hashable, Incident] = field(default_factory=dict)
    """The samples that must not be tried, since processes have ended on them."""
    given: dict[Hashable, bytes] = field(default_factory=dict)
    """Pickled samples, which were loaded elsewhere."""
    singly: bool = False
    """Call `__getitems__` for one sample at a time."""
    picker: Picker | None = None
    rules: Rules | None = None
    """In place of the epoch's."""


class WorkerState(TypedDict, total=False):
    """Where a fetcher stands between two batches. A new process that is given this state goes on
    exactly as the old one would have. The keys are part of a saved `state_dict`."""

    python: Any
    numpy: Any
    torch: bytes
    held: dict[str, Any]
    """The states of the dataset's own random generators."""
    reseed: int | None
    """No saved state fits this worker, so its generators are to be moved by this number."""
    dataset: Any
    """The dataset's own `state_dict`."""
    spare: dict[str, Any]
    """The `index` of the sample that is kept for a batch without any, and its `random` states."""
    # The rest is for streams.
    iterator: Any
    start: dict[str, Any]
    """The random states with which the stream was opened."""
    count: int
    failed: list[int]
    ended: bool
    careful: bool
    """The stream has failed, so its reads have fallbacks from now on."""
    digests: dict[int, int]
    """Of some samples, by position, to confirm a replay."""
    prints: dict[int, int]
    """Such digests in the weaker form of the first release."""
    died_at: int
    holes: bool
    """A sample that a pipeline loses takes a position. In a state of format 1 it took none."""
    deadly: dict[str, tuple[Cause, str]]
    """By key, the samples that a pipeline must pass over, and how they ended its process."""
    damaged: dict[int, list[int]]
    """By a checksum of a shard's name, how many of its samples were read, and how many lost."""
    pins: dict[str, Any]
    """The seeds with which a pipeline's stages began."""
    epochs: dict[str, int]
    """By path, the counts of those stages that shuffle otherwise at each run."""
    mark: dict[str, Any] | None
    """A recent batch from which a pipeline can start: its `place`, its positions from `count` to
    `end`, and the random states `before` and `after` it."""
    owed: int
    """Samples to repeat at the end, so that this rank takes as many steps as the others."""


class Details(NamedTuple):
    """The parts of a result that most batches do without."""

    repeats: tuple[int, ...] = ()
    """The rows that hold a copy of another sample."""
    form: Form | None = None
    cache: CacheUse | None = None
    proven: bool = False
    """Some sample has loaded."""
    read: int = 0
    """Further samples that a stream has read, where it makes its own batches."""
    fuse: str | None = None


class BatchResult(NamedTuple):
    status: int
    batch: Any = None
    events: Sequence[Event] = ()
    changes: WorkerState | None = None
    error: RemoteError | None = None
    """With `ERROR`, unless one of the events is the reason."""
    indices: Sequence[Any] | None = None
    """Of the samples in the batch, where they are not those that were asked for."""
    slowest: tuple[float, Any] | None = None
    """Seconds and index, where the batch has this fetcher's slowest sample of the epoch."""
    details: Details | None = None
