"""Copies of samples, which the user's code can edit without touching the originals."""

import copy
from typing import Any, TypeVar

import torch
from torch.overrides import TorchFunctionMode

_Sample = TypeVar("_Sample")


class _Cloning(TorchFunctionMode):
    """A deep copy of a tensor copies its whole storage, which for a row may be the dataset."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not torch.Tensor.__deepcopy__:
            return function(*args, **(kwargs or {}))
        clone = args[0].clone()
        vars(clone).update(copy.deepcopy(vars(args[0])))
        return clone


def copied(sample: _Sample) -> _Sample:
    """A deep copy. A sample that holds a lock or an open file, say, is copied shallowly."""
    try:
        with _Cloning():
            return copy.deepcopy(sample)
    except Exception:
        return copy.copy(sample) if isinstance(sample, dict | list) else sample
