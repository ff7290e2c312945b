"""What the fetchers of map-style datasets and of streams share: samples in, one batch out."""

import copy
import itertools
import traceback
from collections import deque
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from torch.utils.data import default_collate

from robustload import _rescue
from robustload._faults import policy, trace
from robustload._faults.caught import Caught
from robustload._faults.incident import Incident, Known, stamp_of
from robustload._faults.types import DecodeError, Kind, LabelError
from robustload._fetch import crumb, dtypes, generators, own_state, rng, shapes
from robustload._fetch.collate import Collator
from robustload._fetch.job import BATCH, EMPTY, END, ERROR, Job, Mark, Outcome
from robustload._fetch.witness import Witness, hear_opens

FAILURES = (Exception, SystemExit)
_NOTHING = nullcontext()


class Abort(Exception):
    """Ends a batch at once. Without a `cause`, the last incident says why."""

    def __init__(self, cause: Caught | None = None) -> None:
        self.cause = cause


def let_shutdown_pass(error: BaseException) -> None:
    """Raise a SystemExit that came from a signal handler: it only happened to land in a sample.

    A handler's frame is the one that was given the frame before it as an argument.
    """
    if isinstance(error, SystemExit):
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        for interrupted, frame in itertools.pairwise(frames):
            for value in frame.f_locals.values():
                if any(one is interrupted for one in (value if type(value) is tuple else (value,))):
                    raise error


class Rows:
    """A batch in the making. `holes` has the reason for each position that lacks a sample."""

    __slots__ = ("holes", "indices", "samples")

    def __init__(self, indices: list[Any], samples: Any) -> None:
        self.indices = indices
        self.samples = samples
        self.holes: dict[int, Incident] = {}

    def close_up(self) -> None:
        kept = [position for position in range(len(self.samples)) if position not in self.holes]
        self.indices = [self.indices[position] for position in kept]
        self.samples = [self.samples[position] for position in kept]
        self.holes = {}


class Fetcher:
    def __init__(
        self, job: Job, known: Known, trail: crumb.Crumb, collator: Collator, where: str
    ) -> None:
        self.job = job
        self.witness = Witness(trail, known, job.rescue, self._index_now)
        self._crumb = trail
        self._slots = trail.slots
        self._where = where
        self._collator = collator
        self._stock_collate = job.collate_fn is default_collate
        self._collate = collator if self._stock_collate else job.collate_fn
        self._watching: AbstractContextManager[Any] = _rescue.watching()
        self._routing: AbstractContextManager[Any] | None = None
        self._watch = rng.Watch()
        self._peek = rng.Watch()
        self._stale = True
        """The random state may have moved since the watch last looked."""
        self._rng_before: dict[str, Any] = {}
        self._earlier: deque[Any] = deque(maxlen=2)
        """A sample from each of the last batches, to say what shape they had."""
        self._stateful = job.tracks_state and own_state.gives_state(job.dataset)
        self._held = generators.held(job.dataset) if job.tracks_state else {}

    def begin(self, mark: Mark) -> None:
        """Start an epoch, or go on from where `mark` says."""
        if "dataset" in mark:
            own_state.load(self.job.dataset, mark["dataset"])
        generators.restore(self._held, mark.get("held", {}))
        rng.restore(mark)
        self._stale = True

    def set_rng(self, states: Mark) -> None:
        known = {} if self._stale else self._watch.states
        rng.restore({name: state for name, state in states.items() if state != known.get(name)})
        self._stale = True

    def fetch(
        self, indices: Any, own_rng: bool, given: Mapping[Hashable, Any] | None = None
    ) -> Outcome:
        """With `own_rng`, nothing else draws random numbers here, and the mark includes them.

        With `given`, the samples that are loaded already, the rest are loaded one by one.
        """
        witness, current = self.witness, trace.current
        moved = self._watch.changes() if self._stale or not own_rng else {}
        self._stale = False
        self._rng_before = self._watch.states
        outer, current.context = current.context, witness
        self._slots[crumb.BEAT] += 1
        batch = error = None
        try:
            with self._watching, self._guard():
                status, batch = self._batch(indices, given)
            changes = self._progress()
        except Abort as abort:
            status, error, changes = ERROR, abort.cause, {}
        except FAILURES as failure:
            let_shutdown_pass(failure)
            status, error, changes = ERROR, self._catch(failure), {}
        finally:
            current.context = outer
        if own_rng:
            changes = moved | changes | self._watch.changes()
        incidents: Sequence[Incident] = ()
        if witness.incidents:
            incidents, witness.incidents = witness.incidents, []
        try:
            return Outcome(status, batch, incidents, changes or None, error)
        finally:
            del batch  # a sample's exception may outlive this call, and it holds this frame

    def _batch(self, indices: Any, given: Mapping[Hashable, Any] | None) -> tuple[int, Any]:
        raise NotImplementedError

    def _index_now(self) -> Any:
        raise NotImplementedError

    def _fill(self, rows: Rows) -> None:
        """Leave no holes: put in other samples, with checked labels, or close up."""
        raise NotImplementedError

    def _blame(self, incident: Incident) -> None:
        """Add the sample's file to an incident, and say how it is to be remembered."""

    def _refit(self, rows: Rows, position: int, usual: shapes.Shape, dtypes: bool) -> bool:
        """Try to get a sample of the usual shape for a position that has an odd one."""
        return False

    def _witnesses(self, rows: Rows) -> list[Any]:
        """More samples, to settle which shape is the usual one."""
        return []

    def _progress(self) -> Mark:
        changes = {"dataset": own_state.state_of(self.job.dataset)} if self._stateful else {}
        if self._held:
            changes["held"] = generators.states(self._held)
        return changes

    def _guard(self) -> AbstractContextManager[Any]:
        """Watch the user's readers once some file or reader is known to be dangerous."""
        return self._attention(False, routine=True) if self.witness.known.wary else _NOTHING

    @contextmanager
    def _attention(self, fallback: bool, routine: bool = False) -> Iterator[None]:
        witness = self.witness
        hear_opens()
        if self._routing is None:
            self._routing = self._first_routing()
        before = witness.alert, witness.fallback, witness.routine
        with self._routing:
            witness.alert, witness.fallback = True, fallback and self.job.rescue
            witness.routine, witness.cleared = routine, None
            try:
                yield
            finally:
                witness.alert, witness.fallback, witness.routine = before

    def _first_routing(self) -> AbstractContextManager[Any]:
        """The first entry searches the program for readers, which is not the sample's time."""
        phase, self._slots[crumb.PHASE] = self._slots[crumb.PHASE], crumb.SETUP
        with (routing := _rescue.routing()):
            self._slots[crumb.PHASE] = phase
        return routing

    def _random_now(self) -> dict[str, Any]:
        self._peek.changes()
        return self._peek.states

    def _catch(self, error: BaseException) -> Caught:
        return Caught(error, self._where)

    def _abort(self, error: BaseException, incident: Incident, why: str = "") -> Abort:
        """Stop at one sample, with its own exception."""
        incident.outcome, incident.caught = "raised", incident.caught or self._catch(error)
        incident.record = incident.remember = False
        if why:
            incident.explain(why)
        self.witness.incidents.append(incident)
        return Abort()

    def _loss(
        self,
        index: Any,
        kind: Kind,
        message: str,
        error: BaseException | None,
        first: BaseException | None = None,
    ) -> Incident:
        """`first` is the exception to raise for it, where further tries ended in another."""
        incident = Incident(index, kind, "skipped", message)
        if error is not None:
            incident.caught = self._catch(first if first is not None else error)
        if isinstance(error, LabelError):
            incident.kind = "label"
            incident.label_error = copy.copy(error) if type(error) is LabelError else None
        if isinstance(error, DecodeError):
            incident.path, incident.keep_out = error.path, error._damaged
            incident.stamp = stamp_of(error.path)
        return incident

    def _lose(self, rows: Rows, position: int, incident: Incident) -> None:
        self.witness.incidents.append(incident)
        if self.job.mode == "raise":
            incident.outcome = "raised"
            raise Abort
        rows.holes[position] = incident

    def _checked(self, index: Any, sample: Any) -> tuple[Any, Incident | None]:
        """The sample with its labels in their final form, or the reason why it has none."""
        if self.job.checker is None:
            return sample, None
        notes = self.witness.incidents
        count = len(notes)
        try:
            sample = self.job.checker.check(sample)
        except LabelError as error:
            self.witness.discard_since(count)
            incident = self._loss(index, "label", policy.describe(error), error)
            self._blame(incident)
            if policy.is_bug(error):
                raise self._abort(error, incident) from None
            return None, incident
        for note in notes[count:]:
            note.index = index
        return sample, None

    def _check_labels(self, rows: Rows) -> None:
        if self.job.checker is None:
            return
        if not rows.holes and (checked := self.job.checker.check_all(rows.samples)) is not None:
            rows.samples = checked
            return
        rows.samples = list(rows.samples)
        for position, index in enumerate(rows.indices):
            if position not in rows.holes:
                self._slots[crumb.BEAT] += 1
                rows.samples[position], incident = self._checked(index, rows.samples[position])
                if incident is not None:
                    self._lose(rows, position, incident)

    def _assemble(self, rows: Rows) -> tuple[int, Any]:
        self._slots[crumb.PHASE] = crumb.COLLATE
        self._check_labels(rows)
        usual: tuple[shapes.Shape, bool] | None = None
        while True:
            if rows.holes:
                self._fill(rows)
                if not rows.samples:
                    return END if self.job.stream else EMPTY, None
                self._slots[crumb.PHASE] = crumb.COLLATE
            try:
                batch = self._collate(rows.samples if self.job.batched else rows.samples[0])
            except Exception as error:
                if not self._stock_collate or not self.job.batched:
                    raise
                usual = usual or self._usual_shape(rows, error)
                self._lose_odd(rows, *usual, error)
                continue
            if self._stock_collate:
                self._earlier.append(rows.samples[0])
            if self._collator.mixed:
                self._collator.mixed = False
                if self._stock_collate:
                    mixed = dtypes.within_batch(self.job.dataset, rows.indices, rows.samples)
                    self.witness.incidents.extend(mixed)
            return BATCH, batch

    def _usual_shape(self, rows: Rows, error: Exception) -> tuple[shapes.Shape, bool]:
        for by_dtype in (False, True):
            found = [shapes.shape_of(sample, by_dtype) for sample in rows.samples]
            if len(set(found)) > 1:
                earlier = [shapes.shape_of(sample, by_dtype) for sample in self._earlier]
                usual = shapes.agreed(found, earlier)
                if usual is None and len(found) < 8:
                    earlier += [shapes.shape_of(more, by_dtype) for more in self._witnesses(rows)]
                    usual = shapes.agreed(found, earlier)
                if (need := shapes.needed_collation(found)) is None and usual is not None:
                    return usual, by_dtype
                position = next(p for p, shape in enumerate(found) if shape != found[0])
                incident = self._loss(rows.indices[position], "shape", policy.describe(error), None)
                self._blame(incident)
                why = need or f"The samples agree on no shape. {policy.advice('shape', '')}"
                raise self._abort(error, incident, why)
        raise error

    def _lose_odd(self, rows: Rows, usual: shapes.Shape, by_dtype: bool, error: Exception) -> None:
        found = [shapes.shape_of(sample, by_dtype) for sample in rows.samples]
        odd = [position for position, shape in enumerate(found) if shape != usual]
        if not odd:
            raise error
        rows.samples = list(rows.samples)
        for position in odd:
            if not self._refit(rows, position, usual, by_dtype):
                message = shapes.difference(found[position], usual)
                incident = self._loss(rows.indices[position], "shape", message, error)
                incident.detail = message
                self._blame(incident)
                self._lose(rows, position, incident)
