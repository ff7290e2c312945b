"""Choose the findings that the page shows with a picture, and what each picture is of."""

from collections.abc import Hashable
from typing import NamedTuple

from robustload._scan.causes import Cause
from robustload._scan.findings import Finding, Findings, Overlay
from robustload._scan.page.requests import Panel, Request

_PER_CAUSE = 3
_OF_THE_READERS = {
    *("truncated", "damaged", "unsupported", "crash", "decoder-crash", "misread", "refused"),
    *("low-bits", "no-range", "dark", "rotated", "exception", "released"),
}
"""The causes that concern how a file decodes, so each reader's picture is shown."""
_NO_PICTURE = {"missing", "inaccessible", "not-an-image", "hang", "left-out", "passed-over"}


class Example(NamedTuple):
    findings: tuple[Finding, ...]
    panels: list[Panel]


class Card(NamedTuple):
    examples: list[Example]
    more: int
    """How many of the cause's findings the examples leave out."""


def choose_examples(
    findings: Findings, groups: dict[Cause, list[Finding]]
) -> tuple[dict[Cause, Card], list[tuple[Overlay, Example]]]:
    """A card for each cause, and the labels drawn on their images, flagged labels first."""
    overlays = sorted(findings.overlays, key=_gravity)
    overlay_of = {finding: overlay for overlay in overlays for finding in overlay.findings}
    chosen = {
        cause: {
            finding: _request(findings, finding, overlay_of)
            for finding in _varied(group, overlay_of)
        }
        for cause, group in groups.items()
    }
    drawn = {overlay: _drawing(findings, overlay) for overlay in overlays}
    requests = [request for examples in chosen.values() for request in examples.values()]
    panels: dict[Request | None, list[Panel]] = {}
    if wanted := list(dict.fromkeys(filter(None, [*requests, *drawn.values()]))):
        from robustload._scan.page.thumbnails import make  # which needs torch

        panels.update(make(wanted).items())
    cards = {
        cause: Card(
            [Example((finding,), panels.get(request, [])) for finding, request in examples.items()],
            len(groups[cause]) - len(examples),
        )
        for cause, examples in chosen.items()
    }
    return cards, [
        (overlay, Example(overlay.findings, panels[request]))
        for overlay, request in drawn.items()
        if request in panels
    ]


def _gravity(overlay: Overlay) -> tuple[bool, bool]:
    return not any(finding.is_error for finding in overlay.findings), not overlay.findings


def _varied(group: list[Finding], drawn: dict[Finding, Overlay]) -> list[Finding]:
    """A few findings on different files. Those with a drawing or a message of their own lead."""
    candidates = [finding for finding in drawn if finding.cause == group[0].cause] or group[:1000]
    distinct = {finding.message: finding for finding in reversed(candidates)}
    chosen: dict[Hashable, Finding] = {}
    for finding in (*reversed(distinct.values()), *candidates):
        if len(chosen) < _PER_CAUSE:
            chosen.setdefault(finding.path or finding.message, finding)
    return list(chosen.values())


def _drawing(findings: Findings, overlay: Overlay) -> Request:
    bare = overlay._replace(findings=())
    return Request("labels", overlay.path, findings.reading, overlay=bare, spec=findings.mask_spec)


def _request(findings: Findings, finding: Finding, drawn: dict[Finding, Overlay]) -> Request | None:
    path, name = finding.path, finding.cause.name
    if finding in drawn:
        return _drawing(findings, drawn[finding])
    if path is None or name in _NO_PICTURE:
        return None
    if path in findings.masks:
        return Request("mask", path, findings.reading, spec=findings.mask_spec)
    if name in _OF_THE_READERS:
        return Request("readers", path, findings.reading, frozenset(findings.deadly.get(path, ())))
    return Request("plain", path, findings.reading, twin=finding.twin)
