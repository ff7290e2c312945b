"""After the default collation has failed: find the samples that do not fit the rest."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from robustload._batch import shapes
from robustload._faults import advice, classify
from robustload._faults.event import Incident, Obstacle
from robustload._faults.types import Cause
from robustload._fetch.rows import Abandoned, Rows
from robustload._fetch.workspace import Workspace

_VOTERS = 12
"""Other samples that are loaded to settle which shape is the usual one."""
_SURVEYED = 40
_MANY_ODD = 3
"""So many of the surveyed samples with other channels are a kind of sample, not damage."""

Others = Callable[[int, Callable[[Any], Any]], Iterator[Any]]
"""Gives what a function makes of each of so many checked samples from outside the batch."""
Misfit = Callable[[Any, Cause, str, BaseException, Obstacle | None, str], Incident]
"""The loss of a sample: from its index, the cause, the message, the error, any obstacle and why."""


class OddShapes:
    def __init__(self, space: Workspace, collate: Any, others: Others, misfit: Misfit) -> None:
        self._space, self._collate, self._others, self._misfit = space, collate, others, misfit
        self.earlier: deque[Any] = deque(maxlen=2)
        """A sample from each of the last batches, to say what shape they had."""
        self._channels_surveyed = False

    def losses(self, rows: Rows, error: BaseException) -> dict[int, Incident]:
        """By row. Raises where no sample is at fault."""
        good = rows.good()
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
        message, caught = classify.describe(error), self._space.capture(error)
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
            more = self._others(_VOTERS, lambda sample: shapes.shape_of(sample, by_dtype))
            usual = shapes.agreed(own, [*earlier, *more])
        if (need := shapes.needed_collation(own)) is None and usual is not None:
            return usual
        row, shape = next(pair for pair in found.items() if pair[1] != own[0])
        cause = _cause(shape, own[0])
        words = shapes.difference(shape, own[0])
        why = need or f"The samples agree on no shape. {advice.for_cause(cause)}"
        message = f"{classify.describe(error)}\n{words}"
        raise Abandoned(
            self._misfit(rows.indices[row], cause, message, error, "collation", f"{words}. {why}")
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
            raise Abandoned(self._misfit(index, cause, words, error, "collation", why))
        loss = self._misfit(index, cause, words, error, None, words)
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
        found = list(self._others(_SURVEYED, lambda sample: shapes.shape_of(sample, by_dtype)))
        odd = sum(shape != usual and _cause(shape, usual) == "channels" for shape in found)
        return odd >= _MANY_ODD and odd > max_bad * len(found)


def _cause(shape: shapes.Shape, usual: shapes.Shape) -> Cause:
    return "channels" if shapes.only_channels_differ(shape, usual) else "shape"
