"""What all parts of one fetcher share."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from robustload._faults import classify, policy
from robustload._faults.event import Event, Mended, Notice
from robustload._faults.known import KnownFaults
from robustload._faults.remote import RemoteError
from robustload._fetch import generators, progress, rng
from robustload._fetch.config import FetchConfig


class Workspace:
    """`worker` is the worker's number, or `None` in the main process."""

    def __init__(
        self, config: FetchConfig, known: KnownFaults, steps: progress.Progress, worker: int | None
    ) -> None:
        self.config, self.known, self.progress = config, known, steps
        self.random = rng.RandomStates(generators.held(config.dataset))
        self.reads: Any = None
        self.memo: dict[str, Any] = {}
        self._worker = worker
        self._notices: list[Notice] = []
        self._topics: set[str] = set()

    @property
    def rules(self) -> policy.Rules:
        config = self.config
        return policy.Rules(config.retries, config.rescue, config.mode, self.known.proven)

    def capture(self, error: BaseException) -> RemoteError:
        inline = self._worker is None
        where = "in the main process" if inline else f"in DataLoader worker process {self._worker}"
        return RemoteError(error, where)

    def raise_if_interruption(self, error: BaseException) -> None:
        """Let an exception from the user's signal handler or debugger through to the user's code.
        A worker has no such code to reach, so there only an exit goes through."""
        reaches = self._worker is None or isinstance(error, SystemExit)
        if reaches and classify.is_interruption(error):
            raise error

    def warn(self, topic: str, message: str) -> None:
        if topic not in self._topics:
            self._topics.add(topic)
            self._notices.append(Notice(topic, message))

    def take_news(self) -> list[Event]:
        """The warnings and the mended files since the last call, from whichever try."""
        if not (self._notices or self.known.mended):
            return []
        news: list[Event] = [*self._notices, *map(Mended, self.known.mended)]
        self._notices.clear()
        self.known.mended.clear()
        return news

    def pause(self, seconds: float) -> None:
        """Sleep without looking hung."""
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0:
            self.progress.beat()
            time.sleep(min(left, 0.05))

    @contextmanager
    def aside(self) -> Iterator[None]:
        """For work whose result is not delivered: the random numbers that it draws are put back."""
        before = self.random.snapshot()
        yield
        self.random.restore(before)
