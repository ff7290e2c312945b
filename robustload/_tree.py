"""Walk the containers that samples and batches are made of."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

Field = tuple[Any, ...]
"""The keys and positions that lead from a sample to one of its leaves."""

DEPTH = 8
"""Deeper containers count as leaves, since a batch may refer to itself."""


def _children(node: Any) -> list[tuple[Any, Any]] | None:
    if isinstance(node, tuple | list):
        return list(enumerate(node))
    if isinstance(node, Mapping):
        return list(node.items())
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        names = [field.name for field in dataclasses.fields(node)]
        return [(name, getattr(node, name)) for name in names if hasattr(node, name)]
    return None


def leaves(node: Any, field: Field = ()) -> Iterator[tuple[Field, Any]]:
    children = _children(node) if len(field) < DEPTH else None
    if children is None:
        yield field, node
    else:
        for key, child in children:
            yield from leaves(child, (*field, key))


def map_leaves(
    change: Callable[[Field, Any], Any],
    node: Any,
    whole: type | tuple[type, ...] = (),
    field: Field = (),
) -> Any:
    """`node` with its leaves changed, in containers of the same types. `whole` are leaves too."""
    children = None if isinstance(node, whole) or len(field) == DEPTH else _children(node)
    if children is None:
        return change(field, node)
    changed = {key: map_leaves(change, child, whole, (*field, key)) for key, child in children}
    if all(changed[key] is child for key, child in children):
        return node
    if isinstance(node, tuple):
        values = changed.values()
        return type(node)(*values) if hasattr(node, "_fields") else type(node)(values)
    if isinstance(node, Mapping) and not isinstance(node, MutableMapping):
        try:
            return type(node)(changed)  # type: ignore[call-arg]
        except TypeError:
            return changed
    clone: Any = copy.copy(node)
    put: Any = type(node).__setitem__ if isinstance(node, list | MutableMapping) else None
    for key, value in changed.items():
        (put or object.__setattr__)(clone, key, value)
    return clone


def name(field: Field) -> str:
    return "sample" + "".join(f"[{key!r}]" for key in field)
