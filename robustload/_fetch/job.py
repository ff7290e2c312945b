"""What a fetcher is asked to do, and what it answers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from robustload._faults.caught import Caught
from robustload._faults.incident import Incident
from robustload._faults.policy import Mode
from robustload._labels.checker import LabelChecker

Mark = dict[str, Any]
"""Where a fetcher stands between two batches: random states, the dataset's own state, a stream's
position. A fresh process that is given the mark goes on exactly as the old one would have."""

BATCH, EMPTY, END, ERROR = range(4)


@dataclass(frozen=True)
class Job:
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
    checker: LabelChecker | None
    tracks_state: bool = True
    """Put the dataset's own `state_dict` in the mark."""


class Outcome(NamedTuple):
    status: int
    batch: Any
    incidents: Sequence[Incident]
    changes: Mark | None
    error: Caught | None = None
