"""Make one batch from a source: load the samples, check them, fill the holes, and collate."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Any

from torch.utils.data import default_collate

from robustload._batch import dtypes, finite, form
from robustload._batch.collate import Collator
from robustload._faults import classify
from robustload._faults.classify import ReturnedNone
from robustload._faults.event import Blame, Incident, Obstacle, key_of
from robustload._faults.rules import Form
from robustload._faults.types import Cause, Kind, LabelError
from robustload._fetch import progress
from robustload._fetch.config import BATCH, EMPTY, END
from robustload._fetch.indexed import Opaque
from robustload._fetch.nones import NoneFilter
from robustload._fetch.odd_shapes import OddShapes
from robustload._fetch.reads import FailedRead
from robustload._fetch.recovery import Loaded, recover
from robustload._fetch.rows import Abandoned, Rows
from robustload._fetch.source import Source
from robustload._fetch.workspace import Attempt, Workspace
from robustload._user import dataset_info
from robustload._user.boundary import call_user_code

_SURVEYED = 512
_SPARES = 8
_LEFT_OUT = "the dataset gave None, which collate_fn left out"


class Assembler:
    def __init__(self, space: Workspace, source: Source, collator: Collator) -> None:
        config = self._config = space.config
        self._space, self._source, self._collator = space, source, collator
        self._stock = config.collate_fn is default_collate
        self._collate = collator if self._stock else config.collate_fn
        self._checks = config.checker is not None or config.check_finite
        self._nones = NoneFilter(space, possible=config.batched and not self._stock)
        self._odd = OddShapes(space, collator, self._other_samples, self._misfit)
        self.form: Form | None = None
        """Found out at the first loss that depends on it."""

    def make(self, rows: Rows, number: int) -> tuple[int, Any]:
        """The status and the batch. Raises `Abandoned`, or the error of `collate_fn`."""
        source, slots = self._source, self._space.progress.slots
        while True:
            while (failed := source.next(rows)) is not None:
                self._failed(rows, len(rows.samples) - 1, failed)
            if self._space.events and self._config.stream:
                self._find_form_for_losses(rows)
            if source.is_over(rows):
                return END, None
            slots[progress.PHASE] = progress.COLLATE
            if rows.nones:
                self._judge_nones(rows)
            if self._checks:
                self._check(rows)
            if rows.holes:
                self._fill(rows, number)
                continue  # a stream has further samples for a batch that has closed up
            if not rows.samples:
                return EMPTY, None
            samples = source.finish(rows)
            slots[progress.PHASE] = progress.COLLATE
            batch, error = call_user_code(self._collate, samples)
            if rows.nones:
                return self._without_nones(rows, batch, error)
            if error is None:
                break
            if not (self._stock and self._config.batched) or samples is not rows.samples:
                raise error
            self._lose_odd(rows, error)
            del error  # its frames hold the part of the batch that was collated
        if self._stock:
            self._odd.earlier.append(rows.samples[0])
        if self._collator.mixed:
            self._collator.mixed = False
            if self._stock:
                self._space.events += dtypes.within_batch(
                    self._config.dataset, rows.indices, rows.samples
                )
        return BATCH, batch

    def _find_form_for_losses(self, rows: Rows) -> None:
        """A pipeline reports some losses that leave no hole, such as a shard's."""
        events = list(self._space.events)
        lost = any(isinstance(event, Incident) and event.is_loss for event in events)
        if lost and self._space.rules.needs_form and self.form is None:
            self.form = self._form(rows, rows.good())

    def _failed(self, rows: Rows, row: int, failed: Attempt | Incident) -> None:
        if isinstance(failed, Incident):
            return self._settle(rows, row, failed)
        if isinstance(failed.error, ReturnedNone) and self._nones.filters is not False:
            self._space.reads.heard += failed.heard
            rows.nones = True
            return self._source.settled(rows, row, Loaded(None))
        return self._settle(rows, row, recover(self._space, self._source, failed))

    def _settle(self, rows: Rows, row: int, result: Loaded | Incident) -> None:
        self._source.settled(rows, row, result)
        if isinstance(result, Incident):
            self._lose(rows, row, result)
        elif row < len(rows.samples):  # a stream takes back a row that was only its restart
            rows.samples[row] = result.sample

    def _lose(self, rows: Rows, row: int, loss: Incident) -> None:
        if loss.obstacle is not None or self._space.rules.strict:
            raise Abandoned(loss)
        rows.samples[row], rows.holes[row] = None, loss

    def _misfit(
        self,
        index: Any,
        cause: Cause,
        message: str,
        error: BaseException | None,
        obstacle: Obstacle | None = None,
        detail: str = "",
    ) -> Incident:
        blame, message, key, _ = self._source.misfit(index, cause, message)
        caught = None if error is None else self._space.capture(error)
        kind: Kind | None = "label" if isinstance(error, LabelError) else None
        return Incident(
            index, "lost", cause, message, blame, caught, detail, obstacle, kind=kind, key=key
        )

    def _judge_nones(self, rows: Rows) -> None:
        """Unless `collate_fn` filters them out, each is a fault."""
        own = [sample for row, sample in enumerate(rows.samples) if row not in rows.holes]
        needs_one = self._space.rules.keep != "nothing" and not rows.good()
        if self._nones.takes(own, lambda: self._spares(rows)) and not needs_one:
            return
        rows.nones = False
        for row, index in enumerate(rows.indices):
            if rows.samples[row] is None and row not in rows.holes:
                failed = self._space.failed(index, None, None)
                with self._space.aside():
                    self._settle(rows, row, recover(self._space, self._source, failed))

    def _without_nones(
        self, rows: Rows, batch: Any, error: BaseException | None
    ) -> tuple[int, Any]:
        if error is not None and rows.good():
            raise error
        reads = self._space.reads
        for row, index in enumerate(rows.indices):
            if rows.samples[row] is None:
                failed = [one for one in reads.take_of(index) if isinstance(one, FailedRead)]
                own = (
                    ()
                    if self._config.stream
                    else dataset_info.paths_of(self._config.dataset, index)
                )
                unread = Incident(
                    index, "filtered", "none", _LEFT_OUT, Blame(own[0] if own else None)
                )
                rows.holes[row] = reads.handled(failed[-1], _LEFT_OUT) if failed else unread
        self._space.events += rows.close_up()
        return (BATCH, batch) if error is None else (EMPTY, None)

    def _check(self, rows: Rows) -> None:
        """Check the rows that are new, and make a hole of each that fails."""
        checker, first, rows.checked = self._config.checker, rows.checked, len(rows.samples)
        if Opaque in map(type, rows.samples[:1]):
            if checker is None:
                return
            raise TypeError(
                "labels= checks one sample at a time, so __getitems__ must return a list with one "
                "sample for each index"
            )
        plain = not (first or rows.holes or rows.nones or self._config.check_finite)
        if checker and plain and (checked := checker.check_all(rows.samples)) is not None:
            rows.samples = checked
            return
        for row in range(first, len(rows.samples)):
            if rows.samples[row] is not None:
                result = self._checked(rows.indices[row], rows.samples[row])
                if isinstance(result, Incident):
                    self._lose(rows, row, result)
                else:
                    rows.samples[row] = result.sample
        self._space.progress.slots[progress.PHASE] = progress.COLLATE

    def _checked(self, index: Any, sample: Any) -> Loaded | Incident:
        """The sample with its labels in their final form, or its loss."""
        if (checker := self._config.checker) is not None and type(sample) is not Opaque:
            self._space.checking(index)
            try:
                sample = checker.check(sample)
            except LabelError as error:
                self._space.reads.take_of(index)
                cause = classify.cause_of(error)
                obstacle: Obstacle | None = "bug" if cause == "bug" else None
                return self._misfit(index, cause, classify.describe(error), error, obstacle)
        if self._config.check_finite and (field := finite.field_that_is_not(sample)) is not None:
            return self._misfit(index, "non-finite", f"{field} holds NaN or infinity", None)
        return Loaded(sample)

    def _fill(self, rows: Rows, number: int) -> None:
        """Leave no holes: put in copies of good samples, or close up."""
        rules, source, good = self._space.rules, self._source, rows.good()
        if not good and (first := rows.holes[min(rows.holes)]) and source.nothing_loads(first):
            rows.holes = {}
            raise Abandoned(replace(first, obstacle="all fail"))
        if rules.needs_form and self.form is None:
            self.form = self._form(rows, good)
        if rules.treatment(self.form) == "stop":
            raise Abandoned
        if rules.repeats(self.form, whole=not good) or None in rows.holes.values():
            chosen = [
                (index, self._checked(index, sample)) for index, sample in source.chosen(rows)
            ]
            if fit := [(index, one.sample) for index, one in chosen if isinstance(one, Loaded)]:
                rows.fill(fit, 0)
                return
            stand_ins = [(rows.indices[row], rows.samples[row]) for row in good]
            if stand_ins := stand_ins or list(
                islice(self._spares(rows), min(len(rows.holes), _SPARES))
            ):
                rows.fill(stand_ins, number)
                return
            source.do_without(rows)
        self._space.events += rows.close_up()

    def _spares(self, rows: Rows) -> Iterator[tuple[Any, Any]]:
        """A substitute's own repairs are counted at its own turn."""
        for index, sample, is_checked in self._source.spares(rows):
            with self._space.unheard():
                result = Loaded(sample) if is_checked else self._checked(index, sample)
            if isinstance(result, Loaded):
                yield index, result.sample

    def _form(self, rows: Rows, good: list[int]) -> Form | None:
        def traits(index: Any, sample: Any) -> tuple[Any, form.Traits]:
            inner = call_user_code(dataset_info.innermost, self._config.dataset, index)[0]
            own = {key_of(index), inner and key_of(inner[1])}
            return key_of(index), form.traits_of(
                sample.batch if type(sample) is Opaque else sample, own
            )

        near = (traits(rows.indices[row], rows.samples[row]) for row in good)
        seen: set[Any] = set()
        found = chain(self._source.others(_SURVEYED, traits), near)
        spare = (traits(*one) for one in islice(self._spares(rows), 0 if good else 1))
        distinct = (one for key, one in found if not (key in seen or seen.add(key)))  # type: ignore[func-returns-value]
        judge = partial(form.form_of, trained_on=self._space.rules.trained_on)
        return judge(distinct, all_over=self._source.all_over) or judge(one for _, one in spare)

    def _other_samples(self, count: int, visit: Callable[[Any], Any]) -> Iterator[Any]:
        def checked(index: Any, sample: Any) -> list[Any]:
            with self._space.unheard():
                result = self._checked(index, sample)
            return [visit(result.sample)] if isinstance(result, Loaded) else []

        return chain.from_iterable(self._source.others(count, checked))

    def _lose_odd(self, rows: Rows, error: BaseException) -> None:
        """A reader that returns `None`, as OpenCV's does, may show only in a sample's shape."""
        rows.unfill()
        for row, loss in self._odd.losses(rows, error).items():
            failed = self._space.failed(rows.indices[row], error, None)
            if failed.failed_read is None or not self._space.rules.rescue:
                self._lose(rows, row, loss)
                continue
            with self._space.aside():
                result = recover(self._space, self._source, failed)
            checked = (
                self._checked(loss.index, result.sample) if isinstance(result, Loaded) else result
            )
            self._settle(rows, row, checked)
