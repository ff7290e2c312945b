"""Scan a table of file names and labels, as `CsvDataset` reads it."""

import os
from collections import Counter
from typing import Any

from robustload._datasets.csv_dataset import CsvDataset
from robustload._datasets.files import absolute
from robustload._faults.types import LabelError
from robustload._fetch.dataset_info import Labels
from robustload._scan import snippet
from robustload._scan.engine import Scanner
from robustload._scan.file_info import FileRef
from robustload._scan.options import UsageError
from robustload._scan.sources.opening import opened


def scan(scanner: Scanner, table: str) -> None:
    findings, args = scanner.findings, scanner.options
    columns = [_column(text) for text in args.label_column or ()]
    given: dict[str, Any] = {
        "root": args.root and absolute(args.root),
        "image_column": args.image_column and _column(args.image_column),
        "label_column": columns[0] if len(columns) == 1 else columns or None,
    }
    try:
        # The reader gives the path back, so that rows are checked here and images in the workers.
        dataset = opened(findings, lambda: CsvDataset(table, reader=str, **given))
    except (OSError, ValueError) as error:
        raise UsageError(f"{error} (See --root, --image-column and --label-column.)") from None
    findings.root, findings.labels = os.path.dirname(table), repr(dataset.labels)
    findings.counts["samples"] = len(dataset)
    label_of, labels, classes = Labels(dataset), dict[str, str | None](), Counter[str]()
    for row in range(len(dataset)):
        label = None
        try:
            path = os.path.abspath(dataset[row][0])
        except LabelError as error:
            findings.add("label", path := os.path.abspath(dataset.sample_path(row)), str(error))
            if not os.path.isfile(path):
                continue
        except FileNotFoundError as error:
            findings.add("missing", error.filename, str(error.strerror), label := label_of(row)[0])
            classes[label or ""] += 1
            continue
        else:
            classes[(label := label_of(row)[0]) or ""] += 1
        if path in labels:
            crossed = "" if label == labels[path] else ", with another label"
            findings.add("duplicate", path, f"the table names it again{crossed}", label)
        labels.setdefault(path, label)
    del classes[""]
    scanner.protect({table, *map(os.path.dirname, labels)})
    scanner.files(map(FileRef, labels), labels.get, classes)
    options = {name: repr(value) for name, value in given.items() if value is not None}
    reader = snippet.reader(scanner, "read_image", 'mode="RGB"')
    call = snippet.call("CsvDataset", table, **options, size=snippet.size(scanner), reader=reader)
    findings.code = snippet.program(scanner, call)


def _column(text: str) -> str | int:
    return int(text) if text.isdecimal() else text
