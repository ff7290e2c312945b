"""What all parts of one fetcher share."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from robustload._faults.event import Blame, Event, Incident, Mended, Notice
from robustload._faults.known import KnownFaults
from robustload._faults.rules import Rules
from robustload._fetch import progress
from robustload._fetch.config import FetchConfig
from robustload._fetch.reads import FailedRead, Reads
from robustload._user import dataset_info, generators, rng


class Workspace:
    """`worker` is the worker's number, or `None` in the main process."""

    rules: Rules

    def __init__(
        self, config: FetchConfig, known: KnownFaults, steps: progress.Progress, worker: int | None
    ) -> None:
        self.config, self.known, self.progress, self.worker = config, known, steps, worker
        self.random = rng.RandomStates(generators.held(config.dataset))
        self.reads = Reads(known, steps, self.index_now)
        self.reads.value_range = config.value_range
        self.reads.warn = self.warn  # type: ignore[method-assign]
        self.events: list[Event] = []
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
        self.named: Any = None
        """The index of the sample that is being tried or checked by itself."""
        self._topics: set[str] = set()

    def begin(self, rules: Rules) -> None:
        self.rules = self.reads.rules = rules
        self.reads.rescue, self.record = rules.rescue, 0.0

    def index_now(self) -> Any:
        phase, position = self.progress.slots[: progress.POSITION + 1]
        if phase in (progress.NAMED, progress.CHECK):
            return self.named
        if self.indices is None:
            return position
        return self.indices[position] if phase == progress.SAMPLE else None

    def checking(self, index: Any) -> None:
        """The labels of this sample are about to be checked."""
        self.named, self.progress.slots[progress.PHASE] = index, progress.CHECK
        self.progress.beat()

    def warn(self, topic: str, message: str) -> None:
        if topic not in self._topics:
            self._topics.add(topic)
            self.events.append(Notice(topic, message))

    def took(self, seconds: float, index: Any) -> None:
        if seconds > self.record:
            self.record, self.slowest = seconds, (seconds, index)

    def take_notes(self) -> list[Event]:
        """What the readers have said of the samples that have loaded."""
        heard, self.reads.heard = self.reads.heard, []
        mended, self.known.mended = self.known.mended, []
        return [*map(Mended, mended), *self.notes(heard)]

    def notes(self, heard: Sequence[Incident | FailedRead]) -> list[Incident]:
        found = self.reads.incidents(heard)
        return found if self.config.stream else list(map(self._attributed, found))

    def _attributed(self, note: Incident) -> Incident:
        """With its sample and its file, where the reader knew only one of them."""
        paths = partial(dataset_info.paths_of, self.config.dataset)
        if note.index is None:  # inside __getitems__
            owners = (index for index in self.indices or () if note.blame.path in paths(index))
            return replace(note, index=next(owners, None))
        if note.blame.path is None and note.result != "handled" and (own := paths(note.index)):
            return replace(note, blame=Blame(own[-1]))
        return note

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
        self.events, self.reads.heard = [], []
        try:
            yield
        finally:
            outer[0].extend(one for one in self.events if isinstance(one, Notice))
            self.events, self.reads.heard = outer
