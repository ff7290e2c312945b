"""One try of one sample of a map-style dataset, apart from the clean loop."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

from robustload import _platform
from robustload._faults.classify import ReturnedNone
from robustload._faults.event import FaultEvent, key_of
from robustload._fetch import dataset_info, rng
from robustload._fetch.read_context import FAILURES, Mode, ReadContext
from robustload._fetch.screen import screen
from robustload._fetch.workspace import Workspace


class Opaque:
    """Stands for a sample of a dataset whose `__getitems__` returns a finished batch."""


class Attempt(NamedTuple):
    sample: Any
    error: BaseException | None
    context: ReadContext
    notes: Sequence[FaultEvent] = ()
    watched: bool = False
    drew: bool = False
    """The try drew random numbers."""
    reads: _platform.ReadCount | None = None
    """Of a watched try, where the system counts."""

    @property
    def rescued(self) -> bool:
        return any(note.action == "rescued" for note in self.notes)

    @property
    def saw_all_reads(self) -> bool:
        """The files that the context heard of account for every byte that the try read."""
        return self.reads is not None and self.reads.size <= self.context.bytes_seen


class Tries:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace, dataset = workspace, workspace.config.dataset
        # A Subset always has `__getitems__`, which mostly just loops.
        inner = getattr(dataset_info.without_subsets(dataset), "__getitems__", None)
        batched = workspace.config.batched and inner
        self.getitems: Any = getattr(dataset, "__getitems__", None) if batched else None
        self.good: list[Any] = []
        """The index of a sample that has loaded in this process, once there is one."""

    def loaded(self, index: Any) -> None:
        self.good = [index]
        self._workspace.known.proven = True

    def attempt(self, index: Any, mode: Mode, *, none_is_sample: bool = False) -> Attempt:
        workspace, watched = self._workspace, mode >= Mode.WATCHED
        context = ReadContext(workspace, mode, lambda: index)
        sample = error = None
        before = workspace.random.snapshot()
        workspace.progress.name(index)
        with context:
            start = _platform.read_count() if watched else None
            try:
                if mode == Mode.SUSPECT:
                    for path in dataset_info.paths_of(workspace.config.dataset, index):
                        context.opening(path)
                if (sample := self._get(index)) is None and not none_is_sample:
                    raise ReturnedNone
            except FAILURES as failure:
                workspace.raise_if_interruption(failure)
                error = failure
            reads = start and _platform.read_count(start)
        drew = bool(rng.moved(before, workspace.random.snapshot()))
        return Attempt(sample, error, context, context.take_notes(), watched, drew, reads)

    def _get(self, index: Any) -> Any:
        if self.getitems is None:
            return self._workspace.config.dataset[index]
        samples = self.getitems([index])
        return samples[0] if type(samples) is list and len(samples) == 1 else Opaque()

    def each(self, indices: Iterable[Any]) -> Iterator[tuple[Any, Attempt]]:
        """Try samples that are not to be delivered, passing over those known to be lost."""
        for index in indices:
            if screen(self._workspace, [index]).special.get(0) is None:
                with self._workspace.aside():
                    attempt = self.attempt(index, Mode.WATCHED)
                if attempt.error is None:
                    self.loaded(index)
                yield index, attempt

    def others(self, index: Any, count: int) -> Iterator[Attempt]:
        """Tries of a sample known to be good, and of others from all over the dataset."""
        good = [other for other in self.good if key_of(other) != key_of(index)]
        spread = islice(dataset_info.spread(self._workspace.config.dataset, index), count)
        return (attempt for _, attempt in self.each(chain(good, spread)))
