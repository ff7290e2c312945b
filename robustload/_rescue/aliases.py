"""Find the aliases of OpenCV's readers by searching the heap, and put the stand-ins there.

This is the only search of the heap in the library, and it is made only for a sample that has
failed. It takes tens of milliseconds, so reference counts decide whether it is needed: not at all
if only OpenCV holds its readers, and again only after a count has changed.
"""

import gc
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import BuiltinFunctionType, CellType, FunctionType, MemberDescriptorType
from typing import Any, NamedTuple, cast

from robustload._rescue.patching import Patch, StandIn

_LEVELS = 4
"""Enough for a tuple of arguments, in a partial, in a static method, in a class."""

_FROZEN_AT_START = 10_000
"""Some versions of Python freeze a few hundred objects of their own."""

_OPENCVS_REFERENCES = 3
"""To each of its functions: from the package, the extension, and Python's copy of the extension."""

_UNUSED = "haveImageWriter"
"""One of its functions that programs have no reason to keep."""

_OUR_REFERENCES = 3
"""To a patched function: one from the `Patch`, and two from the `StandIn`."""


class _Swap:
    """Not a tuple, or the search would find it."""

    __slots__ = ("new", "old")

    def __init__(self, old: Any, new: Any) -> None:
        self.old, self.new = old, new


class _Place:
    """An item, attribute or cell in which the program keeps a reader, or a container of one."""

    __slots__ = ("get", "put", "swap")

    def __init__(self, get: Callable[[], Any], put: Callable[[Any], Any], swap: _Swap) -> None:
        self.get, self.put, self.swap = get, put, swap

    def holds(self, value: object) -> bool:
        try:
            return self.get() is value
        except (LookupError, AttributeError, ValueError):  # The place itself is gone.
            return False


class _Found(NamedTuple):
    places: list[_Place]
    counts: list[tuple[int, int]]
    """For each reader, the id of its stand-in and its reference count, just after the search."""


_found: _Found | None = None
_replaced: list[_Place] = []


def replace(patches: Sequence[Patch]) -> None:
    """Put the stand-in of each of these applied patches wherever its function is kept."""
    global _found
    patches = [patch for patch in patches if isinstance(patch.new, StandIn)]
    found = _found
    if found is None or not _is_current(found, patches):
        found = _found = None  # The places hold references too.
        places = _search([patch for patch in patches if _may_have_aliases(patch)])
        found = _found = _Found(places, _counts(patches))
        if places and _forget not in gc.callbacks:
            gc.callbacks.append(_forget)
    _replaced.extend(found.places)
    for place in found.places:
        place.put(place.swap.new)


def restore() -> None:
    """Undo `replace`, except where the program has put something else since."""
    while _replaced:
        if (place := _replaced.pop()).holds(place.swap.new):
            place.put(place.swap.old)


def _forget(phase: str, collection: dict[str, int]) -> None:
    """Before a full collection, let go of the places, which may keep a whole dataset alive."""
    global _found
    if phase == "start" and collection["generation"] == 2:
        _found = None


def _counts(patches: Sequence[Patch]) -> list[tuple[int, int]]:
    return [(id(patch.new), sys.getrefcount(patch.old)) for patch in patches]


def _is_current(found: _Found, patches: Sequence[Patch]) -> bool:
    same = found.counts == _counts(patches)
    return same and all(place.holds(place.swap.old) for place in found.places)


def _may_have_aliases(patch: Patch) -> bool:
    """Compare the reader's references with those of a function that only OpenCV holds."""
    if not isinstance(patch.old, BuiltinFunctionType) or not patch.get(_UNUSED):
        return True
    # `getrefcount` counts its own argument. The patch has taken the package's reference away.
    usual = min(sys.getrefcount(patch.get(_UNUSED)) - 1, _OPENCVS_REFERENCES)
    return sys.getrefcount(patch.old) - 1 != usual - 1 + _OUR_REFERENCES


def _search(patches: Sequence[Patch]) -> list[_Place]:
    if not patches:
        return []
    frozen = gc.get_freeze_count() > _FROZEN_AT_START
    if frozen:  # The collector does not show frozen objects.
        gc.unfreeze()
    try:
        places: list[_Place] = []
        swaps = {id(patch.old): _Swap(patch.old, patch.new) for patch in patches}
        for _ in range(_LEVELS):
            holders = gc.get_referrers(*(swap.old for swap in swaps.values()))
            for holder in holders:
                places += _places(holder, swaps)
            swaps = {
                id(holder): _Swap(holder, copy)
                for holder in holders
                if (copy := _rebuilt(holder, swaps)) is not None
            }
            holders.clear()
            if not swaps:
                break
        return places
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


def _places(holder: Any, swaps: dict[int, _Swap]) -> Iterator[_Place]:
    kind = type(holder)
    if issubclass(kind, dict | list):
        yield from _items(holder, swaps)
    elif kind not in (Patch, StandIn, _Place, _Swap, partial, staticmethod):
        for name in _slots(kind):
            if (swap := swaps.get(id(getattr(holder, name, None)))) is not None:
                # This goes round the `__setattr__` of a frozen dataclass.
                put = partial(object.__setattr__, holder, name)
                yield _Place(partial(getattr, holder, name), put, swap)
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


def _items(holder: Any, swaps: dict[int, _Swap]) -> Iterator[_Place]:
    """A subclass may refuse changes, so only the methods of dict and list are used."""
    base: Any = dict if isinstance(holder, dict) else list
    entries = list(dict.items(holder) if base is dict else enumerate(list.copy(holder)))
    owner = _owner(holder)
    for key, value in cast(list[tuple[Any, Any]], entries):
        if (swap := swaps.get(id(value))) is not None:
            put = partial(base.__setitem__, holder, key)
            if owner is not None:  # Python caches a class's attributes, and must be told.
                put = partial(type.__setattr__, owner, key)
            yield _Place(partial(base.__getitem__, holder, key), put, swap)


def _owner(holder: object) -> type | None:
    """The class whose namespace this is."""
    if type(holder) is not dict or "__module__" not in holder:
        return None
    return next((kind for kind in gc.get_referrers(holder) if issubclass(type(kind), type)), None)
