"""What a user's function keeps from one call to the next, as one call shows it."""

import io
from collections import deque
from collections.abc import Sequence
from itertools import islice
from types import FunctionType
from typing import Any, NamedTuple

from robustload._user import attributes

_PARTS = 300
_NEAR = 2
"""An iterator does not show whether it has moved, so only one this near the function counts."""


class Habits(NamedTuple):
    counts: bool = False
    """It moves a counter, takes from a list or holds an iterator, so it may go by position."""
    remembers: bool = False
    """It adds to a list, a set or a dict."""


def look(functions: Sequence[Any]) -> dict[str, Any]:
    """The numbers, the containers' lengths and the iterators that the functions can reach."""
    found: dict[str, Any] = {}
    for number, function in enumerate(functions):
        parts = list(islice(attributes.walk(function, str(number)), _PARTS))
        for path, part in parts[:]:
            for name, value in _own_globals(part).items():
                parts += islice(attributes.walk(value, f"{path}.{name}"), _PARTS)
        for path, part in parts:
            if type(part) is int:
                found[path] = "number", part
            elif issubclass(type(part), list | set | dict | deque):
                found[path] = "length", len(part)
            elif hasattr(type(part), "__next__") and not issubclass(type(part), io.IOBase):
                found[path] = "iterator", path.count(".") + path.count("[")
    return found


def between(before: dict[str, Any], after: dict[str, Any], samples: int) -> Habits:
    moves = {
        (kind, value - before[path][1])
        for path, (kind, value) in after.items()
        if before.get(path, [None])[0] == kind
    }
    counting = {("number", 1), ("number", samples), ("length", -1), ("length", -samples)}
    holds = any(kind == "iterator" and depth <= _NEAR for kind, depth in before.values())
    grown = any(kind == "length" and step > 0 for kind, step in moves)
    return Habits(holds or bool(moves & counting), grown)


def _own_globals(part: Any) -> dict[str, Any]:
    """Those that a function, a method or a callable object names, unless it is a library's."""
    methods = part, getattr(type(part), "__call__", None)  # noqa: B004
    if type(part).__name__ == "method":
        methods = part.__func__, None
    return {
        name: function.__globals__[name]
        for function in methods
        if type(function) is FunctionType and "-packages" not in function.__code__.co_filename
        for name in function.__code__.co_names
        if name in function.__globals__
    }
