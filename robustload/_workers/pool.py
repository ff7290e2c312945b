"""The supervisor: hands out tasks, takes in answers, and replaces workers that die or hang.

It has no thread and no signal handler. It runs inside `wait`, and never blocks on one worker.
"""

import os
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

from robustload._faults import advice, classify, policy
from robustload._faults.crash_report import WorkerExit, innermost_frames
from robustload._faults.event import Event, FaultEvent, key_of, sample_name
from robustload._faults.log import EpochLog
from robustload._fetch import attributes, dataset_info, generators, progress, rng
from robustload._fetch.config import BATCH, ERROR, BatchResult, WorkerState
from robustload._platform import Channel
from robustload._workers import growth
from robustload._workers.investigation import Investigation, RunStopped
from robustload._workers.leases import HeldBuffers
from robustload._workers.process import WorkerProcess
from robustload._workers.protocol import Ask, Extras, Grown, Offer, StartFailed, Tried, WorkerConfig
from robustload._workers.sending import CannotSend
from robustload._workers.starter import Starter
from robustload._workers.task import TICK, Substitutes, Task
from robustload._workers.waiting import Waiter
from robustload._workers.worker import Worker

_PATIENCE = 2.0
"""Seconds that dismissed workers get to finish the batch in hand."""
_SPARES_FOR_TRIALS = 2
"""A crash takes one process for a trial, and another to go on with."""
_MEMORY_LOOKS = 20
"""Of so many looks at the workers, one also checks that the spares can be afforded."""
_START_FAILED = (
    "robustload: a worker failed while it started. It is a new process here, which imports the "
    "program's modules and unpickles the dataset."
)


class WorkerPool:
    """`config.workers` workers; or, where that is 0, one child that loads in place of this process
    and shares its random state. A `persistent` pool serves more than one epoch."""

    _log: EpochLog
    _substitutes: Substitutes

    def __init__(
        self,
        config: WorkerConfig,
        timeout: float | None,
        held: HeldBuffers,
        starter: Starter,
        persistent: bool = True,
    ) -> None:
        self._held, self._starter = held, starter
        configs = [replace(config, number=number) for number in range(config.workers or 1)]
        self._workers = [Worker(one, timeout) for one in configs]
        self._spares = 0 if persistent else len(configs)
        """How many processes to have ready, once the first batch is no longer waited for."""
        self._spares_due = self._has_loaded = False
        self._retiring = False
        """Some worker's process is to be replaced at the end of this turn."""
        self._looks = 0
        self._config = config.fetch
        self._random = (
            None if config.workers else rng.RandomStates(generators.held(config.fetch.dataset))
        )
        self._good: list[Any] = []
        self._dataset_at_start: dict[str, object] | None = None
        self._waiter = Waiter()
        self._last_look = time.monotonic()
        self._owner = os.getpid()
        self.closed = True

    def begin(
        self,
        log: EpochLog,
        substitutes: Substitutes,
        states: Sequence[WorkerState],
        pipe_seed: int | None = None,
    ) -> None:
        self._log, self._substitutes, self.closed = log, substitutes, False
        for worker, state in zip(self._workers, states, strict=True):
            worker.begin(state, pipe_seed)
        self._start_missing()

    def submit(self, task: Task) -> None:
        if self._random is not None:
            random = task.random or self._random.snapshot()
            task.extras = replace(task.extras or Extras(), random=random)
        worker = self._workers[task.worker]
        worker.tasks.append(task)
        worker.send_work()

    def wait(self, seconds: float) -> None:
        """One turn of supervision: start, send, read, and then look for the dead and the hung."""
        running = self._running()
        if len(running) < len(self._workers):
            self._start_missing()
            running = self._running()
        writers = []
        for channel in running:
            if channel.messages:  # what `receive_answers` has left
                self._read(*running[channel])
                seconds = 0
            if channel.unsent:
                writers.append(channel)
        readable = self._waiter.wait(list(running), writers, min(seconds, TICK))
        for channel in writers:
            channel.flush()
        for channel in readable:
            worker, process = running[channel]
            if process.receive():
                self._read(worker, process)
            elif channel.closed:
                self._replace(worker, None)
        if self._spares_due and self._has_loaded:
            self._start_spares()
        if (elapsed := time.monotonic() - self._last_look) >= TICK:
            self._last_look += elapsed
            # Only time in which the supervisor ran counts: a suspended job is not a hung one.
            self._look_at_workers(min(elapsed, 2.5 * TICK))
        if self._retiring:
            self._retire()

    def channels(self) -> list[Channel]:
        """Those on which `receive_answers` can find something."""
        return [channel for channel in self._running() if not (channel.closed or channel.messages)]

    def receive_answers(self) -> None:
        """Take in the answers that have arrived, and do nothing else: this starts no process and
        runs no sampler, so another thread may call it while no other method runs."""
        for worker, process in self._running().values():
            while process.receive():
                while (message := process.next_message()) is not None:
                    if type(message) is not tuple:
                        process.channel.messages.appendleft(message)
                        break
                    self._take_answer(worker, process, BatchResult(*message))

    def finish_tasks(self) -> list[WorkerState]:
        """Finish an abandoned epoch's tasks, as torch's workers do. Returns their states."""
        while any(worker.tasks or worker.trials for worker in self._workers):
            self.wait(TICK)
        return [worker.state for worker in self._workers]

    def share_knowledge(self) -> None:
        for worker in self._workers:
            worker.share_knowledge()

    def forward_output(self) -> None:
        for _, process in self._running().values():
            process.forward_output()

    def describe_stall(self, task: Task) -> str:
        """Say which sample a task's worker is at, and show that worker's stack."""
        worker, config = self._workers[task.worker], self._config
        if (process := worker.process) is None:
            return ""
        where = f"in {progress.PHASE_NAMES[process.phase]}"
        if (index := process.sample_in_hand(worker.index_at)) is not None:
            paths = () if config.stream else dataset_info.paths_of(config.dataset, index)
            where = f"at {sample_name(index, next(iter(paths), None))}"
        return f"Worker {task.worker} is {where}:\n{innermost_frames(process.live_stack())}"

    def memory(self) -> tuple[int, ...]:
        """The most bytes that each worker has had resident."""
        return tuple(worker.peak_memory for worker in self._workers)

    def close(self) -> None:
        if os.getpid() != self._owner:
            return
        self.closed = True
        processes = [process for worker in self._workers if (process := worker.reset())]
        end = time.monotonic() + _PATIENCE
        try:
            for process in processes:
                process.channel.hang_up()
            for process in processes:
                process.close(end - time.monotonic())
        except BaseException:  # a second Ctrl-C
            for process in processes:
                process.close()
            raise

    def _running(self) -> dict[Any, tuple[Worker, WorkerProcess]]:
        return {p.channel: (w, p) for w in self._workers if (p := w.process) is not None}

    def _start_missing(self) -> None:
        if not (missing := [worker for worker in self._workers if worker.process is None]):
            return
        replacing = self._dataset_at_start is not None
        self._warn_if_dataset_changed()
        for worker in [worker for worker in missing if worker.in_spawned_trial]:
            try:
                self._start([worker], spawned_trial=True)
            except (CannotSend, OSError):
                self._investigate(worker, Tried(started=False))
        self._start([worker for worker in missing if worker.process is None])
        self._spares_due = self._starter.context().get_start_method() != "fork"
        if replacing:  # one more at once, in case a trial ends this one; the rest can wait
            self._spares, self._has_loaded = max(self._spares, _SPARES_FOR_TRIALS), False
            self._starter.keep_spares(1, self._held)

    def _start(self, workers: list[Worker], spawned_trial: bool = False) -> None:
        configs = [worker.config for worker in workers]
        try:
            started = self._starter.start(configs, self._held, spawned_trial) if workers else []
        except Exception as error:
            if fix := advice.for_system_error(classify.describe(error)):
                error.add_note(f"robustload: {fix}")
            raise
        for worker, process in zip(workers, started, strict=True):
            worker.take_on(process)
        for worker in workers:
            worker.send_work()

    def _retire_soon(self, worker: Worker, patience: float) -> None:
        worker.patience, self._retiring = patience, True

    def _retire(self) -> None:
        """Planned replacements. They start at once, as the user may not wait again for a while."""
        self._retiring = False
        for worker in self._workers:
            if worker.patience is not None:
                worker.retire()
        self._starter.yield_memory()
        self._start_missing()

    def _start_spares(self) -> None:
        if any(worker.trials or worker.exits for worker in self._workers):
            return  # their imports would slow the process that is being waited for
        self._spares_due = False
        if self._spares:
            for _, process in list(self._running().values())[:1]:
                self._starter.measure(process)
            self._starter.keep_spares(self._spares, self._held)

    def _warn_if_dataset_changed(self) -> None:
        now = attributes.signature(self._config.dataset, "dataset")
        self._dataset_at_start = self._dataset_at_start or now
        if (path := attributes.first_change(self._dataset_at_start, now)) is not None:
            self._log.log.warn(
                f"changed {path}",
                f"{path} has changed since the workers were started. A worker that now takes "
                "another's place sees the new value, so its batches may differ from those of an "
                "undisturbed run. Give each loader a copy of its own: copy.copy(dataset).",
            )

    def _read(self, worker: Worker, process: WorkerProcess) -> None:
        while (message := process.next_message()) is not None:
            if type(message) is tuple:
                self._take_answer(worker, process, BatchResult(*message))
            elif isinstance(message, Ask):
                offer = self._substitutes(worker.tasks[0], message.taken, message.bad)
                process.send(Offer(offer))
            elif isinstance(message, Grown):
                self._take_growth(worker, message)
            elif not isinstance(message, StartFailed):
                self._investigate(worker, message)
            elif worker.in_spawned_trial:
                self._investigate(worker, Tried(started=False))
            else:
                fix = advice.for_system_error(message.error.traceback)
                raise message.error.rebuild(f"{_START_FAILED} {fix}".rstrip())

    def _take_growth(self, worker: Worker, news: Grown) -> None:
        reason = news.decision.reason if isinstance(news.decision, policy.Warn) else "too large"
        if notice := growth.explain(reason, news.growth, news.sizes, news.restorable, self._config):
            self._log.log.warn(notice.topic, notice.message)
        if isinstance(news.decision, policy.Replace):
            message = growth.summary(worker.config.number, news.growth)
            worker.unreported.append(FaultEvent(None, "memory", "retried", message, quiet=True))
            self._retire_soon(worker, _PATIENCE)

    def _take_answer(self, worker: Worker, process: WorkerProcess, result: BatchResult) -> None:
        task = worker.answered()
        if result.status == BATCH:
            self._has_loaded = True
            task.lease = process.leases, process.leases.lease(result.batch[1])
            if not self._good and not self._config.stream:
                self._good[:] = (result.indices or self._config.members(task.indices))[:1]
        if changes := result.changes:
            worker.state.update(changes)
            if self._random is not None:
                self._random.restore({**changes, **changes.get("held", {})})
        if worker.unreported:
            result = result._replace(events=_merged(worker.unreported, result.events))
            worker.unreported = []
        task.result = result

    def _look_at_workers(self, seconds: float) -> None:
        self._looks += 1
        if not self._looks % _MEMORY_LOOKS:
            self._starter.yield_memory()
        for worker, process in self._running().values():
            process.observe(seconds if worker.tasks or worker.trials else 0.0)
            if worker.patience is not None:
                continue
            if process.has_exited():
                self._replace(worker, None)
            elif (hung_for := worker.hung_for()) is not None:
                self._replace(worker, hung_for)

    def _replace(self, worker: Worker, hung_for: float | None) -> None:
        """Examine a dead or hung process. The next `wait` starts another."""
        process = cast(WorkerProcess, worker.process)
        while process.receive():  # what it said before it died still counts
            self._read(worker, process)
            if hung_for is not None:
                return
        if worker.patience is not None:  # it had no work left
            return
        death, task = worker.examine(hung_for)
        if worker.trials is None:
            inquiry = Investigation(worker, self._log, death, task, self._good, self._starter)
            worker.trials = inquiry.run()
            self._investigate(worker, None)
        else:
            self._investigate(worker, death)

    def _investigate(self, worker: Worker, outcome: Tried | WorkerExit | None) -> None:
        """Take a worker's investigation one step on, with the outcome of its last trial."""
        assert worker.trials is not None
        worker.trial = None
        try:
            trial = next(worker.trials) if outcome is None else worker.trials.send(outcome)
            worker.trial = worker.last_trial = trial
        except StopIteration:
            worker.trials = None
            self.share_knowledge()
        except RunStopped as stopped:
            worker.trials = None
            worker.exits.clear()
            worker.unreported.append(stopped.event)
            if worker.tasks:
                worker.tasks.popleft().result = BatchResult(ERROR, events=worker.unreported)
                worker.unreported = []
        self._match_start_method(worker)
        worker.send_work()

    def _match_start_method(self, investigated: Worker) -> None:
        """A spawned trial needs a process of its own. And once fork is left, the other workers are
        most likely stuck too; a stream is restarted only when it does hang."""
        if self._starter.fork == "settled":
            return
        for worker, process in self._running().values():
            if worker is investigated or not (self._config.stream or worker.trials):
                wanted = self._starter.context(worker.in_spawned_trial).get_start_method()
                if process.start_method != wanted:
                    self._retire_soon(worker, 0.0)


def _merged(deaths: list[FaultEvent], events: Sequence[Event]) -> list[Event]:
    """A death is one fault with whatever the replay then said of the same sample."""
    merged, alone = list(events), []
    for death in deaths:
        for position, event in enumerate(merged):
            if (
                isinstance(event, FaultEvent)
                and death.index is not None
                and key_of(event.index) == key_of(death.index)
                and (event.lost or event.action == "rescued")
            ):
                if event.cause not in policy.EXITS or not event.lost:
                    merged[position] = replace(
                        event,
                        cause=event.cause if event.lost else death.cause,
                        kind=death.kind,
                        report=death.report,
                        message=f"{death.message}; then {event.message}",
                    )
                break
        else:
            alone.append(death)
    return [*alone, *merged]
