"""Have workers decode a scan's files, and add up what they show.

A sound file leaves only its digest and its fingerprint here, never its pixels.
"""

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from robustload._scan import cluster
from robustload._scan.causes import CAUSES, OF_READERS, of_unreadable, without_loss
from robustload._scan.files.copies import Copies
from robustload._scan.files.info import FileInfo, FileRef
from robustload._scan.files.reading import ReadingSurvey
from robustload._scan.files.records import Records
from robustload._scan.findings import Finding
from robustload._scan.options import ScanOptions
from robustload._scan.project import Project
from robustload._scan.terminal import progress


def check_files(
    project: Project, unused: Iterable[str], listeners: list[Callable[[FileInfo], None]]
) -> None:
    """Decode the samples' images and masks, and the `unused` images that no sample has.

    `listeners` get each file of a sample that can be read. What was read is also compared when the
    scan is cut short.
    """
    findings, catalog = project.findings, project.catalog
    if classes := Counter(sample.label for sample in catalog.samples() if sample.label):
        findings.tallies["classes"] = classes
    wanted = dict.fromkeys(map(FileRef, catalog.first_with))
    wanted |= {FileRef(s.partner, mask=True): None for s in catalog.samples("masks") if s.partner}
    wanted |= dict.fromkeys(map(FileRef, unused))
    findings.counts["files"] = len(wanted)
    copies, survey = Copies(catalog), ReadingSurvey(findings)
    directory = project.options.quarantine_dir
    records = None if directory is None else Records(directory, findings, project.options)

    def add(info: FileInfo, how: str) -> None:
        findings.counts[how] += 1
        if info.crashed_in:
            findings.deadly[info.path] = set(info.crashed_in)
        if sample := catalog.first_with.get(info.path):
            info.path = sample.image  # one string for each file, not two
        elif not info.mask:
            findings.items += _damage_in_unused(info)
            return
        findings.items += _findings_in(info) if info.notes else ()
        if records:
            label = sample.label if sample else None
            records.enter(info, label, classes[label] if label else None)
        if info.loss is not None:
            return
        for listener in listeners:
            listener(info)
        if not info.mask:
            copies.add(info)
            survey.add(info)

    try:
        for info in records.recall(wanted) if records else ():
            add(info, "unchanged")
        for info in _decode(wanted, project.options):
            if records:
                records.remember(info)
            add(info, "read")
    finally:
        if records:
            records.close()
        own_reader = any(opened.part.kind == "dataset" for opened in catalog.parts)
        findings.reading = survey.conclude(own_reader)
        findings.items += copies.findings()


def _decode(wanted: dict[FileRef, None], options: ScanOptions) -> Iterator[FileInfo]:
    files = list(wanted)
    wanted.clear()
    if files:  # else nothing needs torch, which takes longer to import than a rescan to run
        from robustload._scan.files.probe import look_at

        work = partial(look_at, timeout=options.timeout, thorough=options.thorough)
        with progress("file", len(files)) as bar:
            for info in cluster.spread(work, files, options):
                yield info
                bar.update()


def _damage_in_unused(info: FileInfo) -> Iterator[Finding]:
    """Of an image that training never reads, only damage is worth a word."""
    for name, message in info.notes:
        if CAUSES[name].severity == "error":
            yield Finding(without_loss(CAUSES[name], "not part of the dataset"), info.path, message)


def _findings_in(info: FileInfo) -> Iterator[Finding]:
    """One finding for each cause, so that a cause's count is a number of files."""
    names = dict.fromkeys(name for name, _ in info.notes)
    unreadable = any(CAUSES[name].severity == "error" for name in names)
    for name in names:
        cause = of_unreadable(CAUSES[name]) if unreadable and name in OF_READERS else CAUSES[name]
        message = "; ".join(message for own, message in info.notes if own == name)
        yield Finding(cause, info.path, sys.intern(message))
