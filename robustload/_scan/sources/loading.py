"""Load the samples of a user's own dataset in supervised workers, and keep only summaries."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count, islice
from typing import Any

import torch
from torch.utils.data import default_collate

from robustload import _tree
from robustload._batch.shapes import shape_of
from robustload._faults import classify
from robustload._faults.types import Fault, LabelError
from robustload._labels import fields
from robustload._labels.summary import Summary
from robustload._loader.dataloader import DataLoader
from robustload._platform import crash_quietly
from robustload._scan.listening import captured_log
from robustload._scan.options import ScanOptions
from robustload._scan.sources.factory import Maker

_BATCH = 16
NO_LABEL, NOT_FINITE = "no label", "not finite"


@dataclass
class BatchSummary:
    """What one batch of samples has shown."""

    rows: list[int] = field(default_factory=list)
    """The position of each sample that loaded."""
    forms: list[str] = field(default_factory=list)
    """For each of those samples, its label's form, `NO_LABEL` or `NOT_FINITE`."""
    refusals: list[str] = field(default_factory=list)
    """Under a spec, for each of those samples, why the spec refuses the label, or `""`."""
    labels: Summary = field(default_factory=Summary)
    shapes: Counter[tuple[str, str]] = field(default_factory=Counter)
    """By field and description."""
    stacks: bool = True
    """torch's default collation takes the samples."""
    pairs: bool = True
    """Each sample is an image and a target."""
    faults: list[Fault] = field(default_factory=list)
    stopped: str | None = None
    """The error that ended the loading."""


def load(
    indices: Sequence[int] | None, workers: int, factory: Maker, options: ScanOptions, spec: Any
) -> Iterator[BatchSummary]:
    """`indices` is `None` for a stream, which one child reads, as it may not know how to split."""
    faults: list[Fault] = []
    loader = DataLoader(
        factory.dataset(),
        batch_size=_BATCH,
        sampler=indices,
        num_workers=0 if indices is None else workers,
        isolate=True,
        collate_fn=partial(_summarise, spec),
        worker_init_fn=_crash_quietly,
        generator=torch.Generator(),
        quarantine_dir=options.quarantine_dir,
        on_error="skip",
        max_bad=None,
        sample_timeout=options.timeout,
        on_fault=faults.append,
    )
    lost: set[int] = set()
    delivered = (row for row in (count() if indices is None else indices) if row not in lost)
    last = BatchSummary()
    with captured_log():
        try:
            for batch in loader:
                batch.faults, faults[:] = faults[:], []
                lost.update(fault.index for fault in batch.faults if fault.action == "skipped")
                batch.rows = list(islice(delivered, len(batch.forms)))
                yield batch
        except Exception as error:
            last.stopped = classify.describe(error)
    last.faults = faults
    yield last


def _summarise(spec: Any, samples: list[Any]) -> BatchSummary:
    batch = BatchSummary()
    for sample in samples:
        batch.shapes.update((_tree.name(at), leaf.words) for at, leaf in shape_of(sample, True))
        batch.pairs &= isinstance(sample, tuple | list) and len(sample) == 2
        try:
            label = fields.find(sample, None, boxes=True)[1]
        except LabelError:
            batch.forms.append(NO_LABEL)
            continue
        batch.labels.merge(summary := Summary.of(label))
        batch.forms.append(NOT_FINITE if summary.missing else summary.form)
        if spec is not None:
            batch.refusals.append(_refusal(spec, label))
    try:
        default_collate(samples[:2])
    except Exception:
        batch.stacks = False
    return batch


def _refusal(spec: Any, label: Any) -> str:
    try:
        spec(label)
    except LabelError as error:
        return str(error)
    return ""


def _crash_quietly(_worker: int) -> None:
    crash_quietly()
