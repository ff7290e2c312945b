"""Open one of the library's datasets, so that a scan agrees with what training will get."""

from collections.abc import Callable
from typing import TypeVar

from robustload._scan.findings import Findings
from robustload._scan.isolation import captured_log
from robustload._scan.sources.listing import Listing

_Opened = TypeVar("_Opened")


def opened(findings: Findings, make: Callable[[], _Opened]) -> _Opened:
    """What the dataset logs as it opens becomes notes."""
    with captured_log() as notices:
        result = make()
    for notice in notices:
        findings.add("notice", None, notice)
    return result


def attempted(
    findings: Findings, partner: str, listings: list[Listing], make: Callable[[], _Opened]
) -> _Opened | None:
    """`None`, and a finding, where the labels cannot be used. The images can still be scanned."""
    if not all(listing.safe for listing in listings):
        why = "the labels are not checked until every folder and annotation file can be read"
        findings.add("stopped", partner, why)
        return None
    try:
        return opened(findings, make)
    except (OSError, ValueError) as error:
        findings.add("stopped", partner, str(error))
        return None
