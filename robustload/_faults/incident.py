"""A fault on its way from where it happened to the ledger, and what a loader remembers of it."""

import operator
import os
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, Literal

from robustload._faults.caught import Caught
from robustload._faults.types import Kind, LabelError

Stamp = tuple[int, int]
"""A file's size and modification time in nanoseconds."""


def stamp_of(path: str | None) -> Stamp | None:
    if path is None:
        return None
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_size, status.st_mtime_ns


def key_of(index: Any) -> Hashable:
    """A sampler may yield lists, arrays and tensors; equal ones get equal keys."""
    if isinstance(index, (int, str)):
        return index
    try:
        return operator.index(index)
    except TypeError:
        return repr(index.tolist() if hasattr(index, "tolist") else index)


@dataclass(eq=False)
class Incident:
    index: Any
    kind: Kind
    outcome: Literal["retried", "rescued", "repaired", "replaced", "skipped", "raised", "warned"]
    """`warned` is no fault: it carries a warning that is shown once per `topic`."""
    message: str
    path: str | None = None
    stamp: Stamp | None = None
    substitute: Any = None
    report: str | None = None
    caught: Caught | None = None
    label_error: LabelError | None = None
    detail: str = ""
    """What the message says beyond the exception's own words."""
    topic: str | None = None
    """A fault with a topic has a warning of its own, and gets no line in the log."""
    record: bool = False
    """Write a quarantine entry."""
    keep_out: bool = False
    """That entry keeps the file out of later runs."""
    remember: bool = False
    """Do not try this sample again in this loader, unless its file changes."""

    def explain(self, text: str) -> None:
        self.message, self.detail = f"{self.message}\n{text}", f"{self.detail} {text}".strip()

    @property
    def lost(self) -> bool:
        return self.outcome in ("replaced", "skipped", "raised")

    @property
    def sample(self) -> str:
        """The sample, named for a message. `repr` keeps odd characters from acting."""
        name = "a batch" if self.index is None else f"sample {key_of(self.index)!r}"
        return name if self.path is None else f"{name} ({self.path!r})"


@dataclass(frozen=True)
class KnownFile:
    """What the quarantine says about a file, for as long as the file keeps its stamp."""

    stamp: Stamp | None
    kind: Kind
    message: str
    keep_out: bool
    crashed_in: frozenset[str]
    report: str | None


@dataclass
class Known:
    """All that a loader has learned. The main process owns it, and workers get copies."""

    lost: dict[Hashable, Incident] = field(default_factory=dict)
    files: dict[str, KnownFile] = field(default_factory=dict)
    """By absolute path."""
    crashed_on: dict[Hashable, frozenset[str]] = field(default_factory=dict)
    """By index: the decoders that crashed on bytes which came from no file."""
    reader_crashes: dict[str, int] = field(default_factory=dict)
    routed: frozenset[str] = frozenset()
    """The user's readers whose every read goes through the decoder chain."""
    proven: bool = False
    """An earlier epoch delivered a batch."""
    wary: bool = False
    """A worker has crashed, or another run has named a file: every sample's files are checked.
    That has a cost, and what this loader has lost itself it knows by index."""

    def may_have_lost(self, indices: list[Any]) -> bool:
        """False only if none of these samples is among the lost."""
        if not self.lost:
            return False
        return set(map(type, indices)) != {int} or not self.lost.keys().isdisjoint(indices)

    def file(self, path: str | None) -> KnownFile | None:
        if not self.files or path is None:
            return None
        normal = path.startswith("/") and "/." not in path and "//" not in path
        known = self.files.get(path if normal else os.path.abspath(path))
        return known if known is not None and known.stamp == stamp_of(path) else None
