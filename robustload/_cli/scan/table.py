"""Scan a table of file names and labels, as `CsvDataset` reads it."""

import os
from collections import Counter
from typing import Any

from robustload._cli.scan import snippet
from robustload._cli.scan.opening import opened
from robustload._cli.scan.seen import Item
from robustload._cli.scan.survey import Survey
from robustload._cli.terminal import UsageError
from robustload._datasets.csv_dataset import CsvDataset
from robustload._datasets.files import absolute
from robustload._faults.types import LabelError
from robustload._fetch.sources import Labels


def scan(survey: Survey, table: str) -> None:
    outcome, args = survey.outcome, survey.args
    columns = [_column(text) for text in args.label_column or ()]
    given: dict[str, Any] = {
        "root": args.root and absolute(args.root),
        "image_column": args.image_column and _column(args.image_column),
        "label_column": columns[0] if len(columns) == 1 else columns or None,
    }
    try:
        # The reader gives the path back, so that rows are checked here and images in the workers.
        dataset = opened(outcome, lambda: CsvDataset(table, reader=str, **given))
    except (OSError, ValueError) as error:
        raise UsageError(f"{error} (See --root, --image-column and --label-column.)") from None
    outcome.root, outcome.labels = os.path.dirname(table), repr(dataset.labels)
    outcome.counts["samples"] = len(dataset)
    label_of, labels, classes = Labels(dataset), dict[str, str | None](), Counter[str]()
    for row in range(len(dataset)):
        label = None
        try:
            path = os.path.abspath(dataset[row][0])
        except LabelError as error:
            outcome.add("label", path := os.path.abspath(dataset.sample_path(row)), str(error))
            if not os.path.isfile(path):
                continue
        except FileNotFoundError as error:
            outcome.add("missing", error.filename, str(error.strerror), label := label_of(row)[0])
            classes[label or ""] += 1
            continue
        else:
            classes[(label := label_of(row)[0]) or ""] += 1
        if path in labels:
            crossed = "" if label == labels[path] else ", with another label"
            outcome.add("duplicate", path, f"the table names it again{crossed}", label)
        labels.setdefault(path, label)
    del classes[""]
    survey.protect({table, *map(os.path.dirname, labels)})
    survey.files(map(Item, labels), labels.get, classes)
    options = {name: repr(value) for name, value in given.items() if value is not None}
    reader = snippet.reader(survey, "read_image", 'mode="RGB"')
    call = snippet.call("CsvDataset", table, **options, size=snippet.size(survey), reader=reader)
    outcome.code = snippet.program(survey, call)


def _column(text: str) -> str | int:
    return int(text) if text.isdecimal() else text
