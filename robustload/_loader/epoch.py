"""One epoch: hand out the sampler's batches in torch's order, and deliver them in that order.

The epoch's `position` is immutable, and one assignment moves it past a batch. So a checkpoint is
right at any instant, even in a signal handler. Whatever an interruption leaves half done is thrown
away, and the work starts again from the position.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from robustload._faults import classify
from robustload._faults.types import LoadError
from robustload._fetch import generators, rng
from robustload._fetch.config import BATCH, END, FetchConfig, WorkerState
from robustload._fetch.dataset_info import length_of
from robustload._loader.checkpoint import EpochPlace
from robustload._loader.delivery import Delivery
from robustload._loader.forecast import Forecast
from robustload._loader.pin_thread import PinThread
from robustload._loader.plan import EpochPlan
from robustload._loader.sampling import EXHAUSTED, IndexSource, SamplerPlace
from robustload._loader.substitutes import WINDOW, SubstitutePicker
from robustload._workers.protocol import Extras
from robustload._workers.task import TICK, Runner, Task


class Position(NamedTuple):
    """As of the last batch that the user was given."""

    states: tuple[WorkerState, ...]
    """One for each worker."""
    pending: tuple[Task, ...]
    """Handed out and not yet delivered, in the sampler's order."""
    handed_out: int
    next_worker: int
    delivered: int
    finished: bool = False
    """The iterator has raised StopIteration."""


@dataclass(frozen=True)
class Pace:
    """How far ahead the workers load, and how long the user waits for them."""

    depth: int
    """Tasks to keep handed out. With 0, a task is handed out only when its batch is asked for."""
    in_order: bool
    timeout: float
    persistent: bool


class Epoch:
    def __init__(
        self,
        plan: EpochPlan,
        config: FetchConfig,
        pace: Pace,
        runner: Runner,
        delivery: Delivery,
        random: rng.RandomStates,
    ) -> None:
        self.number, self.delivery, self.random = plan.epoch, delivery, random
        self._plan, self._config, self._pace, self.runner = plan, config, pace, runner
        self._log, self.base_seed = delivery.log, plan.place.base_seed
        place, source = plan.place, plan.source
        self._picker = SubstitutePicker(source, place.base_seed + plan.epoch, place.last_clean)
        pending = tuple(Task(n, worker, source.batches[n]) for n, worker in place.pending)
        self.position = Position(
            tuple(place.states), pending, place.handed_out, place.next_worker, place.delivered
        )
        self._working_from: Position | None = None
        """The position from which a batch is being made. While that is still the position, the
        work is unfinished: it is going on, or it was interrupted."""
        self._before_fetch: tuple[Position | None, rng.Snapshot] = None, {}
        """Where samples draw from this process's generators: their state before such work."""
        self._generators_final = False
        self._length: int | None = None
        foresees = config.cache is not None and not config.stream and pace.in_order
        self._forecast = Forecast(len(place.states)) if foresees else None
        self._pins: PinThread | None = None
        """Only where batches are pinned, and workers load them ahead."""

    def start(self) -> None:
        self._begin(self._plan.random)
        position = self.position
        while len(position.pending) < self._pace.depth and (further := self._hand_out(position)):
            position = further
        self.position = position
        self._start_pinning()

    def next_batch(self) -> tuple[Any, Position]:
        """The next batch, and the position that the caller must set as it gives the batch away."""
        since = time.perf_counter()
        if self._working_from is self.position or self.runner.closed:
            self._recover()
        if (pins := self._pins) is None:
            return self._next_batch(since)
        try:
            with pins.runner_lock:
                return self._next_batch(since)
        finally:
            pins.wake()

    def _next_batch(self, since: float) -> tuple[Any, Position]:
        while True:
            position = self._working_from = self.position
            if not self._pace.depth and not position.pending and not position.finished:
                position = self._hand_out(position) or position
            if not position.pending:
                self._finish(since)
            task = self._wait(position)
            position = self._past(position, task)
            if self._pins is not None:
                self._pins.follow(position.pending)
            if self._settle(task, position):
                if self._pins is not None and position.pending:
                    self._pins.wait(0)  # with every batch ready, nothing else would supervise
                self._wind_up_if_last(task, position)
                batch = self.delivery.hand_over(task, self.number, position.delivered, since)
                states, pending, handed_out, next_worker, delivered, _ = position
                return batch, Position(states, pending, handed_out, next_worker, delivered + 1)
            self.position = position

    def place(self) -> tuple[SamplerPlace, EpochPlace, rng.Snapshot]:
        """Where the samplers and the epoch stand, and the state of every generator there."""
        position, (fetching_from, before_fetch) = self.position, self._before_fetch
        if position.delivered and not self._pace.depth and not self._generators_final:
            self.random.hold(generators.held(self._config.dataset))  # made on first use
            self._generators_final = True
        sampler, before_draw = self._picker.source.place()
        batches = {task.number: task.indices for task in position.pending} | dict(sampler.batches)
        place = replace(
            self._plan.place,
            finished=position.finished,
            delivered=position.delivered,
            states=position.states,
            pending=[(task.number, task.worker) for task in position.pending],
            handed_out=position.handed_out,
            next_worker=position.next_worker,
            last_clean=self._picker.last_clean,
        )
        random = before_fetch if fetching_from is position else self.random.snapshot()
        return replace(sampler, batches=batches), place, random | before_draw

    @property
    def is_working(self) -> bool:
        return self._working_from is self.position

    def close(self) -> None:
        """End the workers, and let go of the batches that were loaded ahead."""
        try:
            self.stop_pinning()
        finally:
            self.runner.close()
        for task in self.position.pending:
            task.forget_answer()
        self._log.summarise()

    def stop_pinning(self) -> None:
        """End the pinning thread, if there is one. Call this before any other use of the runner."""
        if (pins := self._pins) is not None:
            pins.stop()
            self._pins = None

    def _start_pinning(self) -> None:
        stager, pending = self.delivery.stager, self.position.pending
        if stager is not None and stager.pins and self._pace.depth and pending:
            self._pins = PinThread(stager, self.runner, pending, self._pace.in_order)
            self._pins.start()

    def _begin(self, random: rng.Snapshot) -> None:
        position = self.position
        states = position.states
        if not self._pace.depth and (unmade := random.keys() - self.random.by_name.keys()):
            states = (states[0] | {"held": {name: random[name] for name in unmade}},)
        self.runner.begin(self._log, self._picker.pick, states, self._plan.place.pipe_seed)
        self.random.restore(random)
        for task in position.pending:
            task.forget_answer()
            self.runner.submit(task)

    def _recover(self) -> None:
        """Go on from the position, after an interruption or after the workers were ended."""
        source, position = self._picker.source, self.position
        if position.finished or (not self.is_working and self._is_spent(position)):
            return
        self.stop_pinning()
        self.runner.close()
        random = self._before_fetch[1] if self._before_fetch[0] is position else {}
        if source.drawing is not None:
            sampler, _, random = self.place()
            source.samplers.prepare(sampler)
            fresh = IndexSource(source.samplers, iter(source.samplers.of_batches), sampler)
            fresh.move_to(sampler)
            self._picker.source = fresh
        self._begin(random)
        self._start_pinning()

    def _is_spent(self, position: Position) -> bool:
        return bool(self._pace.depth) and not position.pending

    def _hand_out(self, position: Position) -> Position | None:
        """Give the sampler's next batch to a worker. `None` if there is none, or no worker."""
        worker: int | None = position.next_worker
        if self._config.stream or not self._pace.in_order:
            worker = self._free_worker(position)
        number = position.handed_out
        if worker is None or (indices := self._picker.source.get(number)) is EXHAUSTED:
            return None
        task = Task(number, worker, indices)
        if self._forecast is not None:
            task.extras = Extras(foreseen=self._forecast.after(number, self._picker.source))
        if not self._pace.depth:
            task.random = self.random.snapshot()
            self._before_fetch = self.position, task.random
        elif "replaced" in self._log.log.counts and not self._config.stream:
            task.spares = self._picker.spares(task)
        self.runner.submit(task)
        states, next_worker = position.states, (worker + 1) % len(position.states)
        return Position(
            states, (*position.pending, task), number + 1, next_worker, position.delivered
        )

    def _free_worker(self, position: Position) -> int | None:
        """The next in turn whose stream goes on or, out of order, the one with the least to do."""
        states, first = position.states, position.next_worker
        turns = [*range(first, len(states)), *range(first)]
        active: list[int] = [worker for worker in turns if not states[worker].get("ended")]
        if self._pace.in_order or not active:
            return active[0] if active else None
        busy = [task.worker for task in position.pending]
        return min(active, key=busy.count)

    def _wait(self, position: Position) -> Task:
        pending, timeout, pins = position.pending, self._pace.timeout, self._pins
        wanted: Sequence[Task] = pending[:1] if self._pace.in_order else pending
        deadline = time.monotonic() + timeout if timeout else None
        left = TICK
        while True:
            for task in wanted if pins is None else pins.ready():
                if task.result is not None:
                    return task
            if left <= 0:
                self.position = position._replace()  # the user may go on waiting
                stall = (pins or self.runner).describe_stall(pending[0])
                raise TimedOut(f"DataLoader timed out after {timeout} seconds. {stall}".rstrip())
            left = TICK if deadline is None else deadline - time.monotonic()
            (pins or self.runner).wait(max(left, 0))

    def _past(self, position: Position, task: Task) -> Position:
        """The position without an answered task, and with the workers supplied again."""
        states, pending, result = position.states, position.pending, task.result
        assert result is not None
        if result.changes or result.status == END:
            state = states[task.worker] | (result.changes or {})
            if result.status == END:
                state["ended"] = True
            states = (*states[: task.worker], state, *states[task.worker + 1 :])
        rest = pending[1:] if task is pending[0] else tuple(t for t in pending if t is not task)
        position = Position(
            states, rest, position.handed_out, position.next_worker, position.delivered
        )
        self._picker.source.batches.pop(task.number - WINDOW - 1, None)
        return (self._pace.depth and self._hand_out(position)) or position

    def _settle(self, task: Task, after: Position) -> bool:
        """Whether the task has a batch. If it stops the run, the user can go on past it."""
        try:
            self.delivery.prepare(task)
            assert task.result is not None
            if not task.result.events:
                self._picker.last_clean = task.indices
            self.delivery.settle(task, task.result)
        except Exception as error:
            if not classify.is_interruption(error):
                self.position = after
            raise
        return task.result.status == BATCH

    def _wind_up_if_last(self, task: Task, position: Position) -> None:
        """Many loops never ask for one batch more than there is, so this comes with the last."""
        last = self._is_spent(position)
        if self._log.counts and not (self._pace.depth or self._config.stream):
            if self._length is None:
                self._length = length_of(self._picker.source.samplers.of_batches) or 0
            last = task.number + 1 == self._length
            if last:
                self._log.summarise()
        elif last:
            self._wind_up()

    def _wind_up(self) -> None:
        self.stop_pinning()
        if self._pace.persistent:
            self.runner.forward_output()
        else:
            self.runner.close()
        self._log.summarise()

    def _finish(self, since: float) -> None:
        position, lost = self.position, self._log.budget.lost
        self._wind_up()
        self.position = position._replace(finished=True)
        if not position.finished:
            self.delivery.clock.waited_since(since)
            if lost and not position.delivered and self._config.mode != "raise":
                example = next(iter(lost.values()))
                raise LoadError(
                    f"robustload: no sample could be loaded; {example.sample}: {example.message}"
                )
        raise StopIteration


class TimedOut(RuntimeError):
    """torch's `timeout` has passed. The workers go on."""
