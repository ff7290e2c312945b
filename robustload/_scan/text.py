"""`Findings` as lines for a terminal, and as JSON."""

import json
from collections import Counter
from collections.abc import Iterator
from typing import Any

from robustload._scan.findings import Findings

_EXAMPLES = 5
_VALUES = 12
_CRASHES = 10


def as_json(findings: Findings) -> Iterator[str]:
    """A finding to a line, so that they are never all in memory as text."""
    yield json.dumps(findings.document(), indent=2).removesuffix("\n}") + ',\n  "findings": ['
    separator = ""
    for cause, group in findings.groups().items():
        for finding in group:
            record = {**finding._asdict(), "cause": cause.name, "severity": cause.severity}
            yield f"{separator}\n    {json.dumps(record)}"
            separator = ","
    yield "\n  ]\n}\n"


def as_lines(findings: Findings, everything: bool) -> Iterator[str]:
    def few(items: list[Any], most: int) -> Iterator[Any]:
        return iter(items if everything else items[:most])

    def rest(items: list[Any], most: int) -> list[str]:
        hidden = 0 if everything else len(items) - most
        return [f"  ... and {hidden:,} more; --all lists them"] if hidden > 0 else []

    yield f"{findings.source}: {findings.summary}"
    if not findings.complete:
        yield "Interrupted: these are the findings so far."
    for cause, group in findings.groups().items():
        yield from ("", f"{cause.severity.upper()}: {cause.title} ({len(group):,})")
        for finding in few(group, _EXAMPLES):
            first, *more = findings.short(finding.message).split("\n")
            yield "  " + ": ".join(filter(None, [findings.short(finding.path), first]))
            # The decoders' own words, which a refusal indents, are left to --all.
            yield from (f"    {line}" for line in more if everything or line[:1] != " ")
        yield from rest(group, _EXAMPLES)
        yield f"  Fix: {cause.fix}"
    if findings.crashes:
        yield from ("", f"Crashes ({len(findings.crashes):,})")
        for crash in few(findings.crashes, _CRASHES):
            yield from _crash(crash, findings)
        yield from rest(findings.crashes, _CRASHES)
    if findings.losses:
        yield from ("", "Losses per class")
        for loss in few(findings.losses, _VALUES):
            share = f" of {loss.total:,} ({loss.share:.1%})" if loss.total else ""
            yield f"  {loss.label}: {loss.lost:,}{share}"
        yield from rest(findings.losses, _VALUES)
    if findings.tallies:
        yield ""
    for name, tally in findings.tallies.items():
        yield f"{name.replace('_', ' ').capitalize()}: {_tally(tally, everything)}"
    if findings.code:
        yield from ("", "To load it:", "", *findings.code.split("\n"))


def _crash(crash: dict[str, Any], findings: Findings) -> Iterator[str]:
    times = f" ({crash['count']} times)" if crash["count"] > 1 else ""
    yield f"  {findings.short(crash['path']) or 'no known file'}: {crash['message']}{times}"
    if crash["user_line"]:
        yield f"    at {crash['user_line']}"
    yield f"    report: {crash['report']}"


def _tally(tally: Counter[str], everything: bool) -> str:
    ranked = [f"{value} ({count:,})" for value, count in tally.most_common()]
    if len(ranked) > _VALUES and not everything:
        ranked[_VALUES - 2 : -2] = [f"... {len(ranked) - _VALUES:,} more ..."]
    return ", ".join(ranked)
