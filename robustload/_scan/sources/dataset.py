"""Scan a user's own dataset: its image files where it names them, and then every sample."""

import os
import traceback
from collections import Counter, defaultdict
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from torch.utils.data import IterableDataset

from robustload._datasets.files import is_image
from robustload._faults import classify
from robustload._faults.store import UnreadableRecord
from robustload._faults.types import Fault, LabelError
from robustload._fetch import dataset_info, generators
from robustload._labels.inference import Summary, fitting_spec
from robustload._scan import causes, snippet
from robustload._scan.engine import MOST_VALUES, Scanner, progress
from robustload._scan.file_info import FileRef
from robustload._scan.findings import Finding
from robustload._scan.options import UsageError
from robustload._scan.sources import samples
from robustload._scan.sources.opening import opened
from robustload._scan.stored import details_of_fault, read_crash, user_line

_MILD = {"retried": "passing", "repaired": "repaired"}


def scan(scanner: Scanner, target: str) -> None:
    findings, args = scanner.findings, scanner.options
    module, _, name = target.rpartition(":")
    factory = samples.Factory(module, name, os.getcwd())
    findings.root = factory.folder
    dataset = _open(scanner, factory, target)
    for holder in generators.held_states(dataset):
        findings.add("generator", None, generators.advice(holder))
    stream = isinstance(dataset, IterableDataset)
    if not stream:
        _scan_files(scanner, dataset)
    load = partial(
        samples.load, factory=factory, timeout=args.timeout, quarantine=args.quarantine_dir
    )
    parts = load(None, 0) if stream else scanner.spread(load, range(len(dataset)))
    labels, shapes = Summary(), Counter[tuple[str, str]]()
    label_of, findings.counts["samples"] = dataset_info.Labels(None if stream else dataset), 0
    unreadable = {f.path for f in findings.items if f.cause.severity == "error"}
    stops = set[str]()
    with progress("sample", dataset_info.length_of(dataset)) as bar:
        for part in parts:
            labels.merge(part.labels)
            shapes.update(part.shapes)
            for fault in part.faults:
                if fault.action != "raised" and _absolute(fault) not in unreadable:
                    findings.items.append(_finding(fault, label_of(fault.index)[0]))
            if part.stopped is not None and part.stopped not in stops:
                stops.add(part.stopped)
                findings.add("stopped", None, part.stopped)
            done = part.count + sum(fault.action == "skipped" for fault in part.faults)
            findings.counts["samples"] += done
            bar.update(done)
    if not findings.counts["samples"] and not stops:
        findings.add("stopped", None, "the dataset has no samples")
    _judge_shapes(scanner, shapes, labels)
    _judge_labels(scanner, labels)
    findings.code = _program(scanner, factory, dataset, labels)


def _open(scanner: Scanner, factory: samples.Factory, target: str) -> Any:
    try:
        dataset = opened(scanner.findings, factory.dataset)
    except (Exception, SystemExit) as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        ours = frame.filename.startswith("<") or frame.filename == samples.__file__
        where = "" if ours else f" (at {frame.filename}, line {frame.lineno})"
        raise UsageError(f"{target} gives no dataset: {classify.describe(error)}{where}") from None
    if not samples.is_loadable(dataset):
        raise UsageError(
            f"{target} gives a {type(dataset).__name__}. Name a dataset, or a function or class "
            "that makes one without arguments."
        )
    return dataset


def _scan_files(scanner: Scanner, dataset: Any) -> None:
    label_of, labels, classes = (
        dataset_info.Labels(dataset),
        dict[str, str | None](),
        Counter[str](),
    )
    for index in range(len(dataset)):
        if (label := label_of(index)[0]) is not None:
            classes[label] += 1
        for path in filter(is_image, dataset_info.paths_of(dataset, index)[:1]):
            labels.setdefault(os.path.abspath(path), label)
    scanner.protect(set(map(os.path.dirname, labels)))
    scanner.files(map(FileRef, labels), labels.get, classes)


def _absolute(fault: Fault) -> str | None:
    return fault.path and os.path.abspath(fault.path)


def _finding(fault: Fault, label: str | None) -> Finding:
    cause, message = causes.of_fault(details_of_fault(fault), lost=fault.action == "skipped")
    if fault.action in _MILD:
        cause = causes.CAUSES[_MILD[fault.action]]
    if fault.kind in ("crash", "hang"):
        message, _, stack = message.partition("\n")
        with suppress(UnreadableRecord):
            stack = read_crash(Path(fault.report))["traceback"] if fault.report else stack
        if line := user_line(stack):
            message += f"\nat {line}"
    sample = "" if fault.index is None else f"sample {fault.index}: "
    return Finding(cause, _absolute(fault), sample + message, label)


def _judge_shapes(scanner: Scanner, shapes: Counter[tuple[str, str]], labels: Summary) -> None:
    by_field = defaultdict[str, list[str]](list)
    for (field, shape), count in shapes.most_common():
        by_field[field].append(f"{shape} in {count:,}")
        scanner.findings.tallies["fields"][f"{field}: {shape}"] = count
    # A detection dataset's samples are meant to differ.
    for field, found in by_field.items() if labels.form != "boxes" else ():
        if len(found) > 1:
            more = f"; and {len(found) - 3:,} more" if len(found) > 3 else ""
            scanner.findings.add("shapes", None, f"{field} is {'; '.join(found[:3])}{more}")


def _judge_labels(scanner: Scanner, labels: Summary) -> None:
    findings = scanner.findings
    if not labels.values:
        return
    if "classes" not in findings.tallies and len(labels.values) <= MOST_VALUES:
        findings.tallies["label_values"].update({str(v): n for v, n in labels.values.items()})
    if labels.missing:
        findings.add("label", None, f"{labels.missing:,} label(s) hold NaN, infinity or a blank")
    try:
        findings.labels = repr(fitting_spec(labels))
    except LabelError as error:
        findings.add("label", None, str(error))


def _program(scanner: Scanner, factory: samples.Factory, dataset: Any, labels: Summary) -> str:
    module = os.path.basename(factory.module).removesuffix(".py")
    made = "" if factory.find() is dataset else "()"
    lines = [f"from {module} import {factory.name.partition('.')[0]}"]
    if needs := snippet.needs(scanner):
        wanted = ", ".join(f"{name}={code}" for name, code in needs.items())
        lines += ["", f"# Read the images with robustload.read_image(path, {wanted})."]
    stream = {"shuffle": None, "num_workers": None} if isinstance(dataset, IterableDataset) else {}
    return snippet.program(
        scanner,
        factory.name + made,
        *lines,
        **stream,
        labels=scanner.findings.labels and f"robustload.{scanner.findings.labels}",
        collate_fn="robustload.collate_detection" if labels.form == "boxes" else None,
    )
