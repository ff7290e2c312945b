"""What a dataset's samples are: an input with real labels, an input and its name, or neither."""

import os
import re
from collections.abc import Collection, Iterable, Mapping, Set
from typing import Any, NamedTuple

import numpy as np
import torch

from robustload import _tree
from robustload._faults.rules import Form
from robustload._user import fingerprint
from robustload._user.boundary import call_user_code

_ENOUGH = 24
_LEAST_SIDE = 16
_LABEL_KEY = re.compile(
    r"label|target|class|categor|seg|box|annot|truth|keypoint|landmark|answer|instance"
    r"|(^|_)(y|gt|hr|cls|tgt)s?($|_)",
    re.I,
)
_LABEL_OR_INPUT_KEY = re.compile(r"mask|depth|score|caption|transcript|(^|_)te?xts?($|_)", re.I)
"""Such a field is the label only in a sample that has no plainer one."""
_AID_KEY = re.compile(
    r"size|shape|(^|_)len|attention|padding|pixel_mask|segment_id|token_type|position_id", re.I
)
_NAME_KEY = re.compile(r"(^|_)(id|idx|index|key|uid)s?_*$", re.I)
_NAME_TEXT = re.compile(r"\S+|.*[/\\].*\S|.*\.\w{2,5}")


class Trait(NamedTuple):
    """One field of one sample."""

    digest: int
    like_name: bool
    like_dummy: bool
    like_aid: bool
    """It only describes the input, as its length, its size or its padding does."""
    scalar: bool


Traits = dict[_tree.Field, Trait]
_Columns = dict[_tree.Field, list[Trait]]


def traits_of(sample: Any, own: Collection[Any]) -> Traits:
    """`own` has the sample's index, and its index under any `Subset`."""
    if type(sample).__module__.startswith("torch_geometric."):
        sample = sample.to_dict()
    found, leaves = {}, dict(_tree.leaves(sample, Mapping))
    first = next(iter(leaves.values()), None)
    for field, leaf in leaves.items():
        value = leaf.item() if getattr(leaf, "shape", None) in ((), (1,)) else leaf
        if isinstance(value, str | os.PathLike):
            name = _NAME_TEXT.fullmatch(os.fsdecode(value)) is not None
        else:
            name = type(value) is int and (value in own or _has_key(field[-1:], _NAME_KEY))
        dummy = value is None or (isinstance(value, int | float) and value in (0, -1))
        pair = [one for other, one in leaves.items() if field[1:] and other[:-1] == field[:-1]]
        size = len(pair) == 2 and all(type(one) is int and one >= _LEAST_SIDE for one in pair)
        aid = size or (leaf is not first and bool(call_user_code(_describes, value, first)[0]))
        scalar = isinstance(value, int | float)
        found[field] = Trait(fingerprint.digest(leaf), name, dummy, aid, scalar)
    return found


def _describes(value: Any, first: Any) -> bool:
    """Whether this is the input's length, a mask of its padding, or the input flipped."""
    if not isinstance(first, np.ndarray | torch.Tensor):
        return False
    given = np.asarray(first)
    if type(value) is int:
        return value > 0 and bool(given[..., value - 1].any()) and not given[..., value:].any()
    if (other := np.asarray(value)).shape != given.shape:
        return False
    if given.ndim == 1 and other.any() and np.isin(other, (0, 1)).all():
        return bool(np.count_nonzero(np.diff(other)) < 2)
    same = np.array_equal
    return not same(other, given) and same(np.sort(other, None), np.sort(given, None))


def form_of(
    samples: Iterable[Traits], trained_on: Set[str], *, all_over: bool = False
) -> Form | None:
    """Takes only as many samples as it needs. With `all_over` they are from all over the dataset,
    so that a label which never varies is a dummy, whatever its value. `trained_on` has the keys of
    the process's training batches."""
    columns: _Columns = {}
    count = 0
    for count, traits in enumerate(samples, 1):
        for field, trait in traits.items():
            columns.setdefault(field, []).append(trait)
        labels = _labels(columns, trained_on) if count >= _ENOUGH else None
        if labels is not None and (not labels or any(map(_varies, labels))):
            break
    if not count:
        return None
    sure, labels = all_over and count > 1, _labels(columns, trained_on)
    if any(_varies(column) or not (sure or column[0].like_dummy) for column in labels):
        return "labelled"
    return "named" if any(map(_is_name, columns.values())) else "other"


def _labels(columns: _Columns, trained_on: Set[str]) -> list[list[Trait]]:
    """The fields that may be labels. In a tuple they are all but the input. In a dict their keys
    say so, or else the sample has all that training had."""
    rest = {
        field: column
        for field, column in columns.items()
        if not (_is_name(column) or _has_key(field, _AID_KEY) or all(t.like_aid for t in column))
    }
    first = next(iter(columns), ())
    # A path or a string of symbols is the input, where the other fields are only numbers.
    named_input = first not in rest and all(column[0].scalar for column in rest.values())
    beside = [field for field in rest if named_input or field[:1] != next(iter(rest))[:1]]
    plain = [field for field in rest if _has_key(field, _LABEL_KEY)]
    plain += (field for field in beside if str not in map(type, field))
    doubtful = [field for field in rest if beside and _has_key(field, _LABEL_OR_INPUT_KEY)]
    as_in_training = trained_on and trained_on <= {key for field in columns for key in field}
    return [rest[field] for field in plain or doubtful or (beside if as_in_training else ())]


def _is_name(column: list[Trait]) -> bool:
    """A few damaged samples may have something else in that field."""
    names = [trait.digest for trait in column if trait.like_name]
    others = {trait.digest for trait in column if not trait.like_name}
    return len(set(names) - others) == len(names) >= 2 * len(column) / 3


def _varies(column: list[Trait]) -> bool:
    return any(trait.digest != column[0].digest for trait in column)


def _has_key(field: _tree.Field, pattern: re.Pattern[str]) -> bool:
    return any(isinstance(key, str) and pattern.search(key) for key in field)
