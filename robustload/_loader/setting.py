"""The facts about a loader and its surroundings from which an epoch's rules and log are made."""

from typing import Any, Literal

import torch
from torch.utils.data import IterableDataset, default_collate

from robustload._epoch.ranks import count_together
from robustload._faults.event import Incident
from robustload._faults.log import EpochLog, FaultLog, Subject
from robustload._faults.rules import Rules
from robustload._fetch.config import FetchConfig
from robustload._frameworks.callers import Callers
from robustload._labels.checker import LabelChecker
from robustload._loader.options import LoadOptions
from robustload._sampling import order, samplers
from robustload._user.dataset_info import ClassSizes, length_of

has_shuffled = False
"""A shuffled loader has run in this process, which is therefore taken to be training."""


def fetch_config(loader: Any, options: LoadOptions, cache: Any) -> FetchConfig:
    batched, labels = loader.batch_sampler is not None, options.labels
    stacked = loader.collate_fn is default_collate and batched
    return FetchConfig(
        dataset=loader.dataset,
        collate_fn=loader.collate_fn,
        batched=batched,
        stream=isinstance(loader.dataset, IterableDataset),
        drop_last=loader.drop_last,
        checker=None if labels is None else LabelChecker(labels, loader.dataset, stacked=stacked),
        check_finite=options.check_finite,
        cache=cache,
        value_range=options.value_range,
        fuse=options.fuse,
    )


def epoch_log(
    loader: Any,
    log: FaultLog,
    config: FetchConfig,
    options: LoadOptions,
    epoch: int,
    found: Callers,
) -> EpochLog:
    rules, name = _rules(loader, config.stream, options, found), type(config.dataset).__qualname__
    samples = None if config.stream else samplers.samples_per_epoch(loader)

    sampler = samplers.sampler_of(loader)
    # The sampler's epoch tells apart the loaders that a program makes anew for each.
    key = f"lost/{name}/{samples}/{epoch}/{getattr(sampler, 'epoch', None)}"
    sharded = rules.keep != "nothing" and samples != length_of(config.dataset)

    def count_elsewhere(_: Incident, label: str | None) -> tuple[int, int]:
        """Each rank has a budget of its own, but a rare class is spread over all."""
        return 0, count_together(f"{key}/{label}") if sharded and label is not None else 0

    subject = Subject(
        name,
        epoch,
        samplers.ranks(sampler)[1],
        samples,
        ClassSizes(None if config.stream else config.dataset),
        (config.checker or LabelChecker(None, config.dataset)).verdict,
        options.on_fault,
        count_elsewhere,
    )
    return EpochLog(log, rules, subject)


def _rules(loader: Any, stream: bool, options: LoadOptions, found: Callers) -> Rules:
    global has_shuffled
    gradients, use = torch.is_grad_enabled(), found.use
    shuffled = None if stream else order.is_shuffled(loader)
    fixed = (use is not None and use != "validation") or not (
        gradients if shuffled is None else shuffled
    )
    fixed |= stream and use is not None
    has_shuffled |= not fixed
    keep: Literal["nothing", "steps", "rows"] = "nothing"
    if samplers.ranks(samplers.sampler_of(loader))[0] > 1 and use != "prediction":
        keep = "steps" if found.accelerate is None else "rows"
    return options.rules(stream)._replace(
        fixed=fixed,
        trains=has_shuffled or (gradients and use is None),
        purpose=None if use == "evaluation" else use,
        keep="nothing" if stream and options.equal_steps else keep,
    )
