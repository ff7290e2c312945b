"""After a worker's death or hang: carry out the policy's decisions, and make the replay safe.

The sample that was loading is the suspect. A new process loads a good sample and then the suspect.
If the suspect loads, nothing is lost. If the process ends inside a decoder, that decoder is kept
from the file and the trial is repeated. If it ends elsewhere, the suspect is lost.

Where a forked process has hung and the user chose no start method, a spawned process is tried too.
"""

import time
from collections import deque
from collections.abc import Generator
from dataclasses import replace
from itertools import islice
from typing import Any, cast

from robustload import _readers
from robustload._faults import policy
from robustload._faults.blame import Blame, Evidence, FileUse, blame
from robustload._faults.crash_report import WorkerExit, innermost_frames
from robustload._faults.event import FaultEvent, key_of
from robustload._faults.log import EpochLog
from robustload._faults.policy import Drop, LeaveFork, Rescue, Stop, TryAlone, TryForked, TrySpawned
from robustload._faults.types import Action
from robustload._fetch import dataset_info
from robustload._fetch.evidence import named_file_use
from robustload._workers import spawned_trial
from robustload._workers.protocol import Extras, Trial, Tried
from robustload._workers.starter import Starter
from robustload._workers.task import Task
from robustload._workers.worker import Trials, Worker

_OTHERS = 64
_SURVEY_SECONDS = 5.0
_LOSS: dict[str, Action] = {"replace": "replaced", "skip": "skipped", "raise": "raised"}
_WHERE = {
    "set-up": "before it loaded any sample, in its set-up",
    "collate": "in collate_fn",
    "idle": "between two batches",
    "sample": "though the sample loads alone",
    "stream": "in a stream",
}


class RunStopped(Exception):
    def __init__(self, event: FaultEvent) -> None:
        self.event = event


class Investigation:
    """One exit, and the exits that its trials cause.

    `good` holds the index of a sample that is known to load, if any. All workers share that list.
    """

    def __init__(
        self,
        worker: Worker,
        log: EpochLog,
        death: WorkerExit,
        task: Task | None,
        good: list[Any],
        starter: Starter,
    ) -> None:
        self._starter, self._first_forked = starter, worker.forked
        self._worker, self._log, self._task, self._good = worker, log, task, good
        self._config, self._known = worker.config.fetch, worker.config.known
        self._index = death.index
        self._deaths = [death]
        """Those that concern the suspect. Each gets its report once the outcome is known."""
        self._in_trials: list[policy.Failure] = []
        self._banned: set[str] = set()
        self._use = FileUse(dataset_info.length_of(self._config.dataset))

    def run(self) -> Trials:
        """Raises `RunStopped` if the run must end."""
        death = self._deaths[0]
        step = cast(policy.Step, death.phase)
        if step == "sample":
            step = "stream" if self._config.stream else "idle" if death.index is None else step
        decision, spawned = self._decide(death, step), spawned_trial.NO_EVIDENCE
        if isinstance(decision, TrySpawned):
            spawned = yield from self._try_spawned(step)
            self._worker.exits.pop()
            decision = self._decide(death, step, spawned.verdict)
        if isinstance(decision, TryForked):
            yield from self._try_forked(spawned.seconds)
        elif isinstance(decision, LeaveFork):
            self._leave_fork()
        elif self._config.stream:
            self._prepare_replay(death, decision)
        elif isinstance(decision, TryAlone) and step == "sample":
            keep = decision.keep and self._task is not None
            yield from self._try_suspect(keep, spawned.proven, spawned.hang)
        else:
            if isinstance(decision, TryAlone):  # `__getitems__` does not say which sample it was at
                self._load_singly({})
            self._report_no_loss("retried")

    def _decide(
        self, death: WorkerExit, step: policy.Step, spawned: policy.Spawned | None = None
    ) -> policy.Decision:
        failure = policy.Failure(
            death.cause,
            step,
            death.position if step == "replay" else death.index,
            can_ban=self._can_ban(death),
            forked=self._was_forked(death),
            spawned=spawned,
        )
        on_trial = step in ("suspect", "other sample")
        (self._in_trials if on_trial else self._worker.exits).append(failure)
        failures = self._in_trials if on_trial else self._worker.exits
        config, fork = self._config, self._starter.fork
        rules = policy.Rules(config.retries, config.rescue, config.mode, bool(self._good), fork)
        decision = policy.decide(failures, rules)
        if isinstance(decision, Stop):
            raise self._stopped(death, self._why(decision, death, step))
        return decision

    def _was_forked(self, death: WorkerExit) -> bool:
        """Only the first exit is asked about after another process has started."""
        return self._first_forked if death is self._deaths[0] else self._worker.forked

    def _prepare_replay(self, death: WorkerExit, decision: policy.Decision) -> None:
        state = self._worker.state
        state["died_at"] = max(state.get("died_at", 0), death.index or 0)
        if death.cause != "killed" and death.index is not None:
            state["careful"] = True  # so that a further death names its decoder
        if isinstance(decision, Rescue):
            self._ban(death)
            self._count_reader(death)
            del self._worker.exits[:-1]
        note = ""
        if death.index and not state.get("count"):
            note = (
                "\nNo batch had come yet, so nothing confirms that the restarted stream replays: "
                f"a source that can be read only once has lost {death.index} samples."
            )
        self._report_no_loss("rescued" if isinstance(decision, Rescue) else "retried", note)

    def _try_spawned(self, step: policy.Step) -> spawned_trial.Steps:
        if step == "sample":
            return spawned_trial.of_sample(self._index, self._other_samples(), self._report_probe)
        return spawned_trial.of_batch(self._worker.tasks, self._deaths[0], self._report_probe)

    def _try_forked(self, spawned_seconds: float) -> Trials:
        timeout = policy.forked_timeout(self._deaths[0].hung_for or 0.0, spawned_seconds)
        outcome = yield Trial(self._index, suspect=True, timeout=timeout)
        if isinstance(outcome, Tried):
            return self._clear(outcome)
        self._deaths.append(outcome)
        if isinstance(self._decide(outcome, _step(outcome, "suspect"), "loads"), LeaveFork):
            return self._leave_fork()
        return (yield from self._try_suspect(keep=False))

    def _leave_fork(self) -> None:
        self._starter.left_fork = True
        self._log.log.warn("fork", spawned_trial.warning(self._deaths[0]))
        self._worker.exits.clear()
        self._report_no_loss("retried")

    def _try_suspect(
        self, keep: bool, proven: bool = False, outcome: Tried | WorkerExit | None = None
    ) -> Trials:
        """`outcome` is that of a first trial, where one has been made."""
        others = self._other_samples()
        while True:
            if outcome is None:
                proven = yield from self._load_a_good_sample(others)
                outcome = yield Trial(self._index, suspect=True, keep=keep)
            if isinstance(outcome, Tried):
                return self._clear(outcome)
            self._deaths.append(outcome)
            decision = self._decide(outcome, _step(outcome, "suspect"))
            if isinstance(decision, Rescue):
                self._ban(outcome)
            elif isinstance(decision, Drop):
                return (yield from self._lose(outcome, proven))
            outcome = None

    def _other_samples(self) -> deque[Any]:
        spread = islice(dataset_info.spread(self._config.dataset, self._index), _OTHERS)
        near = self._config.members(self._task.indices) if self._task else []
        others = {key_of(other): other for other in (*self._good, *spread, *near)}
        unfit = {key_of(self._index), *self._known.lost}
        return deque(other for key, other in others.items() if key not in unfit)

    def _load_a_good_sample(self, others: deque[Any]) -> Generator[Trial, Tried | WorkerExit, bool]:
        """False where there is no other sample that could show the process to be sound."""
        while others:
            outcome = yield Trial(others[0])
            if isinstance(outcome, Tried):
                if outcome.loaded:
                    self._learn_from(others[0], outcome)
                    return True
                others.popleft()
                continue
            self._report_probe(outcome)
            if isinstance(self._decide(outcome, _step(outcome, "other sample")), Rescue):
                self._keep_from_sample(others[0], outcome.decoder)
                self._count_reader(outcome)
            else:
                others.rotate(-1)
        return False

    def _learn_from(self, index: Any, tried: Tried) -> None:
        self._good[:] = [index]
        own = dataset_info.paths_of(self._config.dataset, index)
        self._use.add(key_of(index), own or tried.opened, bool(own) or tried.saw_all_reads)

    def _clear(self, tried: Tried) -> None:
        """The suspect did not end its process. The replay of its batch says how it fares."""
        self._known.crashed_on.setdefault(key_of(self._index), frozenset())
        if tried.sample is not None:
            self._load_singly({key_of(self._index): tried.sample})
        elif self._banned:
            self._worker.exits.clear()
        if tried.loaded:
            self._count_reader(self._most_telling())
        if self._banned and not tried.loaded:
            self._report_no_loss(_LOSS[self._config.mode])
        else:
            self._report_no_loss("rescued" if tried.rescued else "retried")

    def _lose(self, death: WorkerExit, proven: bool) -> Trials:
        evidence = Evidence(
            named=[death.reading] if death.reading else (),
            own=dataset_info.paths_of(self._config.dataset, self._index),
            opened=list(death.opened),
            saw_all_reads=True,  # the good samples show whether the dataset reads unseen files
        )
        verdict = Blame(None, tuple(evidence.suspects))
        if proven and (yield from self._survey(evidence)):
            verdict = blame(evidence, self._use, key_of(self._index))
        event = self._event(_LOSS[self._config.mode], death, verdict.path)
        if verdict.path is not None:
            # Without rescue, the ban alone keeps the file out, and a run with rescue can use it.
            spared = death.decoder in _readers.READERS and not self._config.rescue
            entry = replace(event, keep_out=not spared, file_state=death.opened.get(verdict.path))
            self._log.record(entry, frozenset(filter(None, [death.decoder])))
            self._known.check_files = True
        if self._known.file(verdict.path) is None:
            message = verdict.explain(event.message, evidence)
            event = replace(event, path=None, candidates=verdict.candidates, message=message)
        self._known.lost[key_of(self._index)] = event
        self._worker.exits.clear()

    def _survey(self, evidence: Evidence) -> Generator[Trial, Tried | WorkerExit, bool]:
        """Learn which files other samples read. False if that could not be found out."""
        dataset, key = self._config.dataset, key_of(self._index)
        if evidence.own:
            named_file_use(dataset, self._index, self._use)
            return True
        end, deaths = time.monotonic() + _SURVEY_SECONDS, 0
        for number, other in enumerate(dataset_info.scattered(dataset, self._index)):
            settled = all(self._use.is_shared(path, key) for path in evidence.suspects)
            if settled or self._use.is_enough or (number > 8 and time.monotonic() > end):
                break
            if other in self._known.lost:
                continue
            outcome = yield Trial(other)
            if isinstance(outcome, WorkerExit):
                self._report_probe(outcome)
                if (deaths := deaths + 1) == _OTHERS // 8:
                    return False
            elif outcome.loaded:
                self._learn_from(other, outcome)
        return True

    def _can_ban(self, death: WorkerExit) -> bool:
        decoder = death.decoder
        if decoder is None or (decoder in _readers.READERS and not self._config.rescue):
            return False
        if death.cause == "hang" and self._banned:
            return False  # the file itself blocks, and each further try costs a whole timeout
        file = self._known.file(death.reading)
        earlier = self._known.crashed_on.get(key_of(death.index), frozenset())
        own = self._banned if key_of(death.index) == key_of(self._index) else ()
        return decoder not in earlier.union(own, file.crashed_in if file else ())

    def _ban(self, death: WorkerExit) -> None:
        """Keep the decoder that was running away from the suspect's file."""
        assert death.decoder is not None
        self._banned.add(death.decoder)
        if death.reading is not None:
            state = death.opened.get(death.reading)
            event = FaultEvent(self._index, death.cause, "rescued", str(death), death.reading)
            self._log.record(replace(event, file_state=state), frozenset(self._banned))
        if self._known.file(death.reading) is None:
            self._keep_from_sample(self._index, death.decoder)

    def _keep_from_sample(self, index: Any, decoder: str | None) -> None:
        known, key = self._known, key_of(index)
        known.crashed_on[key] = known.crashed_on.get(key, frozenset()) | {decoder or ""}
        known.check_readers = True

    def _count_reader(self, death: WorkerExit) -> None:
        reader, known = death.decoder, self._known
        if reader in _readers.READERS and death.cause != "killed" and self._config.rescue:
            known.reader_crashes[reader] = known.reader_crashes.get(reader, 0) + 1
            if known.reader_crashes[reader] >= policy.CRASHES_TO_ROUTE:
                known.routed, known.check_readers = known.routed | {reader}, True
                self._log.log.warn(
                    f"routed {reader}",
                    f"{reader} has crashed {policy.CRASHES_TO_ROUTE} workers, so its reads go "
                    "through the fallback decoders for the rest of this run.",
                )

    def _load_singly(self, loaded: dict[Any, bytes]) -> None:
        """Have the task's samples loaded one at a time, apart from those that are given."""
        if (task := self._task) is not None:
            extras = task.extras or Extras()
            if extras.loaded is None or loaded.keys() - extras.loaded.keys():  # that is progress
                task.extras = replace(extras, loaded={**(extras.loaded or {}), **loaded})
                self._worker.exits.clear()

    def _most_telling(self) -> WorkerExit:
        return next((death for death in self._deaths if death.decoder), self._deaths[0])

    def _plain_path(self, death: WorkerExit) -> str | None:
        """The file that was being read, or the sample's only one. This blames nothing."""
        named = death.index is not None and not self._config.stream
        own = dataset_info.paths_of(self._config.dataset, death.index) if named else ()
        return death.reading or (own[0] if len(own) == 1 else None)

    def _report_probe(self, death: WorkerExit) -> None:
        self._log.report(death, self._plain_path(death), "probed")

    def _report_no_loss(self, action: Action, note: str = "") -> None:
        """Write the crash reports, and leave a fault for the replay of the batch to carry."""
        death = self._most_telling()
        event = self._event(action, death, self._plain_path(death))
        if self._banned and self._known.file(event.path) is not None:
            self._log.record(replace(event, file_state=death.opened.get(event.path or "")))
        self._worker.unreported.append(
            replace(event, action="retried", message=event.message + note)
        )

    def _event(self, action: Action, death: WorkerExit, path: str | None) -> FaultEvent:
        """The fault for `death`. Writes a report for each of the suspect's deaths."""
        reports = {id(one): self._log.report(one, path, action) for one in self._deaths}
        report = reports.get(id(death), reports[id(self._deaths[-1])])
        message, detail = str(death), ""
        if report is None and death.traceback:
            message += f"\n{innermost_frames(death.traceback)}"
        if death.exit.signal is not None and death.hung_for is None:  # words that people search for
            detail = (
                f"DataLoader worker (pid {death.pid}) is killed by signal: {death.exit.signal}."
                if death.exit.code is None
                else f"DataLoader worker (pid(s) {death.pid}) exited unexpectedly."
            )
        if death.decoder in _readers.READERS:
            detail += " robustload.read_image reads what that reader crashes on."
        return FaultEvent(
            self._index,
            death.cause,
            action,
            message,
            path,
            death.kind,
            report=report,
            detail=detail.strip(),
        )

    def _why(self, stop: Stop, death: WorkerExit, step: policy.Step) -> str:
        count = len(self._worker.exits)
        if stop.reason == "all fail":
            verb = "hangs" if death.kind == "hang" else "ends its worker"
            return f"every sample that was tried {verb}, so no file is to blame: {death}"
        if stop.reason == "same place":
            return f"{death} again at the same place in the stream, which cannot go on"
        if death.cause == "killed":
            return f"{death}, {count} times in a row with no batch between them"
        where = _WHERE.get(step, f"in {step}")
        return f"{death} {where}" + (f", {count} times in a row" if count > 1 else "")

    def _stopped(self, death: WorkerExit, why: str) -> RunStopped:
        event = self._event("raised", death, self._plain_path(self._deaths[-1]))
        output = f"Its last output:\n{death.stderr[-2000:]}" if death.stderr else ""
        message = "\n".join(filter(None, [why, innermost_frames(death.traceback), output]))
        return RunStopped(replace(event, message=message))


def _step(death: WorkerExit, on_trial: policy.Step) -> policy.Step:
    """A trial's process may also end before it comes to the sample."""
    return on_trial if death.phase == "sample" else cast(policy.Step, death.phase)
