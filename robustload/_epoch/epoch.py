"""One epoch: hand out the sampler's batches in torch's order, and deliver them in that order.

The epoch's `position` is immutable, and one assignment moves it past a batch. So a checkpoint is
right at any instant, even in a signal handler. Whatever an interruption leaves half done is thrown
away, and the work starts again from the position.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, NoReturn

from robustload._device.pin_thread import PinThread
from robustload._epoch.checkpoint import EpochPlace
from robustload._epoch.delivery import Delivery
from robustload._epoch.plan import EpochPlan
from robustload._faults.event import key_of
from robustload._fetch.config import BATCH, END, FetchConfig, WorkerState
from robustload._fetch.format_1 import Picker
from robustload._sampling import samplers
from robustload._sampling.forecast import Forecast
from robustload._sampling.indices import EXHAUSTED, WINDOW, IndexSource, SamplerPlace
from robustload._user import generators, rng
from robustload._user.boundary import call_user_code
from robustload._user.dataset_info import length_of
from robustload._workers.task import TICK, Runner, Task

_FURTHER_AHEAD = 4
_FURTHER_BYTES = 256 * 2**20
"""While one batch is slow, the others go up to so many times as far ahead, within so many bytes."""
_STAYING_BYTES, _QUICK_STEP = 16 * 2**20, 0.001
"""They stay that far ahead within so many bytes, while the loop's steps take under so many seconds.
That spares such batches a change of process each."""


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
        loader: Any,
    ) -> None:
        self.number, self.delivery, self.random = (
            plan.epoch,
            delivery,
            samplers.random_states(loader),
        )
        self._plan, self._config, self._pace, self.runner = plan, config, pace, runner
        self._log, self.base_seed = delivery.log, plan.place.base_seed
        place, source = plan.place, plan.source
        self._source, self._depth = source, pace.depth
        # A persistent worker would carry the effects of an abandoned epoch's extra tasks.
        ahead = pace.in_order and pace.depth >= 2 * len(place.states) > 2 and not pace.persistent
        self._early_limit = source.early_limit() if ahead else 0
        self._extra = 0
        """How many more tasks to keep handed out than torch would."""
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
        self._rules = self._log.rules
        self._rising = -1 if self._rules.order_guessed else None
        tasks = {task.number: task for task in pending}
        for number in sorted(source.batches):  # those that a resumed epoch has behind it
            if self._rising is not None and number < place.handed_out:
                self._note_order(tasks.get(number) or Task(number, 0, source.batches[number]))
        foresees = config.cache is not None and not config.stream and pace.in_order
        self._forecast = Forecast(len(place.states)) if foresees else None
        self._pins: PinThread | None = None
        """Only where batches are pinned, and workers load them ahead."""

    def start(self) -> None:
        self._begin(self._plan.random)
        self.position = self._supplied(self.position)
        self._start_pinning()

    def next_batch(self) -> tuple[Any, Position]:
        """The next batch, and the position that the caller must set as it gives the batch away."""
        since = time.perf_counter()
        if self._extra and since - self.delivery.clock.latest > _QUICK_STEP:
            self._extra -= 1
        if len(self.position.pending) > self._depth and self._source.is_resized():
            self._take_back_extras()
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
            if not self._depth and not position.pending and not position.finished:
                position = self._hand_out(position) or position
            if not position.pending or position.finished:
                self._end(since)
            if (task := position.pending[0]).result is None or self._pins is not None:
                task, position = self._wait(position)
            assert task.result is not None
            has_batch, position = task.result.status == BATCH, self._past(position, task)
            if self._pins is not None:
                self._pins.follow(position.pending)
            batch, error = call_user_code(self.delivery.take, task, self.number, position.delivered)
            if has_batch and error is None:
                break
            self.position = position  # the user can go on past a task that stops the run
            if error is not None:
                try:
                    raise error
                finally:
                    del error  # or the frame and the exception would keep each other
        states, pending, handed_out, next_worker, delivered, _ = position
        if self._pins is not None and pending:
            self._pins.wait(0)  # with every batch ready, nothing else would supervise
        self.delivery.clock.waited_since(since)
        if not pending and (self._depth or self._log.counts):
            self._sum_up_if_last(task)
        return batch, Position(states, pending, handed_out, next_worker, delivered + 1)

    def place(self) -> tuple[SamplerPlace, EpochPlace, rng.Snapshot]:
        """Where the samplers and the epoch stand, and the state of every generator there."""
        position, (fetching_from, before_fetch) = self.position, self._before_fetch
        if position.delivered and not self._depth and not self._generators_final:
            self.random.hold(generators.held(self._config.dataset))  # made on first use
            self._generators_final = True
        sampler, before_draw = self._source.place()
        batches = {task.number: task.indices for task in position.pending} | dict(sampler.batches)
        place = replace(
            self._plan.place,
            finished=position.finished,
            delivered=position.delivered,
            states=position.states,
            pending=[(task.number, task.worker) for task in position.pending],
            handed_out=position.handed_out,
            next_worker=position.next_worker,
        )
        random = before_fetch if fetching_from is position else self.random.snapshot()
        return replace(sampler, batches=batches), place, random | before_draw

    @property
    def is_working(self) -> bool:
        return self._working_from is self.position

    def states_as_under_torch(self) -> list[WorkerState]:
        """Of the workers, once they have done as many of the pending tasks as torch hands out."""
        states = list(self.position.states)
        for task in self.position.pending[: self._depth]:
            states[task.worker] = states[task.worker] | (
                (task.result and task.result.changes) or {}
            )
        return states

    def leave(self) -> None:
        """Let go of the batches that were loaded ahead."""
        self.delivery.abandon(self.position.pending)
        self.delivery.take_news()
        self.delivery.sum_up()

    def close(self) -> None:
        """Leave the epoch, and end the workers."""
        try:
            self.stop_pinning()
            self.leave()
        finally:
            self.runner.close()

    def finish(self) -> None:
        """The loop has asked for one batch more than there is. Only now do the workers end, as
        under torch: the last batch may need what they hold, such as their temporary files."""
        self.stop_pinning()
        self.runner.finish_trials()
        self.delivery.take_news()
        self.position = self.position._replace(finished=True)
        if self._pace.persistent:
            self.runner.forward_output()
            self.delivery.sum_up()
        else:
            self.close()

    def stop_pinning(self) -> None:
        """End the pinning thread, if there is one. Call this before any other use of the runner."""
        if (pins := self._pins) is not None:
            pins.stop()
            self._pins = None

    def _start_pinning(self) -> None:
        stager, pending = self.delivery.stager, self.position.pending
        if stager is not None and stager.pins and self._depth and pending:
            self._pins = PinThread(stager, self.runner, pending, self._pace.in_order)
            self._pins.start()

    def _begin(self, random: rng.Snapshot) -> None:
        position = self.position
        states = position.states
        if not self._depth and (unmade := random.keys() - self.random.by_name.keys()):
            states = (states[0] | {"held": {name: random[name] for name in unmade}},)
        around = self._source.around  # a runner that held the epoch would outlive its loader
        self.runner.begin(
            self._rules,
            lambda task, where: around(task.number, where),
            states,
            self._plan.place.pipe_seed,
        )
        self.random.restore(random)
        for task in position.pending:
            task.forget_answer()
            self._submit(task)

    def _recover(self) -> None:
        """Go on from the position, after an interruption or after the workers were ended."""
        source, position = self._source, self.position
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
            self._source = fresh
        self._begin(random)
        self._start_pinning()

    def _submit(self, task: Task) -> None:
        if not self._rules.format_1 or self._config.stream:
            return self.runner.submit(task)
        source, members, number = self._source, self._config.members, task.number
        batches = {
            n: members(source.batches[n])
            for n in range(number - WINDOW, number + 1)
            if n in source.batches
        }
        same_batch = source.stock is None and self._config.batched
        task.ordered().picker = Picker(self.base_seed + self.number, number, batches, same_batch)
        return self.runner.submit(task)

    def _supplied(self, position: Position) -> Position:
        """The position with as many tasks handed out as torch would have, and any extra ones. Each
        batch still goes to the worker that torch gives it to, so none changes."""
        while len(position.pending) < self._depth + self._extra:
            is_extra = len(position.pending) >= self._depth
            if is_extra and (position.handed_out >= self._early_limit or self.runner.has_drifted()):
                break
            if (further := self._hand_out(position)) is None:
                break
            position = further
        return position

    def _is_spent(self, position: Position) -> bool:
        return bool(self._depth) and not position.pending

    def _hand_out(self, position: Position) -> Position | None:
        """Give the sampler's next batch to a worker. `None` if there is none, or no worker."""
        worker: int | None = position.next_worker
        if self._config.stream or not self._pace.in_order:
            worker = self._free_worker(position)
        number = position.handed_out
        if worker is None or (indices := self._source.get(number)) is EXHAUSTED:
            return None
        task = Task(number, worker, indices)
        if self._forecast is not None:
            task.ordered().foreseen = self._forecast.after(number, self._source)
        if self._rising is not None:
            self._note_order(task)
        if not self._depth:
            task.random = self.random.snapshot()
            self._before_fetch = self.position, task.random
        self._submit(task)
        states, next_worker = position.states, (worker + 1) % len(position.states)
        return Position(
            states, (*position.pending, task), number + 1, next_worker, position.delivered
        )

    def _note_order(self, task: Task) -> None:
        """A sampler that only looks as if it shuffled is in fixed order while its indices rise."""
        keys = [self._rising, *map(key_of, self._config.members(task.indices))]
        numbers = [key for key in keys if isinstance(key, int)]
        self._rising = numbers[-1] if keys == sorted(set(numbers)) else None
        if self._rising is not None:
            task.ordered().rules = self._rules._replace(fixed=True)

    def _free_worker(self, position: Position) -> int | None:
        """The next in turn whose stream goes on or, out of order, the one with the least to do."""
        states, first = position.states, position.next_worker
        turns = [*range(first, len(states)), *range(first)]
        active: list[int] = [worker for worker in turns if not states[worker].get("ended")]
        if self._pace.in_order or not active:
            return active[0] if active else None
        busy = [task.worker for task in position.pending]
        return min(active, key=busy.count)

    def _wait(self, position: Position) -> tuple[Task, Position]:
        timeout, pins, left = self._pace.timeout, self._pins, TICK
        deadline = time.monotonic() + timeout if timeout else None
        while True:
            wanted: Sequence[Task] = (
                position.pending[:1] if self._pace.in_order else position.pending
            )
            for task in wanted if pins is None else pins.ready():
                if task.result is not None:
                    return task, position
            if left <= 0:
                self.position = position._replace()  # the user may go on waiting
                stall = (pins or self.runner).describe_stall(position.pending[0])
                raise TimedOut(f"DataLoader timed out after {timeout} seconds. {stall}".rstrip())
            if (
                position.handed_out < self._early_limit
                and position.delivered
                and self.runner.has_idle_worker()
            ):
                position = self._further_ahead(position)
            left = TICK if deadline is None else deadline - time.monotonic()
            (pins or self.runner).wait(max(left, 0))

    def _further_ahead(self, position: Position) -> Position:
        """Give each worker one more task, since one is idle while the loop waits."""
        extra = max(len(position.pending) - self._depth, 0) + len(position.states)
        size = max(task.size for task in position.pending)
        room = extra <= (_FURTHER_AHEAD - 1) * self._depth and extra * size <= _FURTHER_BYTES
        if room and position.pending[0].result is None and "dataset" not in position.states[0]:
            self._extra = extra
            position = self._supplied(position)
            if self._pins is not None:
                self._pins.follow(position.pending)
        return position

    def _take_back_extras(self) -> None:
        """The program has changed the batch size. torch would not have drawn these yet."""
        position, first = self.position, self.position.pending[self._depth]
        self.stop_pinning()
        self.runner.close()
        self._source.take_back(first.number)
        self._extra = self._early_limit = 0
        self.position = position._replace(
            pending=position.pending[: self._depth],
            handed_out=first.number,
            next_worker=first.worker,
        )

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
        self._source.batches.pop(task.number - WINDOW - 1, None)
        if self._extra * task.size > _STAYING_BYTES:
            self._extra = 0
        return self._supplied(position) if self._depth else position

    def _sum_up_if_last(self, task: Task) -> None:
        """Many loops never ask for one batch more than there is, so this comes with the last."""
        if not self._depth and self._length is None:
            self._length = (
                0 if self._config.stream else length_of(self._source.samplers.of_batches) or 0
            )
        if self._depth or task.number + 1 == self._length:
            self.stop_pinning()
            self.runner.forward_output()
            self.delivery.sum_up()

    def _end(self, since: float) -> NoReturn:
        position = self.position
        self.finish()
        if not position.finished:
            self.delivery.clock.waited_since(since)
            if (error := self._log.finish(position.delivered)) is not None:
                raise error
        raise StopIteration


class TimedOut(RuntimeError):
    """torch's `timeout` has passed. The workers go on."""
