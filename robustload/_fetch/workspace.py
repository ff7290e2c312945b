"""What all parts of one fetcher share, and one try of one sample."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from robustload._faults.classify import ReturnedNone
from robustload._faults.event import Event, Incident, Mended, Notice
from robustload._faults.file_state import FileState
from robustload._faults.known import KnownFaults
from robustload._faults.remote import RemoteError
from robustload._faults.rules import Rules
from robustload._fetch import progress
from robustload._fetch.config import FetchConfig
from robustload._fetch.reads import FailedRead, Reads
from robustload._user import generators, rng
from robustload._user.boundary import call_user_code


class Attempt(NamedTuple):
    """One try of one sample."""

    index: Any
    sample: Any
    error: BaseException | None
    heard: Sequence[Incident | FailedRead] = ()
    decoding: str | None = None
    """The file that one of our own decoders was at when the try failed."""
    draws: rng.Snapshot | None = None
    """The random state before the try, where that is known."""
    drew: bool = False
    opened: Mapping[str, FileState | None] | None = None
    """`None` unless the try was watched."""

    @property
    def failed_read(self) -> FailedRead | None:
        return next((one for one in reversed(self.heard) if isinstance(one, FailedRead)), None)

    @property
    def rescued(self) -> bool:
        return any(isinstance(one, Incident) and one.result == "rescued" for one in self.heard)

    @property
    def failed_on(self) -> str | None:
        """The file on which a reader or a decoder failed."""
        return self.decoding or (read.path if (read := self.failed_read) else None)


class Workspace:
    """`worker` is the worker's number, or `None` in the main process."""

    rules: Rules

    def __init__(
        self, config: FetchConfig, known: KnownFaults, steps: progress.Progress, worker: int | None
    ) -> None:
        self.config, self.known, self.progress = config, known, steps
        self.random = rng.RandomStates(generators.held(config.dataset))
        self.reads = Reads(known, steps, self.index_now)
        self.reads.value_range = config.value_range
        self.reads.warn = self.warn  # type: ignore[method-assign]
        self.events: deque[Event] = deque()
        """Of the batch in hand. A library's own threads may add to them."""
        self.indices: Sequence[Any] | None = None
        """Of the batch in hand, or `None` in a stream."""
        self.rescues = 0
        self.read = 0
        """See `Details`."""
        self.record = 0.0
        """Seconds that the epoch's slowest sample has taken."""
        self.slowest: tuple[float, Any] | None = None
        """That sample, if it is in the batch in hand."""
        self._where = "in the main process"
        if worker is not None:
            self._where = f"in DataLoader worker process {worker}"
        self._named: Any = None
        self._topics: set[str] = set()

    def begin(self, rules: Rules) -> None:
        self.rules = self.reads.rules = rules
        self.reads.rescue, self.record = rules.rescue, 0.0

    def index_now(self) -> Any:
        phase, position = self.progress.slots[: progress.POSITION + 1]
        if phase in (progress.NAMED, progress.CHECK):
            return self._named
        if self.indices is None:
            return position
        return self.indices[position] if phase == progress.SAMPLE else None

    def checking(self, index: Any) -> None:
        """The labels of this sample are about to be checked."""
        self._named, self.progress.slots[progress.PHASE] = index, progress.CHECK
        self.progress.beat()

    def attempt(self, index: Any, load: Callable[[], Any], *, watch: bool = False) -> Attempt:
        """A watched try has fallbacks, notes each file before it is read, and uses no cache."""
        reads, draws = self.reads, self.random.snapshot()
        if self.indices is not None:
            self._named = index
            self.progress.name(index)
        outer = reads.heard, reads.opened, reads.fallback, reads.cache
        reads.heard = []
        if watch:
            reads.opened, reads.fallback, reads.cache = {}, self.rules.rescue, None
        try:
            sample, error = call_user_code(load)
            return self._ended(index, sample, error, reads.heard, draws)
        finally:
            reads.heard, reads.opened, reads.fallback, reads.cache = outer

    def failed(
        self, index: Any, error: BaseException | None, draws: rng.Snapshot | None
    ) -> Attempt:
        """The first try of a sample, which has just raised `error` or given `None`."""
        return self._ended(index, None, error or ReturnedNone(), self.reads.take_of(index), draws)

    def _ended(
        self,
        index: Any,
        sample: Any,
        error: BaseException | None,
        heard: Sequence[Incident | FailedRead],
        draws: rng.Snapshot | None,
    ) -> Attempt:
        reads, decoding = self.reads, self.reads.decoding
        reads.reading(None, None)
        drew = draws is not None and bool(rng.moved(draws, self.random.snapshot()))
        return Attempt(index, sample, error, heard, decoding, draws, drew, reads.opened)

    def capture(self, error: BaseException) -> RemoteError:
        return RemoteError(error, self._where)

    def warn(self, topic: str, message: str) -> None:
        if topic not in self._topics:
            self._topics.add(topic)
            self.events.append(Notice(topic, message))

    def took(self, seconds: float, index: Any) -> None:
        if seconds > self.record:
            self.record, self.slowest = seconds, (seconds, index)

    def take_events(self) -> list[Event]:
        heard, self.reads.heard = self.reads.heard, []
        mended, self.known.mended = self.known.mended, []
        events = [self.events.popleft() for _ in range(len(self.events))]
        return [*map(Mended, mended), *self.reads.incidents(heard), *events]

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

    @contextmanager
    def unheard(self) -> Iterator[None]:
        """For work that has been done before: its faults are not counted a second time."""
        outer = self.events, self.reads.heard
        self.events, self.reads.heard = deque(), []
        try:
            yield
        finally:
            outer[0].extend(one for one in self.events if isinstance(one, Notice))
            self.events, self.reads.heard = outer
