"""What happens to a task's result between its arrival and the user: dtypes, faults, the device."""

from collections.abc import Callable, Sequence
from typing import Any

from robustload._batch.dtypes import DtypeTracker
from robustload._device.stager import Stager, staged_batch
from robustload._epoch.batches import Batches
from robustload._epoch.stats import EpochClock
from robustload._faults.event import Event, Incident
from robustload._faults.log import EpochLog
from robustload._faults.remote import RemoteError
from robustload._faults.types import Fault
from robustload._fetch.config import BATCH, END, BatchResult, FetchConfig
from robustload._user.boundary import call_user_code
from robustload._user.dataset_info import length_of
from robustload._workers.task import Runner, Task


class Delivery:
    def __init__(
        self,
        config: FetchConfig,
        runner: Runner,
        log: EpochLog,
        dtypes: DtypeTracker,
        stager: Stager | None,
        batches: Batches,
        clock: EpochClock,
    ) -> None:
        self._config, self._runner, self.log, self._dtypes = config, runner, log, dtypes
        self.stager, self.batches, self.clock, self._rules = stager, batches, clock, log.rules
        self.watch: Callable[[int, BatchResult], bool] | None = None
        """Is given each worker's results, for as long as it returns true."""
        self._dataset = None if config.stream else config.dataset
        self._length = self._renew_at = 0 if config.stream else length_of(config.dataset) or 0
        self._faults: list[Fault] = []
        """Since the last batch that was delivered."""

    def take(self, task: Task, epoch: int, number: int) -> Any:
        """Count an answered task's samples and faults, and give its batch, if it has one. Raises if
        the run stops at this task. Call this at the task's turn and no earlier: the dtypes that
        have been seen are part of a checkpoint."""
        result, log, config = task.result, self.log, self._config
        assert result is not None
        status, _, events, _, error, indices, slowest, details = result
        log.rules = (task.orders and task.orders.rules) or self._rules
        if self._length and log.seen >= self._renew_at:
            self._renew()
        log.seen += len(task.indices) if config.batched else 1
        if indices is None:
            indices = (
                task.indices
                if config.batched and type(task.indices) is list
                else config.members(task.indices)
            )
        batch = None
        if status == BATCH:
            log.log.known.proven = True
            if self.stager is None:
                batch, casts = self._dtypes(
                    task.batch(), self._dataset, () if config.stream else indices
                )
            else:
                prepared, failure = call_user_code(self._staged, self.stager, task, indices)
                batch, casts = prepared or (None, ())
                error = None if failure is None else RemoteError(failure)
            events = [*events, *casts] if casts else events
        task.forget_answer()
        if slowest is not None and slowest[0] > (self.clock.slowest or (0,))[0]:
            self.clock.slowest = slowest
        if details is not None:
            log.log.known.proven |= details.proven
            log.seen += details.read
            if details.cache or details.fuse:
                self.clock.count(details.cache, details.fuse)
        if self.watch is not None and not self.watch(task.worker, result):
            self.watch = None
        if self._runner.news:
            self.take_news()
        if events or error is not None:
            log.settle(events, self._faults, details.form if details else None, error)
        if status == BATCH:
            faults, self._faults = (self._faults, []) if self._faults else ((), self._faults)
            repeats = details.repeats if details else ()
            self.batches.add((epoch, number, indices, faults, repeats, self._dataset))
            self.clock.samples += len(indices)
        elif status == END:
            log.seen -= len(task.indices) if config.batched else 1
        return batch

    def _staged(
        self, stager: Stager, task: Task, indices: Sequence[Any]
    ) -> tuple[Any, Sequence[Event]]:
        staged = staged_batch(task)
        batch, casts = self._dtypes(
            stager.on_host(staged), self._dataset, () if self._config.stream else indices
        )
        return stager.finish(staged, batch), casts

    def take_news(self) -> None:
        news, self._runner.news[:] = self._runner.news[:], []
        self.log.settle(news, [])

    def sum_up(self) -> None:
        """At the end of the epoch. It may be called again."""
        self.log.summarise()
        self.clock.report()

    def abandon(self, pending: Sequence[Task]) -> None:
        """Let go of the batches that were loaded ahead. The ends of processes go on record."""
        events = [event for task in pending if task.result for event in task.result.events]
        for incident in (*events, *self._runner.unreported()):
            if isinstance(incident, Incident) and incident.exits and incident.result != "kept out":
                self.log.put_on_record(incident)
        for task in pending:
            task.forget_answer()

    def _renew(self) -> None:
        """Under an endless sampler, each dataset's worth of samples counts as an epoch."""
        self._renew_at = self.log.seen + self._length
        self.log.renew()
        if self.log.seen > 16 * self._length:
            self.batches.of_epoch = None
