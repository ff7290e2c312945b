"""Have workers decode a scan's files, and add up what they show.

A sound file leaves only its digest, its fingerprint and its size here, never its pixels.
"""

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from robustload._scan.catalog import Catalog
from robustload._scan.causes import CAUSES, OF_READERS, of_unreadable, without_loss
from robustload._scan.copies import Copies
from robustload._scan.file_info import FileInfo, FileRef
from robustload._scan.findings import Finding, Findings
from robustload._scan.layouts.tree import Tree
from robustload._scan.options import ScanOptions
from robustload._scan.project import Project
from robustload._scan.reading import ReadingSurvey
from robustload._scan.records import Records

if TYPE_CHECKING:
    from tqdm import tqdm

_Result = TypeVar("_Result")
MOST_VALUES = 4096
"""Distinct label values that a tally lists."""


class ImageSize(NamedTuple):
    """The height and width of a file that can be read, with and without its EXIF rotation."""

    upright: tuple[int, int]
    stored: tuple[int, int]


class Scanner:
    """The state of one scan. The sources fill it, and read from it what the files have shown."""

    def __init__(self, findings: Findings, options: ScanOptions) -> None:
        self.findings, self.options = findings, options
        self.tree = Tree(findings)
        self.project = Project(self.tree, options)
        self.sizes: dict[str, ImageSize] = {}
        """Of every sample's image and mask that can be read."""
        self.on_mask: Callable[[FileInfo], None] | None = None
        self._distinct_sizes: dict[ImageSize, ImageSize] = {}
        self._copies = Copies(self.catalog)
        self._survey = ReadingSurvey(findings)
        findings.counts = dict.fromkeys(("files", "read", "unchanged"), 0)

    @property
    def catalog(self) -> Catalog:
        return self.project.catalog

    def read_files(self, catalog: Catalog, unused: Iterable[str]) -> None:
        """Decode the samples' images and masks, and the `unused` images that no sample has.

        What was read is also compared when the scan is cut short.
        """
        self.project.catalog, self._copies = catalog, Copies(catalog)
        classes = Counter(label for part in catalog.parts for label in part.labels if label)
        if classes:
            self.findings.tallies["classes"] = classes
        wanted = dict.fromkeys(map(FileRef, catalog.first_with))
        for samples in (part for part in catalog.parts if part.part.kind == "masks"):
            wanted.update((FileRef(mask, mask=True), None) for mask in samples.partners)
        wanted.update((FileRef(path), None) for path in unused)
        self.findings.counts["files"] = len(wanted)
        try:
            self._gather(wanted)
        finally:
            own_reader = any(samples.part.kind == "dataset" for samples in catalog.parts)
            self.findings.reading = self._survey.conclude(own_reader)
            self.findings.items += self._copies.findings()

    def spread(
        self, work: Callable[[Any, int], Iterator[_Result]], items: Sequence[Any]
    ) -> Iterator[_Result]:
        """What `work(items, workers)` yields, on this machine or on a Ray cluster."""
        if not self.options.ray:
            return work(items, self.options.workers)
        from robustload._scan import cluster

        return cluster.spread(work, items, self.options.workers)

    def _gather(self, wanted: dict[FileRef, None]) -> None:
        """Take unchanged files from the cache, and decode the others."""
        options = self.options
        if options.quarantine_dir is None:
            for info in self._decode(list(wanted)):
                self._add(info, "read")
            return
        records = Records(options.quarantine_dir, self.findings, options.thorough, options.fresh)
        with closing(records):
            for info in records.recall(wanted, self._suffices):
                self._add(info, "unchanged", records)
            rest = list(wanted)
            wanted.clear()
            for info in self._decode(rest):
                records.remember(info)
                self._add(info, "read", records)

    def _suffices(self, info: FileInfo) -> bool:
        """The first release's records lack what the checks of leaks, pages and masks need."""
        if info.planes or info.loss is not None:
            return True
        return info.format not in ("TIFF", "JPEG2000") and (
            info.format != "JPEG" if info.mask else not self._copies.has_splits
        )

    def _decode(self, files: list[FileRef]) -> Iterator[FileInfo]:
        if files:  # else nothing needs torch, which takes longer to import than a rescan to run
            from robustload._scan.probe import look_at

            work = partial(look_at, timeout=self.options.timeout, thorough=self.options.thorough)
            with progress("file", len(files)) as bar:
                for info in self.spread(work, files):
                    yield info
                    bar.update()

    def _add(self, info: FileInfo, how: str, records: Records | None = None) -> None:
        findings, number = self.findings, self.catalog.first_with.get(info.path)
        sample = None if number is None else self.catalog[number]
        path = info.path if sample is None else sample.image  # one string for each file, not two
        findings.counts[how] += 1
        if info.crashed_in:
            findings.deadly[path] = set(info.crashed_in)
        if sample is None and not info.mask:
            self._add_unused(info)
            return
        findings.items += _findings_in(info, path) if info.notes else ()
        if records is not None:
            label = None if sample is None else sample.label
            records.enter(info, label, findings.tallies["classes"][label] if label else None)
        if info.loss is not None:
            return
        size = ImageSize(info.upright_size(), (info.height, info.width))
        self.sizes[path] = self._distinct_sizes.setdefault(size, size)
        if not info.mask:
            findings.tallies["formats"][info.format] += 1
            findings.tallies["depths"][info.depth] += 1
            findings.tallies["channels"][info.channels] += 1
            findings.tallies["sizes"][f"{info.width}×{info.height}"] += 1
            self._copies.add(info, path)
            self._survey.add(info, path)
        elif self.on_mask is not None:
            self.on_mask(info)

    def _add_unused(self, info: FileInfo) -> None:
        """Of an image that training never reads, only damage is worth a word."""
        for name, message in info.notes:
            if CAUSES[name].severity == "error":
                cause = without_loss(CAUSES[name], "not part of the dataset")
                self.findings.items.append(Finding(cause, info.path, message))


def _findings_in(info: FileInfo, path: str) -> Iterator[Finding]:
    """One finding for each cause, so that a cause's count is a number of files."""
    names = dict.fromkeys(name for name, _ in info.notes)
    unreadable = any(CAUSES[name].severity == "error" for name in names)
    for name in names:
        cause = of_unreadable(CAUSES[name]) if unreadable and name in OF_READERS else CAUSES[name]
        message = "; ".join(message for own, message in info.notes if own == name)
        yield Finding(cause, path, sys.intern(message))


def progress(unit: str, total: int | None) -> "tqdm[Any]":
    """A bar that shows on a terminal only."""
    from robustload._loader.infer_labels import _Bar

    return _Bar(total=total, desc=f"Checking {unit}s", unit=unit, leave=False, disable=None)
