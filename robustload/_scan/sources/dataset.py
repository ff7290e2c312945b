"""A user's own datasets: their image files where they name them, and then every sample."""

import os
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from torch.utils.data import IterableDataset

from robustload._datasets.files import is_image
from robustload._faults.store import UnreadableRecord
from robustload._faults.types import Fault, LabelError
from robustload._labels.inference import Summary, fitting_spec
from robustload._scan import causes, cluster
from robustload._scan.catalog import OpenPart, Sample
from robustload._scan.findings import Finding, finding
from robustload._scan.layouts.model import Part
from robustload._scan.sources import reloading
from robustload._scan.sources.base import MOST_VALUES, Source
from robustload._scan.sources.factory import Factory, Given, Maker
from robustload._scan.sources.loading import NO_LABEL, BatchSummary, load
from robustload._scan.sources.snippets import Code
from robustload._scan.stored import read_crash, user_line
from robustload._scan.terminal import progress
from robustload._user import dataset_info, generators

_MILD = {"retried": "passing", "repaired": "repaired"}


@dataclass
class _Loaded:
    """One dataset, and what loading all its samples has shown."""

    factory: Maker
    opened: OpenPart
    is_stream: bool
    shapes: Counter[tuple[str, str]] = field(default_factory=Counter)
    rows_by_form: "defaultdict[str, array[int]]" = field(
        default_factory=lambda: defaultdict(partial(array, "q"))
    )
    stacks: bool = True
    pairs: bool = True

    def claim(self, found: Finding, row: int | None) -> Finding:
        if row is None or self.is_stream:
            return found._replace(row=row, split=self.opened.part.split or None)
        sample = self.opened.samples[row]
        return sample.claim(found._replace(path=found.path or sample.image or None))


class UserDatasets(Source):
    title = "your own dataset"

    def open(self) -> list[OpenPart]:
        self._labels = Summary()
        self._spec: Any = None
        self._datasets = {loaded.opened: loaded for loaded in map(self._open, self.parts)}
        return list(self._datasets)

    def check(self) -> None:
        for loaded in self._datasets.values():
            self._load_all(loaded)
            self._judge_shapes(loaded)
            rows = [] if loaded.is_stream else sorted(chain(*loaded.rows_by_form.values()))
            if rows and (change := reloading.changes(loaded.factory, rows, self.options.timeout)):
                self.findings.items.append(loaded.claim(finding("changes", None, change), None))
        self._choose_spec()
        for opened, loaded in self._datasets.items():
            self._judge_labels(loaded)
            self.count_classes(opened)

    def dataset(self, opened: OpenPart, code: Code) -> str:
        if arguments := code.arguments():
            wanted = ", ".join(f"{name}={value}" for name, value in arguments.items())
            which = "float and signed images" if code.reading.mixed else "images"
            if code.value_range:
                which = "images of more than 8 bits"
            code.define(f"# Read the {which} with robustload.read_image(path, {wanted}).")
        return self._datasets[opened].factory.expression(code)

    def loader_options(self, opened: OpenPart, code: Code) -> dict[str, str | None]:
        loaded = self._datasets[opened]
        options: dict[str, str | None] = {}
        if loaded.is_stream:
            options |= {"shuffle": None, "num_workers": None, "isolate": "True"}
        if self._checks_labels(loaded):
            options["labels"] = f"robustload.{self._spec!r}"
        if self._labels.form == "boxes" and loaded.pairs:
            options["collate_fn"] = "robustload.collate_detection"
        elif not loaded.stacks or self._labels.form == "boxes":
            code.define("# The samples do not stack as they are, so a batch is a list of them.")
            options["collate_fn"] = "list"
        return options

    def _open(self, part: Part) -> _Loaded:
        variable = f"datasets[{part.split!r}]" if part.split else "dataset"
        source = part.source
        factory = Factory(source) if isinstance(source, str) else Given(source, variable)
        dataset = self.noting(factory.dataset)
        if isinstance(factory, Factory):
            self.findings.root = self.findings.root or factory.folder
        for holder in generators.held_states(dataset):
            self.findings.add("generator", None, generators.advice(holder))
        is_stream = isinstance(dataset, IterableDataset)
        samples, label_of = [], dataset_info.ClassSizes(dataset)
        for row in range(0 if is_stream else len(dataset)):
            file = next(iter(dataset_info.paths_of(dataset, row)), "")
            image = os.path.abspath(file) if is_image(file) else ""
            samples.append(Sample(image, label_of(row)[0]))
        return _Loaded(factory, OpenPart(part, samples), is_stream)

    def _batches(self, loaded: _Loaded, rows: Sequence[int]) -> Iterator[BatchSummary]:
        work = partial(load, factory=loaded.factory, options=self.options, spec=self._spec)
        return work(None, 0) if loaded.is_stream else cluster.spread(work, rows, self.options)

    def _load_all(self, loaded: _Loaded) -> None:
        findings, samples, sizes = self.findings, loaded.opened.samples, self.project.catalog.sizes
        split, stops, lost = loaded.opened.part.split, dict[str, None](), set[int | None]()
        errors = findings.lost_rows()[split]
        unreadable = {index for index, sample in enumerate(samples) if sample.row in errors}
        with progress("sample", len(samples) or None) as bar:
            for batch in self._batches(loaded, range(len(samples))):
                self._labels.merge(batch.labels)
                loaded.shapes.update(batch.shapes)
                loaded.stacks &= batch.stacks
                loaded.pairs &= batch.pairs
                for row, form in zip(batch.rows, batch.forms, strict=True):
                    loaded.rows_by_form[form].append(row)
                for fault in batch.faults:
                    if fault.action != "raised" and fault.index not in unreadable:
                        findings.items.append(loaded.claim(_finding(fault), fault.index))
                if batch.stopped is not None:
                    stops[batch.stopped] = None
                skipped = [fault.index for fault in batch.faults if fault.action == "skipped"]
                lost.update(skipped)
                if loaded.is_stream:
                    sizes[split] += len(batch.rows) + len(skipped)
                bar.update(len(batch.rows) + len(skipped))
        if not (stops or sizes[split]):
            stops["the dataset has no samples"] = None
        for stop in stops:
            findings.add("stopped", None, stop)
        loaded.opened.usable = not stops
        if not stops:
            self._excuse(split, {samples[index].row for index in unreadable - lost})

    def _excuse(self, split: str, rows: set[int]) -> None:
        """A file that robustload refuses costs no sample if the dataset's own reader takes it."""
        for at, found in enumerate(self.findings.items):
            if found.is_error and (found.split or "") == split and found.row in rows:
                cause = causes.without_loss(found.cause, "your dataset loads it all the same")
                self.findings.items[at] = found._replace(cause=cause)

    def _judge_shapes(self, loaded: _Loaded) -> None:
        by_field = defaultdict[str, list[str]](list)
        for (name, shape), count in loaded.shapes.most_common():
            by_field[name].append(f"{shape} in {count:,}")
            self.findings.tallies["fields"][f"{name}: {shape}"] += count
        # A detection dataset's samples are meant to differ.
        for name, found in by_field.items() if self._labels.form != "boxes" else ():
            if len(found) > 1:
                more = f"; and {len(found) - 3:,} more" if len(found) > 3 else ""
                self.findings.add("shapes", None, f"{name} is {'; '.join(found[:3])}{more}")
                loaded.stacks = False

    def _choose_spec(self) -> None:
        findings, values = self.findings, self._labels.values
        if not values:
            return
        if "classes" not in findings.tallies and len(values) <= MOST_VALUES:
            findings.tallies["label_values"].update({str(v): n for v, n in values.items()})
        try:
            self._spec = fitting_spec(self._labels)
            findings.labels = repr(self._spec)
        except LabelError as error:
            findings.add("label", None, str(error))

    def _checks_labels(self, loaded: _Loaded) -> bool:
        return self._spec is not None and NO_LABEL not in loaded.rows_by_form

    def _judge_labels(self, loaded: _Loaded) -> None:
        """The spec was made for the usual labels. Load the others again, to try it on them."""
        forms = loaded.rows_by_form
        odd = sorted(row for form in forms if form != self._labels.form for row in forms[form])
        for batch in self._batches(loaded, odd) if odd and self._checks_labels(loaded) else ():
            for row, refusal in zip(batch.rows, batch.refusals, strict=False):
                if refusal:
                    found = finding("label", None, f"sample {row}: {refusal}")
                    self.findings.items.append(loaded.claim(found, row))


def _finding(fault: Fault) -> Finding:
    cause = causes.of_fault(fault.kind, fault.cause, lost=fault.action == "skipped")
    message = causes.without_name(fault.message, fault.path)
    if fault.action in _MILD:
        cause = causes.CAUSES[_MILD[fault.action]]
    if fault.kind in ("crash", "hang"):
        message, _, stack = message.partition("\n")
        with suppress(UnreadableRecord):
            stack = read_crash(Path(fault.report))["traceback"] if fault.report else stack
        if line := user_line(stack):
            message += f"\nat {line}"
    sample = "" if fault.index is None else f"sample {fault.index}: "
    return Finding(cause, fault.path and os.path.abspath(fault.path), sample + message)
