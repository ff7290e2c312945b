"""What a dataset says while it opens: everything that it leaves out is counted and named."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from robustload._faults import outcome
from robustload._tables.messages import label_error, printable

MAX_BAD = 0.01

_muted = ContextVar("muted", default=False)


class Casualties(NamedTuple):
    """Samples or boxes that a dataset leaves out, or changes, for one reason."""

    number: int
    total: int
    message: str
    advice: str = ""
    itemized: bool = True


def notice(message: str, itemized: bool = False) -> None:
    """`itemized` marks a count of things of which a scan names each, and so need not repeat."""
    if not _muted.get():
        logger = logging.getLogger("robustload")
        logger.warning("robustload: %s", printable(message), extra={"itemized": itemized})


@contextmanager
def muted() -> Iterator[None]:
    """Give no notices, while a dataset looks into another split."""
    token = _muted.set(True)
    try:
        yield
    finally:
        _muted.reset(token)


def charge(casualties: Iterable[Casualties], max_bad: float | None) -> None:
    """Name the casualties, or raise if they are more than a loader's `max_bad` would allow."""
    if not (max_bad is None or (max_bad >= 0 and (isinstance(max_bad, int) or max_bad <= 1))):
        raise ValueError(f"max_bad must be a count, a share from 0 to 1 or None, not {max_bad!r}")
    found = [one for one in casualties if one.number]
    if over := [one for one in found if one.number > outcome.allowance(max_bad, one.total)]:
        said = " ".join(f"{one.message}. {one.advice}".rstrip() for one in over)
        raise label_error(
            f"{said} That is more than max_bad={max_bad} allows. If it is meant, give the dataset "
            f"max_bad={max(one.number for one in over)}."
        )
    for one in found:
        notice(one.message, one.itemized)


def some(values: Sequence[object], most: int = 10) -> str:
    """The first values, quoted, and the number of those that follow."""
    shown = ", ".join(map(repr, values[:most]))
    return shown if len(values) <= most else f"{shown} and {len(values) - most} more"
