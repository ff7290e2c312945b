"""Call a function on many items in the loader's supervised workers, which keep quiet."""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from robustload._platform import crash_quietly
from robustload._workers.supervised_map import Mapped, supervised_map

_Item = TypeVar("_Item")
_Value = TypeVar("_Value")


def each(
    function: Callable[[_Item], _Value], items: Sequence[_Item], workers: int, timeout: float
) -> Iterator[Mapped[_Item, _Value]]:
    return supervised_map(function, items, workers, timeout, _keep_quiet)


def _keep_quiet(_: int) -> None:
    """What the decoders print about a damaged file is said better by the findings."""
    crash_quietly()
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 2)
