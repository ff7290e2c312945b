"""Indices in, a batch out. One fetcher runs in each worker, or in the main process."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from robustload import _readers
from robustload._batch.collate import Collator
from robustload._faults import trace
from robustload._faults.known import KnownFaults
from robustload._faults.remote import RemoteError
from robustload._faults.rules import Rules
from robustload._fetch import progress, recovery
from robustload._fetch.assemble import Assembler
from robustload._fetch.config import ERROR, BatchResult, Details, FetchConfig, Orders, WorkerState
from robustload._fetch.indexed import Candidates, IndexedSource
from robustload._fetch.rows import Abandoned, Rows
from robustload._fetch.source import Source
from robustload._fetch.stream import StreamSource
from robustload._fetch.workspace import Workspace
from robustload._user import dataset_info, generators, own_state, rng
from robustload._user.boundary import call_user_code

if TYPE_CHECKING:
    from robustload._cache.batches import BatchCache


class Fetcher:
    """`worker` is the worker's number, or `None` in the main process.

    Nothing else draws random numbers in a worker, so there the random state is part of the
    `WorkerState`. In the main process that state is the program's.
    """

    def __init__(
        self,
        config: FetchConfig,
        known: KnownFaults,
        steps: progress.Progress,
        collator: Collator,
        candidates: Candidates,
        worker: int | None,
    ) -> None:
        self.space = space = Workspace(config, known, steps, worker)
        self._config, self._in_worker = config, worker is not None
        self.stateful = stateful = config.tracks_state and own_state.can_be_tracked(
            config.dataset, sent=self._in_worker
        )
        self.indexed = None if config.stream else IndexedSource(space, candidates, stateful)
        self._source: Source = self.indexed or StreamSource(space, stateful)
        self._assembler = Assembler(space, self._source, collator)
        self._cache: BatchCache | None = None
        if config.cache is not None:
            from robustload._cache import batches

            self._cache = batches.BatchCache(config.cache, self._paths_read, steps.beat, space.warn)
            space.reads.cache = self._cache.reads
        self._rows: Rows | None = None
        self._first_batch, self._has_begun = True, False
        self._unmade: dict[str, Any] = {}
        """The saved states of generators that the dataset has yet to make."""
        self._reported: rng.Snapshot = {}
        """The random state that the main process has been told of."""
        self._random: rng.Snapshot | None = None
        """In a worker, the random state now, where nothing has run since the last batch."""

    def begin(self, rules: Rules, state: WorkerState, *, open_stream: bool = False) -> None:
        """Start an epoch, or go on from `state`."""
        _readers.patch()
        self.space.begin(rules)
        self._rules = rules
        if "dataset" in state:
            own_state.load(self._config.dataset, state["dataset"])
        held, random = state.get("held", {}), self.space.random
        self._reseeded = state.get("reseed") is not None
        if self._reseeded:
            for generator in generators.distinct(
                random.by_name if self._in_worker else random.held
            ).values():
                generators.reseed(generator, state["reseed"] or 0)
        self._has_begun = True
        random.restore({**state, **held})
        self._random = None
        self._unmade = {name: held[name] for name in held.keys() - random.by_name.keys()}
        if self._cache is not None:
            self._cache.begin_epoch()
        self._source.reset(state, open_stream)

    def discard(self) -> None:
        """Let go of a stream's iterator."""
        if self.indexed is None and self._has_begun:
            self._source.reset(WorkerState(), False)

    def set_random(self, states: Mapping[str, Any]) -> None:
        """Take on the main process's random state."""
        self.space.random.restore(states)
        self._reported = self._random = self.space.random.snapshot()

    def expect(self, foreseen: Iterable[Any], queued: Iterable[Any] = ()) -> None:
        """Hear of later batches, whose files the cache can read ahead."""
        if self._cache is not None and self.indexed is not None:
            self._cache.expect(*(map(self._config.members, later) for later in (foreseen, queued)))

    def fetch(
        self, number: int, asked: Any, orders: Orders | None, random: rng.Snapshot | None = None
    ) -> BatchResult:
        """`random` is the random state now, if the caller has it at hand."""
        space, current, cache = self.space, trace.current, self._cache
        outer, current.context = current.context, space.reads
        space.rules = (orders and orders.rules) or self._rules
        if outer is not None and cache is None:  # a RobustDataset, inside one of our loaders
            space.reads.cache, space.reads.value_range = outer.cache, outer.value_range
        try:
            if self._unmade:
                random = self._restore_unmade_generators(asked)
            before = random or self._random or space.random.snapshot()
            space.slowest = self._rows = None
            space.progress.slots[progress.BEAT] += 1
            if cache is not None:
                cache.begin_batch(() if self.indexed is None else self._config.members(asked))
            made, error = call_user_code(self._make, number, asked, before, orders)
        finally:
            current.context = outer
            use = None if cache is None else cache.end_batch()
        (status, batch), rows, self._rows = made or (ERROR, None), self._rows, None
        caught = details = None
        if rows is not None and (rows.holes or rows.repeats):
            self._assembler.holes.report(rows)
        if isinstance(error, Abandoned):
            space.events += filter(None, [error.incident])
        elif error is not None:
            caught = RemoteError(error, space.worker)
        del error  # its frames hold the batch, and this frame
        events = space.take_notes() if space.reads.heard or space.known.mended else []
        if count := len(space.events):  # a library's own threads may be adding more
            events += space.events[:count]
            del space.events[:count]
        if events or use or (rows and rows.repeats):
            details = Details(
                tuple(rows.repeats if rows else ()),
                self._assembler.holes.form,
                use,
                space.known.proven,
                space.read,
            )
            space.read = 0
        changes = self._source.get_state()
        if self._first_batch:  # a dataset may make its generator when it first needs one
            self._first_batch = False
            changes = (changes or {}) | WorkerState(reseed=None) if self._reseeded else changes
            space.random.hold(generators.held(self._config.dataset))
        if self._in_worker:
            self._random = space.random.snapshot()
            if self._random is not self._reported:
                changes = self._with_random(changes, self._random)
        indices = None if rows is None or rows.indices is space.indices else rows.indices
        return BatchResult(status, batch, events, changes, caught, indices, space.slowest, details)

    def _make(self, number: int, asked: Any, before: rng.Snapshot, orders: Orders | None) -> Any:
        self._rows = self._source.rows(number, asked, before, orders)
        return self._assembler.make(self._rows, number)

    def _restore_unmade_generators(self, asked: Any) -> rng.Snapshot:
        """Load a sample for nothing, so that the dataset makes the generators that a state has. It
        is one that has been delivered, where the sampler has any."""
        space, states, self._unmade = self.space, self._unmade, {}
        if (source := self.indexed) is not None:
            index = [*source.candidates("earlier"), *self._config.members(asked)][0]
            space.indices = [index]
            with space.aside():
                recovery.attempt(space, index, partial(source.get, self._config.dataset, index))
            space.random.hold(generators.held(self._config.dataset))
            space.random.restore(states)
        return space.random.snapshot()

    def _with_random(self, changes: WorkerState | None, now: rng.Snapshot) -> WorkerState:
        moved, self._reported = rng.moved(self._reported, now), now
        found = {name: state for name, state in moved.items() if name in rng.GLOBALS}
        if len(found) < len(moved):
            found["held"] = {name: now[name] for name in self.space.random.held}
        return cast(WorkerState, {**(changes or {}), **found})

    def _paths_read(self, index: Any) -> tuple[str, ...]:
        with self.space.aside():
            return dataset_info.paths_read(self._config.dataset, index)
