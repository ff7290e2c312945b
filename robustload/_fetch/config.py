"""What a fetcher is asked to do, and what it answers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict

from robustload._cache import CacheUse
from robustload._faults.event import Event
from robustload._faults.policy import Mode
from robustload._faults.remote import RemoteError
from robustload._labels.checker import LabelChecker

if TYPE_CHECKING:
    from robustload._cache.opening import Cache

BATCH, EMPTY, END, ERROR = range(4)
"""A result's status: a batch; no sample left of one; the end of a stream; the run must stop."""


@dataclass(frozen=True)
class FetchConfig:
    dataset: Any
    collate_fn: Callable[[Any], Any]
    batched: bool
    stream: bool
    drop_last: bool
    mode: Mode
    keep_batches: bool
    """Replace the samples of a batch that would otherwise be skipped whole."""
    retries: int
    rescue: bool
    max_bad: float | None
    checker: LabelChecker | None
    check_finite: bool = False
    tracks_state: bool = True
    """Put the dataset's own `state_dict` in the `WorkerState`."""
    cache: "Cache | None" = None
    value_range: tuple[float, float] | None = None

    def members(self, indices: Any) -> list[Any]:
        """The index of each sample in what the sampler yielded."""
        return list(indices) if self.batched else [indices]


class WorkerState(TypedDict, total=False):
    """Where a fetcher stands between two batches. A new process that is given this state goes on
    exactly as the old one would have. The keys are part of a saved `state_dict`."""

    python: Any
    numpy: Any
    torch: bytes
    held: dict[str, Any]
    """The states of the dataset's own random generators."""
    dataset: Any
    """The dataset's own `state_dict`."""
    # The rest is for streams.
    iterator: Any
    start: dict[str, Any]
    """The random states with which the stream was opened."""
    count: int
    failed: list[int]
    ended: bool
    careful: bool
    """The stream has failed, so its reads are watched from now on."""
    digests: dict[int, int]
    """Of some samples, by position, to confirm a replay."""
    prints: dict[int, int]
    """The same in the first release's weaker form."""
    died_at: int
    owed: int
    """Samples to repeat at the end, so that this rank takes as many steps as the others."""


class BatchResult(NamedTuple):
    status: int
    batch: Any = None
    events: Sequence[Event] = ()
    changes: WorkerState | None = None
    error: RemoteError | None = None
    """With `ERROR`, unless the last of the events is the reason."""
    indices: Sequence[Any] | None = None
    """Of the samples in the batch, where they are not those that were asked for."""
    slowest: tuple[float, Any] | None = None
    """Seconds and index, where the batch has this fetcher's slowest sample of the epoch."""
    cache: CacheUse | None = None
