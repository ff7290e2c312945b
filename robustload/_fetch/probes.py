"""Load samples of a map-style dataset for evidence alone, where their effects are thrown away.

Users' code may edit its annotations as it loads them, and under torch loads each sample once. So a
probe runs in a forked child or, where there is no safe fork, on a deep copy of the dataset. It may
fail for reasons of its own, such as CUDA, and then shows nothing.
"""

import copy
import math
import os
import random
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import cache, partial
from typing import Any, TypeVar

import torch

from robustload import _platform
from robustload._faults import classify, trace
from robustload._faults.event import key_of
from robustload._faults.policy import Question
from robustload._fetch import recovery
from robustload._fetch.reads import keeps_out
from robustload._fetch.recovery import Answer, Attempt
from robustload._fetch.workspace import Workspace
from robustload._user import blame, dataset_info, fingerprint, generators, rng
from robustload._user.boundary import Quarantined, call_user_code

_T = TypeVar("_T")
_FEW, _MANY = 8, 64
_FORKS = 16
"""A probe goes on in a new child after a sample has ended one, up to so many."""
_SECONDS = 20.0
Get = Callable[[Any, Any], Any]
"""From a dataset and an index, the sample."""


class Probes:
    """`near` gives some of the sampler's indices."""

    def __init__(self, space: Workspace, get: Get, near: Callable[[], list[Any]]) -> None:
        self._near = near
        self._space, self._get, self._dataset = space, get, space.config.dataset
        self.good: list[Any] = []
        """The index of a sample that has loaded, once there is one."""
        self.barred: set[Any] = set()
        """The keys of samples that the batch in hand has found to be deadly, or kept out."""
        self.waiting = False
        """For one part of the dataset to come back, as the sample in hand needs."""
        self.waited_in_vain = False
        """That is not done twice in an epoch."""
        self._repeatable: bool | None = None
        self._opens_files, self._in_child = True, False
        self._depends_on_sample: set[str | None] = set()
        """The lines of code whose failures were found to."""

    def each(self, indices: Sequence[Any], visit: Get, dataset: Any = None) -> Iterator[Any]:
        """`visit(dataset, index)` for each index that is not known to be lost, while there is time.
        A visit that raises, crashes or hangs gives nothing."""
        start = time.monotonic()
        dataset = self._dataset if dataset is None else dataset
        left = [index for index in indices if not self._is_known_bad(index)]
        for _ in range(_FORKS):
            with closing(self._apart(dataset, tuple(left), visit)) as results:
                for result, failed in results:
                    del left[0]
                    if not failed:
                        yield result
                    if time.monotonic() - start > _SECONDS:
                        return
            if not (left := left[1:]) or time.monotonic() - start > self._time_for_hangs:
                return

    def _is_known_bad(self, index: Any) -> bool:
        """Without a fork, such a sample would end the process again."""
        known, key = self._space.known, key_of(index)
        if key in known.lost or key in self.barred:
            return True
        paths = dataset_info.paths_of(self._dataset, index) if known.check_files else ()
        entries = filter(None, map(known.file, paths))
        return any(keeps_out(entry, self._space.rules) for entry in entries)

    @property
    def _time_for_hangs(self) -> float:
        """The batch waits for a probe, and may be late already."""
        return min(_SECONDS, max((self._space.rules.timeout or math.inf) / 4, 0.5))

    def _apart(self, dataset: Any, indices: Sequence[Any], visit: Get) -> Any:
        space, reads, draws = self._space, self._space.reads, self._space.random.snapshot()

        def run(dataset: Any, index: Any) -> tuple[Any, bool]:
            result, error = call_user_code(visit, dataset, index)
            return result, error is not None

        def in_child(index: Any) -> tuple[Any, bool]:
            torch.set_num_threads(1)
            space.progress.detach()
            trace.current.context, reads.cache = reads, None
            if index is indices[0]:
                space.random.restore(draws)  # Python seeds a child anew
                self._in_child = True
            return run(dataset, index)

        if _platform.CAN_FORK and indices:
            patience = min(self._time_for_hangs, 2.0) + 20 * space.record
            yield from _platform.in_fork(in_child, indices, patience, space.progress.beat)
        elif indices and (twin := call_user_code(_deep_copy, dataset)[0]) is not None:
            own, theirs = space.random, rng.RandomStates(generators.held(twin))
            for index in indices:
                with space.aside(), space.unheard():
                    try:
                        space.random = theirs
                        theirs.restore(draws)
                        result, draws = run(twin, index), theirs.snapshot()
                    finally:
                        space.random = own
                yield result

    def samples(self, indices: Sequence[Any], visit: Callable[[Any, Any], _T]) -> Iterator[_T]:
        """`visit(index, sample)` for those of the samples that load."""
        return self.each(indices, lambda dataset, index: visit(index, self.load(dataset, index)))

    def load(self, dataset: Any, index: Any, draws: rng.Snapshot | None = None) -> Any:
        """Within a probe: the sample, or its exception."""
        self._space.random.restore(draws or {})
        if draws and self._in_child:  # a generator that a sample makes for itself repeats too
            vars(random)["_urandom"] = vars(os)["urandom"] = random.Random(0).randbytes
        attempt = recovery.attempt(
            self._space, index, partial(self._get, dataset, index), watch=True
        )
        if attempt.error is not None:
            raise attempt.error
        return attempt.sample

    def load_twice(
        self, dataset: Any, index: Any, draws: rng.Snapshot | None = None
    ) -> tuple[Any, bool]:
        """Within a probe: the sample, and whether a load with the same draws repeats it."""
        self._space.random.hold(generators.held(dataset, with_globals=True))
        draws = self._space.random.snapshot() | (draws or {})
        first = fingerprint.digest(self.load(dataset, index, draws))
        sample = self.load(dataset, index, draws)
        return sample, fingerprint.digest(sample) == first

    def find_out(self, question: Question, tries: Sequence[Attempt], path: str | None) -> Answer:
        """`path` is the file that the last failure is plainly about."""
        if question == "storage":
            answer = self._storage(tries[-1], path)
            self.waiting = answer == "partly"
            return answer
        if question == "repeatable":
            last = tries[-1]
            own = list(self.each([last.index], lambda d, i: self.load_twice(d, i, last.draws)[1]))
            others = self.repeatable(last.index) if all(own) else False
            return "no" if others is False else "yes" if others or own else "blind"
        assert tries[0].error is not None
        if (
            tries[0].failed_on
            or (line := classify.users_line(tries[0].error)) in self._depends_on_sample
        ):
            return "yes"
        name = type(tries[0].error).__name__
        if (answer := self.others_load(tries[0].index, name, _FEW, tries[0].draws)) == "yes":
            self._depends_on_sample.add(line)
        return answer

    def watched(self, indices: Sequence[Any], visit: Callable[[Attempt], _T]) -> dict[Any, _T]:
        """By each sample's key, `visit` of a try that notes the files which it opens."""
        hear = cache(lambda: blame.hear_opens(self._space.reads.note_file))

        def run(dataset: Any, index: Any) -> tuple[Any, _T]:
            if _platform.CAN_FORK:
                hear()
            load = partial(self._get, dataset, index)
            return key_of(index), visit(recovery.attempt(self._space, index, load, watch=True))

        return dict(self.each(indices, run))

    def files_of(self, index: Any) -> tuple[str, ...]:
        """The files that a sample opens, and those beside it do not."""
        if not self._opens_files:
            return ()
        near = dataset_info.neighbours(self._dataset, index)
        found = self.watched([*near, index], lambda attempt: list(attempt.opened or ()))
        self._opens_files = any(found.values())
        own = found.pop(key_of(index), ())
        return tuple(path for path in own if not any(path in paths for paths in found.values()))

    def spread(self, like: Any, count: int) -> list[Any]:
        """Indices from all over the dataset or, where they are no numbers, from the sampler."""
        if isinstance(key_of(like), int):
            return dataset_info.spread(self._dataset, count)
        return self._near()[:count]

    def others_load(
        self, index: Any, error: str, count: int = _MANY, draws: rng.Snapshot | None = None
    ) -> Answer:
        """`"no"` where none loads, and some fail as this sample did. `error` names its type."""
        others = [*self.good, *self.spread(index, count)]
        others = [other for other in others if key_of(other) != key_of(index)]
        alike = False
        for kind in self._failures(others, draws):
            if kind is None:
                return "yes"
            alike |= kind == error
        return "no" if alike else "unknown"

    def _failures(self, indices: Sequence[Any], draws: rng.Snapshot | None) -> Iterator[str | None]:
        """The name of each sample's exception, or `None` for one that loads."""

        def failure(dataset: Any, index: Any) -> str | None:
            error = call_user_code(self.load, dataset, index, draws)[1]
            return None if error is None else type(error).__name__

        return (name for name in self.each(indices, failure) if name != Quarantined.__name__)

    def _storage(self, failed: Attempt, path: str | None) -> Answer:
        assert failed.error is not None
        cause, proven = classify.cause_of(failed.error), self._space.known.proven
        local = path is not None and "://" not in path
        folder = os.path.dirname(path or "") or "."
        if local and proven and cause == "missing" and _lacks_only(folder, path or ""):
            return "yes"
        answer = self.others_load(
            failed.index, type(failed.error).__name__, _FEW if proven else _MANY
        )
        if answer == "no" or self.waited_in_vain:
            return answer
        if (answer == "unknown" and self.good) or (local and not os.path.isdir(folder)):
            return "partly"
        near = dataset_info.neighbours(self._dataset, failed.index) if cause == "storage" else []
        away = list(self._failures(near, None)) == [type(failed.error).__name__] * 2
        return "partly" if away else "yes"

    def repeatable(self, index: Any) -> bool | None:
        """Whether samples stay the same when they are loaded twice, or `None` if no probe loads. An
        edit such as clipping a box has no effect on a third load, so later samples are asked."""
        if self._repeatable is None:
            others = dataset_info.following(self._dataset, index, _FEW)
            found = list(self.each(others, lambda *sample: self.load_twice(*sample)[1]))
            self._repeatable = all(found) if found else None
        return self._repeatable

    # What the readers ask about the whole dataset: see `trace.Context`.

    def named_files(self, count: int) -> list[tuple[str, ...]]:
        whole = dataset_info.without_subsets(self._dataset)
        with self._space.aside():
            found = [dataset_info.paths_of(whole, i) for i in dataset_info.spread(whole, count)]
        return list(filter(None, found))

    def survey(self, observe: Callable[[Callable[[], object]], _T], count: int) -> list[_T]:
        def visit(dataset: Any, index: int) -> _T:
            outer, context = dict(vars(trace.current)), trace.Context()
            context.rescue, context.memo = True, {}
            vars(trace.current).clear()
            trace.current.context = context
            try:
                return observe(partial(dataset.__getitem__, index))
            finally:
                vars(trace.current).clear()
                vars(trace.current).update(outer)

        whole = dataset_info.without_subsets(self._dataset)
        return list(self.each(dataset_info.spread(whole, count), visit, whole))


def _deep_copy(dataset: Any) -> Any:
    """A module that it holds is shared."""
    return copy.deepcopy(dataset, {id(module): module for module in list(sys.modules.values())})


def _lacks_only(folder: str, path: str) -> bool:
    """Whether a file is absent from a folder that has others, and so is no empty mount point."""
    try:
        with os.scandir(folder) as entries:
            return not os.path.exists(path) and any(entries)
    except OSError:
        return False
