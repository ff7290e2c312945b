"""`Classes`: every id that comes out is one that `CrossEntropyLoss` accepts."""

from typing import Any

import torch

from robustload._labels.advice import about_form, about_ids
from robustload._labels.arrays import InvalidLabel, as_array, is_one_hot, plain
from robustload._labels.lookup import Lookup
from robustload._labels.spec import TableSpec
from robustload._labels.summary import Summary
from robustload._labels.table import ClassesArgument, Table

_ROUNDING = 1e-6


class Classes(TableSpec):
    """Class labels, delivered as int64 ids.

    `classes` is a count, the raw values in id order (names, 1-based ids, ids with gaps) or
    `{raw: id}`. With `None`, any whole number from 0 passes. `ignore_index` is delivered
    unchanged. A label with several ids, such as one for each token, keeps its shape.
    """

    __module__ = "robustload"

    def __init__(self, classes: ClassesArgument = None, *, ignore_index: int | None = None) -> None:
        self._table = Table(classes, ignore_index)
        if self._table.colours:
            raise TypeError("Classes takes numbers or names; for colours, use Mask")

    def _convert(self, label: Any) -> Any:
        if isinstance(label, int | str) and (id_ := self._table.id_of(plain(label))) is not None:
            return id_
        if label is None:
            raise InvalidLabel("the label is None")
        array = as_array(label)
        if array.size == 1:
            id_ = self._table.id_of(plain(array.item()))
            if id_ is None:
                id_ = int(Lookup(self._table, _ROUNDING)(array)[0].item())
            return torch.tensor(id_) if isinstance(label, torch.Tensor) else id_
        if array.squeeze().ndim == 1 and self._table.count in (None, array.size):
            flags = array.dtype.kind in "bf" and ((array == 0) | (array == 1)).all()
            if flags or is_one_hot(array.ravel()):
                raise InvalidLabel(f"the label is a row of {array.size} flags, not a class id")
        return torch.from_numpy(Lookup(self._table, _ROUNDING)(array)[0])

    def _advise(self, summary: Summary) -> str:
        if advice := about_form(summary):
            return advice
        if summary.form == "vector" and summary.values.keys() <= {0, 1}:
            return "For several classes to a sample, use labels=Binary()."
        if summary.form == "mask":
            return "For a segmentation mask, use Mask. " + about_ids(self, summary)
        return about_ids(self, summary)
