"""Steady dtypes: a field that turns bool is cast back, and any other change gets one warning."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch

from robustload import _tree
from robustload._batch.collate import dtype_name
from robustload._faults.event import Blame, Event, Incident, Notice, sample_name
from robustload._user.dataset_info import path_of

_FIELDS = 4096
"""A batch keyed by file name has no end of fields."""

_Seen = tuple[Any, str]
"""A sample's index, and the dtype of one of its fields."""


def _warning(dataset: Any, field: _tree.Field, one: _Seen, other: _Seen) -> Notice:
    first, second = (
        f"{name} in {sample_name(index, path_of(dataset, index))}" for index, name in (one, other)
    )
    names = {one[1], other[1]}
    if "bool" in names:
        spec = "Binary()" if any("float" in name for name in names) else "Classes()"
    else:
        spec = "Values()" if any("float" in name for name in names) else "Classes()"
    labels = f"{{{field[0]!r}: {spec}}}" if len(field) == 1 else spec
    message = (
        f"the dtype of {_tree.name(field)} changes: it is {first} and {second}. "
        + (
            "Bool is cast to the numeric dtype, once that has been seen. "
            if "bool" in names
            else ""
        )
        + f"Return one dtype from the dataset or, for a label, declare labels={labels}."
    )
    return Notice(_topic(field), message)


def _topic(field: _tree.Field) -> str:
    """A position deeper in a batch is most often a sample's, in a list of targets."""
    return (
        f"dtype of {[key for depth, key in enumerate(field) if not (depth and type(key) is int)]}"
    )


def _repair(dataset: Any, index: Any, field: _tree.Field, name: str) -> Incident:
    message = f"{_tree.name(field)} was bool, and was cast to {name}"
    return Incident(index, "repaired", "dtype", message, Blame(path_of(dataset, index)))


def within_batch(dataset: Any, indices: Sequence[Any], samples: Sequence[Any]) -> Iterator[Event]:
    """What there is to say about a batch whose samples differ in a field's dtype."""
    columns: dict[_tree.Field, list[_Seen]] = {}
    for index, sample in zip(indices, samples, strict=False):
        for field, leaf in _tree.leaves(sample):
            if (name := dtype_name(leaf)) is not None:
                columns.setdefault(field, []).append((index, name))
    for field, column in columns.items():
        model = next((seen for seen in column if seen[1] != "bool"), column[0])
        if (odd := next((seen for seen in column if seen[1] != model[1]), None)) is not None:
            yield _warning(dataset, field, model, odd)
            for index, name in column:
                if name == "bool":
                    yield _repair(dataset, index, field, model[1])


def _outline(node: Any, depth: int = _tree.DEPTH) -> Any:
    """A batch's dtypes, quickly. Equal outlines mean that no field has changed."""
    kind = type(node)
    if not depth:
        return None
    if kind is list or kind is tuple:
        if node and type(node[0]) is str and type(node[-1]) is str:
            return None
    elif kind is dict:
        node = node.values()
    elif isinstance(node, torch.Tensor):
        return node.dtype
    else:
        return [leaf.dtype for _, leaf in _tree.leaves(node) if isinstance(leaf, torch.Tensor)]
    return [
        child.dtype if type(child) is torch.Tensor else _outline(child, depth - 1)
        for child in node
        if type(child) not in _PLAIN
    ]


_PLAIN = {int, float, str, bool, type(None)}


class DtypeTracker:
    """Compares each batch, in the order of delivery, with those before it."""

    def __init__(self) -> None:
        self.fields: dict[_tree.Field, _Seen] = {}
        self._outline: Any = None

    def __call__(
        self, batch: Any, dataset: Any, indices: Collection[Any]
    ) -> tuple[Any, Sequence[Event]]:
        outline = _outline(batch)
        if outline == self._outline:
            return batch, ()
        events: list[Event] = []

        def compare(field: _tree.Field, leaf: Any) -> Any:
            crowded = field not in self.fields and len(self.fields) >= _FIELDS
            if crowded or not isinstance(leaf, torch.Tensor):
                return leaf
            now = (next(iter(indices), None), dtype_name(leaf) or "")
            earlier = self.fields.setdefault(field, now)
            if earlier[1] == now[1]:
                return leaf
            events.append(_warning(dataset, field, earlier, now))
            if now[1] != "bool":
                self.fields[field] = now
                return leaf
            events.extend(_repair(dataset, index, field, earlier[1]) for index in indices)
            return leaf.to(getattr(torch, earlier[1]))

        batch = _tree.map_leaves(compare, batch)
        self._outline = _outline(batch)
        return batch, events
