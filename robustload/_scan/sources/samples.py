"""Load every sample of a user's own dataset in supervised workers, and keep only summaries."""

import functools
import os
import sys
import uuid
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

from torch.utils.data import IterableDataset

from robustload import _tree
from robustload._faults import classify
from robustload._faults.types import Fault, LabelError
from robustload._fetch.shapes import shape_of
from robustload._labels import fields
from robustload._labels.summary import Summary
from robustload._loader.dataloader import DataLoader
from robustload._scan.isolation import captured_log
from robustload._scan.machine import no_core_dumps

_BATCH = 16


@dataclass
class Part:
    """What some samples showed."""

    count: int = 0
    labels: Summary = field(default_factory=Summary)
    shapes: Counter[tuple[str, str]] = field(default_factory=Counter)
    """By field and description."""
    faults: list[Fault] = field(default_factory=list)
    stopped: str | None = None


@dataclass(frozen=True)
class Factory:
    """`module:name`, which any process can follow to the dataset."""

    module: str
    name: str
    folder: str
    """Where the command was typed."""
    run: str = field(default_factory=lambda: uuid.uuid4().hex)
    """A process makes the dataset once for each scan, however many shares of it it gets."""

    def find(self) -> Any:
        """What the name stands for."""
        folder, module = self.folder, self.module
        if module.endswith(".py"):
            folder, module = os.path.split(os.path.join(folder, module.removesuffix(".py")))
        sys.path[:0] = [place for place in (folder, self.folder) if place not in sys.path]
        return functools.reduce(getattr, self.name.split("."), import_module(module))

    def dataset(self) -> Any:
        return _make(self)


@functools.lru_cache(maxsize=1)
def _make(factory: Factory) -> Any:
    found = factory.find()
    is_dataset = not isinstance(found, type) and is_loadable(found)
    return found if is_dataset or not callable(found) else found()


def is_loadable(thing: object) -> bool:
    indexed = hasattr(thing, "__getitem__") and hasattr(thing, "__len__")
    return isinstance(thing, IterableDataset) or (indexed and not isinstance(thing, str))


def load(
    indices: Sequence[int] | None,
    workers: int,
    *,
    factory: Factory,
    timeout: float,
    quarantine: str | None,
) -> Iterator[Part]:
    """`indices` is `None` for a stream, which one child reads, as it may not know how to split."""
    faults: list[Fault] = []
    loader = DataLoader(
        factory.dataset(),
        batch_size=_BATCH,
        sampler=indices,
        num_workers=0 if indices is None else workers,
        isolate=True,
        collate_fn=_summarise,
        worker_init_fn=no_core_dumps,
        quarantine_dir=quarantine,
        on_error="skip",
        max_bad=None,
        sample_timeout=timeout,
        on_fault=faults.append,
    )
    last = Part()
    with captured_log():
        try:
            for part in loader:
                part.faults, faults[:] = faults[:], []
                yield part
        except Exception as error:
            last.stopped = classify.describe(error)
    last.faults = faults
    yield last


def _summarise(samples: list[Any]) -> Part:
    part = Part(len(samples))
    for sample in samples:
        with suppress(LabelError):  # a sample need not have a label
            part.labels.merge(Summary.of(fields.find(sample, None, boxes=True)[1]))
        part.shapes.update(
            (_tree.name(place), leaf.words) for place, leaf in shape_of(sample, True)
        )
    return part
