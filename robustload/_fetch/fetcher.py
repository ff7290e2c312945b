"""Indices in, a batch out. One fetcher runs in each worker, or in the main process."""

from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, Any, cast

from robustload import _rescue
from robustload._faults.known import KnownFaults
from robustload._fetch import generators, own_state, progress, rng
from robustload._fetch.assemble import Assembler
from robustload._fetch.collate import Collator
from robustload._fetch.config import ERROR, BatchResult, FetchConfig, WorkerState
from robustload._fetch.map_batches import FindSubstitute, MapBatches
from robustload._fetch.read_context import FAILURES
from robustload._fetch.rows import BatchStopped
from robustload._fetch.stream_batches import StreamBatches
from robustload._fetch.workspace import NO_PATCHES, Workspace

if TYPE_CHECKING:
    from robustload._fetch.caching import BatchCache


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
        find_substitute: FindSubstitute,
        worker: int | None,
    ) -> None:
        self.workspace = workspace = Workspace(config, known, steps, worker)
        self._stateful = config.tracks_state and own_state.can_be_tracked(
            config.dataset, sent=worker is not None
        )
        assembler = Assembler(workspace, collator)
        self.batches = (
            StreamBatches(workspace, assembler, self._stateful)
            if config.stream
            else MapBatches(workspace, assembler, find_substitute)
        )
        self._in_worker = worker is not None
        self._watching = _rescue.watching() if config.rescue else NO_PATCHES
        if self._in_worker:  # for good, which spares each batch the patching
            self._watching.__enter__()
            self._watching = NO_PATCHES
        self.cache: BatchCache | None = None
        if config.cache is not None:
            from robustload._fetch import caching

            self.cache = caching.BatchCache(workspace, config.cache, self._in_worker)
        self._first_batch = True
        self._unmade: dict[str, Any] = {}
        """The saved states of generators that the dataset has yet to make."""
        self._reported: rng.Snapshot = {}
        """The random state that the main process has been told of."""
        self._random: rng.Snapshot | None = None
        """In a worker, the random state now, where nothing has run since the last batch."""

    def begin(self, state: WorkerState, *, open_stream: bool = False) -> None:
        """Start an epoch, or go on from `state`."""
        if "dataset" in state:
            own_state.load(self.workspace.config.dataset, state["dataset"])
        held, random = state.get("held", {}), self.workspace.random
        random.restore({**state, **held})
        self._random = None
        self._unmade = {name: held[name] for name in held.keys() - random.by_name.keys()}
        if self.cache is not None:
            self.cache.begin_epoch()
        if isinstance(self.batches, StreamBatches):
            self.batches.begin(state, open_stream)
        else:
            self.batches.begin(state)

    def set_random(self, states: Mapping[str, Any]) -> None:
        """Take on the main process's random state."""
        self.workspace.random.restore(states)
        self._reported = self._random = self.workspace.random.snapshot()

    def fetch(
        self,
        indices: Any,
        loaded: Mapping[Hashable, Any] | None = None,
        random: rng.Snapshot | None = None,
    ) -> BatchResult:
        """With `loaded`, which has samples that were loaded elsewhere by their keys, the rest of
        the batch is loaded one sample at a time. `random` is the random state now, if at hand."""
        workspace = self.workspace
        if self._unmade:
            random = self._restore_unmade_generators(indices)
        before = random or self._random or workspace.random.snapshot()
        workspace.progress.beat()
        try:
            with self._watching:
                if self.cache is None:
                    result = self.batches.load(indices, before, loaded)
                else:
                    with self.cache.loading(indices):
                        result = self.batches.load(indices, before, loaded)
                    result = result._replace(cache=self.cache.take_use())
            if self._stateful and not workspace.config.stream:
                state = own_state.state_of(workspace.config.dataset)
                result = result._replace(changes={"dataset": state})
        except BatchStopped as stopped:
            result = BatchResult(ERROR, events=stopped.events)
        except FAILURES as error:
            workspace.raise_if_interruption(error)
            result = BatchResult(ERROR, error=workspace.capture(error))
        if self._first_batch:  # a dataset may make its generator when it first needs one
            self._first_batch = False
            workspace.random.hold(generators.held(workspace.config.dataset))
        if news := workspace.take_news():
            result = result._replace(events=[*news, *result.events])
        if self._in_worker:
            self._random = workspace.random.snapshot()
            if self._random is not self._reported:
                result = result._replace(changes=self._with_random(result.changes, self._random))
        try:
            return result
        finally:
            del result  # a sample's exception may outlive this call, and it holds this frame

    def _restore_unmade_generators(self, indices: Any) -> rng.Snapshot:
        """Load a sample for nothing, so that the dataset makes the generators that a state has."""
        workspace, states, self._unmade = self.workspace, self._unmade, {}
        if isinstance(self.batches, MapBatches):
            next(self.batches.tries.each(workspace.config.members(indices)), None)
            workspace.random.hold(generators.held(workspace.config.dataset))
            workspace.random.restore(states)
        return workspace.random.snapshot()

    def _with_random(self, changes: WorkerState | None, now: rng.Snapshot) -> WorkerState:
        moved, self._reported = rng.moved(self._reported, now), now
        found = {name: state for name, state in moved.items() if name in rng.GLOBALS}
        if len(found) < len(moved):
            found["held"] = {name: now[name] for name in self.workspace.random.held}
        return cast(WorkerState, {**(changes or {}), **found})
