"""The rows of a batch whose samples fail. One that no further try loads becomes a hole, which is
filled with a copy of a good sample, or closed up, as `outcome` says."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Any

from robustload._batch import form
from robustload._faults import outcome
from robustload._faults.event import Incident, key_of
from robustload._faults.rules import Form
from robustload._fetch.checks import Checks
from robustload._fetch.recovery import Attempt, Loaded, recover
from robustload._fetch.rows import Abandoned, Opaque, Rows
from robustload._fetch.source import Source
from robustload._fetch.workspace import Workspace
from robustload._user import dataset_info
from robustload._user.boundary import call_user_code
from robustload._user.copies import copied

_SURVEYED = 512
_SPARES = 8


class Holes:
    def __init__(self, space: Workspace, source: Source, checks: Checks) -> None:
        self._space, self._source, self._checks = space, source, checks
        self.form: Form | None = None
        """Found out at the first loss that depends on it."""

    def settle(self, rows: Rows, row: int, result: Attempt | Loaded | Incident) -> None:
        """Give a row its sample, or make it a hole. A failed try is first taken to its end."""
        if isinstance(result, Attempt):
            result = recover(self._space, self._source, result)
        self._source.settled(rows, row, result)
        if isinstance(result, Incident):
            self.lose(rows, row, result)
        elif row < len(rows.samples):  # a stream takes back a row that was only its restart
            rows.samples[row] = result.sample

    def lose(self, rows: Rows, row: int, loss: Incident) -> None:
        if loss.obstacle is not None or self._space.rules.strict:
            raise Abandoned(loss)
        rows.samples[row], rows.holes[row] = None, loss

    def fill(self, rows: Rows, number: int) -> None:
        """Leave no holes: put in copies of good samples, or close up."""
        rules, source, good = self._space.rules, self._source, good_rows(rows)
        if not good and (first := rows.holes[min(rows.holes)]) and source.nothing_loads(first):
            rows.holes = {}
            raise Abandoned(replace(first, obstacle="all fail"))
        if outcome.needs_form(rules) and self.form is None:
            self.form = self._find_form(rows)
        if outcome.treatment(rules, self.form) == "stop":
            raise Abandoned
        if outcome.repeats(rules, self.form, whole=not good) or None in rows.holes.values():
            chosen = [
                (index, self._checks.checked(index, one)) for index, one in source.chosen(rows)
            ]
            if fit := [(index, one.sample) for index, one in chosen if isinstance(one, Loaded)]:
                return _put_copies(rows, fit, 0)
            own = [(rows.indices[row], rows.samples[row]) for row in good]
            if stand_ins := own or list(islice(self.spares(rows), min(len(rows.holes), _SPARES))):
                return _put_copies(rows, stand_ins, 0 if rules.format_1 else number)
            source.do_without(rows)
        return self.close_up(rows)

    def close_up(self, rows: Rows) -> None:
        """Take out the holes, which makes the batch shorter, and report their losses."""
        kept = [row for row in range(len(rows.samples)) if row not in rows.holes]
        self._space.events += [loss for _, loss in sorted(rows.holes.items()) if loss is not None]
        rows.indices = [rows.indices[row] for row in kept]
        rows.samples = [rows.samples[row] for row in kept]
        rows.repeats = {kept.index(row): loss for row, loss in rows.repeats.items()}
        rows.checked, rows.holes = len(kept), {}

    def report(self, rows: Rows) -> None:
        """When the work on a batch has ended: report the losses of its holes, filled or not."""
        self._space.events += [
            replace(loss, substitute=(rows.indices[row],)) if row in rows.repeats else loss
            for row, loss in sorted((rows.holes | rows.repeats).items())
            if loss is not None
        ]

    def spares(self, rows: Rows) -> Iterator[tuple[Any, Any]]:
        """Checked samples from outside the batch, best first, each after its index."""
        for index, sample, is_checked in self._source.spares(rows):
            for fit in [sample] if is_checked else self._checks.passed(index, sample):
                yield index, fit

    def note_unplaced_losses(self, rows: Rows) -> None:
        """A pipeline reports some losses that leave no hole, such as a shard's."""
        lost = any(isinstance(one, Incident) and one.is_loss for one in self._space.events)
        if lost and outcome.needs_form(self._space.rules) and self.form is None:
            self.form = self._find_form(rows)

    def _find_form(self, rows: Rows) -> Form | None:
        def traits(index: Any, sample: Any) -> tuple[Any, form.Traits]:
            inner = call_user_code(dataset_info.innermost, self._space.config.dataset, index)[0]
            own = {key_of(index), inner and key_of(inner[1])}
            whole = sample.batch if type(sample) is Opaque else sample
            return key_of(index), form.traits_of(whole, own)

        good, seen = good_rows(rows), set[Any]()
        near = (traits(rows.indices[row], rows.samples[row]) for row in good)
        found = chain(self._source.others(_SURVEYED, traits), near)
        spare = (traits(*one) for one in islice(self.spares(rows), 0 if good else 1))
        distinct = (one for key, one in found if not (key in seen or seen.add(key)))  # type: ignore[func-returns-value]
        judge = partial(form.form_of, trained_on=self._space.rules.trained_on)
        return judge(distinct, all_over=self._source.all_over) or judge(one for _, one in spare)


def good_rows(rows: Rows) -> list[int]:
    """The rows that hold a sample of their own."""
    samples = enumerate(rows.samples)
    return [row for row, sample in samples if sample is not None and row not in rows.repeats]


def _put_copies(rows: Rows, stand_ins: Sequence[tuple[Any, Any]], turn: int) -> None:
    """Put a copy of one of these samples, which come with their indices, into each hole."""
    rows.indices = list(rows.indices)
    for number, row in enumerate(sorted(rows.holes), turn):
        rows.indices[row], sample = stand_ins[number % len(stand_ins)]
        rows.samples[row] = copied(sample)
    rows.repeats, rows.holes = rows.repeats | rows.holes, {}
