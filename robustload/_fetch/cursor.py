"""A place in a stream, and the way back to it.

The way back is the stream's own `state_dict`, or else a replay from its beginning, with
fingerprints to confirm that it gives the same samples.
"""

from collections.abc import Iterator
from typing import Any

from robustload._faults import policy
from robustload._faults.types import LoadError
from robustload._fetch import crumb, generators, own_state, rng
from robustload._fetch.fetcher import FAILURES, let_shutdown_pass
from robustload._fetch.fingerprint import fingerprint
from robustload._fetch.job import Mark
from robustload._fetch.witness import Quarantined

STREAM_FAILURES = (*FAILURES, Quarantined)


class Diverged(LoadError):
    @classmethod
    def at(cls, position: int, found: str) -> "Diverged":
        return cls(
            f"The stream cannot be resumed: restarted, it gives {found} at position {position}. "
            "Make it repeatable (seed its shuffling), or give the dataset state_dict and "
            "load_state_dict."
        )


class Cursor:
    """`mark` is the place after the last whole batch; the other attributes are where it is now."""

    def __init__(self, dataset: Any, mark: Mark, stateful: bool, trail: crumb.Crumb) -> None:
        self.mark = dict(mark)
        self.iterator: Iterator[Any] | None = None
        self.count: int = mark.get("count", 0)
        self.failed: list[int] = list(mark.get("failed", ()))
        self.ended: bool = mark.get("ended", False)
        self.careful: bool = mark.get("careful", False)
        """A fault has come, so image reads that fail are rescued where they happen."""
        self.checking = False
        """A restart is yet to be confirmed by the samples that follow it."""
        self._prints: dict[int, int] = dict(mark.get("prints", {}))
        self._dataset, self._stateful, self._slots = dataset, stateful, trail.slots
        self._held = generators.held(dataset)
        self._iterator_stateful = False
        self._from_state = False
        self._second_chance = "dataset" in mark

    def open(self) -> None:
        if "start" not in self.mark:
            self.mark["start"] = rng.snapshot() | generators.states(self._held)
        if self._stateful and not self.count:
            self.mark.setdefault("dataset", own_state.state_of(self._dataset))
        iterator = self.iterator = iter(self._dataset)
        self._iterator_stateful = iterator is not self._dataset and own_state.gives_state(iterator)

    def rewind(self, random_now: dict[str, Any]) -> None:
        """Bring a fresh iterator to the mark."""
        mark = self.mark
        self.count = mark.get("count", 0)
        self._slots[crumb.PHASE] = crumb.REPLAY
        self._from_state = self.checking = "dataset" in mark or "iterator" in mark
        if self._from_state:
            if "dataset" in mark:
                own_state.load(self._dataset, mark["dataset"])
                self._second_chance = True
            self.open()
            if "iterator" in mark:
                own_state.load(self.iterator, mark["iterator"])
        else:
            rng.restore(mark.get("start", {}))
            generators.restore(self._held, mark.get("start", {}))
            self.open()
            self._replay()
        if self.count or self._from_state:
            rng.restore(random_now)

    def _replay(self) -> None:
        assert self.iterator is not None
        failed = set(self.failed)
        for position in range(self.count):
            self._slots[crumb.POSITION] = position
            try:
                sample = next(self.iterator)
            except STREAM_FAILURES as error:
                let_shutdown_pass(error)
                if position in failed and not isinstance(error, StopIteration):
                    continue
                raise Diverged.at(position, policy.describe(error)) from error
            self.confirm(position, sample)

    def confirm(self, position: int, sample: Any) -> None:
        if self._from_state:  # trusted, unless it turns out to hold no position
            varied = len(set(self._prints.values())) > 1
            if self.checking and position and varied and fingerprint(sample) == self._prints.get(0):
                raise Diverged.at(position, "its first sample, despite its state_dict,")
            self.checking = False
        elif position in self._prints and self._prints[position] != fingerprint(sample):
            raise Diverged.at(position, "another sample")

    def note(self, position: int, sample: Any) -> None:
        self._prints[position] = fingerprint(sample)

    def reopen_if_empty(self) -> bool:
        """A state taken between two epochs may say "at the end", where the dataset itself would
        have gone on to the next."""
        if self.count or not self._second_chance:
            return False
        self._second_chance = False
        self.open()
        return True

    def advance(self, changes: Mark) -> Mark:
        """Move the mark to here. Returns `changes`, with what is new in it."""
        if not self.mark.get("count"):
            changes["start"] = self.mark.get("start", {})
        if self._iterator_stateful:
            changes["iterator"] = own_state.state_of(self.iterator)
        prints = sorted(self._prints.items())
        self._prints = dict(prints[:1] + prints[-2:])
        changes.update(count=self.count, prints=dict(self._prints))
        if self.ended or self.careful or len(self.failed) > len(self.mark.get("failed", ())):
            changes.update(failed=list(self.failed), careful=self.careful, ended=self.ended)
        self.mark.update(changes)
        return changes
