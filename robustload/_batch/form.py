"""What a dataset's samples are: an input with real labels, an input and its name, or neither."""

import os
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from robustload import _tree
from robustload._faults.rules import Form
from robustload._user import fingerprint

_ENOUGH = 24
_LABEL_KEY = re.compile(
    r"label|target|class|categor|seg|box|annot|truth|caption|keypoint|depth|answer|score|instance"
    r"|(?<!attention_)(?<!padding_)(?<!pixel_)mask|(^|_)(y|gt|hr|cls|te?xt)s?($|_)",
    re.I,
)
_NAME_KEY = re.compile(r"(^|_)(id|idx|index|key|uid)s?_*$", re.I)
_NAME_TEXT = re.compile(r"\S+|.*[/\\].*\S|.*\.\w{2,5}")


class Trait(NamedTuple):
    """One field of one sample."""

    digest: int
    like_name: bool
    like_dummy: bool


Traits = dict[_tree.Field, Trait]


def traits_of(sample: Any, own: Collection[Any]) -> Traits:
    """`own` has the sample's index, and its index under any `Subset`."""
    found = {}
    for field, leaf in _tree.leaves(sample, Mapping):
        value = leaf.item() if getattr(leaf, "shape", None) in ((), (1,)) else leaf
        if isinstance(value, str | os.PathLike):
            name = _NAME_TEXT.fullmatch(os.fsdecode(value)) is not None
        else:
            name = type(value) is int and (value in own or _has_key(field[-1:], _NAME_KEY))
        dummy = value is None or (isinstance(value, int | float) and value in (0, -1))
        found[field] = Trait(fingerprint.digest(leaf), name, dummy)
    return found


def form_of(samples: Iterable[Traits], *, all_over: bool) -> Form | None:
    """Takes only as many samples as it needs. With `all_over` they are from all over the dataset,
    so that a label which never varies is a dummy, whatever its value."""
    columns: dict[_tree.Field, list[Trait]] = {}
    count = 0
    for count, traits in enumerate(samples, 1):
        for field, trait in traits.items():
            columns.setdefault(field, []).append(trait)
        labels = _labels(columns) if count >= _ENOUGH else None
        if labels is not None and (not labels or any(map(_varies, labels))):
            break
    if not count:
        return None
    sure = all_over and count > 1
    if any(_varies(column) or not (sure or column[0].like_dummy) for column in _labels(columns)):
        return "labelled"
    return "named" if any(map(_is_name, columns.values())) else "other"


def _labels(columns: dict[_tree.Field, list[Trait]]) -> list[list[Trait]]:
    """The fields that may be labels: in a dict by their keys, and in a tuple all but the input."""
    rest = {field: column for field, column in columns.items() if not _is_name(column)}
    first = next(iter(rest), ())[:1]
    return [
        column
        for field, column in rest.items()
        if _has_key(field, _LABEL_KEY) or (field[:1] != first and str not in map(type, field))
    ]


def _is_name(column: list[Trait]) -> bool:
    """A few damaged samples may have something else in that field."""
    names = [trait.digest for trait in column if trait.like_name]
    others = {trait.digest for trait in column if not trait.like_name}
    return len(set(names) - others) == len(names) >= 2 * len(column) / 3


def _varies(column: list[Trait]) -> bool:
    return any(trait.digest != column[0].digest for trait in column)


def _has_key(field: _tree.Field, pattern: re.Pattern[str]) -> bool:
    return any(isinstance(key, str) and pattern.search(key) for key in field)
