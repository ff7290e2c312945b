"""Whether a loader's samples come in an order that the program may count on."""

import re
from collections.abc import Sequence, Sized
from typing import Any, Literal

from torch.utils import data

from robustload._sampling.samplers import RANDOM
from robustload._user import generators

_DRAWS = re.compile("rand|shuffle|permut|choice|multinomial|generator|rng", re.I)
_WRAPPERS = 8


def order_of(loader: Any) -> Literal["shuffled", "looks shuffled", "fixed", "unknown"]:
    """A sampler of the user's counts as fixed unless there is a sign that it draws. Of one without
    a length, nothing can be told."""
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    for _ in range(_WRAPPERS):
        flag = getattr(sampler, "shuffle", None)
        flag = bool(flag) if isinstance(flag, int) else None
        if isinstance(sampler, RANDOM) or flag:
            return "shuffled"
        if flag is None and _draws(type(sampler)):
            return "looks shuffled"
        if (inner := _inner(sampler)) is None:
            break
        sampler = inner
    if flag is False or isinstance(sampler, Sequence | data.SequentialSampler):
        return "fixed"
    if hasattr(sampler, "set_epoch") or generators.held(sampler, skip=loader.dataset):
        return "looks shuffled"
    return "fixed" if isinstance(sampler, Sized) else "unknown"


def _draws(kind: type) -> bool:
    """By the names in its `__iter__`, and in the methods that this calls."""
    names = ["__iter__"]
    for name in names:
        code = getattr(getattr(kind, name, None), "__code__", None)
        names += [one for one in (code.co_names if code else ()) if one not in names]
    return any(map(_DRAWS.search, names))


def _inner(sampler: Any) -> Any:
    """The sampler that this one wraps. Lightning's wrapper keeps it in a stand-in for a dataset."""
    own = getattr(sampler, "__dict__", {})
    held = [own.get(name) for name in ("sampler", "batch_sampler", "_sampler", "_batch_sampler")]
    held.append(getattr(own.get("dataset"), "__dict__", {}).get("_sampler"))
    return next((one for one in held if hasattr(one, "__iter__")), None)
