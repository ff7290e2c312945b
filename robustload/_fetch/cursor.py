"""A place in a stream, and the way back to that place.

The way back is the stream's own `state_dict`, or else a replay, with digests to confirm that the
stream gives the same samples. A library's pipeline is replayed from a mark at a recent batch. Any
other stream, or a pipeline that does not come out the same, is replayed from its beginning.
"""

from collections.abc import Callable, Iterator
from typing import Any

from robustload._faults import classify, policy
from robustload._faults.event import Incident
from robustload._faults.types import LoadError
from robustload._fetch import pipelines, progress
from robustload._fetch.config import WorkerState
from robustload._fetch.pipelines.crossing import Crossing
from robustload._fetch.pipelines.guard import WRAPPER, Guard
from robustload._fetch.rows import Abandoned
from robustload._fetch.source import SPARE_EVERY
from robustload._fetch.workspace import Workspace
from robustload._user import attributes, fingerprint, own_state, rng
from robustload._user.boundary import call_user_code

END = object()
"""What `Cursor.take` gives once the stream has no more samples."""
_KEPT_DIGESTS = 8
_REPLAYS, _FREE_REPLAY = 3, 1000
"""Restarts by choice may read a stream so many times over, and so many samples more."""


class Diverged(LoadError):
    @classmethod
    def at(cls, position: int, found: str) -> "Diverged":
        return cls(
            f"The stream cannot be resumed: restarted, it gives {found} at position {position}. "
            "Make it repeatable (seed its shuffling, and shuffle before a random map), or give the "
            "dataset state_dict and load_state_dict."
        )


class Cursor:
    """`state` is the place after the last whole batch. The other attributes are the place now."""

    def __init__(self, space: Workspace, state: WorkerState, stateful: bool) -> None:
        self.state = state.copy()
        self.state.setdefault("holes", not state.get("count"))
        self.state["pins"] = dict(state.get("pins", {}))
        self._told: dict[str, Any] = {}
        """The state as the main process has it."""
        self.guard: Guard | None = None
        """Of the iterator's pipelines, where the program has imported a library for those."""
        self.pull: Callable[[Any], Any] = next
        self._mark: dict[str, Any] | None = None
        """Of the batch in hand."""
        self.iterator: Iterator[Any] | None = None
        self.count = state.get("count", 0)
        self.failed = dict.fromkeys(state.get("failed", ()))
        """The positions at which the stream raised, in order."""
        self.ended = state.get("ended", False)
        self.careful = state.get("careful", False)
        self.owed = state.get("owed", 0)
        self._from_state = self._checking = False
        """It was restarted from its own `state_dict`, and no sample has confirmed that yet."""
        self.spare: list[tuple[int, Any, bool]] = []
        """At most one: a sample's position, a copy of it, and whether its labels were checked."""
        self._spare_at: int | None = state.get("spare", {}).get("index")
        self._digests = dict(state.get("digests", {}))
        self._space, self._dataset = space, space.config.dataset
        self._stateful, self._slots = stateful, space.progress.slots
        self._counters = pipelines.epoch_counters(self._dataset)
        for path in self._counters.keys() & state.get("epochs", {}).keys():
            self._counters[path].epoch = state["epochs"][path]
        self._iterator_stateful = False
        self._containers: dict[str, object] | None = None
        self._replayed = 0
        self._second_chance = "dataset" in state

    def open(self, place: Any = None) -> None:
        if pipelines.adapt_libraries():
            self.guard = Guard(self._space, self.state, place)
            crossing = Crossing(self.guard, WRAPPER, in_step=True)
            self.guard.to_wrapper, self.pull = crossing.inward, crossing.pull
        self.state.setdefault("start", self._space.random.snapshot())
        if self._stateful and not self.count:
            self.state.setdefault("dataset", own_state.state_of(self._dataset))
        self._containers = self._containers or _containers(self._dataset)
        iterator = self.iterator = iter(self._dataset)
        self._iterator_stateful = iterator is not self._dataset and own_state.gives_state(iterator)

    def take(self, position: int) -> Any:
        """The iterator's next sample, a pipeline's hole, or `END`."""
        self._slots[progress.POSITION] = position
        try:
            sample = self.pull(self.iterator)
        except StopIteration:
            sample = END
        if sample is END:
            # A state taken between two epochs may say "at the end", where the dataset itself would
            # have gone on to the next epoch.
            if not position and self._second_chance:
                self._second_chance = False
                self.open()
                return self.take(position)
        elif self._checking and sample is not None and type(sample) is not Incident:
            self._confirm(position, sample)
        return sample

    def can_restart(self, transient: bool) -> bool:
        """Whether to start again for the sake of one sample, though the iterator could go on.

        A restart may fail to replay the same, and the old iterator must then still be good: a
        dataset that shuffles a list in place, or reads from a source of its own, would spoil it.
        A dataset that is its own iterator has no old one, so only a transient fault is worth that.
        """
        if self._stateful:
            return True
        if self._replayed > _REPLAYS * self.count + _FREE_REPLAY:
            return False
        if self.iterator is self._dataset:
            return transient
        parts = (part for _, part in attributes.walk(self._dataset, ""))
        has_source = any(hasattr(type(part), "__next__") for part in parts)
        return not has_source and _containers(self._dataset) == self._containers

    def rewind(self, at_batch: rng.Snapshot) -> None:
        """Bring a fresh iterator to `count`. `at_batch`: the random state after the last batch."""
        state, space, start = self.state, self._space, self.state.get("count", 0)
        self._slots[progress.POSITION], self._slots[progress.PHASE] = 0, progress.REPLAY
        self._from_state = self._checking = "dataset" in state or "iterator" in state
        try:
            with space.unheard():
                if self._from_state:
                    self._load_states()
                elif not self._from_mark(start):
                    space.random.restore(state.get("start", {}))
                    self.open()
                    self._replay(range(start))
                if start or self._from_state:
                    space.random.restore(at_batch)
                self._replay(range(start, self.count))
        except BaseException:
            self.iterator = None
            raise

    def _from_mark(self, start: int) -> bool:
        """Filling its buffers again is right only if that draws no random numbers."""
        if (mark := self.state.get("mark")) is None:
            return False
        self.open(mark["place"])
        self._space.random.restore(mark["before"])
        try:
            self._replay(range(mark["count"], mark["end"]))
            if rng.moved(mark["after"], self._space.random.snapshot()):
                return False
            self._replay(range(mark["end"], start))
        except Diverged:
            self.spare = []
            return False
        return self.guard is not None and not self.guard.replays

    def _load_states(self) -> None:
        if "dataset" in self.state:
            own_state.load(self._dataset, self.state["dataset"])
            self._second_chance = True
        self.open()
        if "iterator" in self.state:
            own_state.load(self.iterator, self.state["iterator"])

    def _replay(self, positions: range) -> None:
        self._replayed += len(positions)
        for position in positions:
            sample, error = call_user_code(self.take, position)
            if isinstance(error, Abandoned | Diverged):
                raise error
            if sample is END:
                raise Diverged.at(position, "its end")
            if type(sample) is Incident or position in self.failed:
                continue
            if error is not None and classify.cause_of(error) in policy.TRANSIENT:
                raise error
            if error is not None:
                raise Diverged.at(position, classify.describe(error)) from error
            self._confirm(position, sample)
            latest = self._space.rules.format_1 and sample is not None  # that was the spare then
            if latest or (position == self._spare_at and not self.spare):
                self.spare = [(position, sample, False)]

    def _confirm(self, position: int, sample: Any) -> None:
        """Raise `Diverged` if this is not the sample that the stream gave here before."""
        digests = self._digests
        digest: Callable[[Any], int] = fingerprint.digest
        if self.state.get("prints") and "digests" not in self.state and position not in digests:
            digests, digest = self.state["prints"], fingerprint.first_release_digest
        if self._from_state:  # trusted, unless it turns out to hold no position
            varied = len(set(digests.values())) > 1
            if self._checking and position and varied and digest(sample) == digests.get(0):
                raise Diverged.at(position, "its first sample, despite its state_dict,")
            self._checking = False
        elif position in digests and digests[position] != digest(sample):
            raise Diverged.at(position, "another sample")

    def note(self, position: int, sample: Any) -> None:
        if sample is not None:
            self._digests[position] = fingerprint.digest(sample)

    def spare_is_due(self, batch_size: int) -> bool:
        return self._spare_at is None or self.count - self._spare_at > SPARE_EVERY * batch_size

    def begin_mark(self, random: rng.Snapshot) -> None:
        """At the start of a batch."""
        guard = self.guard
        if guard is not None and guard.tell is not None and not guard.replays:
            self._mark = {"place": guard.tell(), "count": self.count, "before": random}

    def keep_mark(self) -> bool:
        """At the end of a batch that has a good sample. False if the batch has no mark."""
        if self._mark is not None:
            after = self._space.random.snapshot()
            self.state["mark"] = self._mark | {"end": self.count, "after": after}
        return self._mark is not None

    def take_alerts(self) -> None:
        while self.guard is not None and self.guard.alerts:
            incident, damaged = self.guard.alerts.popleft()
            self.state["damaged"] = self.state.get("damaged", {}) | damaged
            self._space.events.append(incident)

    def keep_spare(self, position: int, sample: Any) -> None:
        self.spare, self._spare_at = [(position, sample, True)], position

    def advance(self) -> Any:
        """Move `state` to here, and return what has changed in it."""
        state, digests = self.state, sorted(self._digests.items())
        self._digests, self._mark = dict(digests[:1] + digests[-_KEPT_DIGESTS:]), None
        now: Any = WorkerState(
            count=self.count,
            digests=dict(self._digests),
            start=state.get("start", {}),
            holes=state["holes"],
            spare={"index": self._spare_at},
            failed=list(self.failed),
            careful=self.careful,
            ended=self.ended and not self.owed,
            owed=self.owed,
        )
        if self.guard is not None:
            now["mark"] = None if self.guard.replays else state.get("mark")
            now["pins"], now["damaged"] = dict(state["pins"]), state.get("damaged", {})
            now["epochs"] = {path: int(stage.epoch) for path, stage in self._counters.items()}
        told, self._told = self._told, now
        changes: Any = {key: now[key] for key in now if key not in told or now[key] != told[key]}
        if self._stateful:
            changes["dataset"] = own_state.state_of(self._dataset)
        if self._iterator_stateful:
            changes["iterator"] = own_state.state_of(self.iterator)
        state.update(now | changes | {"pins": state["pins"]})  # the guard goes on adding to these
        return changes


def _containers(dataset: Any) -> dict[str, object]:
    """The signature of a dataset's lists, dicts and arrays, without its plain counters. An inner
    stream that has a `state_dict` keeps its place in such containers, so it is left out."""
    parts = attributes.walk(dataset, "")
    inner = tuple(f"{path}." for path, part in parts if path and hasattr(type(part), "state_dict"))
    return {
        path: one
        for path, one in attributes.signature(dataset, "").items()
        if ("[" in path or isinstance(one, tuple)) and not path.startswith(inner)
    }
