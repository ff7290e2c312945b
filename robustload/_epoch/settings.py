"""What a loader's arguments and its sampler imply."""

import os
from typing import Any

from torch.utils.data import BatchSampler, IterableDataset, SequentialSampler, default_collate

from robustload import _torch
from robustload._faults.policy import Mode
from robustload._fetch.job import Job
from robustload._fetch.sources import length_of
from robustload._labels.checker import LabelChecker


class _DefaultTimeout(float):
    """Tells the default from the same number given on purpose, also in a rebuilt loader."""


DEFAULT_TIMEOUT = _DefaultTimeout(120.0)


def sample_timeout(given: float | None, stream: bool) -> float | None:
    return None if stream and isinstance(given, _DefaultTimeout) else given


def check_policy(retries: object, max_bad: object, timeout: object, on_fault: object) -> None:
    if isinstance(retries, bool) or not isinstance(retries, int) or retries < 0:
        raise ValueError(f"retries must be a whole number from 0, not {retries!r}")
    count = isinstance(max_bad, int) and not isinstance(max_bad, bool) and max_bad >= 0
    share = isinstance(max_bad, float) and 0 <= max_bad < 1
    if not (count or share or max_bad is None):
        raise ValueError(
            "max_bad must be a share (a float from 0 to below 1), a number of samples (an int), "
            f"or None for no limit, not {max_bad!r}"
        )
    if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
        raise ValueError(f"sample_timeout must be seconds above 0, or None, not {timeout!r}")
    if on_fault is not None and not callable(on_fault):
        raise TypeError(f"on_fault must be a function that takes a Fault, not {on_fault!r}")


def sampler_of(loader: Any) -> Any:
    """The sampler of single indices, or a batch sampler that has none."""
    if loader.batch_sampler is None:
        return loader.sampler
    return _unbatched(getattr(loader.batch_sampler, "sampler", loader.batch_sampler))


def _unbatched(sampler: Any) -> Any:
    return getattr(sampler, "sampler", sampler) if isinstance(sampler, BatchSampler) else sampler


def ranks(sampler: Any = None) -> tuple[int, int]:
    """How many ranks there are, and which this is."""
    world, rank = _torch.ranks()
    if world == 1 and isinstance(getattr(sampler, "num_replicas", None), int):
        return sampler.num_replicas, getattr(sampler, "rank", 0)
    launched = os.environ.get("WORLD_SIZE", ""), os.environ.get("RANK", "")
    if world == 1 and all(number.isdecimal() for number in launched):
        return int(launched[0]), int(launched[1])
    return world, rank


def is_sequential(sampler: Any) -> bool:
    return isinstance(_unbatched(sampler), SequentialSampler | range)


def samples_per_epoch(loader: Any) -> int | None:
    """The distinct samples that this rank can meet."""
    sampler, in_dataset = sampler_of(loader), length_of(loader.dataset)
    sampled = length_of(sampler)
    if sampled is not None and sampler is loader.batch_sampler:
        size = getattr(sampler, "batch_size", None)
        sampled = sampled * size if isinstance(size, int) else None
    return min((count for count in (sampled, in_dataset) if count is not None), default=None)


def job_for(loader: Any, dataset: Any) -> Job:
    stream, sampler = isinstance(loader.dataset, IterableDataset), sampler_of(loader)
    mode: Mode = loader.on_error
    if loader.on_error == "auto":
        mode = "skip" if is_sequential(sampler) else "replace"
    stacked = loader.collate_fn is default_collate and loader.batch_sampler is not None
    labels = loader.labels
    return Job(
        dataset=dataset,
        collate_fn=loader.collate_fn,
        batched=loader.batch_sampler is not None,
        stream=stream,
        drop_last=loader.drop_last,
        mode=mode,
        keep_batches=ranks(sampler)[0] > 1,
        retries=loader.retries,
        rescue=loader.rescue,
        checker=None if labels is None else LabelChecker(labels, loader.dataset, stacked=stacked),
        tracks_state=stream or loader.num_workers > 0 or loader.isolate,
    )
