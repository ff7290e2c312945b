"""The HTML page: one file that loads nothing, and in which names and messages stay text.

The template escapes all that it is given. The table's rows travel as JSON and reach the page
through `textContent`, a few at a time. A content security policy lets only our own script run.
"""

import base64
import hashlib
import json
import os
from collections import Counter
from collections.abc import Iterator
from importlib import resources
from typing import NamedTuple

import jinja2

from robustload._platform import quote
from robustload._scan import text
from robustload._scan.findings import Finding, Findings
from robustload._scan.options import PathLike
from robustload._scan.page.examples import choose_examples
from robustload._scan.terminal import printable

_COMMONEST, _RAREST = 7, 5


class _Chart(NamedTuple):
    first: list[tuple[str, int]]
    hidden: list[tuple[str, int]]
    last: list[tuple[str, int]]
    most: int


def write(findings: Findings, file: PathLike) -> None:
    page = pieces(findings)
    with open(os.path.expanduser(file), "w", encoding="utf-8", newline="\n") as output:
        output.writelines(page)


def pieces(findings: Findings) -> Iterator[str]:
    """The page's text, a little at a time. The pictures are made before this returns."""
    assets = resources.files(__package__) / "assets"
    script, style, template = (
        (assets / name).read_text("utf-8") for name in ("page.js", "page.css", "page.html")
    )
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(
        text=_text,
        short=lambda words: _text(findings.short(words)),
        brief=lambda message: _text(findings.short(_without_details(message))),
        number="{:,}".format,
        exact=json.dumps,
        quoted=quote,
        removable=_removable,
    )
    groups = findings.groups()
    cards, overlays = choose_examples(findings, groups)
    rows = [
        [
            number,
            [_file(path) for path in (f.path, f.partner) if path],
            _text(f.label or ""),
            _text(findings.short(f.message)),
            _text(f.split or ""),
            f.row,
            _text(f.twin or ""),
        ]
        for number, group in enumerate(groups.values())
        for f in group
    ]
    drawn = {(f.split, f.row) for overlay, _ in overlays for f in overlay.findings}
    flagged = (f for f in findings.items if f.cause.name in ("label", "repaired"))
    return environment.from_string(template).generate(
        findings=findings,
        groups=groups,
        cards=cards,
        overlays=overlays,
        not_drawn=len({(f.split, f.row) for f in flagged if f.row is not None} - drawn),
        no_line=text.NO_LINE,
        about_samples=text.about_samples(findings),
        no_classes=text.NO_CLASSES,
        charts={name: _chart(tally) for name, tally in findings.tallies.items() if tally},
        rows=rows,
        style=style,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _text(words: str) -> str:
    return "\n".join(map(printable, words.split("\n")))


def _file(path: str) -> list[str]:
    """A path as it is shown and then, if that differs, as it is copied."""
    return list(dict.fromkeys([printable(path), quote(path)]))


def _removable(group: list[Finding]) -> list[str]:
    """The files of the later copies that no other sample needs."""
    return [one.path for one in group if one.path and one.pair and not one.pair.shared]


def _without_details(message: str) -> str:
    """A refusal indents each decoder's own words, which are left to the table."""
    return "\n".join(line[:400] for line in message.split("\n")[:8] if line[:1] != " ")


def _chart(tally: Counter[str]) -> _Chart:
    """The commonest values and the rarest. A few whole numbers are shown in their own order."""
    bars = tally.most_common()
    most = max(bars[0][1], 1)
    if len(bars) > _COMMONEST + _RAREST + 1:
        return _Chart(bars[:_COMMONEST], bars[_COMMONEST:-_RAREST], bars[-_RAREST:], most)
    if all(value.isdecimal() for value in tally):
        bars.sort(key=lambda bar: (len(bar[0]), bar[0]))
    return _Chart(bars, [], [], most)
