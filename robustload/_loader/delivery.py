"""What happens to a task's result between its arrival and the user: dtypes, faults, the device."""

from collections.abc import Callable, Sequence
from typing import Any

from robustload._faults import classify
from robustload._faults.event import Event, FaultEvent
from robustload._faults.log import EpochLog
from robustload._faults.remote import RemoteError
from robustload._faults.types import Fault, LoadError
from robustload._fetch.config import BATCH, ERROR, BatchResult, FetchConfig
from robustload._fetch.dataset_info import length_of
from robustload._fetch.dtypes import DtypeTracker
from robustload._loader.device import Stager, staged_batch
from robustload._loader.mistakes import RepeatedStream
from robustload._loader.stats import EpochClock
from robustload._workers.task import Runner, Task

NoteBatch = Callable[[int, int, Sequence[Any], tuple[Fault, ...], Any], None]
"""Is given the fields of a `BatchInfo` for each batch that is delivered."""

_SKIP_WARNING = (
    "a bad sample is skipped, so its batch is shorter and outputs no longer line up with the "
    "dataset's rows. To put each output in its row: "
    "out[list(loader.last_batch.indices)] = model(x)"
)


class Delivery:
    def __init__(
        self,
        config: FetchConfig,
        runner: Runner,
        log: EpochLog,
        dtypes: DtypeTracker,
        stager: Stager | None,
        note_batch: NoteBatch,
        clock: EpochClock,
    ) -> None:
        self._config, self._runner, self.log = config, runner, log
        self._dtypes, self.stager, self._note_batch, self.clock = dtypes, stager, note_batch, clock
        self.repeats: RepeatedStream | None = None
        self._length = None if config.stream else length_of(config.dataset)
        self._renewed_at = 0
        self._faults: list[Fault] = []
        """Since the last batch that was delivered."""

    def indices_of(self, task: Task) -> Sequence[Any]:
        """Of the samples in an answered task's batch."""
        assert task.result is not None
        indices = task.result.indices
        return self._config.members(task.indices) if indices is None else indices

    def prepare(self, task: Task) -> None:
        """Unpack a batch, steady its dtypes, and put it where the user wants it. Call this at the
        batch's turn and no earlier: the dtypes that have been seen are part of a checkpoint."""
        assert task.result is not None
        if task.result.status != BATCH:
            return
        dataset, stager = self._config.dataset, self.stager
        indices = () if self._config.stream else self.indices_of(task)
        if stager is None:
            task.prepared = self._dtypes(task.take_batch(), dataset, indices)
            return
        try:
            staged = staged_batch(task)
            batch, events = self._dtypes(stager.on_host(staged), dataset, indices)
            task.prepared = stager.finish(staged, batch), events
        except Exception as error:
            if classify.is_interruption(error):
                raise
            # `settle` raises this, once the batch's faults have been counted.
            task.result = task.result._replace(status=ERROR, error=RemoteError(error))

    def settle(self, task: Task, result: BatchResult) -> None:
        """Count a task's samples and faults. Raises if the run must stop at this task."""
        config, budget = self._config, self.log.budget
        if self._length and budget.seen - self._renewed_at >= self._length:
            self._renewed_at = budget.seen
            self._renew()
        budget.seen += len(task.indices) if config.batched else 1
        if result.slowest is not None and result.slowest[0] > (self.clock.slowest or (0,))[0]:
            self.clock.slowest = result.slowest
        if self.repeats is not None and not self.repeats.take(task.worker, result):
            self.repeats = None
        if result.cache is not None:
            self.clock.count(result.cache)
        events: Sequence[Event] = result.events
        if task.prepared is not None and task.prepared[1]:
            events = [*events, *task.prepared[1]]
        stop = None
        if events:
            if config.mode == "skip" and not config.stream and any(map(_is_skip, events)):
                self.log.log.warn("skip", _SKIP_WARNING)
            stop = self.log.settle(events, self._faults, task.worker if config.stream else None)
        if stop is None and result.status == ERROR:
            stop = result.error.rebuild() if result.error else LoadError("robustload: stopped")
        if stop is not None:
            task.forget_answer()
            try:
                raise stop
            finally:
                del stop, result, events  # or the frame and the exception would keep each other

    def hand_over(self, task: Task, epoch: int, number: int, since: float) -> Any:
        """The finished batch. `since` is when the user began to wait for it."""
        batch, indices = task.prepared[0], self.indices_of(task)
        dataset = None if self._config.stream else self._config.dataset
        self._note_batch(epoch, number, indices, tuple(self._faults), dataset)
        self._faults.clear()
        self.clock.delivered(len(indices), since)
        task.forget_answer()
        return batch

    def _renew(self) -> None:
        """Under an endless sampler, each dataset's worth of samples counts as an epoch."""
        known = self.log.log.known
        had_losses, version = bool(self.log.budget.lost), known.files_version
        self.log.renew()
        if had_losses or version != known.files_version:
            self._runner.share_knowledge()


def _is_skip(event: Event) -> bool:
    return isinstance(event, FaultEvent) and event.lost and event.action == "skipped"
