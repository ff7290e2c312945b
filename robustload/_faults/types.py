"""The public record of a fault, and the exceptions."""

import html
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Literal

_SHOWN = 100

Kind = Literal["error", "crash", "hang", "shape", "label"]
Action = Literal["retried", "rescued", "repaired", "replaced", "skipped", "raised"]
Cause = Literal[
    "exception",
    "none",
    "bug",
    "missing",
    "permission",
    "storage",
    "memory",
    "descriptors",
    "truncated",
    "damaged",
    "not-an-image",
    "unsupported",
    "clipped",
    "label",
    "shape",
    "channels",
    "dtype",
    "non-finite",
    "crash",
    "killed",
    "hang",
]
"""Why a fault happened, for code to act on. Messages are for people, and are never parsed."""


@dataclass(frozen=True)
class Fault:
    """Something went wrong with one sample, and this is what was done about it.

    `index` is the sampler's index or, in a stream, the sample's position in its worker's stream.
    It is `None` where a worker died between samples. `report` is a crash report's path.
    Where no file can be blamed, `candidates` lists those that the sample is known to read.
    """

    __module__ = "robustload"

    index: Any
    path: str | None
    kind: Kind
    action: Action
    message: str
    epoch: int = 0
    rank: int = 0
    substitute: Any = None
    report: str | None = None
    cause: Cause = "exception"
    candidates: tuple[str, ...] = ()


class FaultList(list[Fault]):
    """A list of faults, which a notebook shows as a table."""

    def _repr_html_(self) -> str:
        columns = ("epoch", "index", "action", "cause", "path", "message")
        rows = [
            "".join(f"<td>{html.escape(str(getattr(fault, name)))}</td>" for name in columns)
            for fault in self[-_SHOWN:]
        ]
        head = "".join(f"<th>{name}</th>" for name in columns)
        body = "".join(f"<tr>{row}</tr>" for row in (head, *rows))
        shown = f"; the latest {_SHOWN} are shown" if len(self) > _SHOWN else ""
        return f"<table>{body}</table><p>Faults: {len(self)}{shown}.</p>"


class LoadError(RuntimeError):
    """Loading cannot go on: a crash or hang that may not be passed over, or too many losses."""

    __module__ = "robustload"


class DecodeError(OSError):
    """An image cannot be read."""

    __module__ = "robustload"

    path: str | None = None
    """The file, where the image came from one."""

    _cause: Cause = "unsupported"
    """`"truncated"`, `"damaged"`, `"not-an-image"` or `"unsupported"`."""

    _problem: str = ""
    """The message without the file's name."""

    _damaged: bool = False
    """The bytes are at fault, whatever the arguments and the installed decoders. Only such a
    file is kept out of later runs."""


class LabelError(ValueError):
    """A label does not fit its spec, or an annotation cannot be read."""

    __module__ = "robustload"

    _unknown: tuple[Hashable, ...] = ()
    """The raw values that the spec has no class for, as plain Python values."""

    _fatal: bool = False
    """The spec cannot apply to any sample."""
