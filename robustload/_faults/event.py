"""What a batch carries to the main process besides its samples: faults, and other news."""

import operator
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

from robustload._faults.file_state import FileState
from robustload._faults.remote import RemoteError
from robustload._faults.types import Action, Cause, Kind, LabelError

_KINDS: dict[Cause, Kind] = {
    "crash": "crash",
    "killed": "crash",
    "hang": "hang",
    "shape": "shape",
    "channels": "shape",
    "label": "label",
    "dtype": "label",
}


def kind_of(cause: Cause) -> Kind:
    return _KINDS.get(cause, "error")


def key_of(index: Any) -> Hashable:
    """A sampler may yield lists, arrays and tensors; equal ones get equal keys."""
    if isinstance(index, (int, str)):
        return index
    try:
        return operator.index(index)
    except TypeError:
        return repr(index.tolist() if hasattr(index, "tolist") else index)


@dataclass(frozen=True, eq=False)
class FaultEvent:
    """One fault, with all that the log and the quarantine need. `Fault` is its public part."""

    index: Any
    cause: Cause
    action: Action
    message: str
    path: str | None = None
    kind: Kind | None = None
    """Where it is not the cause's own: a sample may crash a worker, and then prove truncated."""
    candidates: tuple[str, ...] = ()
    """The files that the sample opened, where none of them can be blamed."""
    file_state: FileState | None = None
    """The file as it was before the read that failed."""
    substitute: Any = None
    report: str | None = None
    error: RemoteError | None = None
    label_error: LabelError | None = None
    line: str | None = None
    """The line of the user's code that raised."""
    detail: str = ""
    """What there is to say beyond the exception's own words."""
    record: bool = False
    """Write a record into the quarantine directory."""
    keep_out: bool = False
    """Do not read the file again until it changes."""
    remember: bool = False
    """Nor try this index again until then."""
    quiet: bool = False
    """A warning of its own covers the fault, so the log gets no line for it."""
    filtered: bool = False
    """The user's `collate_fn` left the sample out on purpose, so no budget is spent."""

    key: str | None = None
    """In a stream, what tells the sample from all others. Its position does not."""
    read: int = 0
    """The samples that a stream has read since its last such loss, where it may batch them."""

    @property
    def lost(self) -> bool:
        return self.action in ("replaced", "skipped", "raised") and not self.filtered

    @property
    def public_kind(self) -> Kind:
        return self.kind or kind_of(self.cause)

    @property
    def sample(self) -> str:
        return sample_name(self.index, self.path)

    def survived(self) -> "FaultEvent":
        """The same fault, where a further try has loaded the sample. That leaves no record."""
        return replace(self, action="retried", error=None, record=False, keep_out=False)

    def stopping(self, why: str = "") -> "FaultEvent":
        """The same fault as the one that stops the run. No file is blamed for a stop."""
        return replace(
            self,
            action="raised",
            message=f"{self.message}\n{why}".rstrip(),
            detail=f"{self.detail} {why}".strip(),
            record=False,
            keep_out=False,
            remember=False,
        )


def sample_name(index: Any, path: str | None) -> str:
    """A sample, named for a message. `repr` keeps odd characters from acting."""
    name = "a batch" if index is None else f"sample {key_of(index)!r}"
    return name if path is None else f"{name} ({path!r})"


@dataclass(frozen=True)
class Notice:
    """A warning that a loader shows once for each topic."""

    topic: str
    message: str


@dataclass(frozen=True)
class Mended:
    """A file has changed since its quarantine entry was written."""

    path: str


Event = FaultEvent | Notice | Mended
