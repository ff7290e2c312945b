"""Walk the containers that samples and batches are made of."""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import suppress
from typing import Any

Field = tuple[Any, ...]
"""The keys and positions that lead from a sample to one of its leaves."""

DEPTH = 8
"""Deeper containers count as leaves, since a batch may refer to itself."""


def children_of(node: Any, mappings: type = dict) -> list[tuple[Any, Any]] | None:
    """Each key, position or field with its value. `None` for a leaf."""
    if isinstance(node, tuple | list):
        return list(enumerate(node))
    if isinstance(node, Mapping):
        return list(node.items()) if isinstance(node, mappings) else None
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        names = [field.name for field in dataclasses.fields(node)]
        return [(name, getattr(node, name)) for name in names if hasattr(node, name)]
    return None


def leaves(node: Any, mappings: type = dict, field: Field = ()) -> Iterator[tuple[Field, Any]]:
    """Other mappings than `mappings` are leaves: reading one may compute its values, or fail."""
    children = children_of(node, mappings) if len(field) < DEPTH else None
    if children is None:
        yield field, node
    else:
        for key, child in children:
            yield from leaves(child, mappings, (*field, key))


def map_leaves(
    change: Callable[[Field, Any], Any],
    node: Any,
    whole: type | tuple[type, ...] = (),
    field: Field = (),
) -> Any:
    """`node` with its leaves changed, in containers of the same types. `whole` are leaves too."""
    children = None if isinstance(node, whole) or len(field) == DEPTH else children_of(node)
    if children is None:
        return change(field, node)
    changed = {key: map_leaves(change, child, whole, (*field, key)) for key, child in children}
    if all(changed[key] is child for key, child in children):
        return node
    return replaced(node, changed)


def replaced(node: Any, changes: Mapping[Any, Any]) -> Any:
    """A copy of a container, of the same type, with these keys, positions or fields changed."""
    if isinstance(node, tuple):
        names = getattr(node, "_fields", None)
        items = list(node)
        for key, value in changes.items():
            items[names.index(key) if names and isinstance(key, str) else key] = value
        return type(node)(items) if names is None else type(node)(*items)
    if isinstance(node, Mapping) and not isinstance(node, MutableMapping):
        try:
            return type(node)({**node, **changes})  # type: ignore[call-arg]
        except TypeError:  # torch's collation also falls back on a dict for such a mapping.
            return {**node, **changes}
    clone = _copy(node)
    put: Any = type(node).__setitem__ if isinstance(node, list | MutableMapping) else None
    for key, value in changes.items():
        (put or object.__setattr__)(clone, key, value)
    return clone


def _copy(node: Any) -> Any:
    """A copy of a mutable container that shares only its values with the original."""
    if isinstance(node, Mapping) and not isinstance(node, dict | UserDict):
        # The shallow copy of a mapping that wraps a dict would still write to that dict.
        with suppress(TypeError):  # The mapping holds something like a lock.
            return copy.deepcopy(node, {id(value): value for value in node.values()})
    clone = copy.copy(node)
    if isinstance(clone, UserDict) and clone.data is node.data:  # from a `__copy__` of its own
        clone.data = clone.data.copy()
    return clone


def name(field: Field) -> str:
    return "sample" + "".join(f"[{key!r}]" for key in field)
