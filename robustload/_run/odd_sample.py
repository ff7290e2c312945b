"""How one sample differs from its peers, in a way that could end a training step."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from robustload import _tree

FEWEST_PEERS = 4
_USUAL = 0.9
"""What this share of the peers have in common is usual."""
_RECURS = 3
"""An extreme label that so many peers have is the end of the labels' range."""


class _Numbers(NamedTuple):
    shape: tuple[int, ...]
    whole: bool
    low: float
    high: float
    """Both are NaN where there are no values, and infinite where some value is not finite."""


Traits = dict[str, _Numbers]
"""Of each field of a sample that holds numbers."""


def traits_of(sample: Any) -> Traits:
    return {
        _tree.name(field): _numbers(leaf)
        for field, leaf in _tree.leaves(sample, Mapping)
        if isinstance(leaf, torch.Tensor | int | float)
        or (isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind in "biuf")
    }


def _numbers(leaf: Any) -> _Numbers:
    if isinstance(leaf, torch.Tensor):
        leaf = (leaf.float() if leaf.is_floating_point() else leaf).numpy(force=True)
    array = np.asarray(leaf)
    ends = (float(array.min()), float(array.max())) if array.size else (math.nan, math.nan)
    if array.size and not all(map(math.isfinite, ends)):
        ends = -math.inf, math.inf
    return _Numbers(array.shape, array.dtype.kind != "f", *ends)


def difference(sample: Traits, peers: Sequence[Traits]) -> str | None:
    for name, own in sample.items():
        others = [peer[name] for peer in peers if name in peer]
        if len(others) >= FEWEST_PEERS and (words := _shape(own, others) or _values(own, others)):
            return f"{name} {words}"
    return None


def _usual(values: Sequence[Any]) -> Any:
    value, count = Counter(values).most_common(1)[0]
    return value if count >= _USUAL * len(values) else None


def _shape(own: _Numbers, others: Sequence[_Numbers]) -> str | None:
    """Sizes that vary from sample to sample, such as the number of boxes, say nothing."""
    if (rank := _usual([len(one.shape) for one in others])) is None:
        return None
    shapes = [one.shape for one in others if len(one.shape) == rank]
    usual = [_usual(sizes) for sizes in zip(*shapes, strict=True)]
    fits = len(own.shape) == rank and all(
        size in (None, has) for size, has in zip(usual, own.shape, strict=True)
    )
    if not fits:
        shown = str(tuple(usual)).replace("None", "any")
        return f"has shape {own.shape}, where the others have {shown}"
    if 0 in own.shape and _usual([0 in shape for shape in shapes]) is False:
        return f"is empty, with shape {own.shape}"
    return None


def _values(own: _Numbers, others: Sequence[_Numbers]) -> str | None:
    finite = [one for one in others if math.isfinite(one.high)]
    if len(finite) < FEWEST_PEERS:
        return None
    if math.isinf(own.high):
        return "holds NaN or infinity" if len(finite) >= _USUAL * len(others) else None
    lows, highs = [one.low for one in finite], [one.high for one in finite]
    low, high = min(lows), max(highs)
    margin = max(high - low, 1) * (1 if own.whole else 10)
    below = own.whole and (own.low < 0 <= low or lows.count(low) >= _RECURS)
    above = own.whole and highs.count(high) >= _RECURS
    if own.low < low - (0 if below else margin):
        value = own.low
    elif own.high > high + (0 if above else margin):
        value = own.high
    else:
        return None
    has = "holds" if own.shape else "is"
    return f"{has} {value:g}, where {len(finite)} other samples range from {low:g} to {high:g}"
