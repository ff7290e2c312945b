"""Tables of file names and labels, in files or DataFrames, as `CsvDataset` reads them."""

import os
from collections import Counter
from collections.abc import Hashable
from functools import partial
from typing import Any

import numpy as np

from robustload._datasets import splits
from robustload._datasets.csv_dataset import CsvDataset, as_builtin
from robustload._faults.types import LabelError
from robustload._scan.catalog import Samples
from robustload._scan.findings import Finding, count_of, finding
from robustload._scan.layouts.model import Part
from robustload._scan.layouts.names import if_splits
from robustload._scan.listening import captured_log, captured_repairs
from robustload._scan.options import UsageError
from robustload._scan.paths import absolute, foreign_kind
from robustload._scan.snippets import Code, call
from robustload._scan.sources.base import Source, shared_classes

_OPTIONS = ("root", "image_column", "label_column", "label_separator", "encoding")


class Tables(Source):
    def open(self) -> list[Samples]:
        given = {name: getattr(self.options, name) for name in _OPTIONS}
        given["root"] = given["root"] and absolute(given["root"])
        self._given = {
            name: as_builtin(value) for name, value in given.items() if value is not None
        }
        asked: list[Any] = []
        with captured_log():
            lists = [self._classes_of(part, asked) for part in self.parts if self._has_peers(part)]
        self._shared = shared_classes(lists) or asked
        if self._shared:
            self._given["classes"] = self._shared
        self._tables = [self._open(part) for part in self.parts]
        return [samples for samples, _, _ in self._tables]

    def describe(self) -> str:
        return "a table of images and labels"

    def check(self) -> None:
        for samples, dataset, problems in self._tables:
            self.findings.items += [samples[at].claim(problem) for at, problem in problems.items()]
            self.count_classes(samples)
            targets = np.asarray(dataset.targets)
            if targets.ndim == 2 and np.isin(targets[np.isfinite(targets)], (0, 1)).all():
                counts = zip(map(str, dataset.classes), (targets == 1).sum(0).tolist(), strict=True)
                samples.classes.update({name: count for name, count in counts if count})
                self.findings.tallies["classes"].update(samples.classes)
            # Only the user's own reader knows such files, so no code can be given for them.
            samples.opened = any(samples.images)
            table = samples.part.source if isinstance(samples.part.source, str) else None
            samples.opened &= self.within_budget(table, dataset._casualties)

    def dataset(self, samples: Samples, code: Code) -> str:
        part = samples.part
        table = repr(part.source)
        if not isinstance(part.source, str):
            table = f"frames[{part.split!r}]" if part.split else "frame"
            code.define(f"# `{table}` is the DataFrame that was scanned.")
        options = {name: repr(value) for name, value in self._given.items()}
        if self._shared:
            code.define(f"classes = {options['classes']}")
            options["classes"] = "classes"
        reader = code.reader("read_image", mode='"RGB"')
        reading = {"size": code.size, "reader": reader, "value_range": code.value_range}
        return call("robustload.CsvDataset", table, **options, **reading)

    def _has_peers(self, part: Part) -> bool:
        beside = isinstance(part.source, str) and splits.reference_for(part.source)
        return bool(self.parts[1:] or beside)

    def _classes_of(self, part: Part, asked: list[Any]) -> list[Any]:
        """A table's classes. Those that it asks for, to agree with another, also go in `asked`."""
        try:
            return self._make(part).classes
        except splits.SplitsDisagree as error:
            asked[:] = error.classes
            return error.classes

    def _make(self, part: Part) -> CsvDataset:
        """The reader gives the path back, so that rows are checked here and images in workers."""
        try:
            return CsvDataset(part.source, reader=str, max_bad=None, **self._given)
        except splits.SplitsDisagree:
            raise
        except (OSError, ValueError) as error:
            raise UsageError(f"{error} (See --root, --image-column and --label-column.)") from None

    def _open(self, part: Part) -> tuple[Samples, CsvDataset, dict[int, Finding]]:
        dataset = self.opened(partial(self._make, part))
        self.findings.labels = self.findings.labels or repr(dataset.labels)
        images: list[str] = []
        problems: dict[int, Finding] = {}
        with captured_repairs():
            for row in range(len(dataset)):
                path, problem = _check_row(dataset, row)
                images.append(path)
                if problem is not None:
                    problems[row] = problem
        kinds = Counter(filter(None, map(foreign_kind, images)))
        if 2 * kinds.total() > len(images):
            kind, count = kinds.most_common(1)[0]
            table = part.source if isinstance(part.source, str) else None
            self.findings.add("unchecked", table, f"it names {count_of(count, f'{kind} file')}")
            images = [""] * len(images)
        stated = if_splits([dataset._splits[row] for row in range(len(dataset._splits))])
        samples = Samples(part, images, *_labels(dataset), stated_splits=stated)
        samples.entries, samples.image_root = dataset._lines.tolist(), dataset._finder.root
        samples.frame = None if isinstance(part.source, str) else part.source.copy()
        return samples, dataset, problems


def _check_row(dataset: CsvDataset, row: int) -> tuple[str, Finding | None]:
    """A row's image, if there is one to read, and what is wrong with the row."""
    try:
        return os.path.abspath(dataset[row][0]), None
    except LabelError as error:
        path = os.path.abspath(dataset.sample_path(row))
        return path if os.path.isfile(path) else "", finding("label", path, str(error))
    except (OSError, ValueError) as error:
        cause = "missing" if isinstance(error, FileNotFoundError) else "inaccessible"
        message = getattr(error, "strerror", None) or str(error)
        return "", finding(cause, os.path.abspath(dataset.sample_path(row)), message)


def _labels(dataset: CsvDataset) -> tuple[list[str | None], list[Hashable]]:
    """Each row's class or, where a row has several labels or a number, its values."""
    targets = np.asarray(dataset.targets)
    if targets.dtype.kind == "i":
        names = {id_: str(dataset.classes[id_]) for id_ in np.unique(targets).tolist() if id_ >= 0}
        return [names.get(id_) for id_ in targets.tolist()], []
    return [], [row.tobytes() if np.isfinite(row).all() else None for row in targets]
