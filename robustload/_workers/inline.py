"""Runs tasks in the main process, for `num_workers=0` without `isolate`."""

from collections.abc import Sequence
from typing import Any

from robustload._batch.collate import Collator
from robustload._faults.known import KnownFaults
from robustload._faults.rules import Rules
from robustload._fetch.config import FetchConfig, Where, WorkerState
from robustload._fetch.fetcher import Fetcher
from robustload._fetch.progress import Progress
from robustload._workers.task import Candidates, Runner, Task


class InlineRunner(Runner):
    """A task runs as it is submitted."""

    _task: Task

    def __init__(self, config: FetchConfig, known: KnownFaults) -> None:
        self._fetcher = Fetcher(config, known, Progress(), Collator(), self._ask, None)
        self._untouched, self.news = not config.stream, []

    def begin(
        self,
        rules: Rules,
        candidates: Candidates,
        states: Sequence[WorkerState],
        pipe_seed: int | None = None,
    ) -> None:
        self._candidates, state = candidates, states[0].copy()
        if self._untouched:
            state.pop("dataset", None)  # the dataset is in that state, and is to be left alone
        self._untouched = False
        self._fetcher.begin(rules, state, open_stream=True)

    def submit(self, task: Task) -> None:
        self._task = task
        if task.orders is not None:
            self._fetcher.expect(task.orders.foreseen)
        task.result = self._fetcher.fetch(task.number, task.indices, task.orders, task.random)

    def discard(self) -> None:
        """Let go of a stream's iterator, so that its `finally` runs. No task may follow."""
        self._fetcher.discard()

    def _ask(self, where: Where) -> list[Any]:
        return self._candidates(self._task, where)
