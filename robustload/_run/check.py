"""`--check N`: compare a loader's first N batches, as the program gets them, with torch's.

Before the loader starts, the process forks. The child waits until the program has had its batches,
and then runs torch's own loader on the same samples. So no sample is loaded twice in the program's
processes, and its generators do not move. The child is given their states from before each batch,
since the training step draws from them too. It may not write to the program's files.
"""

import io
import multiprocessing.util
import os
import pickle
import signal
import sys
import tempfile
import time
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash

from robustload import _platform, _torch, _tree
from robustload._epoch.stats import EpochClock
from robustload._faults import classify
from robustload._faults.event import sample_name
from robustload._faults.text import logger, one_line
from robustload._faults.types import Fault
from robustload._loader import active
from robustload._loader.keeper import keeper_of
from robustload._run.notes import Note, Notes, same_as_torch
from robustload._sampling import samplers
from robustload._user import fingerprint, rng

_SECONDS = 300.0
_CHANGES = ("os.remove", "os.rename", "os.rmdir", "os.mkdir", "os.truncate", "shutil.rmtree")

_in_fork = partial(_platform.in_fork, beat=lambda: None, makes_files=True)
_Digest = dict[str, object] | None
"""Of each field of a batch. `None` stands for the end of the epoch."""


class Checks:
    """The checks of one process. After a look at one batch, the next iterator is checked too."""

    def __init__(self, count: int, notes: Notes) -> None:
        self._count, self._notes = count, notes
        self._same: dict[str, int | None] = {}
        """By loader: the batches so far, or `None` after any other verdict."""
        self._begun: dict[int, _Check] = {}

    def begin(self, loader: Any) -> None:
        """Call this before the loader draws its first random number."""
        keeper = keeper_of(loader)
        if (same := self._same.setdefault(name := keeper.name or "", 0)) in (None, self._count):
            return
        if not loader.in_order or keeper.to_resume is not None:
            why = "resumes from a state" if loader.in_order else "has in_order=False"
            self._report(name, 0, f"Not compared with torch's loader: it {why}.")
        else:
            wanted, report = self._count - (same or 0), partial(self._report, name)
            self._begun[id(loader)] = _Check(loader, wanted, self._notes.folder, report)

    def watch(
        self, loader: Any, next_batch: active.NextBatch, clock: EpochClock
    ) -> active.NextBatch:
        check = self._begun.pop(id(loader), None)
        return next_batch if check is None else check.watch(next_batch, clock)

    def _report(self, name: str, same: int, verdict: str | None) -> None:
        total = (self._same[name] or 0) + same
        self._same[name] = None if verdict else min(total, self._count)
        note = Note("not same" if verdict else "same", name, verdict or "", key=str(os.getpid()))
        self._notes.add(note._replace(number=total))
        if verdict or total >= self._count:
            logger.warning("robustload: check of %s: %s", name, verdict or same_as_torch(total))


class _Check:
    """Of one iterator. `report` is given how many batches are the same, and any other verdict."""

    def __init__(
        self, loader: Any, wanted: int, folder: Path, report: Callable[[int, str | None], None]
    ) -> None:
        self._wanted, self._report, self._batches = wanted, report, keeper_of(loader).batches
        self._has_spec = keeper_of(loader).options(loader).labels is not None
        self._folder = Path(tempfile.mkdtemp(dir=folder))
        self._random = samplers.random_states(loader)
        self._states, self._digests = [self._random.snapshot()], list[_Digest]()
        self._faults: list[tuple[Fault, ...]] = []
        load = partial(_load_with_torch, weakref.ref(loader), self._random, self._folder)
        steps = [partial(_prepare_child, self._folder), *[partial(_in_own_fork, load)] * 2]
        self._child = _in_fork(lambda step: step(), steps, 2 * _SECONDS)
        next(self._child, None)

    def watch(self, next_batch: active.NextBatch, clock: EpochClock) -> active.NextBatch:
        def watched() -> tuple[Any, Any]:
            if not finish.still_active():
                return next_batch()
            before = self._random.snapshot()
            try:
                batch, position = next_batch()
            except StopIteration:
                self._add(before, None, ())
                finish()
                raise
            since = time.perf_counter()
            self._add(before, _digest(batch), self._batches.latest(1)[0].faults)
            if len(self._digests) == self._wanted:
                finish()
            clock.leave_out(time.perf_counter() - since)
            return batch, position

        # It also runs when the loop lets go of the iterator, or the process ends.
        finish = multiprocessing.util.Finalize(watched, self._finish, exitpriority=7)
        return watched

    def _add(self, before: rng.Snapshot, digest: _Digest, faults: tuple[Fault, ...]) -> None:
        self._states.append(before)
        self._digests.append(digest)
        self._faults.append(faults)

    def _finish(self) -> None:
        with closing(self._child):
            if self._digests:
                (self._folder / "states").write_bytes(pickle.dumps(self._states))
                self._report(*self._compare())

    def _compare(self) -> tuple[int, str | None]:
        ours, (theirs, error) = self._digests, next(self._child, None) or ([], "")
        same = next((n for n, one in enumerate(ours) if theirs[n : n + 1] != [one]), None)
        if same is None:
            return len(ours) - ours.count(None), None
        if (written := self._folder / "written").exists():
            path = os.fsdecode(written.read_bytes())
            return same, f"Not compared with torch's loader, which would write to {path!r} again."
        fault = next((fault for faults in self._faults[: same + 1] for fault in faults), None)
        here = fault and f"{sample_name(fault.index, fault.path)} was {fault.action}"
        if same == len(theirs) and not here:
            why = f"torch's loader failed in a fork: {error or 'it crashed, or took too long'}"
            return same, f"Not compared from batch {same} on: {why}"
        before = f"{same_as_torch(same)} " * bool(same)
        if same == len(theirs):
            return same, f"{before}torch's loader would stop at batch {same}; here {here}."
        if here:
            return same, f"{before}Batch {same} differs from torch's, after {here}."
        if (next(self._child, None) or ([], ""))[0][: same + 1] != theirs[: same + 1]:
            return same, (
                f"Cannot be compared: two runs of torch's own loader differ at batch {same}, so "
                "something draws from a generator that has no seed."
            )
        own, other = ours[same] or {}, theirs[same] or {}
        field = next((name for name in own | other if own.get(name) != other.get(name)), "")
        where = f"in {field}" if own and other else "as one of the two epochs has ended"
        spec = " The label spec may have changed it." * self._has_spec
        return same, f"{before}Batch {same} DIFFERS from torch's, {where}.{spec}"


def _in_own_fork(load: Callable[[None], Any]) -> Any:
    """So that the child stays as it is for a second run."""
    with closing(_in_fork(load, [None], _SECONDS)) as results:
        return next(results, None)


def _prepare_child(folder: Path) -> None:
    active.installations.clear()
    for number in signal.valid_signals():  # the program's handlers may save a checkpoint
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    _forbid_writes(folder)


def _forbid_writes(folder: Path) -> None:
    """Outside the run's own folder, for good. Python does not hear of what a library does in C."""

    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if (writes or event in _CHANGES) and not isinstance(arguments[0], int):
            path = os.path.abspath(os.fsdecode(arguments[0]))
            harmless = event == "os.mkdir" and os.path.isdir(path)
            if not (harmless or path == os.devnull or path.startswith(str(folder.parent))):
                (folder / "written").write_bytes(os.fsencode(path))
                raise PermissionError(f"--check may not change {path}")

    tempfile.tempdir, sys.dont_write_bytecode = str(folder), True
    sys.addaudithook(on_event)


def _start_spawned_worker(folder: Path, init: Callable[[int], None] | None, worker: int) -> None:
    _forbid_writes(folder)
    if init is not None:
        init(worker)


def _load_with_torch(
    reference: "weakref.ref[Any]", random: rng.RandomStates, folder: Path, _: None
) -> tuple[list[_Digest], str]:
    """The digests, and the error that came in place of the next one."""
    first, *states = pickle.loads((folder / "states").read_bytes())
    loader: Any = reference()
    gradients, digests = torch.is_grad_enabled(), list[_Digest]()
    context = loader.multiprocessing_context or multiprocessing
    if loader.num_workers and context.get_start_method() != "fork":
        loader.multiprocessing_context = "spawn"  # the program's fork server is out of reach
        loader.worker_init_fn = partial(_start_spawned_worker, folder, loader.worker_init_fn)
    loader.pin_memory = False

    def load() -> None:
        torch.set_grad_enabled(gradients)
        random.restore(first)
        batches = _torch.own_iterator(loader, len(states))
        for state in states:
            random.restore(state)
            digests.append(None if (batch := next(batches, batches)) is batches else _digest(batch))

    try:
        if loader.num_workers:
            torch.set_num_threads(1)
            load()
        else:  # A sum depends on the number of threads, and a fork's first thread has no pool.
            ThreadPoolExecutor(1).submit(load).result()
    except Exception as error:
        return digests, one_line(classify.describe(error).strip().rpartition("\n")[2])
    return digests, ""


class _ValuePickler(pickle.Pickler):
    """Pickles what an array holds, and not how or where it is stored."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            flat = value.detach().as_subclass(torch.Tensor).to_dense().contiguous().reshape(-1)
            data = flat.view(torch.uint8).numpy(force=True).data
        elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
            data = memoryview(value.tobytes())
        else:
            return NotImplemented
        return str, (f"{value.dtype} {tuple(value.shape)} {xxhash.xxh3_128_hexdigest(data)}",)


def _digest(batch: Any) -> _Digest:
    def of(leaf: Any) -> object:
        pickler = _ValuePickler(stream := io.BytesIO(), 4)
        pickler.fast = True  # so that it does not matter which equal parts are one object
        with suppress(Exception):
            pickler.dump(leaf)
            return xxhash.xxh3_128_digest(stream.getvalue())
        return fingerprint.digest(leaf)

    return {
        _tree.name(field).replace("sample", "batch", 1): of(leaf)
        for field, leaf in _tree.leaves(batch)
    }
