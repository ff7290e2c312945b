"""`Findings` as lines for a terminal, and as JSON."""

import json
from collections import Counter
from collections.abc import Iterator
from typing import Any

import msgspec

from robustload._platform import quote
from robustload._scan.findings import Findings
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
    yield json.dumps(msgspec.to_builtins(findings.document()), indent=2).removesuffix("]\n}")
    separator = ""
    for group in findings.groups().values():
        for finding in group:
            yield f"{separator}\n    {json.dumps(vars(finding.record()))}"
            separator = ","
    yield "\n  ]\n}\n"


def as_lines(findings: Findings, everything: bool) -> Iterator[str]:
    def few(items: list[Any], most: int) -> Iterator[Any]:
        return iter(items if everything else items[:most])

    def rest(items: list[Any], most: int) -> list[str]:
        hidden = 0 if everything else len(items) - most
        return [f"  ... and {hidden:,} more; --all lists them"] if hidden > 0 else []

    yield f"{findings.source}: {findings.summary}"
    if findings.layout:
        yield f"Taken to be {findings.layout}."
    if not findings.complete:
        yield "Interrupted: these are the findings so far."
    for cause, group in findings.groups().items():
        yield from ("", f"{cause.severity.upper()}: {cause.title} ({len(group):,})")
        for finding in few(group, _EXAMPLES):
            first, *more = findings.short(finding.message).split("\n")
            path = findings.short(finding.path) or finding.split or ""
            yield f"  {with_path(path, first)}"
            # The decoders' own words, which a refusal indents, are left to --all.
            yield from (f"    {line}" for line in more if everything or line[:1] != " ")
        yield from rest(group, _EXAMPLES)
        yield f"  Fix: {cause.fix}"
    if findings.samples:
        yield from ("", f"Samples with no file ({len(findings.samples):,})")
        yield from (f"  {line}" for line in about_samples(findings))
    if findings.crashes:
        yield from ("", f"Crashes ({len(findings.crashes):,})")
        for crash in few(findings.crashes, _CRASHES):
            yield from _crash(crash, findings)
        yield from rest(findings.crashes, _CRASHES)
    if findings.job:
        yield from ("", *findings.job)
    if findings.losses:
        yield from ("", "Losses per class")
        for loss in few(findings.losses, _VALUES):
            yield f"  {loss.label}: {loss}"
        yield from rest(findings.losses, _VALUES)
    elif findings.loses_samples and findings.command == "report":
        yield from ("", "Losses per class", f"  {NO_CLASSES}")
    if len(findings.splits) > 1:
        yield from (
            "",
            "Losses per split",
            *(f"  {split.label}: {split}" for split in findings.splits),
        )
    if findings.tallies:
        yield ""
    for name, tally in findings.tallies.items():
        yield f"{name.replace('_', ' ').capitalize()}: {_tally(tally, everything)}"
    if findings.code:
        yield from ("", "To load it:", "", *findings.code.split("\n"))
    if findings.export:
        yield from ("", *findings.export.lines(findings.short, everything))


def _crash(crash: dict[str, Any], findings: Findings) -> Iterator[str]:
    times = f" ({crash['count']} times)" if crash["count"] > 1 else ""
    yield f"  {findings.short(crash['path']) or 'no known file'}: {crash['message']}{times}"
    yield f"    at {crash['user_line']}" if crash["user_line"] else f"    {NO_LINE}"
    yield f"    report: {crash['report']}"


def _tally(tally: Counter[str], everything: bool) -> str:
    ranked = [f"{value} ({count:,})" for value, count in tally.most_common()]
    if len(ranked) > _VALUES and not everything:
        ranked[_VALUES - 2 : -2] = [f"... {len(ranked) - _VALUES:,} more ..."]
    return ", ".join(ranked)
