"""Put a stand-in wherever the program keeps one of OpenCV's readers.

Those are written in C, so unlike a Python function they cannot be changed in place, and
`from cv2 import imread` or `ImageFolder(loader=cv2.imread)` would go round the patch. This is the
only search of the heap in the library. It is made once, and only if there is an alias.
"""

import gc
import sys
from collections.abc import Mapping
from functools import partial
from types import CellType, FunctionType, MemberDescriptorType
from typing import Any

_NESTED_TUPLES = 2
_FROZEN_AT_START = 10_000
"""Some versions of Python freeze a few hundred objects of their own."""
_UNUSED = "haveImageWriter"
"""One of OpenCV's functions that programs have no reason to keep."""
_MOST_OWN_REFERENCES = 4
"""From the package, the extension, Python's copy of the extension, and the counting itself."""


def exist(names: Mapping[str, Any], name: str) -> bool:
    """Whether a function of the module `cv2` has more references than OpenCV's own."""
    usual = min(sys.getrefcount(names[_UNUSED]), _MOST_OWN_REFERENCES) if _UNUSED in names else 0
    return sys.getrefcount(names[name]) > usual


def replace(old: object, new: object) -> None:
    """In each variable, attribute, item, closure, `partial` and default argument."""
    frozen = gc.get_freeze_count() > _FROZEN_AT_START
    if frozen:  # The collector does not show frozen objects.
        gc.unfreeze()
    try:
        _replace(old, new, _NESTED_TUPLES)
    finally:
        if frozen:
            gc.freeze()


def _replace(old: object, new: object, levels: int) -> None:
    """A comprehension that used `old` would put it in a cell, which the search would change."""
    identity = id(old)
    for holder in gc.get_referrers(old):
        kind = type(holder)
        if kind is tuple or (issubclass(kind, tuple) and hasattr(kind, "_make")):
            if levels and holder is not getattr(new, "args", None):  # The stand-in's own stays.
                copy = tuple.__new__(kind, [new if id(one) == identity else one for one in holder])
                _replace(holder, copy, levels - 1)
        elif kind is partial:
            function = new if holder.func is old else holder.func
            args = new if holder.args is old else holder.args
            holder.__setstate__((function, args, holder.keywords, vars(holder)))
        elif kind is staticmethod:
            holder.__init__(new)
        elif issubclass(kind, dict | list):
            _replace_items(holder, identity, new)
        else:
            for name in _slots(kind):
                if getattr(holder, name, None) is old:
                    object.__setattr__(holder, name, new)  # A frozen dataclass would refuse.
            if kind.__dictoffset__ and not issubclass(kind, type):
                _replace_items(vars(holder), identity, new)


def _slots(kind: type) -> list[str]:
    if kind in (CellType, FunctionType):
        return ["cell_contents", "__defaults__"]
    members = (vars(base) for base in kind.__mro__ if "__slots__" in vars(base))
    return [n for names in members for n in names if isinstance(names[n], MemberDescriptorType)]


def _replace_items(holder: Any, identity: int, new: object) -> None:
    """A subclass may refuse changes, so only the methods of dict and list are used."""
    base: Any = dict if isinstance(holder, dict) else list
    items: Any = dict.copy(holder).items() if base is dict else enumerate(list.copy(holder))
    owner = None
    if type(holder) is dict and "__module__" in holder:
        owner = next((one for one in gc.get_referrers(holder) if issubclass(type(one), type)), None)
    for key in [key for key, value in items if id(value) == identity]:
        if owner is None:
            base.__setitem__(holder, key, new)
        else:  # Python caches a class's attributes, and must be told.
            type.__setattr__(owner, key, new)
