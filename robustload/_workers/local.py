"""Runs tasks in the main process, for `num_workers=0` without `isolate`."""

from collections.abc import Hashable
from typing import Any

from robustload._faults.incident import Known
from robustload._faults.ledger import Account
from robustload._fetch.collate import Collator
from robustload._fetch.crumb import Crumb
from robustload._fetch.indexed import IndexedFetcher
from robustload._fetch.job import Job, Mark
from robustload._fetch.stream import StreamFetcher
from robustload._workers.task import Substitutes, Task


class Local:
    _substitutes: Substitutes
    _task: Task

    def __init__(self, job: Job, known: Known) -> None:
        arguments = (job, known, Crumb(), Collator(), "in the main process")
        self._fetcher = (
            StreamFetcher(*arguments) if job.stream else IndexedFetcher(self._ask, *arguments)
        )

    def begin(
        self, account: Account, substitutes: Substitutes, marks: list[Mark], seed: int | None
    ) -> None:
        self._substitutes = substitutes
        self._fetcher.begin(marks[0])

    def submit(self, task: Task) -> None:
        self._task = task
        outcome = self._fetcher.fetch(task.indices, own_rng=False)
        task.status, task.batch, task.incidents, task.changes, task.error = outcome

    def wait(self, seconds: float) -> None:
        """Only a task that was interrupted is still unanswered."""
        if self._task.status is None:
            self.submit(self._task)

    def flush_output(self) -> None:
        pass

    def stop(self) -> None:
        pass

    def _ask(self, taken: list[Any], bad: set[Hashable]) -> list[Any]:
        return self._substitutes(self._task, taken, bad)
