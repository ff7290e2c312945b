"""Call a function on many items in supervised workers. A crash or a hang costs one item at most."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from typing import Any, Generic, NamedTuple, TypeVar

from robustload._faults.crash_report import WorkerExit
from robustload._faults.event import Incident
from robustload._faults.known import KnownFaults
from robustload._faults.rules import Rules
from robustload._fetch.config import BATCH, FetchConfig, WorkerState
from robustload._transport.leases import HeldBuffers
from robustload._workers.pool import WorkerPool
from robustload._workers.protocol import WorkerConfig
from robustload._workers.starter import Starter
from robustload._workers.task import TICK, Task

_Item = TypeVar("_Item")
_Value = TypeVar("_Value")
_LARGEST_TASK = 32
_AHEAD = 4


class Mapped(NamedTuple, Generic[_Item, _Value]):
    item: _Item
    value: _Value | Incident
    """What the function returned, or why it never did."""
    exits: tuple[WorkerExit, ...]
    """The processes that ended on the item."""


class _AsDataset:
    def __init__(self, function: Callable[[Any], object], items: Sequence[Any]) -> None:
        self._function, self._items = function, items

    def __getitem__(self, index: int) -> tuple[int, object]:
        return index, self._function(self._items[index])


def supervised_map(
    function: Callable[[_Item], _Value],
    items: Sequence[_Item],
    workers: int,
    timeout: float | None,
    init: Callable[[int], None] | None = None,
) -> Iterator[Mapped[_Item, _Value]]:
    """A result for each item, in any order. After a crash inside a decoder the function is called
    again, and `trace.banned` has that decoder. `init` runs in each process as it starts."""
    if not (workers := min(workers, len(items))):
        return
    known = KnownFaults()
    known.proven = True
    config = WorkerConfig(
        FetchConfig(_AsDataset(function, items), list), known, 0, workers, 0, init
    )
    size = min(len(items) // (16 * workers) + 1, _LARGEST_TASK)
    left = [
        list(range(start, min(start + size, len(items)))) for start in range(0, len(items), size)
    ][::-1]
    pending: list[Task] = []
    with closing(Starter()) as starter, closing(WorkerPool(config, HeldBuffers(), starter)) as pool:
        rules = Rules("skip", max_bad=None, timeout=timeout, independent=True)
        pool.begin(rules, lambda *_: [], [WorkerState() for _ in range(workers)])
        while left or pending:
            while left and len(pending) < _AHEAD * workers:
                busy = [task.worker for task in pending]
                pending.append(Task(len(left), min(range(workers), key=busy.count), left.pop()))
                pool.submit(pending[-1])
            pool.wait(TICK)
            for task in [task for task in pending if task.result is not None]:
                pending.remove(task)
                yield from _results(task, items)


def _results(task: Task, items: Sequence[Any]) -> Iterator[Mapped[Any, Any]]:
    result = task.result
    assert result is not None
    if result.error is not None:
        raise result.error.rebuild()
    incidents = [event for event in result.events if isinstance(event, Incident)]
    for blocked in (one for one in incidents if one.obstacle):
        raise blocked.error.rebuild() if blocked.error else RuntimeError(blocked.message)
    values = {one.index: one for one in incidents if one.is_loss}
    for index, value in (values | dict(task.batch() if result.status == BATCH else ())).items():
        exits = tuple(death for one in incidents for death in one.exits if death.index == index)
        yield Mapped(items[index], value, exits)
