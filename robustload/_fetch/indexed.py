"""Batches of a map-style dataset. Clean samples take one tight loop; the rest is for faults."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

from robustload._faults import policy, trace
from robustload._faults.incident import Incident, key_of
from robustload._fetch import crumb, rng, shapes, sources
from robustload._fetch.fetcher import FAILURES, Abort, Rows, let_shutdown_pass
from robustload._fetch.job import BATCH, EMPTY
from robustload._fetch.sample import Opaque, ReturnedNone, SampleFetcher, Try
from robustload._fetch.witness import Quarantined

Spares = Callable[[list[Any], set[Hashable]], list[Any]]
"""From the substitutes taken so far and the keys of bad samples: the next substitute, in a list
that is empty when there is none."""

_FAILURES = (*FAILURES, Quarantined)
_NONE_GIVEN: Mapping[Hashable, Any] = {}
_SUBSTITUTE_TRIES = 1000


class IndexedFetcher(SampleFetcher):
    def __init__(self, spares: Spares, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._spares = spares
        self._indices: list[Any] = []
        self._replaced: dict[int, Incident] = {}
        self._bad: set[Hashable] = set()

    def alone(self, index: Any) -> tuple[Try, bool]:
        """Load one sample apart from any batch. Also says whether it had to be rescued."""
        trace.current.context = self.witness
        with self._watching, self._aside():
            result = self.attempt(index)
            return result, any(note.outcome == "rescued" for note in self.witness.incidents)

    def _index_now(self) -> Any:
        phase = self._slots[crumb.PHASE]
        if phase == crumb.SAMPLE:
            return self._indices[self._slots[crumb.POSITION]]
        return self._index if phase == crumb.NAMED else None

    def _batch(self, indices: Any, given: Mapping[Hashable, Any] | None) -> tuple[int, Any]:
        wanted = self._indices = list(indices) if self.job.batched else [indices]
        if self._replaced or self._bad:
            self._replaced, self._bad = {}, set()
        try:
            if given is not None:
                rows = self._one_by_one(wanted, given)
            elif self._getitems is None:
                rows = self._in_a_loop(wanted)
            else:
                rows = self._all_at_once(indices, wanted)
                if type(rows.samples) is not list:
                    return self._collate_opaque(rows.samples)
            if len(rows.holes) < len(wanted):
                position = min(set(range(len(wanted))) - rows.holes.keys()) if rows.holes else 0
                self._good = [wanted[position]]
                if type(rows.samples[position]) is Opaque:
                    return self._assemble_opaque(rows)
            elif wanted:
                self._rule_out_a_bug(rows.holes[0])
            return self._assemble(rows)
        finally:
            if self.witness.incidents:
                self._complete_incidents(wanted)

    def _in_a_loop(self, indices: list[Any]) -> Rows:
        dataset, slots = self.job.dataset, self._slots
        screening = self._screen.concerns(indices)
        samples: list[Any] = []
        rows = Rows(indices, samples)
        slots[crumb.POSITION] = 0
        slots[crumb.PHASE] = crumb.SAMPLE
        position_slot = crumb.POSITION
        for position, index in enumerate(indices):
            slots[position_slot] = position
            if screening and (incident := self._screen.loss_of(index)) is not None:
                sample = None
            else:
                error: BaseException
                try:
                    sample = dataset[index]
                    if sample is not None:
                        samples.append(sample)
                        continue
                    error = ReturnedNone()
                except _FAILURES as failure:
                    let_shutdown_pass(failure)
                    error = failure
                if self._retry_would_shift_augmentations(error):
                    return self._one_by_one(indices, _NONE_GIVEN, {position: error})
                if samples and samples[-1] is not None:
                    self._good = [indices[position - 1]]
                self._drop_notes_of(index)
                sample, incident = self._load(index, error)
                slots[crumb.PHASE] = crumb.SAMPLE
            samples.append(sample)
            if incident is not None:
                self._lose(rows, position, incident)
        return rows

    def _retry_would_shift_augmentations(self, error: BaseException) -> bool:
        """The failed try may have drawn numbers. Only a fresh start of the batch undoes that."""
        return (
            self.job.retries > 0
            and policy.may_pass(error)
            and self._random_now() != self._rng_before
        )

    def _drop_notes_of(self, index: Any) -> None:
        notes = self.witness.incidents
        while notes and notes[-1].index is index and notes[-1].outcome in ("rescued", "repaired"):
            notes.pop()

    def _one_by_one(
        self,
        indices: list[Any],
        given: Mapping[Hashable, Any],
        errors: Mapping[int, BaseException] | None = None,
    ) -> Rows:
        rng.restore(self._rng_before)
        self.witness.discard_since(0)
        rows = Rows(indices, [None] * len(indices))
        for position, index in enumerate(indices):
            if key_of(index) in given:
                rows.samples[position] = given[key_of(index)]
                continue
            rows.samples[position], incident = self._load(index, (errors or {}).get(position))
            if incident is not None:
                self._lose(rows, position, incident)
            else:
                self._good = [index]
        return rows

    def _all_at_once(self, asked: Any, indices: list[Any]) -> Rows:
        if self._screen.concerns(indices) and any(map(self._screen.loss_of, indices)):
            return self._one_by_one(indices, _NONE_GIVEN)
        self._slots[crumb.PHASE] = crumb.GETITEMS
        try:
            samples = self._getitems(asked)
            if samples is None or (type(samples) is list and any(s is None for s in samples)):
                raise ReturnedNone("__getitems__ returned None")
        except _FAILURES as error:
            let_shutdown_pass(error)
            if policy.is_bug(error):
                raise
            message = f"{policy.describe(error)} (in __getitems__; each sample then loaded alone)"
        else:
            whole = type(samples) is list and len(samples) == len(indices)
            return Rows(indices, samples if whole else _Finished(samples))
        rows = self._one_by_one(indices, _NONE_GIVEN)
        if all(note.outcome in ("warned", "repaired") for note in self.witness.incidents):
            self.witness.incidents.append(Incident(None, "error", "retried", message))
        return rows

    def _collate_opaque(self, finished: "_Finished") -> tuple[int, Any]:
        if self.job.checker is not None:
            raise TypeError(
                "labels= checks one sample at a time, so __getitems__ must return a list with "
                f"one sample for each index; it returned a {type(finished.batch).__name__}"
            )
        self._good = self._indices[:1]
        self._slots[crumb.PHASE] = crumb.COLLATE
        return BATCH, self._collate(finished.batch)

    def _assemble_opaque(self, rows: Rows) -> tuple[int, Any]:
        if rows.holes:
            self._fill(rows)
        if not rows.indices:
            return EMPTY, None
        self._slots[crumb.PHASE] = crumb.GETITEMS
        with self._aside_notes(), self._attention(fallback=True):
            finished = _Finished(self._getitems(rows.indices))
        return self._collate_opaque(finished)

    def _rule_out_a_bug(self, first: Incident) -> None:
        """A whole batch is lost. If nothing else loads either, no file is to blame."""
        if first.kind in ("crash", "hang") or (not first.caught and not first.remember):
            return  # known already, and judged then
        if not self._others_load(first.index):
            self.witness.discard_since(0)
            first.outcome, first.record, first.remember = "raised", False, False
            first.explain(
                "Every sample that was tried fails, so the cause is in the code or "
                "the set-up rather than in one file. Nothing was quarantined."
            )
            self.witness.incidents.append(first)
            raise Abort

    def _fill(self, rows: Rows) -> None:
        whole = len(rows.holes) == len(rows.samples)
        if self.job.mode == "skip" and not (whole and self.job.keep_batches) and not self._replaced:
            rows.close_up()
            return
        rows.indices = list(rows.indices)
        self._bad.update(key_of(rows.indices[position]) for position in rows.holes)
        for position, incident in sorted(rows.holes.items()):
            if position in self._replaced:  # the substitute did not fit; it has a turn of its own
                self.witness.incidents.remove(incident)
            incident = self._replaced.setdefault(position, incident)
            rows.indices[position], rows.samples[position] = self._substitute(incident)
            incident.outcome, incident.substitute = "replaced", rows.indices[position]
        rows.holes = {}

    def _substitute(self, lost: Incident) -> tuple[Any, Any]:
        failures = []
        for _ in range(_SUBSTITUTE_TRIES):
            self._slots[crumb.PHASE] = crumb.IDLE
            taken = [done.substitute for done in self._replaced.values() if done is not lost]
            offer = self._spares(taken, self._bad)
            if not offer:
                break
            index = offer[0]
            with self._aside_notes():  # its rescues and repairs are counted at its own turn
                sample, incident = self._load_unsuspected(index)
                if incident is None and type(sample) is not Opaque:
                    sample, incident = self._checked(index, sample)
            if incident is None:
                return index, sample
            self._bad.add(key_of(index))
            failures.append(incident)
        self.witness.incidents.remove(lost)
        self.witness.incidents.extend(failures)
        lost.outcome = "raised"
        lost.explain("No good sample could be found to take its place.")
        self.witness.incidents.append(lost)
        raise Abort

    def _refit(self, rows: Rows, position: int, usual: shapes.Shape, dtypes: bool) -> bool:
        """A reader that returns None, as OpenCV's does, shows only in a sample's shape."""
        if not self.job.rescue or position in self._replaced:
            return False
        index, notes = rows.indices[position], self.witness.incidents
        count, before = len(notes), self._random_now()
        sample = self.attempt(index).sample
        if any(note.outcome == "rescued" for note in notes[count:]):
            sample, incident = self._checked(index, sample)
            if incident is None and shapes.shape_of(sample, dtypes) == usual:
                rows.samples[position] = sample
                return True
        self.witness.discard_since(count)
        rng.restore(before)
        return False

    def _witnesses(self, rows: Rows) -> list[Any]:
        with self._aside():
            tries = [result for result in self._others(rows.indices[0], 12) if result.error is None]
            checked = [self._checked(None, result.sample) for result in tries]
        return [sample for sample, incident in checked if incident is None]

    def _complete_incidents(self, indices: list[Any]) -> None:
        for incident in self.witness.incidents:
            if not self._good:  # nothing has loaded, so the fault may be in the code
                incident.record = False
            if incident.outcome not in ("rescued", "repaired"):
                continue
            if incident.index is None:  # noted inside __getitems__
                owners = (
                    i for i in indices if incident.path in sources.paths_of(self.job.dataset, i)
                )
                incident.index = next(owners, None)
            elif incident.path is None:
                paths = sources.paths_of(self.job.dataset, incident.index)
                incident.path = paths[-1] if paths else None


class _Finished:
    """What `__getitems__` returned, where that is not one sample for each index."""

    def __init__(self, batch: Any) -> None:
        self.batch = batch
