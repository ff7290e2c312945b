"""Whether a loader's samples come in an order that the program may count on."""

import re
from collections.abc import Sequence, Sized
from typing import Any

from torch.utils import data

from robustload._user import generators

_RANDOM = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)
_DRAWS = re.compile("rand|shuffle|permut|choice|multinomial|generator|rng", re.I)
_WRAPPERS = 8


def is_shuffled(loader: Any) -> bool | None:
    """`None` for a sampler without a length, of which nothing can be told. A sampler of the user's
    counts as fixed unless there is a sign that it draws."""
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    for _ in range(_WRAPPERS):
        flag = getattr(sampler, "shuffle", None)
        if isinstance(sampler, _RANDOM) or flag is True or (flag is not False and _draws(sampler)):
            return True
        if (inner := _inner(sampler)) is None:
            break
        sampler = inner
    if flag is False or isinstance(sampler, Sequence | data.SequentialSampler):
        return False
    if hasattr(sampler, "set_epoch") or generators.held(sampler, skip=loader.dataset):
        return True
    return False if isinstance(sampler, Sized) else None


def _draws(sampler: Any) -> bool:
    code = getattr(getattr(type(sampler), "__iter__", None), "__code__", None)
    return code is not None and any(map(_DRAWS.search, code.co_names))


def _inner(sampler: Any) -> Any:
    """The sampler that this one wraps. Lightning's wrapper keeps it in a stand-in for a dataset."""
    own = getattr(sampler, "__dict__", {})
    held = [own.get(name) for name in ("sampler", "batch_sampler", "_sampler", "_batch_sampler")]
    held.append(getattr(own.get("dataset"), "__dict__", {}).get("_sampler"))
    return next((one for one in held if hasattr(one, "__iter__")), None)
