"""After the default collation has failed: find the samples that do not fit the rest."""

from collections import deque
from typing import Any

from robustload._batch import shapes
from robustload._faults import advice, classify
from robustload._faults.event import Incident
from robustload._faults.remote import RemoteError
from robustload._faults.types import Cause
from robustload._fetch import recovery
from robustload._fetch.checks import Checks
from robustload._fetch.holes import Holes, good_rows
from robustload._fetch.rows import Abandoned, Rows
from robustload._fetch.source import Source
from robustload._fetch.workspace import Workspace

_VOTERS = 12
"""Other samples that are loaded to settle which shape is the usual one."""
_SURVEYED = 40
_MANY_ODD = 3
"""So many of the surveyed samples with other channels are a kind of sample, not damage."""


class OddShapes:
    def __init__(
        self, space: Workspace, source: Source, checks: Checks, holes: Holes, collate: Any
    ) -> None:
        self._space, self._source, self._checks, self._holes = space, source, checks, holes
        self._collate = collate
        self.earlier: deque[Any] = deque(maxlen=2)
        """A sample from each of the last batches, to say what shape they had."""
        self._channels_surveyed = False

    def lose(self, rows: Rows, error: BaseException) -> None:
        """Make holes of the odd samples. A reader that returns `None`, as OpenCV's does, may show
        only in a sample's shape, and such a sample is tried again."""
        space = self._space
        for row in rows.repeats:  # they may be copies of an odd one
            rows.samples[row] = None
        rows.repeats, rows.holes = {}, rows.repeats | rows.holes
        for row, loss in self._losses(rows, error).items():
            failed = recovery.first_try(space, rows.indices[row], error, None)
            if failed.failed_read is None or not space.rules.rescue:
                self._holes.lose(rows, row, loss)
                continue
            with space.aside():
                result = recovery.recover(space, self._source, failed)
            if isinstance(result, recovery.Loaded):
                result = self._checks.checked(loss.index, result.sample)
            self._holes.settle(rows, row, result)

    def _losses(self, rows: Rows, error: BaseException) -> dict[int, Incident]:
        """By row. Raises where no sample is at fault."""
        good = good_rows(rows)
        for by_dtype in (False, True):
            found = {row: shapes.shape_of(rows.samples[row], by_dtype) for row in good}
            if len(set(found.values())) > 1:
                usual = self._usual(rows, found, by_dtype, error)
                odd = {row: shape for row, shape in found.items() if shape != usual}
                return {
                    row: self._loss(rows.indices[row], shape, usual, by_dtype, error)
                    for row, shape in odd.items()
                }
        field = shapes.field_that_fails([rows.samples[row] for row in good], self._collate)
        if field is None:
            raise error
        why = (
            f"The default collation cannot take {field}. Return a tensor, an array, a number or a "
            "str there, or give the DataLoader a collate_fn."
        )
        message, caught = classify.describe(error), RemoteError(error, self._space.worker)
        raise Abandoned(
            Incident(None, "lost", "bug", message, error=caught, detail=why, obstacle="collation")
        )

    def _usual(
        self, rows: Rows, found: dict[int, shapes.Shape], by_dtype: bool, error: BaseException
    ) -> shapes.Shape:
        own = list(found.values())
        earlier = [shapes.shape_of(sample, by_dtype) for sample in self.earlier]
        usual = shapes.agreed(own, earlier)
        if usual is None and len(own) < 8:
            more = self._other_shapes(_VOTERS, by_dtype)
            usual = shapes.agreed(own, [*earlier, *more])
        if (need := shapes.needed_collation(own)) is None and usual is not None:
            return usual
        row, shape = next(pair for pair in found.items() if pair[1] != own[0])
        cause = _cause(shape, own[0])
        words = shapes.difference(shape, own[0])
        why = need or f"The samples agree on no shape. {advice.for_cause(cause)}"
        message = f"{classify.describe(error)}\n{words}"
        raise Abandoned(
            self._checks.misfit(
                rows.indices[row], cause, message, error, "collation", f"{words}. {why}"
            )
        )

    def _loss(
        self,
        index: Any,
        shape: shapes.Shape,
        usual: shapes.Shape,
        by_dtype: bool,
        error: BaseException,
    ) -> Incident:
        cause, words = _cause(shape, usual), shapes.difference(shape, usual)
        fix = advice.for_cause(cause)
        if cause == "channels" and self._many_differ(usual, by_dtype):
            why = f"{words}. Many other samples are like it. {fix}"
            raise Abandoned(self._checks.misfit(index, cause, words, error, "collation", why))
        loss = self._checks.misfit(index, cause, words, error, None, words)
        if cause == "channels":
            self._space.warn("channels", f"{loss.sample}: {words}. {fix}")
        return loss

    def _many_differ(self, usual: shapes.Shape, by_dtype: bool) -> bool:
        """Dropping all the grey images of a mixed dataset would bias it, so that is an obstacle
        before any is dropped, unless the budget allows for their share."""
        max_bad = self._space.rules.max_bad
        if self._channels_surveyed or not isinstance(max_bad, float):
            return False
        self._channels_surveyed = True
        found = self._other_shapes(_SURVEYED, by_dtype)
        odd = sum(shape != usual and _cause(shape, usual) == "channels" for shape in found)
        return odd >= _MANY_ODD and odd > max_bad * len(found)

    def _other_shapes(self, count: int, by_dtype: bool) -> list[shapes.Shape]:
        """Of checked samples from outside the batch."""

        def shape(index: Any, sample: Any) -> list[shapes.Shape]:
            return [shapes.shape_of(one, by_dtype) for one in self._checks.passed(index, sample)]

        return [one for found in self._source.others(count, shape) for one in found]


def _cause(shape: shapes.Shape, usual: shapes.Shape) -> Cause:
    return "channels" if shapes.only_channels_differ(shape, usual) else "shape"
