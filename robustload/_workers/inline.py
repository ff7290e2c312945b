"""Runs tasks in the main process, for `num_workers=0` without `isolate`."""

from collections.abc import Hashable, Sequence
from typing import Any

from robustload._faults.known import KnownFaults
from robustload._faults.log import EpochLog
from robustload._fetch.collate import Collator
from robustload._fetch.config import FetchConfig, WorkerState
from robustload._fetch.fetcher import Fetcher
from robustload._fetch.progress import Progress
from robustload._fetch.stream_batches import StreamBatches
from robustload._platform import Channel
from robustload._workers.task import Substitutes, Task


class InlineRunner:
    """A task runs as it is submitted."""

    closed = False
    _unused = True
    _substitutes: Substitutes
    _task: Task

    def __init__(self, config: FetchConfig, known: KnownFaults) -> None:
        self._fetcher = Fetcher(config, known, Progress(), Collator(), self._ask, None)

    def begin(
        self,
        log: EpochLog,
        substitutes: Substitutes,
        states: Sequence[WorkerState],
        pipe_seed: int | None = None,
    ) -> None:
        self._substitutes, state = substitutes, states[0].copy()
        if self._unused and not self._fetcher.workspace.config.stream:
            state.pop("dataset", None)  # the dataset is in that state, and is to be left alone
        self._unused = False
        self._fetcher.begin(state, open_stream=True)

    def submit(self, task: Task) -> None:
        self._task = task
        if task.extras is not None and self._fetcher.cache is not None:
            self._fetcher.expect(task.extras.foreseen)
        task.result = self._fetcher.fetch(task.indices, None, task.random)

    def wait(self, seconds: float) -> None:
        pass

    def channels(self) -> list[Channel]:
        return []

    def receive_answers(self) -> None:
        pass

    def share_knowledge(self) -> None:
        pass

    def forward_output(self) -> None:
        pass

    def describe_stall(self, task: Task) -> str:
        return ""

    def memory(self) -> tuple[int, ...]:
        return ()

    def close(self) -> None:
        pass

    def discard(self) -> None:
        """Let go of a stream's iterator, so that its `finally` runs. No task may follow."""
        if isinstance(self._fetcher.batches, StreamBatches):
            self._fetcher.batches.begin(WorkerState())

    def _ask(self, taken: list[Any], bad: set[Hashable]) -> list[Any]:
        return self._substitutes(self._task, taken, bad)
