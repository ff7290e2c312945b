"""Try in a spawned process the work at which a forked one has hung.

The work may load there, or hang there too. Anything else shows only that the dataset is not the
same in a spawned process, and is no evidence for or against fork.
"""

from collections.abc import Callable, Generator, Iterable, Sequence
from itertools import islice
from typing import Any, NamedTuple

from robustload._faults import policy
from robustload._faults.crash_report import WorkerExit, innermost_frames
from robustload._workers.protocol import Trial, Tried
from robustload._workers.task import Task

_OTHERS = 8


class Outcome(NamedTuple):
    verdict: policy.Spawned
    seconds: float = 0.0
    """What loading took, with whatever the dataset does at its first sample."""
    hang: WorkerExit | None = None
    proven: bool = False
    """Another sample had loaded in the same process."""


NO_EVIDENCE = Outcome("unknown")
Steps = Generator[Trial, Tried | WorkerExit, Outcome]
Report = Callable[[WorkerExit], None]
"""Writes the crash report of an exit that proves nothing."""


def of_sample(index: Any, others: Iterable[Any], report: Report) -> Steps:
    """A good sample comes first, so that a hang can stand as the suspect's trial."""
    good: Tried | None = None
    for other in islice(others, _OTHERS):
        outcome = yield Trial(other, spawned=True)
        if isinstance(outcome, WorkerExit):
            report(outcome)
            return NO_EVIDENCE
        good = outcome
        if good.loaded or not good.started:
            break
    if good is not None and not good.loaded:
        return NO_EVIDENCE
    outcome = yield Trial(index, suspect=True, spawned=True)
    if isinstance(outcome, Tried):
        seconds = outcome.seconds + (good.seconds if good else 0.0)
        return Outcome("loads", seconds) if outcome.loaded else NO_EVIDENCE
    if (outcome.cause, outcome.phase) == ("hang", "sample"):
        return Outcome("hangs", hang=outcome, proven=good is not None)
    report(outcome)
    return NO_EVIDENCE


def of_batch(tasks: Sequence[Task], hang: WorkerExit, report: Report) -> Steps:
    """For a stream or `collate_fn`. The process keeps the batch, so a stream loses nothing."""
    if not tasks:
        return NO_EVIDENCE
    work = tasks[0].indices, tasks[0].extras
    outcome = yield Trial(work, spawned=True, whole_batch=True, timeout=hang.hung_for)
    if isinstance(outcome, WorkerExit):
        report(outcome)
        return NO_EVIDENCE
    return Outcome("loads") if outcome.loaded else NO_EVIDENCE


def warning(hang: WorkerExit) -> str:
    return (
        "forked workers hang where a spawned one does not, so this loader now spawns its workers, "
        "and nothing is lost. The usual cause is a lock or a thread pool that fork has copied. "
        "Globals that are set after import are not carried over to spawned workers. To spawn them "
        'from the start, pass multiprocessing_context="spawn". The forked worker was at:\n'
        + innermost_frames(hang.traceback)
    )
