"""The map from raw values to class ids that `Classes`, `Mask` and `Boxes` share.

A value that the table does not hold never gets an id.
"""

import math
import operator
import re
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Set
from typing import Any

import numpy as np

from robustload._labels.arrays import Array, listing, plain

ClassesArgument = int | Iterable[Any] | Mapping[Any, int] | None

_INT64 = 2**63 - 1
_WHOLE = re.compile(r"\s*[+-]?[0-9]{1,18}(\.0*)?\s*")
_LONGEST_LIST = 20


def parse_whole(value: Any) -> Any:
    """The number in a text such as `"3"` or `"3.0"`; any other value as it is."""
    if isinstance(value, str) and _WHOLE.fullmatch(value):
        return int(value.partition(".")[0])
    return value


class Table:
    """Raw values and their ids, which start at `first`."""

    def __init__(self, classes: ClassesArgument, ignore: int | None = None, first: int = 0) -> None:
        self.ignore = None if ignore is None else _integer(ignore, "ignore_index")
        self.first = first
        self.mapping: dict[Hashable, int] | None = None
        """`None` where raw values are ids already."""
        self.count: int | None = None
        """How many ids there are. `None`: any number."""
        if classes is None:
            return
        if isinstance(classes, Iterable) and getattr(classes, "ndim", 1) > 0:
            mapping = self._read(classes)
            ids = [id_ for id_ in mapping.values() if id_ != self.ignore]
            self.count = max(ids, default=first - 1) + 1 - first
            if mapping != {id_: id_ for id_ in range(first, first + len(mapping))}:
                self.mapping = mapping
            else:
                self.count = len(mapping)
        else:
            self.count = _integer(classes, "classes (a count, a list or a dict)")
        if self.count < 1:
            raise ValueError(f"classes={classes!r} has no class")

    def _read(self, classes: Iterable[Any]) -> dict[Hashable, int]:
        if isinstance(classes, str | bytes | Set):
            raise TypeError(
                f"classes must be in id order, which a {type(classes).__name__} does not give: "
                "pass a count, a list or a {raw: id} dict"
            )
        raws = [_raw(value) for value in classes]
        if twice := [raw for raw, times in Counter(raws).items() if times > 1]:
            raise ValueError(f"classes lists {listing(twice)} more than once")
        if isinstance(classes, Mapping):
            ids = [_integer(id_, "a class id") for id_ in classes.values()]
            if low := [id_ for id_ in ids if id_ < self.first and id_ != self.ignore]:
                raise ValueError(f"class ids start at {self.first}, but classes has {listing(low)}")
            return dict(zip(raws, ids, strict=True))
        mapping = {raw: id_ for id_, raw in enumerate(raws, self.first)}
        if self.ignore is not None and self.ignore in mapping:
            mapping[self.ignore] = self.ignore
        for raw, id_ in mapping.items():
            if id_ == self.ignore != raw and isinstance(raw, int | float):
                raise ValueError(
                    f"the raw value {raw} would get id {id_}, which is ignore_index. Map the value "
                    f"to ignore elsewhere: {{{id_}: -100, {raw}: {id_}, ...}}, ignore_index=-100"
                )
        return mapping

    def id_of(self, value: Any) -> int | None:
        """The id of a plain raw value."""
        if self.mapping is not None and value in self.mapping:
            return self.mapping[value]
        value = parse_whole(value)
        if not isinstance(value, int):
            return None
        if self.mapping is None:
            return value if value in self.ids or value == self.ignore else None
        return self.mapping.get(value, value if value == self.ignore else None)

    def holds(self, values: Iterable[Any]) -> bool:
        return all(self.id_of(value) is not None for value in values)

    @property
    def ids(self) -> range:
        return range(self.first, _INT64 if self.count is None else self.first + self.count)

    @property
    def colours(self) -> bool:
        return any(isinstance(raw, tuple) for raw in self.mapping or ())

    def raws(self) -> list[Any]:
        """For each id its first raw value, or the id itself where it has none."""
        firsts = {id_: raw for raw, id_ in reversed((self.mapping or {}).items())}
        return [firsts.get(id_, id_) for id_ in self.ids] if self.count else []

    def argument(self) -> Any:
        """The shortest `classes=` that gives this table. It is equal for tables that are alike."""
        if self.mapping is None:
            return self.count
        one_to_one = sorted(self.mapping.values()) == list(self.ids[: len(self.mapping) + 1])
        if not one_to_one or self.ignore in self.mapping.values():
            return dict(self.mapping)
        raws = self.raws()
        if len(raws) > _LONGEST_LIST and isinstance(raws[0], int):
            run = range(raws[0], raws[0] + len(raws))
            return run if raws == list(run) else raws
        return raws

    def levels(self, near: Array) -> dict[Any, int]:
        """The numbers or colours that values like these may be snapped to, with their ids."""
        levels: dict[Any, int] = {}
        if self.ignore is not None and not self.colours:
            levels[self.ignore] = self.ignore
        if self.mapping is not None:
            return levels | {raw: id_ for raw, id_ in self.mapping.items() if type(raw) is not str}
        around = np.clip([np.floor(near), np.ceil(near)], self.first, min(self.ids[-1], 2**53))
        return levels | {id_: id_ for id_ in np.unique(around).astype(np.int64).tolist()}


def _integer(value: Any, what: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{what} must be an int, not {value!r}")
    if abs(number := operator.index(value)) >= _INT64:
        raise ValueError(f"{what} must fit int64, and {number} does not")
    return number


def _raw(value: Any) -> Hashable:
    raw = plain(value)
    parts = raw if isinstance(raw, tuple) and len(raw) == 3 else (raw,)
    if isinstance(raw, str) or all(isinstance(p, int | float) and math.isfinite(p) for p in parts):
        return raw  # type: ignore[no-any-return]
    raise TypeError(f"a class must be a name, a finite number or an RGB triple, not {value!r}")
