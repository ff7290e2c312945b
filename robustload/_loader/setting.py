"""The facts about a loader and its surroundings from which an epoch's rules and log are made."""

from collections.abc import Collection
from typing import Any, Literal

import torch
from torch.utils.data import IterableDataset, RandomSampler, SequentialSampler, default_collate

from robustload._epoch.ranks import count_together
from robustload._faults.event import Incident
from robustload._faults.log import EpochLog, FaultLog, Subject
from robustload._faults.rules import Rules
from robustload._fetch.config import FetchConfig
from robustload._frameworks.callers import Callers
from robustload._labels.checker import LabelChecker
from robustload._loader.options import LoadOptions
from robustload._sampling import order, samplers
from robustload._tree import Field
from robustload._user.dataset_info import ClassSizes, length_of

has_shuffled = False
"""A shuffled loader, or a framework's training loader, has run: this process trains."""
_trained_on: Collection[Field] = ()
"""The fields of the latest such loader's batches."""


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
    fields: Collection[Field],
) -> EpochLog:
    """`fields` is kept up with those of the loader's batches."""
    global _trained_on
    rules, name = _rules(loader, config.stream, options, found), type(config.dataset).__qualname__
    _trained_on = _trained_on if rules.fixed else fields
    samples = None if config.stream else samplers.samples_per_epoch(loader)

    sampler = samplers.sampler_of(loader)
    # The sampler's epoch tells apart the loaders that a program makes anew for each.
    key = f"lost/{name}/{samples}/{epoch}/{getattr(sampler, 'epoch', None)}"
    sharded = rules.keep != "nothing" and samples != length_of(config.dataset)

    def count_elsewhere(_: Incident, label: str | None) -> tuple[int, int]:
        """Each rank has a budget of its own, but a rare class is spread over all."""
        return 0, count_together(f"{key}/{label}") if label is not None else 0

    subject = Subject(
        name,
        epoch,
        samplers.ranks(sampler)[1],
        samples,
        ClassSizes(None if config.stream else config.dataset),
        (config.checker or LabelChecker(None, config.dataset)).verdict,
        options.on_fault,
        count_elsewhere if sharded else None,
    )
    return EpochLog(log, rules, subject)


def _rules(loader: Any, stream: bool, options: LoadOptions, found: Callers) -> Rules:
    global has_shuffled
    gradients, use = torch.is_grad_enabled(), found.use
    seen = "unknown" if stream else order.order_of(loader)
    shuffled = None if seen == "unknown" else seen != "fixed"
    if use is None:
        fixed = not (gradients if shuffled is None else shuffled)
    else:
        fixed = use != "training" and not (use == "validation" and shuffled)
    trained, has_shuffled = has_shuffled, has_shuffled or not fixed
    if use == "evaluation" and found.trainer is not None and not has_shuffled:
        use = "rows"  # a final score, whose metrics are not given the samples' names
    return options.rules(stream)._replace(
        fixed=fixed,
        order_guessed=seen == "looks shuffled" and use is None,
        trained_on=frozenset(key for field in _trained_on for key in field if type(key) is str),
        trains=trained or (gradients and use is None),
        purpose=None if use == "training" or use == "evaluation" else use,
        keep=_kept(loader, stream and bool(options.equal_steps), found),
    )


def as_under_format_1(rules: Rules, loader: Any) -> Rules:
    """A sequential pass then skipped its losses, and any other replaced them. Outside training a
    skip changed the score, and is not done again."""
    rules = rules._replace(format_1=True)
    if rules.stream:
        return rules
    if not isinstance(samplers.sampler_of(loader), SequentialSampler | range):
        return rules._replace(formerly="replace")
    return rules._replace(formerly="skip" if torch.is_grad_enabled() else None)


def _kept(loader: Any, equal_steps: bool, found: Callers) -> Literal["nothing", "steps", "rows"]:
    """What a loss must not change. Accelerate and a `Trainer` gather rows by their places."""
    if found.trainer is not None and found.use != "training":
        return "rows"
    if samplers.ranks(samplers.sampler_of(loader))[0] < 2 or found.use == "prediction":
        return "nothing"
    if found.accelerate is not None:
        return "rows"
    # What the ranks cannot share evenly is often given whole to each. One sample has no substitute.
    left_over = type(loader.sampler) is SequentialSampler and length_of(loader.sampler) == 1
    return "nothing" if equal_steps or left_over else "steps"


def is_sharded(loader: Any, found: Callers) -> bool:
    """Whether other ranks, if there are any, may be given the rest of the samples."""
    whole = type(loader.sampler) in (SequentialSampler, RandomSampler)
    own_batches = loader.batch_size is None and loader.batch_sampler is not None
    return not whole or own_batches or found.dispatches
