"""What `scan` and `report` found: one model behind the terminal, the JSON and the page."""

import re
from collections import Counter, defaultdict
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from robustload._scan.causes import CAUSES, SEVERITIES, Cause, Severity

FORMAT = 1


class Finding(NamedTuple):
    cause: Cause
    path: str | None
    message: str
    label: str | None = None


class Overlay(NamedTuple):
    """An image with what is to be drawn on it: its mask's file, or named boxes in its pixels."""

    path: str
    mask: str | None = None
    boxes: tuple[tuple[str, tuple[float, ...]], ...] = ()
    upright: bool = True


class Loss(NamedTuple):
    label: str
    lost: int
    total: int | None

    @property
    def share(self) -> float:
        return min(self.lost / self.total, 1) if self.total else 0


@dataclass
class Findings:
    command: str
    source: str
    root: str = ""
    """Paths below this folder are shown without it."""
    summary: str = ""
    complete: bool = True
    counts: dict[str, int] = field(default_factory=dict)
    items: list[Finding] = field(default_factory=list)
    tallies: defaultdict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    losses: list[Loss] = field(default_factory=list)
    crashes: list[dict[str, Any]] = field(default_factory=list)
    labels: str | None = None
    value_range: tuple[float, float] | None = None
    code: str | None = None
    overlays: list[Overlay] = field(default_factory=list)
    deadly: dict[str, set[str]] = field(default_factory=dict)
    """For each file, the readers that crashed or hung on it."""

    def add(self, cause: str, path: str | None, message: str, label: str | None = None) -> None:
        self.items.append(Finding(CAUSES[cause], path, message, label))

    def has(self, cause: str) -> bool:
        return any(finding.cause is CAUSES[cause] for finding in self.items)

    def groups(self) -> dict[Cause, list[Finding]]:
        """The findings by cause: the gravest first and, among equals, the commonest."""
        groups = defaultdict(list)
        for finding in self.items:
            groups[finding.cause].append(finding)
        order = sorted(
            groups, key=lambda c: (SEVERITIES.index(c.severity), -len(groups[c]), c.title)
        )
        return {c: sorted(groups[c], key=lambda f: (f.path or "", f.message)) for c in order}

    def count_losses(self, lost: Counter[str], totals: dict[str, int]) -> None:
        losses = [Loss(label, count, totals.get(label)) for label, count in lost.items()]
        self.losses = sorted(losses, key=lambda loss: (-loss.share, -loss.lost, loss.label))

    def status(self, fail_on: Severity = "warning") -> int:
        grave = SEVERITIES[: SEVERITIES.index(fail_on) + 1]
        return int(any(finding.cause.severity in grave for finding in self.items))

    def short(self, text: str | None) -> str:
        """A path or a message, without the root."""
        root = rf"(?<![^\s'\"(]){re.escape(self.root)}/"
        return re.sub(root, "", text or "") if len(self.root) > 1 else text or ""

    def document(self) -> dict[str, Any]:
        """What `--json` prints, but for the findings, which may be many."""
        return {
            "format": FORMAT,
            "command": self.command,
            "source": self.source,
            "complete": self.complete,
            "counts": self.counts,
            "causes": [{**asdict(c), "count": len(group)} for c, group in self.groups().items()],
            "tallies": {name: dict(tally.most_common()) for name, tally in self.tallies.items()},
            "losses": [loss._asdict() for loss in self.losses],
            "crashes": self.crashes,
            "labels": self.labels,
            "value_range": self.value_range,
            "code": self.code,
        }


def count_of(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "es" if noun[-1] in "sxh" else "s")
