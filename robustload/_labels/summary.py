"""What a set of labels holds, in a form of bounded size that can be pickled and merged."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Literal, Self

import numpy as np

from robustload._labels.arrays import Array, InvalidLabel, as_array, as_planes, is_one_hot, plain
from robustload._labels.fields import named
from robustload._labels.lookup import distinct, runs

Form = Literal["scalar", "vector", "mask", "array", "boxes", "unreadable"]

_MOST_PER_LABEL = 4096
_MOST_VALUES = 250_000


@dataclass
class Summary:
    """`Summary()` describes no labels. `Summary.of` never raises."""

    forms: Counter[Form] = field(default_factory=Counter)
    """How many labels have each form."""
    values: Counter[Any] = field(default_factory=Counter)
    """How often each finite raw value occurs: in masks, its pixels. A colour is a tuple."""
    solid: Counter[Any] = field(default_factory=Counter)
    """The pixels of each value that equal their neighbours to the right and below."""
    missing: int = 0
    """How many labels hold NaN, infinity or a blank."""
    one_hot: int = 0
    """How many labels are one-hot."""
    kinds: set[str] = field(default_factory=set)
    """numpy's letters for the kinds of dtype."""
    low: float = math.inf
    high: float = -math.inf
    complete: bool = True
    """Whether `values` has every value that occurs."""
    lossy: bool = False
    """Whether the labels come from files whose compression shifts values, as JPEG's does."""

    @classmethod
    def of(cls, label: Any) -> Self:
        """The summary of one label."""
        summary = cls()
        try:
            summary.forms[summary._read(label)] = 1
        except InvalidLabel:
            summary.forms["unreadable"] = 1
        return summary

    def merge(self, other: "Summary") -> Self:
        """Add the other's labels to this summary, and return it."""
        self.forms.update(other.forms)
        if len(self.values) < _MOST_VALUES:
            self.values.update(other.values)
            self.solid.update(other.solid)
        else:
            self.complete &= other.values.keys() <= self.values.keys()
        self.missing += other.missing
        self.one_hot += other.one_hot
        self.kinds |= other.kinds
        self.low, self.high = min(self.low, other.low), max(self.high, other.high)
        self.complete &= other.complete
        self.lossy |= other.lossy
        return self

    @property
    def count(self) -> int:
        """How many labels there are."""
        return self.forms.total()

    @property
    def form(self) -> Form:
        """The commonest form of the labels that could be read."""
        return next((f for f, _ in self.forms.most_common() if f != "unreadable"), "unreadable")

    def _read(self, label: Any) -> Form:
        if (fields := named(label)) is not None and "boxes" in fields:
            self._count(as_array(fields.get("labels", ())).reshape(1, -1))
            return "boxes"
        array = as_array(label)
        if array.size == 1 or array.squeeze().ndim < 2:
            self._count(array.reshape(1, -1))
            self.one_hot = int(is_one_hot(array.ravel()))
            return "scalar" if array.size == 1 else "vector"
        planes = as_planes(label) if array.squeeze().ndim <= 3 else array
        self.one_hot = int(planes.ndim == 3 and is_one_hot(planes))
        if planes.ndim > 2 and (planes.shape[:-2] != (3,) or self.one_hot):
            self._count(planes.reshape(1, -1))
            return "array"
        planes = planes.reshape(-1, *planes.shape[-2:])
        corner = planes[:, :-1, :-1]
        solid = np.zeros(planes.shape[1:], bool)
        solid[:-1, :-1] = ((corner == planes[:, 1:, :-1]) & (corner == planes[:, :-1, 1:])).all(0)
        self._count(planes.reshape(len(planes), -1), solid.ravel())
        return "mask"

    def _count(self, rows: Array, solid: Array | None = None) -> None:
        if rows.dtype.kind in "fU":
            present = np.isfinite(rows) if rows.dtype.kind == "f" else np.char.strip(rows) != ""
            if not (there := present.all(axis=0)).all():
                self.missing = 1
                rows, solid = rows[:, there], None if solid is None else solid[there]
        if not rows.size:
            return
        self.kinds.add(rows.dtype.kind)
        if rows.dtype.kind != "U":
            self.low, self.high = rows.min().item(), rows.max().item()
        if rows.size == 1:
            self.values[plain(rows[0, 0])] = 1
            return
        heads, lengths = runs(rows)
        raws, which = distinct(heads)
        totals = np.bincount(which, lengths)
        kept = np.argsort(-totals, kind="stable")[:_MOST_PER_LABEL]
        self.complete = len(kept) == len(raws)
        self.values.update({raws[n]: int(totals[n]) for n in kept})
        if solid is not None:
            per_run = np.add.reduceat(solid, np.cumsum(lengths) - lengths, dtype=np.int64)
            flat = np.bincount(which, per_run)
            self.solid.update({raws[n]: int(flat[n]) for n in kept if flat[n]})
