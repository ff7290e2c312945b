"""Find torchvision's `Compose` in a dataset, without importing torchvision or running user code."""

import gc
import os
import sys
from collections import deque
from collections.abc import Iterable
from functools import partial
from itertools import islice
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

V1, V2 = "torchvision.transforms.transforms", "torchvision.transforms.v2._container"
"""The modules that define the two classes."""
_OBJECTS, _ITEMS = 500, 16
"""The most objects to look at, and the most items of one container."""


def has_compose(dataset: object) -> bool:
    """A `Compose` that this misses is fused too, but its workers load the kernel themselves."""
    classes = tuple(sys.modules[name].Compose for name in (V1, V2) if name in sys.modules)
    waiting, seen = deque[Any]([dataset] if classes else []), set[int]()
    while waiting and len(seen) < _OBJECTS:
        kind = type(value := waiting.popleft())
        names_it = kind is FunctionType and "Compose" in value.__code__.co_names
        if names_it or issubclass(kind, classes):
            return True
        if id(value) not in seen and kind not in (str, int, float, bytes, ModuleType):
            seen.add(id(value))
            waiting.extend(_parts(value))
    return False


def _parts(value: Any) -> Iterable[Any]:
    kind = type(value)
    if kind in (list, tuple, dict):
        return islice(value.values() if kind is dict else value, _ITEMS)
    if kind in (MethodType, partial, CellType):
        return gc.get_referents(value)
    if kind is FunctionType:
        return [*map(value.__globals__.get, value.__code__.co_names), value.__closure__]
    try:
        attributes = object.__getattribute__(value, "__dict__").values()
    except AttributeError:
        return ()
    methods = (getattr(kind, name, None) for name in ("__getitem__", "__iter__", "__call__"))
    return [*islice(attributes, _OBJECTS), *methods]


def is_own(function: object, package: str) -> bool:
    """Whether a function is written in a package, and so is no replacement by the program."""
    folder = os.path.dirname(sys.modules[package].__file__ or "") + os.sep
    return type(function) is FunctionType and function.__code__.co_filename.startswith(folder)
