"""Call a function on many files in supervised workers. A crash or a hang costs one file at most."""

import os
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import torch

from robustload._faults import store
from robustload._faults.types import Fault
from robustload._loader.dataloader import DataLoader
from robustload._platform import crash_quietly
from robustload._scan.listening import captured_log
from robustload._scan.stored import read_crash

_LARGEST_BATCH = 32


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


class _Calls(torch.utils.data.Dataset[Any]):
    """The items, and as many blanks after them.

    A loader stops where nothing loads, since it suspects the code. The blanks always load, so here
    even a folder of nothing but crashes is gone through.
    """

    def __init__(self, function: Callable[[Any], object], items: Sequence[HasPath]) -> None:
        self._function, self._items = function, items

    def __len__(self) -> int:
        return 2 * len(self._items)

    def sample_path(self, index: int) -> tuple[str, ...]:
        return (self._items[index].path,) if index < len(self._items) else ()

    def __getitem__(self, index: int) -> tuple[int, object]:
        return index, self._function(self._items[index]) if index < len(self._items) else None


class _Batch:
    """Not a container, which the loader would search for tensors, field by field."""

    def __init__(self, answers: list[tuple[int, Any]]) -> None:
        self.answers = answers


def each(
    function: Callable[[_Item], _Value], items: Sequence[_Item], workers: int, timeout: float
) -> Iterator[Answer[_Item, _Value]]:
    """An answer for each item, in any order.

    After a death the function is called again, and `trace.banned` has the decoder that died.
    """
    if not items:
        return
    faults: list[Fault] = []
    deaths = defaultdict[Any, list[dict[str, Any]]](list)
    workers = min(workers, len(items))
    with tempfile.TemporaryDirectory(prefix="robustload-") as scratch, captured_log():
        loader = DataLoader(
            _Calls(function, items),
            batch_size=min(len(items) // (16 * workers) + 1, _LARGEST_BATCH),
            sampler=range(len(items) + 1),
            num_workers=workers,
            collate_fn=_Batch,
            worker_init_fn=_keep_quiet,
            generator=torch.Generator(),
            prefetch_factor=4,
            in_order=False,
            quarantine_dir=scratch,
            on_error="skip",
            max_bad=None,
            sample_timeout=timeout,
            on_fault=faults.append,
        )
        for batch in chain(loader, [_Batch([])]):  # batches that are lost whole may come last
            for file in store.record_files(Path(scratch, "crashes")) if faults else ():
                record = read_crash(file)
                deaths[record["index"]].append(record)
                file.unlink()
            lost = [(fault.index, fault) for fault in faults if fault.action == "skipped"]
            faults.clear()
            for index, value in (*lost, *batch.answers):
                if index < len(items):
                    yield Answer(items[index], value, deaths.pop(index, []))


def _keep_quiet(_: int) -> None:
    """What the decoders print about a damaged file is said better by the findings."""
    crash_quietly()
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 2)
