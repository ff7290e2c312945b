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
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn
from weakref import WeakValueDictionary

from robustload import _platform, _readers
from robustload._faults import classify, trace
from robustload._faults.text import one_line, shown
from robustload._import_hook import ImportHook
from robustload._run.notes import Note, Notes

if TYPE_CHECKING:
    from robustload._loader.keeper import Keeper

_SECONDS_AFTER_NONE = 5.0
"""For so long after a reader has given `None`, a death from using `None` is put down to that."""


class _Clue(NamedTuple):
    """Something that may explain a death. It is put into words only as the process ends."""

    moment: float
    describe: Callable[[], list[str]]


class DeathWatch:
    def __init__(self, notes: Notes) -> None:
        self._notes = notes
        self._keepers: WeakValueDictionary[int, Keeper] = WeakValueDictionary()
        self._dropped: _Clue | None = None
        self._death: _Clue | None = None
        self._process: int | None = None
        self._register()
        gc.callbacks.append(self._before_collection)
        self._torch_imported = ImportHook(self._hear_reads)
        self._torch_imported.modules.add("torch")
        self._torch_imported.install()
        original = sys.exit

        @functools.wraps(original)
        def exit(status: Any = None, /) -> NoReturn:
            with suppress(Exception):
                self._death = self._clue(sys.exception()) if status else None
            original(status)

        sys.exit = exit

    def follow(self, keeper: "Keeper") -> None:
        self._register()
        self._keepers[id(keeper)], self._dropped, self._death = keeper, None, None

    def keep_last_batch(self, keeper: "Keeper") -> None:
        """An iterator is going. If an exception has ended `for batch in DataLoader(Data())`,
        nothing else holds the dataset. It is kept until the next iterator or full collection."""
        self._dropped = _last_batch(keeper)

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
        death = self._clue(error) if isinstance(error, Exception) else self._death
        if death is not None:
            text = "\n".join(map(shown, death.describe()))
            self._notes.add(Note("death", text=text, number=death.moment))

    def _clue(self, error: BaseException | None) -> _Clue | None:
        """For a death at this moment: a read that has failed, or else the latest batch."""
        if _is_loaders_own(error) or isinstance(error, KeyboardInterrupt):
            return None  # a loader's own error names its sample
        if error is not None and (lines := _fatal_read(error, self._notes.read())):
            return _Clue(time.time(), lambda: lines)
        found = filter(None, [self._dropped, *map(_last_batch, list(self._keepers.values()))])
        latest = max(found, key=lambda one: one.moment, default=None)
        return latest and latest._replace(moment=time.time())


def _last_batch(keeper: "Keeper") -> _Clue | None:
    """The batch that the loop was given last, and the one before, if their epoch is unfinished."""

    def describe() -> list[str]:
        from robustload._run import last_batch

        return last_batch.describe(name, in_hand)

    name, epoch, batches = keeper.name or "", keeper.epoch, keeper.batches
    # A framework that fetches ahead has seen the epoch's end before the loop gets the last batch.
    if epoch is None or (epoch.position.finished and not batches.withheld):
        return None
    if not epoch.position.delivered or (last := batches.last_batch) is None:
        return None
    before = last.epoch, last.number - 1
    in_hand = [last, *(one for one in batches.latest(4) if (one.epoch, one.number) == before)]
    return _Clue(epoch.delivery.clock.latest, describe)


def _is_loaders_own(error: BaseException | None) -> bool:
    links = (traceback.walk_tb(link.__traceback__) for link in classify.chain_of(error))
    modules = {frame.f_globals.get("__name__") for frames in links for frame, _ in frames}
    return "robustload._loader.iterator" in modules


def _fatal_read(error: BaseException, notes: list[Note]) -> list[str]:
    """Of the reads that failed outside any loader, the one whose error the program has died of.
    That may have been in another process, such as one of a pool."""
    words = {_words(link) for link in classify.chain_of(error)}
    of_none = "NoneType" in str(error) or type(error).__module__ == "cv2"
    reads = (note for note in notes if note.kind == "failed read")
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
