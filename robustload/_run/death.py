"""Notices that a process is dying, and then notes what its data had to do with that.

A process dies of an uncaught exception, or by `sys.exit` with a failing status, as under Hydra and
`torch.multiprocessing.spawn`. Nothing is done for each batch, and nothing at a clean exit.
"""

import functools
import gc
import multiprocessing.util
import os
import sys
import time
import traceback
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn
from weakref import WeakValueDictionary

from robustload import _platform, _readers
from robustload._faults import classify, trace
from robustload._faults.text import one_line
from robustload._import_hook import ImportHook
from robustload._run.notes import Note, Notes

if TYPE_CHECKING:
    from robustload._epoch.batches import BatchInfo
    from robustload._loader.keeper import Keeper

_SECONDS_AFTER_NONE = 5.0
"""For so long after a reader has given `None`, a death from using `None` is put down to that."""


class _InHand(NamedTuple):
    """The latest batches of a loader whose epoch is unfinished."""

    moment: float
    loader: str
    batches: "list[BatchInfo]"
    """The one that the loop was given last, and then the one before."""


class DeathWatch:
    def __init__(self, notes: Notes) -> None:
        self._notes = notes
        self._keepers: WeakValueDictionary[int, Keeper] = WeakValueDictionary()
        self._dropped: _InHand | None = None
        self._exit: tuple[list[str], _InHand | None] | None = None
        self._moment: float | None = None
        self._process: int | None = None
        self._register()
        gc.callbacks.append(self._before_collection)
        self._torch_imported = ImportHook(self._hear_reads)
        self._torch_imported.modules.add("torch")
        self._torch_imported.install()
        original = sys.exit

        @functools.wraps(original)
        def exit(status: Any = None, /) -> NoReturn:
            self._exit, self._moment = None, time.time()
            if status:
                with suppress(Exception):
                    self._exit = self._evidence(sys.exception())
            original(status)

        sys.exit = exit

    def follow(self, keeper: "Keeper") -> None:
        self._register()
        self._keepers[id(keeper)], self._dropped, self._exit = keeper, None, None

    def keep_last_batch(self, keeper: "Keeper") -> None:
        """An iterator is going. If an exception has ended `for batch in DataLoader(Data())`,
        nothing else holds the dataset. It is kept until the next iterator or full collection."""
        self._dropped = _in_hand(keeper)

    def _hear_reads(self) -> None:
        def failed(path: str, error: Exception | None) -> None:
            words, whole = "" if error is None else _words(error), os.path.abspath(path)
            self._notes.add(
                Note("failed read", None, words, key=path, path=whole, number=time.time())
            )

        self._torch_imported.remove()
        trace.failed_outside = failed
        _readers.patch()

    def _before_collection(self, phase: str, info: dict[str, int]) -> None:
        if info["generation"] == 2:
            self._dropped = None

    def _register(self) -> None:
        """A child of `multiprocessing` runs its own finalizers, but not `atexit`."""
        if self._process != os.getpid():
            self._process = os.getpid()
            multiprocessing.util.Finalize(None, self._at_exit, exitpriority=4)

    def _at_exit(self) -> None:
        error = getattr(sys, "last_value", None) or sys.exception()
        died = isinstance(error, Exception)
        lines, in_hand = self._evidence(error) if died else self._exit or ([], None)
        moment = time.time() if died else self._moment
        if in_hand is not None:
            from robustload._run import last_batch

            lines = last_batch.describe(in_hand.loader, in_hand.batches)
        if lines:
            self._notes.add_death(lines, moment)

    def _evidence(self, error: BaseException | None) -> tuple[list[str], _InHand | None]:
        """Lines on a read that has failed, or else the batch to look at."""
        if _is_loaders_own(error) or isinstance(error, KeyboardInterrupt):
            return [], None  # a loader's own error names its sample
        reads = [note for note in self._notes.read() if note.kind == "failed read"]
        if error is not None and (lines := _fatal_read(error, reads)):
            return lines, None
        found = filter(None, [self._dropped, *map(_in_hand, list(self._keepers.values()))])
        return [], max(found, key=lambda one: one.moment, default=None)


def _in_hand(keeper: "Keeper") -> _InHand | None:
    epoch, batches = keeper.epoch, keeper.batches
    # A framework that fetches ahead has seen the epoch's end before the loop gets the last batch.
    if epoch is None or (epoch.position.finished and not batches.withheld):
        return None
    if not epoch.position.delivered or (last := batches.last_batch) is None:
        return None
    place = last.epoch, last.number - 1
    before = [one for one in batches.latest(4) if (one.epoch, one.number) == place]
    return _InHand(epoch.delivery.clock.latest, keeper.name or "", [last, *before])


def _is_loaders_own(error: BaseException | None) -> bool:
    links = (traceback.walk_tb(link.__traceback__) for link in classify.chain_of(error))
    modules = {frame.f_globals.get("__name__") for frames in links for frame, _ in frames}
    return "robustload._loader.iterator" in modules


def _fatal_read(error: BaseException, reads: list[Note]) -> list[str]:
    """Of the reads that failed outside any loader, the one whose error the program has died of.
    That may have been in another process, such as one of a pool."""
    words = {_words(link) for link in classify.chain_of(error)}
    of_none = "NoneType" in str(error) or type(error).__module__ == "cv2"
    for read in sorted(reads, key=lambda read: -read.number):
        just_now = time.time() - read.number < _SECONDS_AFTER_NONE
        if read.path and (read.text in words if read.text else of_none and just_now):
            problem = read.text or "the reader gave None"
            if not os.path.exists(read.path):
                problem = "it is missing"
            elif (found := _readers.diagnose(read.path)) is not None:
                problem = found._problem.partition("\n")[0].partition(". ")[0].rstrip(".")
            folder = _platform.quote(os.path.dirname(read.key) or ".")
            return [
                f"The program died reading {read.key!r}, outside any protected loader: {problem}.",
                f"To find all bad files: robustload scan {folder}",
            ]
    return []


def _words(error: BaseException) -> str:
    return one_line(f"{type(error).__name__}: {error}")
