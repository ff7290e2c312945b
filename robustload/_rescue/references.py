"""Find every place that holds a callable written in C, which has no code to swap.

A search walks the whole heap, so it is repeated only when the callable's references have changed.
"""

import gc
import sys
from collections.abc import Callable, Iterator
from functools import partial
from operator import getitem
from types import CellType, FunctionType, MemberDescriptorType
from typing import Any, cast

from robustload._rescue.patching import Handler, Patch, attribute

_LEVELS = 4
"""Enough for a tuple of arguments, in a partial, in a static method, in a class."""

_FROZEN_AT_START = 10_000
"""Some versions of Python freeze a few hundred objects of their own."""


class StandIn:
    """Takes a callable's place, and is copied as that callable."""

    __slots__ = ("_handler", "_original")

    def __init__(self, original: Callable[..., Any], handler: Handler) -> None:
        self._original, self._handler = original, handler

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._handler(self._original, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return getitem, ((self._original,), 0)


class References:
    """The patches that put a stand-in wherever the program keeps a callable."""

    _freed = 0
    """Each one that goes takes references along, and as many new ones would hide in the count."""

    def __init__(self, original: Callable[..., Any], handler: Handler) -> None:
        self._stand_in = StandIn(original, handler)
        self._patches: list[Patch] = []
        self._seen = 0, 0

    def __del__(self) -> None:
        type(self)._freed += 1

    def patches(self) -> list[Patch]:
        if self._state() != self._seen or not all(p.holds(p.old) for p in self._patches):
            self._patches = []
            self._patches = _search(_Swap(self._stand_in._original, self._stand_in))
            self._seen = self._state()
        return self._patches

    def _state(self) -> tuple[int, int]:
        return sys.getrefcount(self._stand_in._original), self._freed


class _Swap:
    """Not a tuple, or the search would find it."""

    __slots__ = ("new", "old")

    def __init__(self, old: Any, new: Any) -> None:
        self.old, self.new = old, new


def _search(first: _Swap) -> list[Patch]:
    frozen = gc.get_freeze_count() > _FROZEN_AT_START
    if frozen:  # The collector does not show frozen objects.
        gc.unfreeze()
    try:
        patches: list[Patch] = []
        swaps = {id(first.old): first}
        for _ in range(_LEVELS):
            holders = gc.get_referrers(*(swap.old for swap in swaps.values()))
            for holder in holders:
                patches += _places(holder, swaps)
            swaps = {
                id(holder): _Swap(holder, copy)
                for holder in holders
                if (copy := _rebuilt(holder, swaps)) is not None
            }
            holders.clear()
            if not swaps:
                break
        return patches
    finally:
        if frozen:
            gc.freeze()


def _rebuilt(holder: Any, swaps: dict[int, _Swap]) -> object:
    """A copy with the swaps made, of a holder that cannot be changed."""

    def swapped(value: Any) -> Any:
        return swaps[id(value)].new if id(value) in swaps else value

    kind = type(holder)
    if kind is tuple or (issubclass(kind, tuple) and hasattr(kind, "_make")):
        return tuple.__new__(kind, map(swapped, holder))
    if kind is partial:
        return partial(swapped(holder.func), *swapped(holder.args), **holder.keywords)
    if kind is staticmethod:
        return staticmethod(swapped(holder.__func__))
    return None


def _places(holder: Any, swaps: dict[int, _Swap]) -> Iterator[Patch]:
    kind = type(holder)
    if issubclass(kind, dict | list):
        yield from _items(holder, swaps)
    elif kind not in (Patch, StandIn, _Swap, partial, staticmethod):
        for name in _slots(kind):
            if (swap := swaps.get(id(getattr(holder, name, None)))) is not None:
                yield attribute(holder, name, swap.old, swap.new)
        if kind.__dictoffset__ and not issubclass(kind, type):
            yield from _items(vars(holder), swaps)


def _slots(kind: type) -> list[str]:
    if kind is CellType:
        return ["cell_contents"]
    if kind is FunctionType:
        return ["__defaults__"]
    return [
        name
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, MemberDescriptorType)
    ]


def _items(holder: Any, swaps: dict[int, _Swap]) -> Iterator[Patch]:
    """A subclass may refuse changes, so only the methods of dict and list are used."""
    base: Any = dict if isinstance(holder, dict) else list
    entries = list(dict.items(holder) if base is dict else enumerate(list.copy(holder)))
    owner = _owner(holder)
    for key, value in cast(list[tuple[Any, Any]], entries):
        if (swap := swaps.get(id(value))) is not None:
            put = partial(base.__setitem__, holder, key)
            if owner is not None:  # Python caches a class's attributes, and must be told.
                put = partial(type.__setattr__, owner, key)
            yield Patch(partial(base.__getitem__, holder, key), put, swap.old, swap.new)


def _owner(holder: object) -> type | None:
    """The class whose namespace this is."""
    if type(holder) is not dict or "__module__" not in holder:
        return None
    return next((kind for kind in gc.get_referrers(holder) if issubclass(type(kind), type)), None)
