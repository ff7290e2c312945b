"""Tables of file names and labels, in files or DataFrames, as `CsvDataset` reads them."""

import os
from collections import Counter
from functools import partial

import numpy as np

from robustload._datasets.csv_dataset import CsvDataset, as_builtin
from robustload._faults.types import LabelError
from robustload._scan.catalog import OpenPart, Sample
from robustload._scan.findings import Finding, count_of, finding
from robustload._scan.layouts.model import Part
from robustload._scan.listening import captured_repairs
from robustload._scan.options import UsageError
from robustload._scan.paths import absolute, foreign_kind
from robustload._scan.sources.base import Source
from robustload._scan.sources.snippets import Code, call

_OPTIONS = ("root", "image_column", "label_column", "label_separator", "encoding")


class Tables(Source):
    title = "a table of images and labels"

    def open(self) -> list[OpenPart]:
        given = {name: getattr(self.options, name) for name in _OPTIONS}
        given["root"] = given["root"] and absolute(given["root"])
        self._given = {name: as_builtin(one) for name, one in given.items() if one is not None}
        known, datasets = len(self.findings.items), list(map(self._make, self.parts))
        self.classes = self.shared_classes(dataset.classes for dataset in datasets)
        if self.classes:
            del self.findings.items[known:]
            datasets = list(map(self._make, self.parts))
        self.findings.labels = self.findings.labels or repr(datasets[0].labels)
        self._datasets = datasets
        self._problems: dict[Sample, Finding] = {}
        return list(map(self._open, self.parts, datasets))

    def check(self) -> None:
        self.findings.items += [sample.claim(found) for sample, found in self._problems.items()]
        for opened, dataset in zip(self.opened, self._datasets, strict=True):
            self.count_classes(opened)
            targets = np.asarray(dataset.targets)
            if targets.ndim == 2 and np.isin(targets[np.isfinite(targets)], (0, 1)).all():
                counts = zip(map(str, dataset.classes), (targets == 1).sum(0).tolist(), strict=True)
                opened.classes.update({name: count for name, count in counts if count})
                self.findings.tallies["classes"].update(opened.classes)
            # Only the user's own reader knows such files, so no code can be given for them.
            opened.usable = any(sample.image for sample in opened.samples)
            opened.usable &= self.within_budget(_file_of(opened.part), dataset._casualties)

    def dataset(self, opened: OpenPart, code: Code) -> str:
        part = opened.part
        if opened.frame is None:
            table = repr(part.source)
        else:
            table = f"frames[{part.split!r}]" if part.split else "frame"
            code.define(f"# `{table}` is the DataFrame that was scanned.")
        return call(
            "robustload.CsvDataset",
            table,
            **{name: repr(value) for name, value in self._given.items()},
            classes=self.classes_argument(code),
            size=code.size,
            reader=code.reader("read_image", mode='"RGB"'),
            value_range=code.value_range,
        )

    def _make(self, part: Part) -> CsvDataset:
        """The reader gives the path back, so that rows are checked here and images in workers."""
        make = partial(CsvDataset, part.source, reader=str, max_bad=None, **self._given)
        try:
            return self.noting(partial(self.with_classes, make))
        except (OSError, ValueError) as error:
            raise UsageError(f"{error} (See --root, --image-column and --label-column.)") from None

    def _open(self, part: Part, dataset: CsvDataset) -> OpenPart:
        samples = []
        with captured_repairs():
            for row, (label, values) in enumerate(_labels(dataset)):
                image, problem = _check_row(dataset, row)
                samples.append(Sample(image, label, values, entry=row))
                if problem is not None:
                    self._problems[samples[row]] = problem
        kinds = Counter(filter(None, (foreign_kind(sample.image) for sample in samples)))
        if 2 * kinds.total() > len(samples):
            kind, count = kinds.most_common(1)[0]
            files = count_of(count, f"{kind} file")
            self.findings.add("unchecked", _file_of(part), f"it names {files}")
            for sample in samples:
                sample.image = ""
        opened = OpenPart(part, samples, lines=dataset._lines.tolist())
        opened.state_splits([dataset._splits[row] for row in range(len(dataset._splits))])
        opened.image_root = dataset._finder.root
        opened.frame = None if _file_of(part) else part.source.copy()
        return opened


def _file_of(part: Part) -> str | None:
    return part.source if isinstance(part.source, str) else None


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


def _labels(dataset: CsvDataset) -> list[tuple[str | None, bytes | None]]:
    """Each row's class or, where a row has several labels or a number, its values."""
    targets = np.asarray(dataset.targets)
    if targets.dtype.kind == "i":
        names = {id_: str(dataset.classes[id_]) for id_ in np.unique(targets).tolist() if id_ >= 0}
        return [(names.get(id_), None) for id_ in targets.tolist()]
    return [(None, row.tobytes() if np.isfinite(row).all() else None) for row in targets]
