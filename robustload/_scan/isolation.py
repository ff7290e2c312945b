"""Call a function on many files in the loader's supervised workers, which keep quiet."""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from robustload._faults import crash_report
from robustload._faults.event import Incident
from robustload._faults.types import Fault
from robustload._platform import crash_quietly
from robustload._workers.supervised_map import supervised_map


class HasPath(Protocol):
    @property
    def path(self) -> str: ...


_Item = TypeVar("_Item", bound=HasPath)
_Value = TypeVar("_Value")


class Answer(NamedTuple, Generic[_Item, _Value]):
    item: _Item
    value: _Value | Fault
    """What the function returned, or why it never did."""
    deaths: list[dict[str, Any]]
    """The crash reports of the workers that died on the item."""


def each(
    function: Callable[[_Item], _Value], items: Sequence[_Item], workers: int, timeout: float
) -> Iterator[Answer[_Item, _Value]]:
    """An answer for each item, in any order."""
    for item, value, exits in supervised_map(function, items, workers, timeout, _keep_quiet):
        lost = isinstance(value, Incident)
        facts = {"path": os.path.abspath(item.path), "action": "skipped" if lost else "rescued"}
        deaths = [crash_report.record_of(death, facts) for death in exits]
        if isinstance(value, Incident):
            kind, cause = value.public_kind, value.cause
            yield Answer(
                item, Fault(None, item.path, kind, "skipped", value.message, cause=cause), deaths
            )
        else:
            yield Answer(item, value, deaths)


def _keep_quiet(_: int) -> None:
    """What the decoders print about a damaged file is said better by the findings."""
    crash_quietly()
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 2)
