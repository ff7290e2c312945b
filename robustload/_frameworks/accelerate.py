"""Accelerate gathers outputs by their place in the batch, and its dispatcher cuts batches up."""

import functools
import sys
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from robustload._epoch.batches import Batches, BatchInfo

_ATTRIBUTE = "_robustload_last_batch"


def follow(shell: Any, batches: Batches, drop_repeats: bool) -> None:
    """Call this as an epoch starts inside one of Accelerate's shells."""
    if type(shell).__name__ == "DataLoaderDispatcher" and shell.state.num_processes > 1:
        batches.in_hand = _Rounds(shell, batches).in_hand
    vars(shell)[_ATTRIBUTE] = (lambda: batches.last_batch) if drop_repeats else None
    _patch_gathering()


@functools.cache
def _patch_gathering() -> None:
    """`gather_for_metrics` leaves out the repeats that fill the last batch. From now on it leaves
    out ours too. It acts only while one of our loaders is being iterated."""
    accelerate = sys.modules["accelerate"]
    original = accelerate.Accelerator.gather_for_metrics

    @functools.wraps(original)
    def gather_for_metrics(self: Any, *args: Any, **kwargs: Any) -> Any:
        data, shell = original(self, *args, **kwargs), self.gradient_state.active_dataloader
        last_batch = None if shell is None else vars(shell).get(_ATTRIBUTE)
        if last_batch is None or (batch := last_batch()) is None:
            return data
        marks = torch.tensor(batch.repeats, dtype=torch.uint8, device=self.device)
        own = original(self, marks).cpu() == 0
        return data if own.all() else _rows(data, own, accelerate.utils.recursively_apply)

    accelerate.Accelerator.gather_for_metrics = gather_for_metrics


def _rows(data: Any, kept: torch.Tensor, recursively_apply: Callable[..., Any]) -> Any:
    if isinstance(data, list) and len(data) == len(kept) and not any(map(torch.is_tensor, data)):
        return [row for row, keep in zip(data, kept, strict=True) if keep]
    return recursively_apply(lambda one: one[kept] if one.shape[:1] == kept.shape else one, data)


class _Rounds:
    """Process 0 fetches the batches for all processes, one round ahead, and each gets a slice of
    their rows. This sends every process the round's samples too."""

    def __init__(self, shell: Any, batches: Batches) -> None:
        self._rounds: deque[BatchInfo | None] = deque([None], maxlen=2)
        self._first: BatchInfo | None = None
        self._state, self._count, fetch = shell.state, 0, type(shell)._fetch_batches

        def fetch_batches(iterator: Any) -> Any:
            before = batches.count
            fetched = fetch(shell, iterator)
            own = [_joined(batches.latest(batches.count - before), self._count)]
            sys.modules["accelerate"].utils.broadcast_object_list(own)
            self._rounds.append(own[0] if fetched[1][0] is not None else None)
            self._first, self._count = self._first or own[0], self._count + 1
            self._is_last = bool(shell._stop_iteration) and self._rounds[-1] is not None
            return fetched

        self._shell, self._is_last = shell, False
        shell._fetch_batches = fetch_batches

    def in_hand(self) -> BatchInfo | None:
        at_last = self._is_last and self._shell.end_of_dataloader
        if (whole := self._rounds[-1 if at_last else 0]) is None or self._first is None:
            return None
        size = -(-len(whole.indices) // self._state.num_processes)
        rows = slice(self._state.process_index * size, (self._state.process_index + 1) * size)
        padding = self._first.indices  # Accelerate fills the last round with the first
        indices, repeats = whole.indices + padding, whole.repeats + (True,) * len(padding)
        part = replace(whole, indices=indices[rows], repeats=repeats[rows])
        vars(part)["paths"] = (whole.paths + self._first.paths)[rows]
        return part


def _joined(batches: list[BatchInfo], number: int) -> BatchInfo | None:
    if not batches:
        return None
    parts = {
        name: sum((getattr(one, name) for one in batches), ())
        for name in ("indices", "faults", "repeats")
    }
    return replace(batches[0], number=number, **parts)  # type: ignore[arg-type]
