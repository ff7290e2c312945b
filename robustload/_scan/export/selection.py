"""Choose the samples of an export, or refuse a scan from which no sound one can be made."""

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from robustload._scan.catalog import Catalog, OpenPart
from robustload._scan.findings import Finding, Findings, count_of
from robustload._scan.options import UsageError
from robustload._scan.results import LeftOut

_STOPS_A_READER = ("refused", "decoder-crash")
_NO_LAYOUT = {
    "dataset": "only your own code knows which files make up your dataset. Train on "
    "Subset(dataset, robustload.scan(dataset).good_indices), or scan its folder or table.",
    "cases": "with a folder for each sample, only your own code knows which files belong together.",
}


class Selection(NamedTuple):
    kept: list[OpenPart]
    """Each part that has samples left, with only those."""
    left_out: list[LeftOut]
    notes: list[str]


def select(findings: Findings, catalog: Catalog) -> Selection:
    _refuse_what_has_no_export(findings, catalog)
    reasons = _reasons(findings, catalog)
    kept, notes = [], []
    for opened in (opened for opened in catalog.parts if opened.samples):
        split = opened.part.split
        samples = [sample for sample in opened.samples if (split, sample.row) not in reasons]
        if not samples:
            notes.append(f"No sample of {split} is left.")
            continue
        kept.append(replace(opened, samples=samples))
        gone = {sample.label for sample in opened.samples} - {sample.label for sample in samples}
        for name in sorted(filter(None, gone)):
            notes.append(f"{split or 'The export'} has no sample of the class {name} left.")
    if not kept:
        raise UsageError("there is nothing to export: every sample has an error.")
    left_out = [left_out_for(finding) for finding in reasons.values()]
    return Selection(kept, left_out, notes + _remaining(findings, catalog, reasons))


def left_out_for(finding: Finding) -> LeftOut:
    return LeftOut(finding.path, finding.cause.title, finding.message, finding.split, finding.row)


def _refuse_what_has_no_export(findings: Findings, catalog: Catalog) -> None:
    """An error that is no one sample's would come along, and so would a leak of a whole split."""
    problems = [_NO_LAYOUT[one.part.kind] for one in catalog.parts if one.part.kind in _NO_LAYOUT]
    filled = [opened for opened in catalog.parts if opened.samples]
    unlisted = not (findings.complete and all(opened.has_rows for opened in filled))
    whole = ("label", "leak", *(("stopped", "inaccessible") if unlisted else ()))
    problems += [
        f"this must be mended first: {finding.message}"
        for finding in findings.items
        if finding.row is None and finding.cause.name in whole
    ]
    if unlisted or not all(any(s.image for s in opened.samples) for opened in filled):
        problems.append("the scan could not check all the samples.")
    if problems:
        raise UsageError(f"there is no export, since {problems[0]}")


def _reasons(findings: Findings, catalog: Catalog) -> dict[tuple[str, int], Finding]:
    """For each sample that is left out, by its split and row, the gravest finding."""
    ranked = [finding for group in findings.groups().values() for finding in group]
    grave = [finding for finding in ranked if finding.is_error or finding.cause.name == "leak"]
    # A few files that Pillow or torchvision cannot read would stop a plain program. Where most
    # are such files, the program has a reader of its own.
    unread = {f.path: f for f in ranked if f.cause.name in _STOPS_A_READER and f.row is not None}
    owners = catalog.owners(unread)
    stopping = [sample.claim(unread[path]) for path in unread for sample in owners[path]]
    if 2 * len({(found.split, found.row) for found in stopping}) <= catalog.sizes.total():
        grave += stopping
    reasons: dict[tuple[str, int], Finding] = {}
    for finding in grave:
        if finding.row is not None:
            reasons.setdefault((finding.split or "", finding.row), finding)
    return reasons


def _remaining(
    findings: Findings, catalog: Catalog, reasons: dict[tuple[str, int], Finding]
) -> list[str]:
    """A sentence for each warning that samples of the export still have."""
    removed = {box.message for opened in catalog.parts for box in opened.dropped_boxes}
    warned = {
        (finding.cause.title, (finding.split or "", finding.row))
        for finding in findings.items
        if finding.cause.severity == "warning"
        and finding.row is not None
        and finding.cause.name != "unpaired"  # A background gets its label file.
        and finding.message not in removed
    }
    counts = Counter(title for title, sample in warned if sample not in reasons)
    return [
        f'The warning "{title}" still holds for {count_of(count, "sample")}.'
        for title, count in sorted(counts.items())
    ]
