"""The latest batches that the user's loop has been given.

Some frameworks take a batch from the loader before they hand out the one before it. Such a batch
is delivered but withheld: `last_batch` and `recent_batches` leave it out until its turn.
"""

import weakref
from array import array
from collections import deque
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

from robustload._faults.types import Fault
from robustload._loader.batch_info import BatchInfo
from robustload._loader.callers import LIGHTNING, callers, package_of
from robustload._loader.epoch import Epoch

_KEPT = 1000
_LARGE = 1024
_Withheld = Callable[[], int | None]
"""Gives how many of the delivered batches a framework holds now, or `None` if nobody can tell."""

_DISPATCHER = "accelerate", "DataLoaderDispatcher.__iter__"
_ONE_AHEAD = {
    _DISPATCHER,
    ("accelerate", "DataLoaderShard.__iter__"),
    ("timm", "PrefetchLoader.__iter__"),
    ("ray", "_WrappedDataLoader.__iter__"),
}
"""Functions that stay one batch ahead, until the iterator has told them of its end."""
_TIMMS_ENDLESS = "timm", "MultiEpochsDataLoader.__iter__"


class RecentBatches:
    def __init__(self) -> None:
        self._delivered: deque[tuple[Any, ...]] = deque(maxlen=_KEPT + 1)
        """The fields of each `BatchInfo`, which is made only for a batch that is asked about."""
        self._withheld: list[_Withheld] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return RecentBatches, ()

    def add(
        self,
        epoch: int,
        number: int,
        indices: Sequence[Any],
        faults: tuple[Fault, ...],
        dataset: Any,
    ) -> None:
        kept = _compact(indices) if len(indices) > _LARGE else tuple(indices)
        self._delivered.append((epoch, number, kept, faults, dataset))

    @property
    def last_batch(self) -> BatchInfo | None:
        counts = [count() for count in self._withheld]
        back = 1 + sum(filter(None, counts))
        known = None not in counts and back <= len(self._delivered)
        return _info(*self._delivered[-back]) if known else None

    @property
    def recent_batches(self) -> list[BatchInfo]:
        end = len(self._delivered) - sum(count() or 0 for count in self._withheld)
        return [_info(*batch) for batch in list(self._delivered)[: max(end, 0)][-_KEPT:]]

    def start_epoch(self, loader: Any, epoch: Epoch) -> None:
        """Call this from within the `iter(loader)` that starts the epoch."""
        self._withheld, length = [], None
        for module, frame in callers():
            function = package_of(module), frame.f_code.co_qualname
            if function == _TIMMS_ENDLESS:
                length = len(loader)
            elif function == _DISPATCHER and frame.f_locals["self"].state.num_processes > 1:
                self._withheld.append(lambda: None)  # it cuts batches up anew
            elif function in _ONE_AHEAD:
                self._withheld.append(_one_ahead(epoch, length))
            elif function[0] in LIGHTNING and function[1].startswith("_PrefetchDataFetcher."):
                self._withheld.append(_in_lightnings_fetcher(frame, id(loader)))
                break


def _compact(indices: Sequence[Any]) -> Sequence[Any]:
    """A thousand large batches' indices, as Python's ints, would take gigabytes."""
    plain = set(map(type, indices)) == {int} and max(map(abs, indices)) < 2**63
    return array("q", indices) if plain else tuple(indices)


def _info(
    epoch: int, number: int, indices: Sequence[Any], faults: tuple[Fault, ...], dataset: Any
) -> BatchInfo:
    return BatchInfo(epoch, number, tuple(indices), faults, dataset)


def _one_ahead(epoch: Epoch, length: int | None) -> _Withheld:
    """`length` is that of a pass, where one iterator serves all passes and so never ends."""
    reference = weakref.ref(epoch)

    def count() -> int | None:
        if (epoch := reference()) is None or epoch.position.finished:
            return 0
        return None if length and epoch.position.delivered % length == 0 else 1

    return count


def _in_lightnings_fetcher(frame: FrameType, loader_id: int) -> _Withheld:
    """The fetcher's `batches` are triples, whose last part numbers the loader."""
    fetcher = frame.f_locals["self"]
    combined, reference = fetcher.combined_loader, weakref.ref(fetcher)
    in_turn = combined._mode == "sequential" and len(combined.flattened) > 1
    numbers = {number for number, one in enumerate(combined.flattened) if id(one) == loader_id}

    def count() -> int:
        batches = getattr(reference(), "batches", ())
        return sum(not in_turn or number in numbers for *_, number in batches)

    return count
