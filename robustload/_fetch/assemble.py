"""Turn loaded samples into a batch: check them, fill the holes, and collate."""

from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Protocol

from torch.utils.data import default_collate

from robustload._faults import advice, classify
from robustload._faults.event import FaultEvent
from robustload._faults.types import Cause
from robustload._fetch import checks, dtypes, progress, shapes
from robustload._fetch.collate import Collator
from robustload._fetch.config import BATCH, EMPTY
from robustload._fetch.none_samples import NoneFilter
from robustload._fetch.rows import Rows
from robustload._fetch.sample_loader import Failed, Loaded
from robustload._fetch.workspace import Workspace

_VOTERS = 12
"""Other samples that are loaded to settle which shape is the usual one."""
_SURVEYED = 40
_MANY_ODD = 3
"""So many of the surveyed samples with other channels are a kind of sample, not damage."""


class Source(Protocol):
    """Where a batch's samples come from: a map-style dataset, or a stream."""

    def fill(self, rows: Rows) -> None:
        """Leave no holes: put in other samples, which have been checked, or close up."""

    def with_file(self, loss: FaultEvent) -> FaultEvent:
        """The loss of a sample that did load, with its file."""

    def rescued(self, index: Any) -> Loaded | None:
        """The sample loaded again, if a fallback decoder then had to read its image."""

    def other_samples(self, rows: Rows, count: int) -> Iterator[Any]:
        """Checked samples from outside the batch, as far as any can be had."""


class Assembler:
    def __init__(self, workspace: Workspace, collator: Collator) -> None:
        self._workspace, self._config, self._collator = workspace, workspace.config, collator
        self._stock = self._config.collate_fn is default_collate
        self.collate = collator if self._stock else self._config.collate_fn
        self.nones = NoneFilter(workspace, offered=self._config.batched and not self._stock)
        self._earlier: deque[Any] = deque(maxlen=2)
        """A sample from each of the last batches, to say what shape they had."""
        self._channels_surveyed = False

    def assemble(self, rows: Rows, source: Source, *, checked: bool = False) -> tuple[int, Any]:
        config, slots = self._config, self._workspace.progress.slots
        slots[progress.PHASE] = progress.COLLATE
        if not checked and (config.checker is not None or config.check_finite):
            self.check(rows, source)
        usual: tuple[shapes.Shape, bool] | None = None
        while True:
            if rows.holes:
                source.fill(rows)
                if not rows.samples:
                    return EMPTY, None
            slots[progress.PHASE] = progress.COLLATE
            if rows.has_none and any(sample is None for sample in rows.samples):
                return self.nones.collate(rows, lambda: source.other_samples(rows, _VOTERS))
            try:
                batch = self.collate(rows.samples if config.batched else rows.samples[0])
            except Exception as error:
                if not self._stock or not config.batched:
                    raise
                self._workspace.raise_if_interruption(error)
                failure = error
            else:
                break
            usual = usual or self._usual_shape(rows, source, failure)
            self._lose_odd(rows, source, *usual, failure)
            del failure  # its frames hold the part of the batch that was collated
        if self._stock:
            self._earlier.append(rows.samples[0])
        if self._collator.mixed:
            self._collator.mixed = False
            if self._stock:
                rows.events += dtypes.within_batch(config.dataset, rows.indices, rows.samples)
        return BATCH, batch

    def check(self, rows: Rows, source: Source, first: int = 0) -> None:
        """Check the samples from position `first` on, and make a hole of each that fails."""
        config = self._config
        if config.checker and not (first or rows.holes or rows.has_none or config.check_finite):
            checked = config.checker.check_all(rows.samples)
            if checked is not None:
                rows.samples = checked
                return
        rows.samples = list(rows.samples)
        for position in range(first, len(rows.samples)):
            if position in rows.holes or rows.samples[position] is None:
                continue
            self._workspace.progress.beat()
            result = checks.check(self._workspace, rows.indices[position], rows.samples[position])
            if isinstance(result, Failed):
                loss = source.with_file(result.event)
                rows.lose(position, loss.stopping() if loss.cause == "bug" else loss, config.mode)
                self._workspace.progress.slots[progress.PHASE] = progress.COLLATE
            else:
                rows.samples[position] = result.sample
                rows.events += result.notes

    def _usual_shape(
        self, rows: Rows, source: Source, error: Exception
    ) -> tuple[shapes.Shape, bool]:
        """The shape that a sample should have, and whether dtypes are part of it."""
        for by_dtype in (False, True):
            found = [shapes.shape_of(sample, by_dtype) for sample in rows.samples]
            if len(set(found)) == 1:
                continue
            earlier = [shapes.shape_of(sample, by_dtype) for sample in self._earlier]
            usual = shapes.agreed(found, earlier)
            if usual is None and len(found) < 8:
                more = source.other_samples(rows, _VOTERS)
                usual = shapes.agreed(found, earlier + [shapes.shape_of(m, by_dtype) for m in more])
            if (need := shapes.needed_collation(found)) is None and usual is not None:
                return usual, by_dtype
            position = next(p for p, shape in enumerate(found) if shape != found[0])
            loss = self._odd(rows, source, position, found[position], found[0], error)
            why = need or f"The samples agree on no shape. {advice.for_cause(loss.cause)}"
            loss = replace(loss, message=f"{classify.describe(error)}\n{loss.message}")
            raise rows.stopped_by(loss.stopping(why))
        if (field := shapes.field_that_fails(rows.samples, self.collate)) is None:
            raise error
        why = (
            f"The default collation cannot take {field}. Return a tensor, an array, a number or a "
            "str there, or give the DataLoader a collate_fn."
        )
        caught = self._workspace.capture(error)
        event = FaultEvent(None, "bug", "raised", classify.describe(error), error=caught)
        raise rows.stopped_by(event.stopping(why))

    def _lose_odd(
        self, rows: Rows, source: Source, usual: shapes.Shape, by_dtype: bool, error: Exception
    ) -> None:
        found = [shapes.shape_of(sample, by_dtype) for sample in rows.samples]
        odd = [position for position, shape in enumerate(found) if shape != usual]
        if not odd:
            self._usual_shape(rows, source, error)
            raise error
        rows.samples = list(rows.samples)
        for position in odd:
            if self._rescue(rows, source, position, usual, by_dtype):
                continue
            loss = self._odd(rows, source, position, found[position], usual, error)
            if loss.cause == "channels":
                fix = advice.for_cause(loss.cause)
                if self._has_many_channel_counts(rows, source, usual, by_dtype):
                    loss = loss.stopping(f"Many other samples are like it. {fix}")
                else:
                    self._workspace.warn("channels", f"{loss.sample}: {loss.detail}. {fix}")
            rows.lose(position, loss, self._config.mode)

    def _odd(
        self,
        rows: Rows,
        source: Source,
        position: int,
        shape: shapes.Shape,
        usual: shapes.Shape,
        error: Exception,
    ) -> FaultEvent:
        cause: Cause = "channels" if shapes.only_channels_differ(shape, usual) else "shape"
        words, caught = shapes.difference(shape, usual), self._workspace.capture(error)
        loss = FaultEvent(rows.indices[position], cause, "skipped", words, error=caught)
        return source.with_file(replace(loss, detail=words))

    def _rescue(
        self, rows: Rows, source: Source, position: int, usual: shapes.Shape, by_dtype: bool
    ) -> bool:
        """A reader that returns `None`, as OpenCV's does, may show only in a sample's shape."""
        workspace, index = self._workspace, rows.indices[position]
        before = workspace.random.snapshot()
        if position not in rows.substituted and (again := source.rescued(index)) is not None:
            result = checks.check(workspace, index, again.sample)
            if isinstance(result, Loaded) and shapes.shape_of(result.sample, by_dtype) == usual:
                rows.samples[position] = result.sample
                rows.events += [*again.notes, *result.notes]
                return True
        workspace.random.restore(before)
        return False

    def _has_many_channel_counts(
        self, rows: Rows, source: Source, usual: shapes.Shape, by_dtype: bool
    ) -> bool:
        """Dropping all the grey images of a mixed dataset would bias it, so that stops the run
        before any is dropped, unless `max_bad` allows for their share."""
        max_bad = self._config.max_bad
        if self._channels_surveyed or not isinstance(max_bad, float):
            return False
        self._channels_surveyed = True
        found = [shapes.shape_of(one, by_dtype) for one in source.other_samples(rows, _SURVEYED)]
        odd = sum(shape != usual and shapes.only_channels_differ(shape, usual) for shape in found)
        return odd >= _MANY_ODD and odd > max_bad * len(found)
