"""What `--json` prints, in format 1. A field with a default is absent from some older results."""

from dataclasses import dataclass
from typing import Any

from msgspec import Struct

from robustload._scan.causes import Severity

FORMAT = 1


@dataclass(frozen=True)
class ScanFinding:
    """One finding, as `ScanResult.findings` and `--json` give it."""

    cause: str
    severity: Severity
    """`"error"` (costs a sample), `"warning"` or `"note"`."""
    path: str | None
    message: str
    label: str | None
    row: int | None = None
    """The sample's position in its table or dataset, from 0."""
    split: str | None = None
    twin: str | None = None
    """The other file of a duplicate or a leak, whose place is `twin_row` in `twin_split`."""
    twin_row: int | None = None
    twin_split: str | None = None
    partner: str | None = None
    """The sample's other file: the mask or annotation of an image, or the image of those."""


class CauseCount(Struct):
    name: str
    severity: Severity
    title: str
    fix: str
    count: int


class ClassLoss(Struct):
    label: str
    lost: int
    total: int | None


class SplitLoss(Struct):
    name: str
    lost: int
    total: int | None


class Document(Struct, kw_only=True):
    """The result of a scan or a report."""

    format: int
    command: str
    source: str
    layout: str | None = None
    complete: bool
    counts: dict[str, int]
    causes: list[CauseCount]
    tallies: dict[str, dict[str, int]]
    losses: list[ClassLoss]
    splits: list[SplitLoss] = []
    crashes: list[dict[str, Any]]
    samples: list[dict[str, Any]] = []
    labels: str | None
    value_range: tuple[int | float, int | float] | None
    code: str | None
    findings: list[ScanFinding]
