"""Indices in, a batch out. One fetcher runs in each worker, or in the main process."""

from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, Any, cast

from robustload import _readers
from robustload._faults.known import KnownFaults
from robustload._faults.trace import StopRun
from robustload._faults.types import LoadError
from robustload._fetch import dataset_info, generators, own_state, progress, rng
from robustload._fetch.assemble import Assembler
from robustload._fetch.collate import Collator
from robustload._fetch.config import ERROR, BatchResult, FetchConfig, WorkerState
from robustload._fetch.map_batches import FindSubstitute, MapBatches
from robustload._fetch.read_context import FAILURES
from robustload._fetch.rows import BatchStopped
from robustload._fetch.stream_batches import StreamBatches
from robustload._fetch.workspace import Workspace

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
        self.cache: BatchCache | None = None
        if config.cache is not None:
            from robustload._cache import batches

            self.cache = batches.BatchCache(
                config.cache, self._paths_of, steps.beat, workspace.warn
            )
            workspace.reads = self.cache.reads
        self._first_batch = True
        self._unmade: dict[str, Any] = {}
        """The saved states of generators that the dataset has yet to make."""
        self._reported: rng.Snapshot = {}
        """The random state that the main process has been told of."""
        self._random: rng.Snapshot | None = None
        """In a worker, the random state now, where nothing has run since the last batch."""

    def _paths_of(self, index: Any) -> tuple[str, ...]:
        with self.workspace.aside():
            return dataset_info.paths_read(self.workspace.config.dataset, index)

    def expect(self, foreseen: Any, queued: Any = ()) -> None:
        if self.cache is not None:
            members = self.workspace.config.members
            later = () if self.workspace.config.stream else map(members, queued)
            self.cache.expect(map(members, foreseen), later)

    def begin(self, state: WorkerState, *, open_stream: bool = False) -> None:
        """Start an epoch, or go on from `state`."""
        _readers.patch()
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
            if self.cache is None:
                result = self.batches.load(indices, before, loaded)
            else:
                config = workspace.config
                self.cache.begin_batch(() if config.stream else config.members(indices))
                try:
                    result = self.batches.load(indices, before, loaded)
                finally:
                    use = self.cache.end_batch()
                result = result._replace(cache=use)
            if self._stateful and not workspace.config.stream:
                state = own_state.state_of(workspace.config.dataset)
                result = result._replace(changes={"dataset": state})
        except BatchStopped as stopped:
            result = BatchResult(ERROR, events=stopped.events)
        except StopRun as stop:
            result = BatchResult(ERROR, error=workspace.capture(LoadError(str(stop))))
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
