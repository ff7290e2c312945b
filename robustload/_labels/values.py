"""`Values`: every number that comes out is finite, in the dtype that was asked for."""

from typing import Any

import numpy as np
import torch

from robustload._labels.arrays import InvalidLabel, as_numbers, listing
from robustload._labels.spec import Spec
from robustload._labels.summary import Summary

_FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


class Values(Spec):
    """Regression targets: finite numbers of one dtype, shape kept."""

    __module__ = "robustload"

    def __init__(self, dtype: torch.dtype = torch.float32) -> None:
        if dtype not in _FLOATS + _INTEGERS:
            raise TypeError(f"dtype must be a float or integer dtype of torch, not {dtype!r}")
        self._dtype = dtype

    def _arguments(self) -> dict[str, Any]:
        return {} if self._dtype is torch.float32 else {"dtype": self._dtype}

    def _convert(self, label: Any) -> torch.Tensor:
        values = as_numbers(label)
        if not values.size:
            return torch.empty(values.shape, dtype=self._dtype)
        low, high = values.min().item(), values.max().item()
        if not (np.isfinite(low) and np.isfinite(high)):
            raise InvalidLabel("the label holds NaN or infinity")
        whole = self._dtype in _INTEGERS
        limits = torch.iinfo(self._dtype) if whole else torch.finfo(self._dtype)
        if low < limits.min or high > limits.max:
            raise InvalidLabel(f"{self._dtype} cannot hold {low if low < limits.min else high}")
        if whole and values.dtype.kind == "f" and (fractions := values[values % 1 != 0]).size:
            raise InvalidLabel(f"{self._dtype} cannot hold {listing(fractions)}")
        wide = np.int64 if whole else np.float32 if self._dtype is torch.float32 else np.float64
        return torch.from_numpy(values.astype(wide, order="C")).to(self._dtype)

    def _advise(self, summary: Summary) -> str:
        if summary.missing:
            return "It would make the loss NaN. Leave such samples out, or fill the value in."
        if "U" in summary.kinds:
            return "For class names, use Classes."
        if summary.values and self._dtype is not torch.float64:
            return "Use labels=Values(dtype=torch.float64), or scale the targets."
        return ""
