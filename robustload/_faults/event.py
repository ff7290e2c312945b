"""The facts of a fault. They are written where they are learnt, and say nothing of what follows."""

import operator
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from robustload._faults.crash_report import WorkerExit
from robustload._faults.file_state import FileState
from robustload._faults.remote import RemoteError
from robustload._faults.types import Cause, Kind

Result = Literal[
    "lost",  # the sample could not be loaded
    "kept out",  # it was not tried, since it is known to be bad
    "handled",  # a read failed, and the user's own code went on without the file
    "filtered",  # the user's own code left the sample out on purpose
    "tolerated",  # the user's own setting has accepted a damaged file
    "retried",
    "rescued",
    "repaired",
    "judged",  # a late verdict on a sample that has been counted already
]
Obstacle = Literal[
    "bug",
    "random bug",  # on a random branch of the code
    "outage",
    "all fail",
    "dead generator",
    "cut short",  # a stream ended straight after a fault
    "diverged",  # a restarted stream gave other samples
    "endless",  # a stream gives nothing but bad samples
    "paired",  # later samples of a stream would get other partners
    "no copy",  # a pipeline's batch would have to be tried again, and cannot be copied
    "repeats",  # a worker keeps ending
    "not repeatable",  # good samples would have to be loaded again, and that changes them
    "state lost",  # a new worker lacks something that the dead one had kept
    "collation",
    "no substitute",
    "needs argument",  # a read cannot give the right pixels without an option
]
"""Why a batch cannot be made, whatever the user's settings."""

_KINDS: dict[Cause, Kind] = {
    "crash": "crash",
    "killed": "crash",
    "hang": "hang",
    "shape": "shape",
    "channels": "shape",
    "label": "label",
    "dtype": "label",
}


class Blame(NamedTuple):
    """The file that a fault is about, as far as there is evidence."""

    path: str | None = None
    candidates: tuple[str, ...] = ()
    """The sample's files, where none of them can be blamed."""
    state: FileState | None = None
    """The file as it was before the read that failed."""
    bad_bytes: bool = False
    """The file will fail again for as long as it stays as it is."""
    every_time: bool = False
    """So will the sample: no random draw picked that file."""


@dataclass(frozen=True, eq=False)
class Incident:
    """One fault of one sample. `index` is `None` where it concerns a whole batch or a worker."""

    index: Any
    result: Result
    cause: Cause
    message: str
    blame: Blame = Blame()  # noqa: RUF009
    error: RemoteError | None = None
    detail: str = ""
    """What there is to say beyond the exception's own words."""
    obstacle: Obstacle | None = None
    exits: tuple[WorkerExit, ...] = ()
    """The processes that ended on the sample, the most telling last."""
    kind: Kind | None = None
    """Where it does not follow from the cause and the exits."""
    report: str | None = None
    """The crash report of an earlier time."""
    any_sample: bool = False
    """The random draws that it failed with make other samples fail too."""
    key: str | None = None
    """In a stream, what tells the sample from all others. Its position does not."""
    substitute: tuple[Any, ...] = ()
    """Holds the index of the sample whose copy has taken this one's place, if there is one."""
    count: int = 1
    """How many samples it stands for: a damaged shard loses many."""
    delivered: bool = False
    """After a read that failed, the dataset has given a sample of its own choice."""
    among: int = 0
    """How many samples the stream has on this rank, where its shards tell."""
    risk: Literal["shift", "uneven"] | None = None
    """Going on may change good samples, or leave this rank with fewer steps than the others."""

    @property
    def is_loss(self) -> bool:
        return self.result in ("lost", "kept out")

    @property
    def public_kind(self) -> Kind:
        return self.kind or (self.exits[-1].kind if self.exits else _KINDS.get(self.cause, "error"))

    @property
    def sample(self) -> str:
        return sample_name(self.index, self.blame.path)


class Notice(NamedTuple):
    """A warning that a loader shows once for each topic."""

    topic: str
    message: str


class Mended(NamedTuple):
    """A file has changed since its quarantine entry was written."""

    path: str


Event = Incident | Notice | Mended


def key_of(index: Any) -> Hashable:
    """A sampler may yield lists, arrays and tensors; equal ones get equal keys."""
    if isinstance(index, (int, str)):
        return index
    try:
        return operator.index(index)
    except TypeError:
        return repr(index.tolist() if hasattr(index, "tolist") else index)


def sample_name(index: Any, path: str | None) -> str:
    """A sample, named for a message. `repr` keeps odd characters from acting."""
    name = "a batch" if index is None else f"sample {key_of(index)!r}"
    return name if path is None else f"{name} ({path!r})"
