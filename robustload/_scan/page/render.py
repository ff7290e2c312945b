"""The HTML page: one file that loads nothing, and in which names and messages stay text.

The template escapes all that it is given. The table's rows travel as JSON and reach the page
through `textContent`, a few at a time. A content security policy lets only our own script run.
"""

import base64
import hashlib
from collections import Counter
from importlib import resources
from typing import Any

import jinja2

from robustload._scan.causes import Cause
from robustload._scan.findings import Finding, Findings
from robustload._scan.terminal import printable

_PICTURES_PER_CAUSE = 3
_OVERLAYS = 12
_BARS = 12
_NO_PICTURE = ("missing", "inaccessible", "not-an-image", "hang", "left-out", "passed-over")


def write(findings: Findings, file: str) -> None:
    assets = resources.files(__package__) / "assets"
    script, style, template = (
        (assets / name).read_text("utf-8") for name in ("page.js", "page.css", "page.html")
    )
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(
        text=_text, short=lambda text: _text(findings.short(text)), number="{:,}".format
    )
    groups = findings.groups()
    examples, overlays = _pictures(findings, groups)
    rows = [
        [
            number,
            _text(findings.short(f.path)),
            _text(f.label or ""),
            _text(findings.short(f.message)),
        ]
        for number, group in enumerate(groups.values())
        for f in group
    ]
    page = environment.from_string(template).stream(
        findings=findings,
        groups=groups,
        examples=examples,
        overlays=overlays,
        charts={name: _bars(tally) for name, tally in findings.tallies.items()},
        rows=rows,
        style=style,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    page.dump(file, "utf-8")


def _text(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def _bars(tally: Counter[str]) -> list[tuple[str, int]]:
    """The commonest values, and the rest as one. Whole numbers are shown in their own order."""
    bars = tally.most_common()
    if len(bars) > _BARS:
        rest = bars[_BARS - 1 :]
        return [*bars[: _BARS - 1], (f"{len(rest):,} others", sum(count for _, count in rest))]
    if all(value.isdecimal() for value in tally):
        bars.sort(key=lambda bar: (len(bar[0]), bar[0]))
    return bars


def _pictures(
    findings: Findings, groups: dict[Cause, list[Finding]]
) -> tuple[dict[Cause, list[Any]], list[Any]]:
    """Each cause's examples with their panels, and the overlays with theirs."""
    chosen = {
        cause: _varied(group) for cause, group in groups.items() if cause.name not in _NO_PICTURE
    }
    overlays = findings.overlays[:: len(findings.overlays) // _OVERLAYS or 1][:_OVERLAYS]
    if not any(chosen.values()) and not overlays:
        return {}, []
    from robustload._scan.page.thumbnails import Request, make

    compared = {
        path: Request(path, frozenset(findings.deadly.get(path, ())), findings.value_range)
        for examples in chosen.values()
        for path in examples
    }
    drawn = [Request(o.path, value_range=findings.value_range, overlay=o) for o in overlays]
    panels = make([*compared.values(), *drawn])
    examples = {
        cause: [(f, panels[compared[p]]) for p, f in found.items() if compared[p] in panels]
        for cause, found in chosen.items()
    }
    return examples, [(request.path, panels[request][0]) for request in drawn if request in panels]


def _varied(group: list[Finding]) -> dict[str, Finding]:
    """A few files, those with a message of their own first."""
    distinct = {finding.message: finding for finding in reversed(group[:1000])}
    chosen: dict[str, Finding] = {}
    for finding in (*reversed(distinct.values()), *group[:1000]):
        if finding.path is not None and len(chosen) < _PICTURES_PER_CAUSE:
            chosen.setdefault(finding.path, finding)
    return chosen
