"""Run a scan's files past the workers, and add up what they show.

A sound file leaves only its digest and its size here, so memory stays small however many there are.
"""

import math
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from robustload._scan.causes import SEVERITIES
from robustload._scan.file_info import FileInfo, FileRef
from robustload._scan.findings import Findings, count_of
from robustload._scan.options import ScanOptions, UsageError
from robustload._scan.records import Records

if TYPE_CHECKING:
    from tqdm import tqdm

_Part = TypeVar("_Part")
_LOW_BITS = 4095
MOST_VALUES = 4096
"""Distinct label values that a tally lists."""


class Frame(NamedTuple):
    """The height and width of an image that can be read."""

    upright: tuple[int, int]
    stored: tuple[int, int]


class Scanner:
    def __init__(self, findings: Findings, options: ScanOptions) -> None:
        self.findings, self.options = findings, options
        self.frames: dict[str, Frame] = {}
        self.on_mask: Callable[[FileInfo], None] | None = None
        self._frames: dict[Frame, Frame] = {}
        self._labels: Callable[[str], str | None] = lambda path: None
        self._totals = Counter[str]()
        self._firsts: dict[int, str] = {}
        self._copies: dict[int, list[str]] = {}
        self._deep: list[tuple[str, float]] = []
        """The 16-bit images that use only their low bits, with their largest values."""
        self._low, self._high, self._ranged = math.inf, -math.inf, 0
        findings.counts = dict.fromkeys(("files", "read", "unchanged"), 0)

    def protect(self, folders: Iterable[str]) -> None:
        """Refuse to write inside the data."""
        outputs = {"--quarantine-dir": self.options.quarantine_dir, "--html": self.options.html}
        places = {flag: os.path.realpath(path) for flag, path in outputs.items() if path}
        for folder in map(os.path.realpath, folders if places else ()):
            for flag, place in places.items():
                if os.path.commonpath([folder, place]) == folder:
                    raise UsageError(
                        f"{flag} {outputs[flag]} lies inside the data in {folder}, and a scan "
                        "never writes there. Name a place outside it."
                    )

    def files(
        self,
        items: Iterable[FileRef],
        label_of: Callable[[str], str | None] = lambda path: None,
        classes: Counter[str] | None = None,
    ) -> None:
        """Look at each file, unless an earlier scan has and it is unchanged."""
        wanted = dict.fromkeys(items)
        self._labels, self.findings.counts["files"] = label_of, len(wanted)
        self._totals = classes or Counter(filter(None, (label_of(item.path) for item in wanted)))
        if self._totals:
            self.findings.tallies["classes"] = self._totals
        try:
            self._gather(wanted)
        finally:
            self._compare()

    def _gather(self, wanted: dict[FileRef, None]) -> None:
        options = self.options
        if options.quarantine_dir is None:
            for info in self._look_at(list(wanted)):
                self._add(info, "read")
            return
        with closing(
            Records(options.quarantine_dir, self.findings, options.thorough, options.fresh)
        ) as kept:
            for info in kept.recall(wanted):
                self._add(info, "unchanged", kept)
            rest = list(wanted)
            wanted.clear()
            for info in self._look_at(rest):
                kept.remember(info)
                self._add(info, "read", kept)

    def spread(
        self, work: Callable[[Any, int], Iterator[_Part]], items: Sequence[Any]
    ) -> Iterator[_Part]:
        """What `work(items, workers)` yields, here or on a Ray cluster."""
        if not self.options.ray:
            return work(items, self.options.workers)
        from robustload._scan import cluster

        return cluster.spread(work, items, self.options.workers)

    def _look_at(self, items: list[FileRef]) -> Iterator[FileInfo]:
        if items:  # else nothing needs torch, which takes longer to import than a rescan to run
            from robustload._scan.probe import look_at

            work = partial(look_at, timeout=self.options.timeout, thorough=self.options.thorough)
            with progress("file", len(items)) as bar:
                for info in self.spread(work, items):
                    yield info
                    bar.update()

    def _add(self, info: FileInfo, how: str, records: Records | None = None) -> None:
        findings, path = self.findings, sys.intern(info.path)
        label = self._labels(path)
        for cause, message in info.notes:
            findings.add(cause, path, sys.intern(message), label)
        if info.crashed_in:
            findings.deadly[path] = set(info.crashed_in)
        if records is not None:
            records.enter(info, label, self._totals.get(label or ""))
        findings.counts[how] += 1
        if info.loss is not None:
            return
        frame = Frame(info.upright_size(), (info.height, info.width))
        self.frames[path] = self._frames.setdefault(frame, frame)
        if info.mask:
            if self.on_mask is not None:
                self.on_mask(info)
            return
        tallies = findings.tallies
        tallies["formats"][info.format] += 1
        tallies["depths"][info.depth] += 1
        tallies["channels"][info.channels] += 1
        tallies["sizes"][f"{info.width}×{info.height}"] += 1
        digest = int(info.digest, 16)
        if (first := self._firsts.setdefault(digest, path)) is not path:
            self._copies.setdefault(digest, [first]).append(path)
        if info.low is not None and info.high is not None:
            self._add_range(info, info.low, info.high, label)

    def _add_range(self, info: FileInfo, low: float, high: float, label: str | None) -> None:
        if info.depth == "16-bit" and high <= _LOW_BITS:
            self._deep.append((sys.intern(info.path), high))
        elif info.depth.endswith(("float", "signed")):
            self._low, self._high = min(self._low, low), max(self._high, high)
            self._ranged += 1
            if not 0 <= low <= high <= 1:
                message = f"it is {info.depth}, with values from {low:g} to {high:g}"
                self.findings.add("no-range", info.path, message, label)

    def _compare(self) -> None:
        """Add what only the files together show. It also holds for a scan that was cut short."""
        findings = self.findings
        for paths in self._copies.values():
            first, *others = sorted(paths)
            for path in others:
                label = self._labels(path)
                crossed = "" if label == self._labels(first) else ", which has another label"
                findings.add("duplicate", path, f"it has the same bytes as {first}{crossed}", label)
        depths = findings.tallies.get("depths", Counter())
        all_low = len(self._deep) == depths["16-bit"] and any(high for _, high in self._deep)
        for path, high in self._deep:
            message = sys.intern(f"its largest value is {high} of 65535")
            findings.add("low-bits" if all_low else "dark", path, message, self._labels(path))
        # One range serves the dataset only if all its images are of that kind.
        if all_low and len(self._deep) == depths.total():
            findings.value_range = (0, _LOW_BITS)
        elif self._ranged == depths.total() > 0 and not 0 <= self._low <= self._high <= 1:
            findings.value_range = (self._low, max(self._high, self._low + 1))

    def conclude(self) -> None:
        findings, counts = self.findings, self.findings.counts
        errors = {f.path or f.message: f for f in findings.items if f.cause.severity == "error"}
        lost = Counter(filter(None, (finding.label for finding in errors.values())))
        findings.count_losses(lost, findings.tallies.get("classes", {}))
        found = Counter(finding.cause.severity for finding in findings.items)
        counts.update({f"{name}s": found[name] for name in SEVERITIES})
        files, done = count_of(counts["files"], "file"), counts["read"] + counts["unchanged"]
        if done < counts["files"]:
            files = f"{done:,} of {files}"
        if counts["unchanged"]:
            files += f" ({counts['unchanged']:,} unchanged since the last scan)"
        parts = [files] if counts["files"] else []
        if "samples" in counts:
            parts.append(count_of(counts["samples"], "sample"))
        parts += [count_of(found[name], name) for name in SEVERITIES]
        findings.summary = ", ".join(parts)


def progress(unit: str, total: int | None) -> "tqdm[Any]":
    """A bar that shows on a terminal only."""
    from robustload._loader.infer_labels import _Bar

    return _Bar(total=total, desc=f"Checking {unit}s", unit=unit, leave=False, disable=None)
