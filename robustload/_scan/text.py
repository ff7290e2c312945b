"""`Findings` as lines for a terminal, and as JSON."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from itertools import chain
from typing import Any

from robustload._platform import quote
from robustload._scan.findings import Finding, Findings, Loss
from robustload._scan.results import FORMAT
from robustload._scan.terminal import with_path

_EXAMPLES = 5
_VALUES = 12
_CRASHES = 10

NO_LINE = (
    "No line of your own code is known. A crash inside your Dataset's __getitem__ gives one; "
    "SIGKILL, a scan's own decoding and code in an installed package do not."
)
NO_CLASSES = (
    "These are not known. They need one class for each sample: class folders, a table's label "
    "column, or a dataset with `targets`, each sample's class id, and `classes`, the ids' names."
)


def about_samples(findings: Findings) -> list[str]:
    """What a user must know of the lost samples for which no file can be blamed."""
    lines = [
        "No file is blamed for these, so nothing is kept out, and each run tries them again.",
        "Their records stay until you clear them: "
        f"robustload release {quote(findings.source)} --samples",
    ]
    if any(sample["key"] is None and not sample["candidates"] for sample in findings.samples):
        lines.append(
            "If a sample comes from a file, give the dataset a method sample_path(index) that "
            "returns the file. Later runs then name it."
        )
    return lines


def as_json(findings: Findings) -> Iterator[str]:
    """A finding to a line, so that they are never all in memory as text."""
    groups = findings.groups()
    document = {
        "format": FORMAT,
        "command": findings.command,
        "source": findings.source,
        "layout": findings.layout,
        "complete": findings.complete,
        "counts": findings.counts,
        "causes": [vars(cause) | {"count": len(group)} for cause, group in groups.items()],
        "tallies": {name: dict(tally.most_common()) for name, tally in findings.tallies.items()},
        "losses": [loss._asdict() for loss in findings.losses],
        "splits": [{"name": n, "lost": k, "total": total} for n, k, total in findings.splits if n],
        "crashes": findings.crashes,
        "samples": findings.samples,
        "ranks": findings.ranks,
        "labels": findings.labels,
        "value_range": findings.reading.value_range,
        "code": findings.code,
        "export": findings.export and asdict(findings.export),
        "findings": [],
    }
    yield json.dumps(document, indent=2).removesuffix("]\n}")
    separator = ""
    for finding in chain(*groups.values()):
        yield f"{separator}\n    {json.dumps(vars(finding.record()))}"
        separator = ","
    yield "\n  ]\n}\n"


def as_lines(findings: Findings, everything: bool) -> Iterator[str]:
    def section(
        title: str, items: Sequence[Any], most: int | None, lines: Callable[[Any], list[str]]
    ) -> Iterator[str]:
        shown = items if everything else items[:most]
        yield from ("", title) if items else ()
        yield from (f"  {line}" for item in shown for line in lines(item))
        if len(shown) < len(items):
            yield f"  ... and {len(items) - len(shown):,} more; --all lists them"

    def of_finding(finding: Finding) -> list[str]:
        first, *more = findings.short(finding.message).split("\n")
        path = findings.short(finding.path) or finding.split or ""
        # The decoders' own words, which a refusal indents, are left to --all.
        more = [f"  {line}" for line in more if everything or line[:1] != " "]
        return [with_path(path, first), *more]

    def of_crash(crash: dict[str, Any]) -> list[str]:
        times = f" ({crash['count']} times)" if crash["count"] > 1 else ""
        return [
            f"{findings.short(crash['path']) or 'no known file'}: {crash['message']}{times}",
            f"  at {crash['user_line']}" if crash["user_line"] else f"  {NO_LINE}",
            f"  report: {crash['report']}",
        ]

    def of_loss(loss: Loss) -> list[str]:
        return [f"{loss.label}: {loss}"]

    yield f"{findings.source}: {findings.summary}"
    if findings.layout:
        yield f"Taken to be {findings.layout}."
    if not findings.complete:
        yield "Interrupted: these are the findings so far."
    for cause, group in findings.groups().items():
        title = f"{cause.severity.upper()}: {cause.title} ({len(group):,})"
        yield from section(title, group, _EXAMPLES, of_finding)
        yield f"  Fix: {cause.fix}"
    if findings.samples:
        yield from ("", f"Samples with no file ({len(findings.samples):,})")
        yield from (f"  {line}" for line in about_samples(findings))
    yield from section(f"Crashes ({len(findings.crashes):,})", findings.crashes, _CRASHES, of_crash)
    if findings.job:
        yield from ("", *findings.job)
    yield from section("Losses per class", findings.losses, _VALUES, of_loss)
    if findings.lacks_classes:
        yield from ("", "Losses per class", f"  {NO_CLASSES}")
    if len(findings.splits) > 1:
        yield from section("Losses per split", findings.splits, None, of_loss)
    if findings.tallies:
        yield ""
    for name, tally in findings.tallies.items():
        yield f"{name.replace('_', ' ').capitalize()}: {_tally(tally, everything)}"
    if findings.code:
        yield from ("", "To load it:", "", *findings.code.split("\n"))
    if findings.export:
        yield from ("", *findings.export.lines(findings.short, everything))


def _tally(tally: Counter[str], everything: bool) -> str:
    ranked = [f"{value} ({count:,})" for value, count in tally.most_common()]
    if len(ranked) > _VALUES and not everything:
        ranked[_VALUES - 2 : -2] = [f"... {len(ranked) - _VALUES:,} more ..."]
    return ", ".join(ranked)
