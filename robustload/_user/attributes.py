"""Walk what a dataset or a sampler holds, without running any of its code."""

import enum
import functools
import logging
import sys
import types
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any

import numpy as np
import torch

from robustload import _torch
from robustload._faults.classify import is_library

_DEPTH = 10
_MOST_OBJECTS = 20_000
_VISITS = 4
"""An object that is held in several places is entered under this many of its names."""
_LONG = 64
_PARTS = 1024
_WITHOUT_CLASS_STATE = {"torch", "numpy", "robustload", *sys.stdlib_module_names} - {"__main__"}
_LEAVES = (
    *(str, bytes, int, float, type(None), type, types.ModuleType, logging.Logger, enum.Enum),
    *(np.ndarray, np.generic, torch.Tensor),
)


def walk(
    root: Any, name: str, *, items: int = _LONG, skip: Any = None, with_globals: bool = False
) -> Iterator[tuple[str, Any]]:
    """Each object under `root` with its path, such as `dataset.transforms[0].rng`, nearest first.

    Of a dict or a list of data only the first `items` are entered, and a bounded number in all.
    The object `skip` is not entered. `with_globals` adds what the program's own code names.
    """
    queue, visits = deque([(name, root, 0)]), Counter[int]()
    for _ in range(_MOST_OBJECTS):
        if not queue:
            return
        path, node, depth = queue.popleft()
        yield path, node
        if depth < _DEPTH and node is not skip and not issubclass(type(node), _LEAVES):
            visits[id(node)] += 1
            if visits[id(node)] <= _VISITS and len(queue) < _MOST_OBJECTS:
                parts = chain(_parts(node, items), _globals(node) if with_globals else ())
                queue.extend((path + step, part, depth + 1) for step, part in parts)


def signature(root: Any, name: str) -> dict[str, object]:
    """Enough about each object under `root` to tell later that it was changed or replaced."""
    return {path: signature_of(node) for path, node in walk(root, name)}


def signature_of(node: Any) -> object:
    kind = type(node)
    if kind in (str, bytes, int, bool, float):
        return repr(node) if kind is float else node
    if kind is np.ndarray and not node.dtype.hasobject:
        return id(node), node.flat[:: node.size // _LONG + 1].tobytes()
    if kind is torch.Tensor:
        return id(node), _torch.edits(node)
    return id(node), len(node) if kind in (list, dict, set, deque) else None


def first_change(before: dict[str, object], now: dict[str, object]) -> str | None:
    """The path of the outermost difference between two signatures. A private attribute that has
    appeared is most likely a cache, and does not count."""
    for path, value in now.items():
        if before[path] != value if path in before else "._" not in path:
            return path
    return None


def _parts(node: Any, items: int) -> Iterator[tuple[str, Any]]:
    kind = type(node)
    if issubclass(kind, dict):
        pairs = list(islice(dict.items(node), items))
        yield from ((f"[{key!r}]", value) for key, value in pairs if isinstance(key, str | int))
    for base in (list, tuple, deque):
        if issubclass(kind, base):
            first = next(base.__iter__(node), None)
            parts = list(islice(base.__iter__(node), _PARTS if _is_part(first) else items))
            yield from ((f"[{number}]", part) for number, part in enumerate(parts))
    if kind is types.FunctionType:
        cells = zip(node.__code__.co_freevars, node.__closure__ or (), strict=True)
        yield from ((f".{name}", _read(cell, "cell_contents")) for name, cell in cells)
        yield ".__defaults__", node.__defaults__
    elif kind in (types.MethodType, types.BuiltinMethodType):
        yield ".__self__", node.__self__
    elif kind is functools.partial:
        yield from ((".func", node.func), (".args", node.args), (".keywords", node.keywords))
    else:
        found = class_attributes(kind) | own_attributes(node)
        yield from ((f".{name}", value) for name, value in found.items())


def _globals(node: Any) -> Iterator[tuple[str, Any]]:
    """The globals that a function names, or the methods of an object, unless a library has them."""
    methods = (one for base in type(node).__mro__ for one in list(vars(base).values()))
    for function in (node, *methods):
        if type(function) is types.FunctionType and not is_library(function.__code__.co_filename):
            codes = [function.__code__]
            for code in codes:
                codes += (one for one in code.co_consts if isinstance(one, types.CodeType))
                names = function.__globals__.keys() & code.co_names
                yield from ((f".{name}", function.__globals__[name]) for name in sorted(names))


def _is_part(node: Any) -> bool:
    """Whether this is a transform or an inner dataset, rather than one row of the data."""
    kind = type(node)
    plain = issubclass(kind, (*_LEAVES, list, tuple, dict))
    return not plain and (callable(node) or hasattr(kind, "__getitem__"))


def class_attributes(kind: type) -> dict[str, Any]:
    return {
        name: value
        for base in reversed(kind.__mro__)
        if base.__module__.partition(".")[0] not in _WITHOUT_CLASS_STATE
        for name, value in list(vars(base).items())
        if not (name.startswith(("__", "_abc")) or hasattr(type(value), "__get__"))
    }


def namespace(node: Any) -> dict[str, Any] | None:
    """An object's own `__dict__`."""
    found = None if issubclass(type(node), _LEAVES) else _read(node, "__dict__")
    return found if type(found) is dict else None


def own_attributes(node: Any) -> dict[str, Any]:
    """What an object has in its `__dict__` and its slots."""
    kind: type = type(node)
    found = dict(_read(node, "__dict__") or {})
    for name in _slot_names(kind):
        with suppress(Exception):  # an empty slot, such as one that a `Path` fills at its first use
            found[name] = object.__getattribute__(node, name)
    return found


@functools.lru_cache(1024)
def _slot_names(kind: type) -> list[str]:
    return [
        name
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    ]


def _read(node: Any, name: str) -> Any:
    try:
        return object.__getattribute__(node, name)
    except Exception:  # an empty cell, or no `__dict__`
        return None
