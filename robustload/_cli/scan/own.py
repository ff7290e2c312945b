"""Scan a user's own dataset: its image files where it names them, and then every sample."""

import os
import traceback
from collections import Counter, defaultdict
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from torch.utils.data import IterableDataset

from robustload._cli import causes
from robustload._cli.crashes import read_crash, user_line
from robustload._cli.outcome import Finding
from robustload._cli.scan import samples, snippet
from robustload._cli.scan.opening import opened
from robustload._cli.scan.seen import Item
from robustload._cli.scan.survey import MOST_VALUES, Survey, progress
from robustload._cli.terminal import UsageError
from robustload._datasets.files import is_image
from robustload._faults import policy
from robustload._faults.store import UnreadableRecord
from robustload._faults.types import Fault, LabelError
from robustload._fetch import generators, sources
from robustload._labels.inference import Summary, fitting_spec

_MILD = {"retried": "passing", "repaired": "repaired"}


def scan(survey: Survey, target: str) -> None:
    outcome, args = survey.outcome, survey.args
    module, _, name = target.rpartition(":")
    factory = samples.Factory(module, name, os.getcwd())
    outcome.root = factory.folder
    dataset = _open(survey, factory, target)
    for holder in generators.held_states(dataset):
        outcome.add("generator", None, generators.advice(holder))
    stream = isinstance(dataset, IterableDataset)
    if not stream:
        _scan_files(survey, dataset)
    load = partial(
        samples.load, factory=factory, timeout=args.timeout, quarantine=args.quarantine_dir
    )
    parts = load(None, 0) if stream else survey.spread(load, range(len(dataset)))
    labels, shapes = Summary(), Counter[tuple[str, str]]()
    label_of, outcome.counts["samples"] = sources.Labels(None if stream else dataset), 0
    unreadable = {f.path for f in outcome.findings if f.cause.severity == "error"}
    stops = set[str]()
    with progress("sample", sources.length_of(dataset)) as bar:
        for part in parts:
            labels.merge(part.labels)
            shapes.update(part.shapes)
            for fault in part.faults:
                if fault.action != "raised" and _absolute(fault) not in unreadable:
                    outcome.findings.append(_finding(fault, label_of(fault.index)[0]))
            if part.stopped is not None and part.stopped not in stops:
                stops.add(part.stopped)
                outcome.add("stopped", None, part.stopped)
            done = part.count + sum(fault.action == "skipped" for fault in part.faults)
            outcome.counts["samples"] += done
            bar.update(done)
    if not outcome.counts["samples"] and not stops:
        outcome.add("stopped", None, "the dataset has no samples")
    _judge_shapes(survey, shapes, labels)
    _judge_labels(survey, labels)
    outcome.code = _program(survey, factory, dataset, labels)


def _open(survey: Survey, factory: samples.Factory, target: str) -> Any:
    try:
        dataset = opened(survey.outcome, factory.dataset)
    except (Exception, SystemExit) as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        ours = frame.filename.startswith("<") or frame.filename == samples.__file__
        where = "" if ours else f" (at {frame.filename}, line {frame.lineno})"
        raise UsageError(f"{target} gives no dataset: {policy.describe(error)}{where}") from None
    if not samples.is_loadable(dataset):
        raise UsageError(
            f"{target} gives a {type(dataset).__name__}. Name a dataset, or a function or class "
            "that makes one without arguments."
        )
    return dataset


def _scan_files(survey: Survey, dataset: Any) -> None:
    label_of, labels, classes = sources.Labels(dataset), dict[str, str | None](), Counter[str]()
    for index in range(len(dataset)):
        if (label := label_of(index)[0]) is not None:
            classes[label] += 1
        for path in filter(is_image, sources.paths_of(dataset, index)[:1]):
            labels.setdefault(os.path.abspath(path), label)
    survey.protect(set(map(os.path.dirname, labels)))
    survey.files(map(Item, labels), labels.get, classes)


def _absolute(fault: Fault) -> str | None:
    return fault.path and os.path.abspath(fault.path)


def _finding(fault: Fault, label: str | None) -> Finding:
    cause, message = causes.of_fault(fault.kind, fault.message, lost=fault.action == "skipped")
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


def _judge_shapes(survey: Survey, shapes: Counter[tuple[str, str]], labels: Summary) -> None:
    by_field = defaultdict[str, list[str]](list)
    for (field, shape), count in shapes.most_common():
        by_field[field].append(f"{shape} in {count:,}")
        survey.outcome.tallies["fields"][f"{field}: {shape}"] = count
    # A detection dataset's samples are meant to differ.
    for field, found in by_field.items() if labels.form != "boxes" else ():
        if len(found) > 1:
            more = f"; and {len(found) - 3:,} more" if len(found) > 3 else ""
            survey.outcome.add("shapes", None, f"{field} is {'; '.join(found[:3])}{more}")


def _judge_labels(survey: Survey, labels: Summary) -> None:
    outcome = survey.outcome
    if not labels.values:
        return
    if "classes" not in outcome.tallies and len(labels.values) <= MOST_VALUES:
        outcome.tallies["label_values"].update({str(v): n for v, n in labels.values.items()})
    if labels.missing:
        outcome.add("label", None, f"{labels.missing:,} label(s) hold NaN, infinity or a blank")
    try:
        outcome.labels = repr(fitting_spec(labels))
    except LabelError as error:
        outcome.add("label", None, str(error))


def _program(survey: Survey, factory: samples.Factory, dataset: Any, labels: Summary) -> str:
    module = os.path.basename(factory.module).removesuffix(".py")
    made = "" if factory.find() is dataset else "()"
    lines = [f"from {module} import {factory.name.partition('.')[0]}"]
    if needs := snippet.needs(survey):
        wanted = ", ".join(f"{name}={code}" for name, code in needs.items())
        lines += ["", f"# Read the images with robustload.read_image(path, {wanted})."]
    stream = {"shuffle": None, "num_workers": None} if isinstance(dataset, IterableDataset) else {}
    return snippet.program(
        survey,
        factory.name + made,
        *lines,
        **stream,
        labels=survey.outcome.labels and f"robustload.{survey.outcome.labels}",
        collate_fn="robustload.collate_detection" if labels.form == "boxes" else None,
    )
