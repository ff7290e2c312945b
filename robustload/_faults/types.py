"""The public record of a fault, and the exceptions."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Literal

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
    """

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


class LoadError(RuntimeError):
    """Loading cannot go on: a crash or hang that may not be passed over, or too many losses."""


class DecodeError(OSError):
    """An image cannot be read."""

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

    _unknown: tuple[Hashable, ...] = ()
    """The raw values that the spec has no class for, as plain Python values."""

    _fatal: bool = False
    """The spec cannot apply to any sample."""
