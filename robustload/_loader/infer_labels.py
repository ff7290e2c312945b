"""`infer_labels`: read every label once, and leave the caller's random state as it was."""

import logging
import multiprocessing
import threading
from collections.abc import Hashable, Sized
from functools import partial
from typing import Any

import torch
from torch.utils.data import IterableDataset
from tqdm.auto import tqdm

from robustload import _platform
from robustload._labels import fields
from robustload._labels.inference import Summary, fitting_spec
from robustload._labels.spec import Spec
from robustload._loader.dataloader import DataLoader

_BATCH = 16
_SAMPLES_PER_WORKER = 64
_MOST_WORKERS = 8


class _Bar(tqdm):  # type: ignore[type-arg]
    """tqdm's defaults leave a thread running, and fix multiprocessing's start method for good."""

    monitor_interval = 0


_Bar.set_lock(threading.RLock())


def infer_labels(dataset: Any, *, key: Hashable = None, num_workers: int | None = None) -> Spec:
    """Read every label and return the spec that fits, `scale` and `tolerance` included.

    Its `repr` can be pasted into code. `key` is the label's position or key, where that is not
    the usual one. Raises `LabelError` where no spec fits, as with interpolated masks.
    """
    summary = summarise(dataset, key=key, num_workers=num_workers)
    spec = fitting_spec(summary)
    if odd := summary.count - summary.forms[summary.form] + summary.missing:
        logging.getLogger("robustload").warning(
            "robustload: %d of %d labels hold NaN or are unlike the rest, and may not fit %.200r",
            odd,
            summary.count,
            spec,
        )
    return spec


def summarise(dataset: Any, *, key: Hashable = None, num_workers: int | None = None) -> Summary:
    """The summary of all labels. Samples that fail to load are logged and left out."""
    loader = DataLoader(
        dataset,
        batch_size=_BATCH,
        num_workers=_workers_for(dataset) if num_workers is None else num_workers,
        collate_fn=partial(_summarise_batch, key),
        generator=torch.Generator(),
        on_error="skip",
        max_bad=0.5,
    )
    summary = Summary()
    total = len(dataset) if isinstance(dataset, Sized) else None
    with _Bar(total=total, desc="Reading labels", unit=" labels", delay=1, leave=False) as bar:
        for part in loader:
            summary.merge(part)
            bar.update(part.count)
    return summary


def _summarise_batch(key: Hashable, samples: list[Any]) -> Summary:
    summary = Summary()
    for sample in samples:
        summary.merge(Summary.of(fields.find(sample, key, boxes=True)[1]))
    return summary


def _workers_for(dataset: Any) -> int:
    """None where they would cost more than they save, or could repeat or break something."""
    method = multiprocessing.get_start_method(allow_none=True)
    forks = (method or multiprocessing.get_all_start_methods()[0]) == "fork"
    if (
        isinstance(dataset, IterableDataset)
        or not forks
        or multiprocessing.current_process().daemon
    ):
        return 0
    workers = min(_platform.cores(), _MOST_WORKERS, len(dataset) // _SAMPLES_PER_WORKER)
    return workers if workers > 1 else 0
