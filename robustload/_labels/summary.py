"""What a set of labels holds, in a form of bounded size that can be pickled and merged."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Literal, Self

import numpy as np
from PIL import Image

from robustload._labels.arrays import Array, InvalidLabel, as_array, as_planes, is_one_hot, plain
from robustload._labels.fields import named
from robustload._labels.lookup import distinct, runs

Form = Literal["scalar", "vector", "mask", "array", "boxes", "unreadable"]

FEW_CLASSES = 35
"""Palettes and benchmarks number their classes below this; grey levels lie further apart."""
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
    styles: dict[str, str] = field(default_factory=dict)
    """The ways in which masks are stored, each with a file if one is known. A mask is "palette" or
    "plain", and one of "colours", "ids" (small numbers), "white" (on black), "blank" or "other"."""
    palette: dict[str, str] = field(default_factory=dict)
    """Each palette entry that is in use, as "index red green blue", with a file."""

    @classmethod
    def of(
        cls, label: Any, file: str = "", palette: Array | None = None, lossy: bool = False
    ) -> Self:
        """The summary of one label. The other arguments describe the file that it came from."""
        if isinstance(label, cls):
            return label
        if isinstance(label, Image.Image) and label.mode == "P":
            palette = np.reshape(label.getpalette() or [], (-1, 3))
        summary = cls(lossy=lossy)
        try:
            summary.forms[summary._read(label)] = 1
        except InvalidLabel:
            summary.forms["unreadable"] = 1
        if summary.forms["mask"] and summary.high > 0:
            storage = "plain" if palette is None else "palette"
            summary.styles = dict.fromkeys((summary._style(), storage), file)
        if palette is not None:
            used = [index for index in summary.values if index in range(len(palette))]
            summary.palette = {" ".join(map(str, [i, *palette[i, :3]])): file for i in used}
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
        for ours, theirs in ((self.styles, other.styles), (self.palette, other.palette)):
            ours.update({key: min(file, ours.get(key, file)) for key, file in theirs.items()})
        return self

    @property
    def count(self) -> int:
        """How many labels there are."""
        return self.forms.total()

    @property
    def form(self) -> Form:
        """The commonest form of the labels that could be read."""
        return next((f for f, _ in self.forms.most_common() if f != "unreadable"), "unreadable")

    def _style(self) -> str:
        values = self.values.keys()
        if any(isinstance(value, tuple) for value in values):
            return "colours"
        if values in ({0, 255}, {0, 65535}) or (self.lossy and 250 <= self.high <= 255):
            return "white"
        if values == {255}:
            return "blank"
        return "ids" if all(value in range(FEW_CLASSES) for value in values) else "other"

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
