"""A map-style dataset as a source. Clean samples take one tight loop, and are loaded once."""

import operator
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from time import perf_counter
from types import NoneType
from typing import Any, TypeVar

from torch.utils.data import default_collate

from robustload._faults import classify, outcome, policy, trace
from robustload._faults.classify import ReturnedNone
from robustload._faults.event import Blame, Incident, key_of
from robustload._faults.types import Cause, DecodeError
from robustload._fetch import progress, recovery
from robustload._fetch.config import Orders, Where, WorkerState
from robustload._fetch.probes import Probes
from robustload._fetch.reads import keeps_out, kept_out
from robustload._fetch.recovery import Answer, Attempt, Loaded, Origin
from robustload._fetch.rows import Abandoned, Opaque, Rows
from robustload._fetch.source import SPARE_EVERY
from robustload._fetch.workspace import Workspace
from robustload._platform import path_key
from robustload._user import blame, dataset_info, own_state, rng
from robustload._user.boundary import call_user_code
from robustload._user.copies import copied

_T = TypeVar("_T")
Candidates = Callable[[Where], list[Any]]
_SMALL_BATCH = 2


class IndexedSource:
    all_over = True

    def __init__(self, space: Workspace, candidates: Candidates, stateful: bool) -> None:
        self._space, self.candidates, self._stateful = space, candidates, stateful
        config, self._slots = space.config, space.progress.slots
        self._dataset, self._batched = config.dataset, config.batched
        # A Subset always has `__getitems__`, which mostly just loops.
        inner = getattr(dataset_info.without_subsets(config.dataset), "__getitems__", None)
        self._in_one_call = bool(
            config.batched and inner and hasattr(config.dataset, "__getitems__")
        )
        self.probes = Probes(space, self.get, lambda: candidates("later") + candidates("earlier"))
        vars(space.reads).update(named_files=self.probes.named_files, survey=self.probes.survey)
        self._draws: rng.Snapshot | None = None
        """The random state before the sample in hand, where that is known."""
        self._watch_draws = True
        """Whether to take that for each sample. A dataset that draws nothing is spared the cost."""
        self._has_drawn = False
        self._finished: list[Any] = []

    def reset(self, state: WorkerState, at_once: bool) -> None:
        self._files, self.probes.waited_in_vain = blame.FileUse(self._dataset), False
        self._spare: dict[str, Any] | None = state.get("spare")
        self._spare_sample: Any = None
        self._spare_is_new, self._keeps_spare = False, outcome.may_repeat(self._space.rules)

    def get_state(self) -> WorkerState | None:
        if not (self._stateful or self._spare_is_new):
            return None
        changes = WorkerState(dataset=own_state.state_of(self._dataset)) if self._stateful else {}
        if self._spare_is_new and self._spare is not None:
            changes["spare"], self._spare_is_new = self._spare, False
        return changes

    def rows(self, number: int, asked: Any, before: rng.Snapshot, orders: Orders | None) -> Rows:
        indices = (
            asked if self._batched and type(asked) is list else self._space.config.members(asked)
        )
        self._space.indices, self._asked, self._number = indices, asked, number
        self._before, self._orders, known = before, orders, self._space.known
        self._special: dict[int, Incident | Loaded] = {}
        """By row: the samples that are not to be loaded."""
        if known.lost or known.check_files or orders is not None:
            self.probes.barred = set(orders.lost if orders else ())
            self._screen(indices)
        self._singly = self._in_one_call and bool(self._special or (orders and orders.singly))
        self._failed_call: Attempt | None = None
        return Rows(indices)

    def next(self, rows: Rows) -> Attempt | Incident | None:
        indices, samples = rows.indices, rows.samples
        if self._in_one_call and not self._singly and indices and not samples:
            self._all_at_once(rows)
        while (row := len(samples)) < len(indices) and not self._finished:
            if (special := self._special.get(row)) is not None:
                samples.append(special.sample if isinstance(special, Loaded) else None)
                if isinstance(special, Incident):
                    return special
                continue
            complete, error = call_user_code(self._load, rows)
            if samples and samples[-1] is not None:
                self.probes.good, self._space.known.proven = [indices[len(samples) - 1]], True
            if not complete:
                samples.append(None)
                if error is None and self._in_one_call and not self._space.rules.format_1:
                    rows.nones = True  # as from one call, so that later samples get the same draws
                    continue
                self._draws = self._failed_draws()
                return recovery.first_try(
                    self._space, indices[len(samples) - 1], error, self._draws
                )
        return None

    def _load(self, rows: Rows) -> bool:
        """Load up to the next special row. False at a sample that is `None`."""
        slots, samples, special = self._slots, rows.samples, self._special
        first, stop = len(samples), None
        if special:
            stop = min((row for row in special if row > first), default=None)
        indices: Iterable[Any] = rows.indices[first:stop]
        if self._watch_draws:
            indices = self._noting_draws(indices)
        dataset = _Singly(self) if self._in_one_call else self._dataset
        position, clock = progress.POSITION, perf_counter
        slots[position], slots[progress.PHASE], times = first, progress.SAMPLE, [clock()]
        try:
            for slots[position], index in enumerate(indices, first):
                if (sample := dataset[index]) is None:
                    return False
                samples.append(sample)
                times.append(clock())
        finally:
            if times[-1] - times[0] > self._space.record:
                seconds = list(map(operator.sub, times[1:], times))
                self._space.took(most := max(seconds), rows.indices[first + seconds.index(most)])
        return True

    def _noting_draws(self, indices: Iterable[Any]) -> Iterator[Any]:
        """Takes the random state before each sample, until the dataset is seen to draw nothing."""
        snapshot = self._space.random.snapshot
        for index in indices:
            self._draws = snapshot()
            yield index
        if not self._has_drawn:
            self._watch_draws = self._has_drawn = bool(rng.moved(self._before, snapshot()))

    def _failed_draws(self) -> rng.Snapshot | None:
        if self._watch_draws:
            return self._draws
        if not rng.moved(self._before, self._space.random.snapshot()):
            return self._before
        self._watch_draws = self._has_drawn = True
        return None

    def _all_at_once(self, rows: Rows) -> None:
        space, count, start = self._space, len(rows.indices), perf_counter()
        self._slots[progress.PHASE] = progress.GETITEMS
        samples, error = call_user_code(self._dataset.__getitems__, self._asked)
        self._singly = True
        stock = space.config.collate_fn is default_collate
        if (
            space.rules.format_1
            and stock
            and type(samples) is list
            and NoneType in map(type, samples)
        ):
            samples = None  # such a batch was then loaded again, which moved the later draws
        if samples is None:
            self._failed_call = failed = recovery.first_try(space, None, error, self._before)
            assert failed.error is not None
            is_bug = recovery.cause_of(failed.error) == "bug"
            if is_bug or not self._can_load_again(rows.indices):
                raise Abandoned(
                    recovery.loss(space, self, [failed], "bug" if is_bug else "not repeatable")
                )
            space.random.restore(self._before)
            return
        space.took((perf_counter() - start) / count, rows.indices[0])
        self.probes.good, space.known.proven = rows.indices[:1], True
        if type(samples) is list and len(samples) == count:
            rows.samples += samples
            rows.nones = any(sample is None for sample in samples)
        else:
            self._finished = [samples]
            rows.samples += [Opaque(None)] * count

    def _can_load_again(self, indices: list[Any]) -> bool:
        """Where no probe loads, and no sample has, the single loads will show why."""
        found = self.probes.repeatable(indices[0])
        return not self._space.known.proven if found is None else found

    def get(self, dataset: Any, index: Any) -> Any:
        """One sample, which is not `None`."""
        if (sample := self._get(dataset, index)) is None:
            raise ReturnedNone
        return sample

    def _get(self, dataset: Any, index: Any) -> Any:
        if not self._in_one_call:
            return dataset[index]
        samples = dataset.__getitems__([index])
        if type(samples) is list and len(samples) == 1:
            return samples[0]
        return None if samples is None else Opaque(samples)

    def settled(self, rows: Rows, row: int, result: Loaded | Incident) -> None:
        self._failed_call = None
        self.probes.waited_in_vain |= self.probes.waiting and isinstance(result, Incident)
        self.probes.waiting = False
        # A sample that is remembered is not tried at its later turns, so this turn must draw no
        # numbers either, or a resumed run would differ from an unbroken one.
        if (
            isinstance(result, Incident)
            and not result.exits
            and result.result == "lost"
            and result.blame.every_time
        ):
            self._space.random.restore(self._draws or {})

    def is_over(self, rows: Rows) -> bool:
        return False

    def finish(self, rows: Rows) -> Any:
        samples, space = rows.samples, self._space
        if self._in_one_call:
            if (failed := self._failed_call) is not None and failed.error is not None:
                words = (
                    f"{classify.describe(failed.error)} (in __getitems__; each then loaded alone)"
                )
                space.events.append(
                    Incident(None, "retried", classify.cause_of(failed.error), words)
                )
                self._failed_call = None
            if self._finished:
                return self._finished.pop()
            if Opaque in map(type, samples):
                self._slots[progress.PHASE] = progress.GETITEMS
                return self._dataset.__getitems__(rows.indices)
        due = self._spare is None or not self._number % SPARE_EVERY
        small = self._keeps_spare and len(samples) <= _SMALL_BATCH
        if due and small and rows.indices is space.indices and samples[0] is not None:
            self._spare = {"index": rows.indices[0], "random": self._before}
            self._spare_sample, self._spare_is_new = copied(samples[0]), True
        return samples if self._batched else samples[0]

    # What is known beforehand.

    def _screen(self, indices: list[Any]) -> None:
        """To ask a dataset for its files runs the user's code, so a clean run never does."""
        known, rules, orders = self._space.known, self._space.rules, self._orders
        ask = known.check_files and not dataset_info.announces_reads(self._dataset)
        plain = not (ask or (orders and (orders.lost or orders.given))) and set(
            map(type, indices)
        ) == {int}
        if plain and known.lost.keys().isdisjoint(indices):
            return
        for row, (index, key) in enumerate(zip(indices, map(key_of, indices), strict=True)):
            if orders and key in orders.given:
                self._special[row] = Loaded(pickle.loads(orders.given[key]))
            elif orders and key in orders.lost:
                self._special[row] = orders.lost[key]
            elif key in known.lost and self._still_lost(index, known.lost[key]):
                self._special[row] = replace(known.lost[key], index=index)
            elif ask:
                for path in dataset_info.paths_of(self._dataset, index):
                    if (entry := known.file(path)) is not None and keeps_out(entry, rules):
                        self._special[row] = kept_out(index, path, entry)
                        self.probes.barred.add(key)

    def _still_lost(self, index: Any, loss: Incident) -> bool:
        hung_for, path = loss.exits[-1].hung_for if loss.exits else None, loss.blame.path
        if not outcome.stays_out(loss.public_kind, hung_for, self._space.rules):
            return False
        if path is None:
            return True
        own = dataset_info.paths_of(self._dataset, index)  # its files may have changed their order
        same_file = not own or path_key(path) in map(path_key, own)
        return same_file and self._space.known.file(path) is not None

    # A sample that has failed.

    def limits(self, tries: Sequence[Attempt], cause: Cause) -> tuple[bool, bool]:
        return True, True

    def again(self, tries: Sequence[Attempt], watch: bool) -> Attempt:
        index, start = tries[0].index, perf_counter()
        attempt = recovery.attempt(
            self._space, index, partial(self.get, self._dataset, index), watch=watch
        )
        self._space.took(perf_counter() - start, index)
        return attempt

    def alone(self, index: Any, suspect: bool) -> Attempt:
        """One sample, for a trial. Its files are noted first, since the process may not live."""
        space, dataset = self._space, self._dataset

        def load() -> Any:
            for path in (own := dataset_info.paths_of(dataset, index)):
                space.reads.note_file(path)
            if suspect and not own:
                blame.hear_opens(space.reads.note_file)
            return self.get(dataset, index)

        trace.current.context, space.indices = space.reads, ()
        return recovery.attempt(space, index, load, watch=True)

    def find_out(self, question: policy.Question, tries: Sequence[Attempt]) -> Answer:
        return self.probes.find_out(question, tries, self._plain(tries[-1]))

    def origin(self, tries: Sequence[Attempt], cause: Cause, message: str, lost: bool) -> Origin:
        last, index = tries[-1], tries[-1].index
        if not lost or cause in policy.TRANSIENT - {"missing"}:
            return Origin(Blame(self._plain(last)), message)
        assert last.error is not None
        named, own = (
            classify.files_named_by(last.error),
            dataset_info.paths_of(self._dataset, index),
        )
        # No good sample can be reading a file that is missing.
        certain = isinstance(last.error, DecodeError) or cause in ("missing", "permission")
        if (path := named[0] if named and certain else last.failed_on) is None:
            found = self._files.blame(index, named, own)
            if not (found.path or found.candidates):
                seen = self.probes.files_of(index) or last.opened or ()
                found = Blame(None, tuple(sorted({*blame.files_in_frames(last.error), *seen})))
            return Origin(found, blame.explained(message, found, self._dataset, index))
        state = (last.opened or {}).get(path)
        damaged = getattr(last.error, "_damaged", False) and state is not None
        bad = damaged and not self._files.neighbours_name(path, index)  # as the pages of a TIFF do
        # Random draws may have picked the file, as mixup picks a partner.
        certain = path in own or all(one.draws is not None and not one.drew for one in tries)
        return Origin(Blame(path, (), state, bad, bad and certain), message)

    def _plain(self, failed: Attempt) -> str | None:
        """The file that a failure is plainly about."""
        if isinstance(failed.error, DecodeError) and failed.error.path is not None:
            return failed.error.path
        named = [] if failed.error is None else classify.files_named_by(failed.error)
        own = dataset_info.paths_of(self._dataset, failed.index)
        return failed.failed_on or next((one[0] for one in (named, own) if len(one) == 1), None)

    def misfit(self, index: Any, cause: Cause, message: str) -> Origin:
        if own := dataset_info.paths_of(self._dataset, index):
            found = self._files.blame(index, (), own[-1:] if cause == "label" else own[:1])
        else:
            opened = self.probes.files_of(index)
            found = Blame(opened[0]) if len(opened) == 1 else Blame(None, opened)
        return Origin(found, blame.explained(message, found, self._dataset, index))

    # Samples from outside the batch.

    def chosen(self, rows: Rows) -> list[tuple[Any, Any]]:
        picker, space, found = self._orders and self._orders.picker, self._space, list[Any]()
        bad = {key_of(rows.indices[row]) for row in rows.holes}
        while picker and len(found) < len(rows.holes):
            offer = picker.pick([index for index, _ in found], bad)
            if not offer or not self.probes.repeatable(index := offer[0]):
                return []
            with space.unheard():
                first = recovery.attempt(space, index, partial(self.get, self._dataset, index))
                result = first if first.error is None else recovery.recover(space, self, first)
            if isinstance(result, Incident):
                bad.add(key_of(index))
            else:
                found.append((index, result.sample))
        return found

    def spares(self, rows: Rows) -> Iterator[tuple[Any, Any, bool]]:
        probes, spare = self.probes, self._spare
        if spare is not None and self._spare_sample is None:  # another process had loaded it
            load = partial(probes.load, draws=spare["random"])
            tries = probes.each([spare["index"]] * 2, load)  # a fault may pass
            yield from ((spare["index"], one, False) for one in islice(tries, 1))
        elif spare is not None:
            yield spare["index"], self._spare_sample, True
        # An earlier sample may have been edited already, which a later one has not.
        earlier = probes.each(
            self.candidates("earlier"), lambda d, i: (i, *probes.load_twice(d, i))
        )
        yield from (
            (index, one, False)
            for index, one, same in earlier
            if same and probes.repeatable(index) is not False
        )
        yield from probes.samples(self.candidates("later"), lambda *pair: (*pair, False))

    def do_without(self, rows: Rows) -> None:
        if self._space.rules.keep != "nothing":
            _, loss = rows.holes.popitem()
            raise Abandoned(loss and replace(loss, obstacle="no substitute"))

    def others(self, count: int, visit: Callable[[Any, Any], _T]) -> Iterator[_T]:
        like = (self._space.indices or [0])[0]
        indices = self.candidates("listed")[:count] or self.probes.spread(like, count)
        return self.probes.samples(indices, visit)

    def nothing_loads(self, loss: Incident) -> bool:
        """After a whole batch is lost: whether samples from all over the dataset fail alike."""
        if self._space.known.proven or loss.result != "lost" or loss.exits:
            return False
        name = ReturnedNone.__name__ if loss.error is None else loss.error.name
        return self.probes.others_load(loss.index, name) == "no"


class _Singly:
    """Looks like a dataset, and calls `__getitems__` for one sample at a time."""

    def __init__(self, source: IndexedSource) -> None:
        self._source = source

    def __getitem__(self, index: Any) -> Any:
        return self._source._get(self._source._dataset, index)
