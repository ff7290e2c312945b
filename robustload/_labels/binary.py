"""`Binary`: every value that comes out is a float32 from 0 to 1."""

from typing import Any, Self

import numpy as np
import torch

from robustload._faults import trace
from robustload._labels.arrays import InvalidLabel, as_numbers, listing, plain
from robustload._labels.spec import Spec
from robustload._labels.summary import Summary
from robustload._labels.table import parse_whole


class Binary(Spec):
    """Targets for binary cross-entropy, single or multi-label: float32 in 0 to 1, shape kept.

    `missing` replaces NaN, `None` and blank text, but not -1. That counts as a repair.
    """

    __module__ = "robustload"

    def __init__(self, *, missing: float | None = None) -> None:
        if missing is not None and not 0 <= missing <= 1:
            raise ValueError(f"missing must be from 0 to 1, like any target, not {missing!r}")
        self._missing: float | None = plain(missing)

    def _arguments(self) -> dict[str, Any]:
        return {} if self._missing is None else {"missing": self._missing}

    def _for_output(self) -> Self:
        return self._replace(missing=None)

    def _convert(self, label: Any) -> torch.Tensor:
        values = as_numbers(label)
        if values.size and not (values.min() >= 0 and values.max() <= 1):
            if outside := plain(np.unique(values[(values < 0) | (values > 1)])):
                raise InvalidLabel(f"the label holds {listing(outside)}, outside 0 to 1", outside)
            if self._missing is None:
                raise InvalidLabel("the label holds NaN")
            blank = np.isnan(values)
            values = np.where(blank, self._missing, values.astype(np.float32))
            trace.repaired(f"{blank.sum()} missing target(s) became {self._missing}")
        return torch.from_numpy(values.astype(np.float32, order="C"))

    def _advise(self, summary: Summary) -> str:
        values = set(map(parse_whole, summary.values))
        advice = []
        if summary.missing and self._missing is None:
            advice.append("To count a blank (NaN) as negative, use labels=Binary(missing=0).")
        if -1 in values and values <= {-1, 0, 1}:
            advice.append(
                "-1 may mean negative, uncertain or unlabelled: turn it into 0, 1 or NaN in the "
                "dataset."
            )
        elif summary.high == 255 and summary.low >= 0:
            advice.append(
                "The labels look like 0 and 255 in place of 0 and 1. Divide them by 255 in the "
                "dataset, or use labels=Mask([0, 255]) for int64 ids."
            )
        elif any(isinstance(value, str) for value in values) or summary.high > 1:
            spec = "Mask" if summary.form == "mask" else "Classes"
            advice.append(f"For class ids or names use {spec}; for regression, labels=Values().")
        return " ".join(advice)
