"""Keep substitutes out of the outputs that Accelerate and Hugging Face's `Trainer` gather.

They gather by the place in the batch, so on several processes a lost sample's row holds a repeat.
"""

import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

from robustload import _tree
from robustload._epoch.batches import Batches

_IGNORED = -100
"""What a `Trainer` pads with."""


class Repeats:
    """Edits what has been gathered for the batch in hand: it leaves out the rows that are repeats
    or, with `blank`, makes them NaN. All processes must call `edit` together."""

    def __init__(self, batches: Batches, blank: bool = False) -> None:
        self._batches, self._blank = batches, blank
        self._marks: list[bool] = []
        self._step: int | None = None

    def edit(self, data: Any, accelerator: Any, as_objects: bool = False) -> Any:
        if (batch := self._batches.last_batch) is None:
            return data
        if batch.number != self._step:
            gather_object = sys.modules["accelerate"].utils.gather_object
            self._marks, self._step = gather_object(list(batch.repeats)), batch.number
        if not any(self._marks):
            return data
        state, sizes = accelerator.gradient_state, {len(self._marks)}
        if state.end_of_dataloader and state.remainder > 0:  # Accelerate cuts off its own padding
            sizes.add(min(state.remainder, len(self._marks)))
        return self._edited(data, sizes, as_objects)

    def _edited(self, node: Any, sizes: Collection[int], as_objects: bool = False) -> Any:
        """A list or a tuple may hold one item for each row, or several outputs that have rows."""
        size = _length(node)
        if isinstance(node, Mapping):
            return _tree.replaced(node, {key: self._edited(node[key], sizes) for key in node})
        if isinstance(node, list | tuple):
            outputs = not as_objects and all(_length(part) in sizes for part in node)
            if outputs or size not in sizes:
                parts = (self._edited(part, sizes) for part in node)
                return _tree.replaced(node, dict(enumerate(parts)))
        if size not in sizes:
            return node
        if self._blank:
            node = node.clone() if torch.is_tensor(node) else list(node)
            for row in filter(self._marks.__getitem__, range(size)):
                node[row] = _tree.map_leaves(_blank, node[row])
            return node
        kept = [row for row in range(size) if not self._marks[row]]
        if isinstance(node, list | tuple):
            return (tuple if isinstance(node, tuple) else list)(node[row] for row in kept)
        return node[kept]


def _length(node: Any) -> int:
    return len(node) if isinstance(node, list | tuple) or getattr(node, "ndim", 0) > 0 else 0


def _blank(_: _tree.Field, leaf: Any) -> Any:
    if not torch.is_tensor(leaf):
        return None
    whole = _IGNORED if leaf.is_signed() else 0
    return torch.full_like(leaf, torch.nan if leaf.is_floating_point() else whole)


class TrainersGather:
    """Stands in for a `Trainer`'s `gather_function`, which that resets after each evaluation."""

    def __init__(self, trainer: Any, repeats: Repeats) -> None:
        gather = trainer.gather_function  # still one of these, if an evaluation has raised
        self._gather: Callable[[Any], Any] = getattr(gather, "_gather", gather)
        self._trainer, self._repeats = trainer, repeats
        self._loader = trainer.callback_handler.eval_dataloader

    def __call__(self, outputs: Any) -> Any:
        data, trainer = self._gather(outputs), self._trainer
        if trainer.callback_handler.eval_dataloader is not self._loader:
            return data
        return self._repeats.edit(data, trainer.accelerator, torch.is_tensor(outputs))
