"""After a process has died or hung: ask the policy, and make the replay of its batch safe.

A batch waits for a trial only briefly. If the suspect takes longer, the batch goes on without it,
and the verdict follows in the background. So a batch is late by less than two timeouts.
"""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

from robustload import _readers
from robustload._faults import policy
from robustload._faults.crash_report import WorkerExit, innermost_frames
from robustload._faults.event import Blame, Event, Incident, Notice, Obstacle, Result, key_of
from robustload._faults.known import file_key
from robustload._faults.policy import (
    Ban,
    Drop,
    Exited,
    GiveUp,
    Hurry,
    LoadedAlone,
    Replay,
    TryAlone,
)
from robustload._fetch import progress
from robustload._fetch.config import ERROR, BatchResult, WorkerState
from robustload._user import blame, dataset_info
from robustload._workers.protocol import Tried, WorkerConfig
from robustload._workers.task import Task
from robustload._workers.trial import Trial
from robustload._workers.worker import Worker

_CONTROLS = 64
_MOST_TRIALS = 4
"""In the background. A suspect beyond these is not judged, and is tried again in the next epoch."""
_WHERE = {
    "set-up": "before it loaded any sample, in its set-up",
    "collate": "in collate_fn",
    "idle": "between two batches",
    "sample": "though the sample loads alone",
    "stream": "again at the same place in the stream, which cannot go on",
    "replay": "again at the same place in a replay, which cannot go on",
}


class Exits:
    def __init__(self, config: WorkerConfig, news: list[Event]) -> None:
        self._config, self._known, self._news = config.fetch, config.known, news
        self.trials: list[Trial] = []
        self.good: list[Any] = []
        """The index of a sample that is known to load, if any."""
        self.slowest = 0.0
        """Seconds that a good sample has taken."""
        self.away = 0.0
        """Seconds in which nobody has waited for the workers. They make no batch late."""

    def of_worker(self, worker: Worker, death: WorkerExit, task: Task | None) -> None:
        now, hung_for = time.monotonic() - self.away, death.hung_for or 0
        worker.troubled_since = worker.troubled_since or now - hung_for
        if death.suspended:  # by another program, for which the batch's samples are not to pay
            worker.troubled_since += hung_for
        place = self._place(death)
        at = death.key or (death.position if place == "replay" else key_of(death.index))
        late = now - worker.troubled_since
        event = Exited(death.cause, place, at, self._can_ban(worker, death), bool(self.good), late)
        move, worker.history = policy.step(worker.history, event, worker.rules)
        if place == "sample":
            worker.short_timeout = policy.timeout_when_late(late, worker.rules, self.slowest)
        if self._config.stream:
            self._prepare_replay(worker, death, isinstance(move, Drop))
        if isinstance(move, GiveUp):
            self._give_up(worker, [death], move.obstacle, place)
        elif isinstance(move, TryAlone):
            controls = self._controls(worker, death, task)
            self.trials.append(trial := Trial(worker, task, death, controls, move.keep))
            earlier = task.ordered().lost.values() if task else ()
            if death.cause == "hang" and any(one.cause == "hang" for one in earlier):
                self._go_on_without(trial)  # more may follow, and each wait adds up
        elif isinstance(move, Hurry) and task is not None:
            self._hurry(task, death)
        elif isinstance(move, Ban):
            worker.unreported.append(self._ban([death]))
        else:  # after a `Drop`, the pipeline's stage reports the sample as it passes over it
            if isinstance(move, Replay) and move.singly and task is not None:
                task.ordered().singly, worker.troubled_since = True, None
            worker.unreported.append(self._survived(worker, [death]))

    def of_trial(self, trial: Trial, outcome: Tried | WorkerExit) -> None:
        """A trial's process has answered, or has ended."""
        worker, at_suspect = trial.worker, trial.at_suspect
        if isinstance(outcome, Tried) and not at_suspect:
            trial.proven, self.slowest = outcome.loaded, max(self.slowest, outcome.seconds)
            if outcome.loaded:
                self.good = [trial.controls[0]]
            else:
                trial.controls.popleft()
            return trial.send_work()
        event: policy.Event = LoadedAlone()
        if isinstance(outcome, WorkerExit):
            place = self._place(outcome, "suspect" if at_suspect else "control")
            event = Exited(
                outcome.cause, place, None, self._can_ban(worker, outcome), bool(self.good)
            )
            trial.exits.insert(len(trial.exits) if place != "control" else 0, outcome)
        move, trial.history = policy.step(trial.history, event, worker.rules)
        if isinstance(event, Exited) and not isinstance(move, GiveUp | Drop):
            if isinstance(move, Ban) and not at_suspect:
                self._ban([cast(WorkerExit, outcome)])
            elif not at_suspect:
                trial.controls.rotate(-1)
            if not (at_suspect and isinstance(move, Ban)):
                return None  # the pool starts another process
        self.end(trial)
        return self._verdict(trial, move, outcome if isinstance(outcome, Tried) else None)

    def look_at(self, trial: Trial) -> None:
        """Let the batch go on, once its suspect has taken longer than a good sample would."""
        process, rules = trial.process, trial.worker.rules
        if (
            trial.holds_up
            and trial.at_suspect
            and process
            and rules.timeout
            and not rules.independent
        ):
            overdue = process.stalled >= policy.short_timeout(rules.timeout, self.slowest)
            if overdue and process.phase == progress.NAMED:
                self._go_on_without(trial)

    def end(self, trial: Trial) -> None:
        self.trials.remove(trial)
        if (process := trial.release()) is not None:
            process.discard()

    def _verdict(self, trial: Trial, move: policy.Move, tried: Tried | None) -> None:
        worker, task, exits = trial.worker, trial.task, trial.exits
        if not trial.holds_up:
            if isinstance(move, Ban | Drop):
                judged = self._ban(exits) if isinstance(move, Ban) else self._lost(trial)
                self._news.append(replace(judged, result="judged"))
        elif isinstance(move, GiveUp):
            self._give_up(worker, exits, move.obstacle, "set-up")
        elif isinstance(move, Ban):
            worker.history = ()
            worker.unreported.append(self._ban(exits))
        elif isinstance(move, Drop) and task is not None:
            worker.history, task.ordered().lost[key_of(trial.index)] = (), self._lost(trial)
        else:
            if task is not None and tried is not None and tried.sample is not None:
                task.ordered().given[key_of(trial.index)] = tried.sample
            self._count_reader(exits[-1], worker)
            worker.unreported.append(self._survived(worker, exits))

    def _go_on_without(self, trial: Trial) -> None:
        """Do without the decoder that hung, or else without the sample."""
        worker, death, trial.holds_up = trial.worker, trial.exits[-1], False
        if self._can_ban(worker, death):
            worker.unreported.append(self._ban(trial.exits))
        elif trial.task is not None:
            found = self._files().blame(trial.index, list(filter(None, [death.reading])))
            trial.task.ordered().lost[key_of(trial.index)] = self._incident(
                trial.exits, "lost", found
            )
        trial.exits = [death]
        if sum(not one.holds_up for one in self.trials) > _MOST_TRIALS:
            self.end(trial)

    def _hurry(self, task: Task, death: WorkerExit) -> None:
        lost, members = task.ordered().lost, self._config.members(task.indices)
        lost[key_of(death.index)] = self._incident([death], "lost", Blame())
        message = f"not tried, since other samples had used up its batch's time: {death}"
        for index in members[death.position + 1 :]:
            lost.setdefault(key_of(index), Incident(index, "lost", death.cause, message))

    def _place(self, death: WorkerExit, on_trial: policy.Place = "sample") -> policy.Place:
        if death.key is not None:
            return "stage"
        if death.phase != "sample":
            return cast(policy.Place, death.phase)
        return "stream" if self._config.stream else "idle" if death.index is None else on_trial

    def _controls(self, worker: Worker, death: WorkerExit, task: Task | None) -> list[Any]:
        if worker.rules.independent:
            return []
        near = self._config.members(task.indices) if task else []
        spread = dataset_info.spread(self._config.dataset, _CONTROLS)
        others = {key_of(one): one for one in (*self.good, *near[: death.position], *spread, *near)}
        unfit = {key_of(death.index), *self._known.lost, *(task.ordered().lost if task else ())}
        return [other for key, other in others.items() if key not in unfit]

    def _prepare_replay(self, worker: Worker, death: WorkerExit, pass_over: bool) -> None:
        changes = WorkerState(died_at=max(worker.state.get("died_at", 0), death.index or 0))
        if death.cause != "killed" and death.index is not None:
            changes["careful"] = True
        if pass_over and death.key is not None:
            changes["deadly"] = worker.state.get("deadly", {}) | {
                death.key: (death.cause, f"on two tries, {death}")
            }
        worker.state = worker.state | changes

    def _can_ban(self, worker: Worker, death: WorkerExit) -> bool:
        decoder, known = death.decoder, self._known
        if decoder is None or (decoder in _readers.READERS and not worker.rules.rescue):
            return False
        entry = known.file(death.reading)
        banned = known.banned.get(_key(death), frozenset()).union(entry.crashed_in if entry else ())
        # A file on which a second decoder hangs blocks by itself.
        return decoder not in banned and not (banned and death.cause == "hang")

    def _ban(self, exits: Sequence[WorkerExit]) -> Incident:
        """Keep the decoder that was running away from its file, or else from the sample."""
        death = exits[-1]
        self._known.ban(_key(death), death.decoder or "")
        self._count_reader(death)
        return self._incident(
            exits, "rescued", Blame(death.reading, (), death.opened.get(death.reading or ""))
        )

    def _count_reader(self, death: WorkerExit, worker: Worker | None = None) -> None:
        reader = death.decoder
        counts = (
            reader in _readers.READERS
            and death.cause == "crash"
            and (worker is None or worker.rules.rescue)
        )
        if counts and reader and self._known.count_crash(reader):
            message = (
                f"{reader} has crashed {policy.CRASHES_TO_ROUTE} workers, so its reads go through "
                "the fallback decoders for the rest of this run."
            )
            self._news.append(Notice(f"routed {reader}", message))

    def _files(self) -> blame.FileUse:
        return blame.FileUse(self._config.dataset)

    def _lost(self, trial: Trial) -> Incident:
        death, rules = trial.exits[-1], trial.worker.rules
        found = self._files().blame(trial.index, list(filter(None, [death.reading])))
        state = death.opened.get(found.path or "")
        if state is None or not (trial.proven or rules.independent):
            found = Blame(
                None, found.candidates or tuple([found.path] if found.path else death.opened)
            )
        # Without rescue, the ban alone keeps the file out, and a run with rescue can use it.
        spared = death.decoder in _readers.READERS and not rules.rescue
        found = found._replace(state=state, bad_bytes=not spared, every_time=True)
        lost = self._incident(trial.exits, "lost", found)
        return replace(
            lost, message=blame.explained(lost.message, found, self._config.dataset, trial.index)
        )

    def _survived(self, worker: Worker, exits: Sequence[WorkerExit]) -> Incident:
        death, note = exits[-1], ""
        if self._config.stream and death.index and not worker.state.get("count"):
            note = (
                "\nNo batch had come yet, so nothing confirms that the restarted stream replays: "
                f"a source that can be read only once has lost {death.index} samples."
            )
        return self._incident(exits, "retried", self._plain(death), str(death) + note)

    def _plain(self, death: WorkerExit) -> Blame:
        """The file that an exit is plainly about."""
        named = not self._config.stream and death.index is not None
        own = dataset_info.paths_of(self._config.dataset, death.index) if named else ()
        return Blame(death.reading or (own[0] if len(own) == 1 else None))

    def _incident(
        self, exits: Sequence[WorkerExit], result: Result, found: Blame, message: str = ""
    ) -> Incident:
        death, detail = exits[-1], ""
        if death.exit.signal is not None and death.hung_for is None:  # words that people search for
            detail = (
                f"DataLoader worker (pid {death.pid}) is killed by signal: {death.exit.signal}."
                if death.exit.code is None
                else f"DataLoader worker (pid(s) {death.pid}) exited unexpectedly."
            )
        if death.decoder in _readers.READERS:
            detail += " robustload.read_image reads what that reader crashes on."
        message = message or str(death)
        return Incident(
            death.index,
            result,
            death.cause,
            message,
            found,
            None,
            detail.strip(),
            exits=tuple(exits),
        )

    def _give_up(
        self, worker: Worker, exits: Sequence[WorkerExit], obstacle: Obstacle, place: policy.Place
    ) -> None:
        death, count = exits[-1], sum(isinstance(one, Exited) for one in worker.history)
        if obstacle == "all fail":
            verb = "hangs" if death.kind == "hang" else "ends its worker"
            why = f"every sample that was tried {verb}, so no file is to blame: {death}"
        elif death.cause == "killed":
            why = f"{death}, {count} times in a row with no batch between them"
        else:
            why = f"{death} {_WHERE.get(place, f'in {place}')}" + f", {count} times in a row" * (
                count > 1
            )
        output = f"Its last output:\n{death.stderr[-2000:]}" if death.stderr else ""
        message = "\n".join(filter(None, [why, innermost_frames(death.traceback), output]))
        fail(
            worker,
            replace(self._incident(exits, "lost", self._plain(death), message), obstacle=obstacle),
        )


def fail(worker: Worker, incident: Incident) -> None:
    """Answer a worker's oldest task with what keeps its batch from being made."""
    events = [*worker.unreported, incident]
    worker.forget_exits()
    worker.has_given_up = True
    if worker.tasks:
        worker.tasks.popleft().result = BatchResult(ERROR, events=events)
    else:
        worker.unreported = events


def _key(death: WorkerExit) -> Any:
    return file_key(death.reading) if death.reading else key_of(death.index)
