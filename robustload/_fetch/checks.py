"""Check samples that have loaded: their labels, and that their numbers are finite."""

from collections.abc import Iterator
from typing import Any

from robustload._batch import finite
from robustload._faults import classify
from robustload._faults.event import Incident, Obstacle
from robustload._faults.remote import RemoteError
from robustload._faults.types import Cause, Kind, LabelError
from robustload._fetch import progress
from robustload._fetch.recovery import Loaded
from robustload._fetch.rows import Opaque, Rows
from robustload._fetch.source import Source
from robustload._fetch.workspace import Workspace


class Checks:
    def __init__(self, space: Workspace, source: Source) -> None:
        self._space, self._source = space, source
        self._checker, self._finite = space.config.checker, space.config.check_finite
        self.wanted = self._checker is not None or self._finite

    def losses(self, rows: Rows) -> Iterator[tuple[int, Incident]]:
        """Check the rows that are new, and give each that fails with its loss."""
        checker, first, rows.checked = self._checker, rows.checked, len(rows.samples)
        if Opaque in map(type, rows.samples[:1]):
            if checker is None:
                return
            raise TypeError(
                "labels= checks one sample at a time, so __getitems__ must return a list with one "
                "sample for each index"
            )
        plain = not (first or rows.holes or rows.nones or self._finite)
        if checker and plain and (checked := checker.check_all(rows.samples)) is not None:
            rows.samples = checked
            return
        for row in range(first, len(rows.samples)):
            if rows.samples[row] is not None:
                result = self.checked(rows.indices[row], rows.samples[row])
                if isinstance(result, Incident):
                    yield row, result
                else:
                    rows.samples[row] = result.sample
        self._space.progress.slots[progress.PHASE] = progress.COLLATE

    def checked(self, index: Any, sample: Any) -> Loaded | Incident:
        """The sample with its labels in their final form, or its loss."""
        if self._checker is not None and type(sample) is not Opaque:
            self._space.checking(index)
            try:
                sample = self._checker.check(sample)
            except LabelError as error:
                self._space.reads.take_of(index)
                cause = classify.cause_of(error)
                obstacle: Obstacle | None = "bug" if cause == "bug" else None
                return self.misfit(index, cause, classify.describe(error), error, obstacle)
        if self._finite and (field := finite.field_that_is_not(sample)) is not None:
            return self.misfit(index, "non-finite", f"{field} holds NaN or infinity", None)
        return Loaded(sample)

    def passed(self, index: Any, sample: Any) -> list[Any]:
        """For a sample from outside the batch, whose repairs are counted at its own turn: a list
        with its final form, or an empty one."""
        with self._space.unheard():
            result = self.checked(index, sample)
        return [result.sample] if isinstance(result, Loaded) else []

    def misfit(
        self,
        index: Any,
        cause: Cause,
        message: str,
        error: BaseException | None,
        obstacle: Obstacle | None = None,
        detail: str = "",
    ) -> Incident:
        """The loss of a sample that did load, and then did not fit."""
        blame, message, key, _ = self._source.misfit(index, cause, message)
        caught = None if error is None else RemoteError(error, self._space.worker)
        kind: Kind | None = "label" if isinstance(error, LabelError) else None
        return Incident(
            index, "lost", cause, message, blame, caught, detail, obstacle, kind=kind, key=key
        )
