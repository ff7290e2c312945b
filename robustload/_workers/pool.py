"""The supervisor: hands out tasks, takes in answers, and replaces workers that die or hang.

It has no thread and no signal handler. It runs inside `wait`, and never blocks on one worker.
"""

import os
import time
from collections.abc import Sequence
from dataclasses import replace

from robustload import _fuse, _readers
from robustload._faults import advice, classify
from robustload._faults.crash_report import innermost_frames
from robustload._faults.event import Incident, sample_name
from robustload._faults.rules import Rules
from robustload._fetch import progress
from robustload._fetch.config import BATCH, BatchResult, WorkerState
from robustload._platform import Channel
from robustload._transport.leases import HeldBuffers
from robustload._transport.waiting import Waiter
from robustload._user import dataset_info, generators, rng
from robustload._user.drift import Original
from robustload._workers import exits
from robustload._workers.process import WorkerProcess
from robustload._workers.protocol import (
    Ask,
    Drifted,
    Grown,
    Offer,
    StartFailed,
    Tried,
    WorkerConfig,
)
from robustload._workers.starter import Starter
from robustload._workers.task import TICK, Candidates, Runner, Task
from robustload._workers.trial import Trial
from robustload._workers.worker import Worker

_PATIENCE = 5.0
"""Seconds that each dismissed worker gets to finish the batch in hand, as under torch."""
_SPARES_AFTER_A_CRASH = 2
"""One for a trial, and another to go on with."""
_MEMORY_LOOKS = 20
"""Of so many looks at the workers, one also checks that the spares can be afforded."""
_START_FAILED = (
    "robustload: a worker failed while it started. It is a new process here, which imports the "
    "program's modules and unpickles the dataset."
)
_CHANGED = (
    "{} has been changed in place since the workers were started, so a new worker would give other "
    "data than the one that has ended. Assign a new object in its place, or give each loader a "
    "dataset of its own."
)


class WorkerPool(Runner):
    """`config.workers` workers; or, where that is 0, one child that loads in place of this process
    and shares its random state. A `persistent` pool serves more than one epoch."""

    def __init__(
        self, config: WorkerConfig, held: HeldBuffers, starter: Starter, persistent: bool = True
    ) -> None:
        self._held, self._starter, self._config = held, starter, config.fetch
        self._workers = [Worker(replace(config, number=n)) for n in range(config.workers or 1)]
        self.news, self.closed = [], True
        self._exits = exits.Exits(config, self.news)
        self._running: dict[Channel, tuple[Worker | Trial, WorkerProcess]] = {}
        self._unsettled = True
        """Some process is to be started or ended."""
        self._spares = 0 if persistent else len(self._workers)
        """How many processes to have ready, once the first batch is no longer waited for."""
        self._spares_due = self._has_loaded = False
        self._random = (
            None if config.workers else rng.RandomStates(generators.held(config.fetch.dataset))
        )
        self._original: Original | None = None
        self._waiter, self._looks, self._last_look = Waiter(), 0, time.monotonic()
        self._owner, self._last_wait = os.getpid(), self._last_look

    def begin(
        self,
        rules: Rules,
        candidates: Candidates,
        states: Sequence[WorkerState],
        pipe_seed: int | None = None,
    ) -> None:
        self._candidates, self.closed = candidates, False
        for worker, state in zip(self._workers, states, strict=True):
            worker.begin(rules, state, pipe_seed)
        self._settle()

    def submit(self, task: Task) -> None:
        if self._random is not None:
            task.ordered().random = task.random or self._random.snapshot()
        worker = self._workers[task.worker]
        worker.tasks.append(task)
        worker.send_work()

    def wait(self, seconds: float) -> None:
        """One turn of supervision: start, send, read, and then look for the dead and the hung."""
        self._exits.away += time.monotonic() - self._last_wait
        try:
            self._supervise(seconds)
        finally:
            self._last_wait = time.monotonic()

    def _supervise(self, seconds: float) -> None:
        if self._unsettled:
            self._settle()
        running, writers = self._running, []
        for channel, (owner, process) in running.items():
            if channel.messages:  # what `receive_answers` has left
                self._read(owner, process)
                seconds = 0
            if channel.unsent:
                writers.append(channel)
        if self._unsettled:
            return
        readable = self._waiter.wait(running, writers, min(seconds, TICK))
        for channel in writers:
            channel.flush()
        for channel in readable:
            owner, process = running[channel]
            if process.receive():
                self._read(owner, process)
            elif channel.closed:
                self._ended(owner, None)
        if self._spares_due and self._has_loaded and not self._exits.trials:
            self._spares_due = False
            self._starter.keep_spares(self._spares, self._held, max(self.memory()))
        if (elapsed := time.monotonic() - self._last_look) >= TICK:
            self._last_look += elapsed
            # Only time in which the supervisor ran counts: a suspended job is not a hung one.
            self._look(min(elapsed, 2.5 * TICK), min(elapsed, 10.0))
        # At once, as the user may not wait again for a while. Not for a worker that has given up.
        if self._unsettled and not any(one.has_given_up for one in self._workers):
            self._settle()

    def has_idle_worker(self) -> bool:
        return not all(worker.tasks for worker in self._workers)

    def has_drifted(self) -> bool:
        return any(worker.drifted for worker in self._workers)

    def channels(self) -> list[Channel]:
        return [
            channel for channel in self._of_workers() if not (channel.closed or channel.messages)
        ]

    def receive_answers(self) -> None:
        for worker, process in self._of_workers().values():
            while process.receive():
                while (message := process.next_message()) is not None:
                    if type(message) is tuple:
                        self._take_answer(worker, process, BatchResult._make(message))
                    elif isinstance(message, Drifted):
                        worker.drifted = message
                    else:
                        process.channel.messages.appendleft(message)
                        break

    def finish_tasks(self) -> None:
        """Finish an abandoned epoch's tasks, as torch's workers do."""
        while any(worker.tasks for worker in self._workers):
            self.wait(TICK)

    def finish_trials(self) -> None:
        while self._exits.trials and not self.closed:
            self.wait(TICK)

    def forward_output(self) -> None:
        for _, process in self._of_workers().values():
            process.forward_output()

    def describe_stall(self, task: Task) -> str:
        worker, config = self._workers[task.worker], self._config
        if (process := worker.process) is None:
            return ""
        where = f"in {progress.PHASE_NAMES[process.phase]}"
        if (index := process.sample_in_hand(worker.index_at)) is not None:
            path = None if config.stream else dataset_info.path_of(config.dataset, index)
            where = f"at {sample_name(index, path)}"
        return f"Worker {task.worker} is {where}:\n{innermost_frames(process.live_stack())}"

    def memory(self) -> tuple[int, ...]:
        return tuple(worker.peak_memory for worker in self._workers)

    def unreported(self) -> list[Incident]:
        orders = [task.orders for worker in self._workers for task in worker.tasks if task.orders]
        lost = [incident for one in orders for incident in one.lost.values() if incident.exits]
        return [*lost, *(incident for worker in self._workers for incident in worker.unreported)]

    def close(self) -> None:
        if os.getpid() != self._owner:
            return
        self.closed, self._running, self._unsettled = True, {}, False
        for trial in list(self._exits.trials):
            self._exits.end(trial)
        processes = [process for worker in self._workers if (process := worker.release())]
        for worker in self._workers:
            worker.tasks.clear()
            worker.forget_exits()
        try:
            for process in processes:
                process.channel.hang_up()
            for process in processes:
                process.close(_PATIENCE)
        finally:  # after a second Ctrl-C
            for process in processes:
                process.close()

    def _of_workers(self) -> dict[Channel, tuple[Worker, WorkerProcess]]:
        return {p.channel: (worker, p) for worker in self._workers if (p := worker.process)}

    def _settle(self) -> None:
        """End the processes that are to be replaced, and start those that are missing."""
        self._unsettled, trials = False, self._exits.trials
        try:
            for worker in self._workers:
                if worker.patience is not None and (process := worker.release()) is not None:
                    process.channel.hang_up()
                    process.close(worker.patience)
                    self._starter.yield_memory()
            waiting = [trial.worker for trial in trials if trial.holds_up]
            owners: list[Worker | Trial] = [
                *trials,
                *(w for w in self._workers if w not in waiting),
            ]
            if missing := [owner for owner in owners if owner.process is None]:
                self._start(missing)
        except BaseException:
            self._unsettled = True
            raise
        finally:
            everyone: list[Worker | Trial] = [*self._workers, *trials]
            self._running = {p.channel: (one, p) for one in everyone if (p := one.process)}

    def _start(self, owners: list[Worker | Trial]) -> None:
        configs, replacing = [owner.config for owner in owners], self._original is not None
        if self._original is None:
            self._original = Original(self._config.dataset)
            _readers.patch()  # once, and not in each forked worker
            if self._config.fuse:
                _fuse.prepare(self._config.dataset)
        elif (path := self._original.changed_in_place()) is not None and not self._config.stream:
            for worker in (owner for owner in owners if isinstance(owner, Worker) and owner.tasks):
                exits.fail(
                    worker,
                    Incident(None, "lost", "bug", _CHANGED.format(path), obstacle="state lost"),
                )
        if replacing:
            configs = [replace(config, rebound=self._original.rebound()) for config in configs]
        try:
            started = self._starter.start(configs, self._held, replacing)
        except OSError as error:
            if fix := advice.for_system_error(classify.describe(error)):
                error.add_note(f"robustload: {fix}")
            raise
        for owner, process in zip(owners, started, strict=True):
            owner.take_on(process)
        for owner in owners:
            owner.send_work()
        self._spares_due = not self._starter.forks
        if replacing:
            self._spares, self._has_loaded = max(self._spares, _SPARES_AFTER_A_CRASH), False
        if replacing and self._spares_due:  # one at once, in case a trial ends this process
            self._starter.keep_spares(1, self._held, max(self.memory()))

    def _read(self, owner: Worker | Trial, process: WorkerProcess) -> None:
        while owner.process is process and (message := process.next_message()) is not None:
            if isinstance(message, StartFailed):
                fix = advice.for_system_error(message.error.traceback)
                raise message.error.rebuild(f"{_START_FAILED} {fix}".rstrip())
            if isinstance(owner, Trial):
                if isinstance(message, Tried):
                    self._exits.of_trial(owner, message)
                    self._unsettled = True
            elif type(message) is tuple:
                self._take_answer(owner, process, BatchResult._make(message))
            elif isinstance(message, Ask):
                process.send(
                    Offer(self._candidates(owner.tasks[0], message.where) if owner.tasks else [])
                )
            elif isinstance(message, Drifted):
                owner.drifted = message
            elif isinstance(message, Grown):
                self.news += filter(None, [message.notice])
                if message.replace is not None:
                    owner.unreported.append(Incident(None, "retried", "memory", message.replace))
                    owner.patience, self._unsettled = _PATIENCE, True
                    owner.forget_past()

    def _take_answer(self, worker: Worker, process: WorkerProcess, result: BatchResult) -> None:
        task = worker.answered(result)
        if result.status == BATCH:
            task.lease = process.leases, process.leases.lease(spans := result.batch[1])
            task.size = sum(span[2] for span in spans) if spans else 0
            if not self._has_loaded and not self._config.stream:
                self._exits.good = list(result.indices or self._config.members(task.indices))[:1]
            self._has_loaded = True
        if result.slowest is not None and not result.events:
            self._exits.slowest = max(self._exits.slowest, result.slowest[0])
        if self._random is not None and (changes := result.changes):
            self._random.restore({**changes, **changes.get("held", {})})

    def _look(self, seconds: float, for_trials: float) -> None:
        """A trial in the background is timed while the user trains, too."""
        self._looks += 1
        if not self._looks % _MEMORY_LOOKS:
            self._starter.yield_memory()
        for owner, process in list(self._running.values()):
            if owner.process is not process or owner.patience is not None:
                continue
            in_background = isinstance(owner, Trial) and not owner.holds_up
            process.observe(for_trials if in_background else seconds * owner.is_busy)
            if process.has_exited():
                self._ended(owner, None)
            elif (limit := owner.time_limit()) is not None and process.is_hung(limit):
                self._ended(owner, limit)
            elif isinstance(owner, Trial):
                self._exits.look_at(owner)
                self._unsettled |= not (in_background or owner.holds_up)

    def _ended(self, owner: Worker | Trial, hung_for: float | None) -> None:
        """Examine a dead or hung process."""
        if (process := owner.process) is None:
            return
        while owner.process is process and process.receive():  # what it has said still counts
            self._read(owner, process)
            if hung_for is not None:
                return
        if owner.process is not process or owner.patience is not None:  # it had no work left
            return
        self._unsettled = True
        try:
            death = process.examine(owner.config.number, hung_for, owner.index_at)
            task = owner.task_in_hand if isinstance(owner, Worker) else None
        finally:
            owner.release()
            process.close(forward_output=isinstance(owner, Worker))
        if isinstance(owner, Trial):
            self._exits.of_trial(owner, death)
        else:
            self._exits.of_worker(owner, death, task)
