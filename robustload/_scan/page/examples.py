"""Choose the findings that the page shows with a picture, and what each picture is of."""

from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

from robustload._scan.causes import Cause
from robustload._scan.findings import Finding, Findings, Overlay
from robustload._scan.page.requests import Panel, Request

_PER_CAUSE = 3
_MOST_PAIRS = 1000
"""Of one cause. Their pictures make a page of about 30 MB."""
_MOST_LARGE_PAIRS = 150
_OF_THE_READERS = {
    *("truncated", "damaged", "unsupported", "crash", "decoder-crash", "misread", "refused"),
    *("low-bits", "no-range", "dark", "rotated", "exception", "released"),
}
"""The causes that concern how a file decodes, so each reader's picture is shown."""
_NO_PICTURE = {"missing", "inaccessible", "not-an-image", "hang", "left-out", "passed-over"}


class Example(NamedTuple):
    """A finding with its pictures. Those of a pair are its twin's and then its own."""

    finding: Finding
    panels: list[Panel]
    overlay: Overlay | None = None


def choose_examples(
    findings: Findings, groups: dict[Cause, list[Finding]]
) -> tuple[dict[Cause, list[Example]], list[tuple[Overlay, Panel]]]:
    """The examples of each cause, and the labels drawn on their images, flagged labels first."""
    overlays = sorted(findings.overlays, key=_gravity)
    drawn = {finding: overlay for overlay in overlays for finding in overlay.findings}
    chosen = {
        cause: [(one, _requests(findings, one, drawn, len(group))) for one in _few(group, drawn)]
        for cause, group in groups.items()
    }
    wanted = [request for some in chosen.values() for _, requests in some for request in requests]
    panels_of = _make([*wanted, *(_drawing(findings, overlay) for overlay in overlays)])
    examples = {
        cause: [
            Example(one, [panel for r in requests for panel in panels_of[r]], drawn.get(one))
            for one, requests in some
        ]
        for cause, some in chosen.items()
    }
    return examples, [(o, panel) for o in overlays for panel in panels_of[_drawing(findings, o)]]


def _make(requests: list[Request]) -> defaultdict[Request, list[Panel]]:
    if not requests:
        return defaultdict(list)
    from robustload._scan.page.thumbnails import make  # which needs torch

    return defaultdict(list, make(list(dict.fromkeys(requests))))


def _gravity(overlay: Overlay) -> tuple[bool, bool]:
    return not any(finding.is_error for finding in overlay.findings), not overlay.findings


def _few(group: list[Finding], drawn: dict[Finding, Overlay]) -> list[Finding]:
    """A few findings on different files. Those with a drawing or a message of their own lead.

    Pairs that call for a decision are all taken, and those that are only a guess lead.
    """
    cause = group[0].cause
    if cause.severity == "warning" and any(finding.pair for finding in group):
        return sorted(group, key=lambda one: bool(one.pair and one.pair.exact))[:_MOST_PAIRS]
    candidates = [finding for finding in drawn if finding.cause == cause] or group[:1000]
    distinct = {finding.message: finding for finding in reversed(candidates)}
    chosen: dict[Hashable, Finding] = {}
    for finding in (*reversed(distinct.values()), *candidates):
        if len(chosen) < _PER_CAUSE:
            chosen.setdefault(finding.path or finding.message, finding)
    return list(chosen.values())


def _drawing(findings: Findings, overlay: Overlay) -> Request:
    bare = overlay._replace(findings=())
    return Request("labels", overlay.path, findings.reading, overlay=bare, spec=findings.mask_spec)


def _requests(
    findings: Findings, finding: Finding, drawn: dict[Finding, Overlay], count: int
) -> list[Request]:
    """`count` is the number of findings of the same cause."""
    path, name, reading = finding.path, finding.cause.name, findings.reading
    if finding in drawn:
        return [_drawing(findings, drawn[finding])]
    if path is None or name in _NO_PICTURE:
        return []
    if finding.pair and finding.twin:
        large = count <= _MOST_LARGE_PAIRS
        return [Request("large" if large else "plain", p, reading) for p in (finding.twin, path)]
    if path in findings.masks:
        return [Request("mask", path, reading, spec=findings.mask_spec)]
    if name in _OF_THE_READERS:
        return [Request("readers", path, reading, frozenset(findings.deadly.get(path, ())))]
    return [Request("plain", path, reading)]
