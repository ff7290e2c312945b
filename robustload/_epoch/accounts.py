"""Open an epoch's account of faults, with the budget that fits its sampler."""

import functools
from typing import Any

from robustload._epoch import settings
from robustload._epoch.position import Position
from robustload._faults import policy
from robustload._faults.ledger import Account, Ledger
from robustload._fetch.job import Job
from robustload._fetch.sources import Labels
from robustload._labels.checker import LabelChecker


def open_account(loader: Any, job: Job, ledger: Ledger, position: Position) -> Account:
    max_bad, batch_size = loader.max_bad, loader.batch_size or 1
    total = None if job.stream else settings.samples_per_epoch(loader)
    return Account(
        ledger=ledger,
        epoch=position.epoch,
        rank=settings.ranks(settings.sampler_of(loader))[1],
        max_bad=max_bad,
        allowance=functools.partial(_allowance, max_bad, total, position, batch_size),
        label_of=Labels(None if job.stream else job.dataset),
        judge_labels=(job.checker or LabelChecker(None, job.dataset)).verdict,
        on_fault=loader.on_fault,
    )


def _allowance(max_bad: float | None, total: int | None, position: Position, size: int) -> float:
    if total is not None:
        return policy.allowance(max_bad, total, counted_so_far=False)
    seen = sum(mark.get("count", 0) for mark in position.marks) or position.delivered * size
    return policy.allowance(max_bad, seen, counted_so_far=True)
