"""The life of a worker process."""

import gc
import io
import pickle
from collections import deque
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import replace
from time import perf_counter
from typing import Any, NoReturn

import torch

from robustload import _platform, _torch
from robustload._faults import trace
from robustload._faults.event import Event, FaultEvent, Notice
from robustload._faults.remote import RemoteError
from robustload._fetch import dataset_info, generators, progress
from robustload._fetch.collate import Collator
from robustload._fetch.config import BATCH, ERROR, BatchResult
from robustload._fetch.fetcher import Fetcher
from robustload._fetch.map_batches import MapBatches
from robustload._fetch.read_context import FAILURES, Mode, listen_to_opens
from robustload._workers import code_pickler, serialize
from robustload._workers.buffers import Slabs
from robustload._workers.leases import Span
from robustload._workers.memory_watch import MemoryWatch
from robustload._workers.open_files import OpenFiles
from robustload._workers.outbox import Outbox
from robustload._workers.protocol import (
    Ask,
    Begin,
    Extras,
    Learn,
    Offer,
    StartFailed,
    Trial,
    Tried,
    WorkerConfig,
)
from robustload._workers.start_messages import Assignment, Deferred, Piece
from robustload._workers.task import next_spare
from robustload._workers.waiting import Waiter


class _Dismissed(BaseException):
    """The main process has closed the channel."""


def forked(
    child_end: Any, configs: list[WorkerConfig], files: OpenFiles, collect_garbage: bool
) -> None:
    """The list is emptied, so that the dataset can be freed before the interpreter ends."""
    gc.freeze()  # inherited garbage may hold CUDA tensors, which a forked child must not free
    if collect_garbage:
        gc.enable()
    notices = files.make_private(configs[0].workers)
    channel, memory = _platform.connect(child_end)
    with suppress(_Dismissed):
        _Server(channel, progress.Progress(memory), configs.pop(), notices).serve()


def spawned(channel: _platform.Channel, memory: memoryview, failure: BaseException | None) -> None:
    """`failure` is what the import of the program's script has raised."""
    with suppress(_Dismissed):
        if (config := _load_config(channel, failure)) is not None:
            _Server(channel, progress.Progress(memory), config, []).serve()
        _await_dismissal(channel)


def _load_config(channel: _platform.Channel, failure: BaseException | None) -> WorkerConfig | None:
    """`None` once the main process has been told why there is none."""
    data, waiter = io.BytesIO(), Waiter()
    while isinstance(message := _next_message(channel, waiter), Piece):
        data.write(message.data)
    assert isinstance(message, Assignment)
    if failure is None:
        try:
            with _platform.taking_over(channel):
                config: WorkerConfig = code_pickler.load(data.getvalue())
            pickle.loads(message.settings).apply()
            return replace(config, number=message.number)
        except FAILURES as error:
            failure = error
    where = f"in DataLoader worker process {message.number}"
    Outbox(channel).send(StartFailed(RemoteError(failure, where)))
    return None


def _next_message(channel: _platform.Channel, waiter: Waiter) -> Any:
    while not channel.messages:
        waiter.wait([channel], (), None)
        if not channel.receive() and channel.closed:
            raise _Dismissed
    return channel.messages.popleft()


def _await_dismissal(channel: _platform.Channel) -> NoReturn:
    """A process that left by itself would be taken for dead, and might take its buffers along."""
    waiter = Waiter()
    while True:
        _next_message(channel, waiter)


class _Server:
    def __init__(
        self,
        channel: _platform.Channel,
        steps: progress.Progress,
        config: WorkerConfig,
        notices: list[Notice],
    ) -> None:
        self._channel, self._slots, self._config = channel, steps.slots, config
        self._progress, self._outbox, self._waiter = steps, Outbox(channel), Waiter()
        self._slabs = Slabs(self._outbox, config.spare_slabs)
        self._postponed: deque[Any] = deque()
        self._spares: Sequence[Any] = ()
        self._fetcher: Fetcher | None = None
        self._failed_setup: RemoteError | None = None
        self._unseeded: dict[str, Any] = {}
        """The states of the dataset's generators that `worker_init_fn` has left as they were."""
        self._notices = notices
        self._tried_batch: BatchResult | None = None
        """The next task's result, where a trial has made it."""
        self._memory = MemoryWatch(config, self._outbox)
        self._where = f"in DataLoader worker process {config.number}"
        trace.current.context = None
        torch.set_num_threads(1)
        _platform.keep_freed_memory()

    def serve(self) -> None:
        while not self._channel.closed:
            message = self._postponed.popleft() if self._postponed else self._receive()
            if type(message) is tuple:
                self._answer(*message)
            elif isinstance(message, Begin):
                self._begin(message)
            elif isinstance(message, Trial):
                self._outbox.send(self._try(message))
            elif isinstance(message, Learn):
                self._config.known.take(message.known)

    def _receive(self) -> Any:
        message = _next_message(self._channel, self._waiter)
        return code_pickler.load(message.data) if type(message) is Deferred else message

    def _begin(self, begin: Begin) -> None:
        self._slots[progress.PHASE] = progress.SETUP
        self._memory.begin()
        try:
            if self._fetcher is None:
                self._fetcher = self._set_up(begin.pipe_seed)
            else:
                _torch.seed_pipe(self._config.fetch.dataset, begin.pipe_seed)
            self._fetcher.begin(begin.state, open_stream=self._config.workers > 0)
            self._failed_setup = None
        except FAILURES as error:
            self._failed_setup = RemoteError(error, self._where)
        self._slots[progress.PEAK_RSS] = _platform.peak_memory()
        self._slots[progress.PHASE] = progress.IDLE

    def _set_up(self, pipe_seed: int | None) -> Fetcher:
        config, dataset = self._config, self._config.fetch.dataset
        if config.workers:
            _torch.become_worker(config.number, config.workers, config.base_seed, dataset)
            _torch.seed_pipe(dataset, pipe_seed)
        compare = config.number == 1 and not config.fetch.stream
        before = generators.held_states(dataset) if compare else {}
        if config.init is not None:
            config.init(config.number)
        if before:
            after = generators.held_states(dataset)
            self._unseeded = {name: one for name, one in before.items() if after.get(name) == one}
        collator = Collator(self._allocate if config.workers else None)
        _torch.collate_map.update(collator.map)  # for a collate_fn that calls default_collate
        fetcher = Fetcher(
            config.fetch, config.known, self._progress, collator, self._ask, config.number
        )
        for notice in self._notices:
            fetcher.workspace.warn(notice.topic, notice.message)
        return fetcher

    def _allocate(self, shape: tuple[int, ...], dtype: torch.dtype, size: int) -> Any:
        collating = self._slots[progress.PHASE] == progress.COLLATE
        return self._slabs.tensor(shape, dtype, size) if collating else None

    def _answer(
        self, indices: Any, spares: Sequence[Any], returned: list[int], extras: Extras | None
    ) -> None:
        if self._memory.ends_worker():
            _await_dismissal(self._channel)
        self._spares = spares
        if returned:
            self._slabs.take_back(returned)
        status, batch, events, changes, error, *rest = self._fetch(indices, extras)
        data, spans = None, list[Span]()
        if status == BATCH:
            try:
                data, spans = serialize.pack(batch, self._slabs)
            except Exception as failure:
                failure.add_note("robustload: a worker's batch must be picklable.")
                status, error = ERROR, RemoteError(failure, self._where)
        del batch
        self._memory.answered(status, changes)
        if events:
            _drop_frames(events)
        packed = data, self._slabs.seal(spans)
        if not self._slots[progress.ANSWERED] % 32:
            self._slots[progress.PEAK_RSS] = _platform.peak_memory()
        if self._unseeded:
            events = [*events, *self._copied_generators()]
        self._slots[progress.PHASE] = progress.IDLE
        self._slots[progress.ANSWERED] += 1
        self._outbox.send((status, packed, events, changes, error, *rest))

    def _fetch(self, indices: Any, extras: Extras | None) -> BatchResult:
        if self._fetcher is None or self._failed_setup is not None:
            return BatchResult(ERROR, error=self._failed_setup)
        if self._tried_batch is not None:
            result, self._tried_batch = self._tried_batch, None
            return result
        if self._fetcher.cache is not None:
            self._channel.receive()
            queued = [message[0] for message in self._channel.messages if type(message) is tuple]
            self._fetcher.expect(extras.foreseen if extras else (), queued)
        if extras is None:
            return self._fetcher.fetch(indices)
        if extras.random is not None:
            self._fetcher.set_random(extras.random)
        if extras.loaded is None:
            return self._fetcher.fetch(indices)
        loaded = {key: pickle.loads(sample) for key, sample in extras.loaded.items()}
        return self._fetcher.fetch(indices, loaded)

    def _copied_generators(self) -> list[Event]:
        """A warning for a generator that the first batch drew from, as every worker's did."""
        before, self._unseeded = self._unseeded, {}
        after = generators.held_states(self._config.fetch.dataset)
        used = [name for name, state in before.items() if after.get(name, state) != state]
        return [Notice("generator", generators.advice(name)) for name in used[:1]]

    def _ask(self, taken: list[Any], bad: set[Hashable]) -> list[Any]:
        if spare := next_spare(self._spares, taken, bad):
            return spare
        self._outbox.send(Ask(taken, bad))
        while not isinstance(message := self._receive(), Offer):
            self._postponed.append(message)
        return message.indices

    def _try(self, trial: Trial) -> Tried:
        if trial.whole_batch:
            self._tried_batch = self._fetch(*trial.index)
            return Tried(loaded=self._tried_batch.status != ERROR)
        fetcher, began = self._fetcher, perf_counter()
        if fetcher is None or self._failed_setup or not isinstance(fetcher.batches, MapBatches):
            return Tried()
        workspace = fetcher.workspace
        if not dataset_info.paths_of(workspace.config.dataset, trial.index):
            listen_to_opens()
        mode = Mode.SUSPECT if trial.suspect else Mode.WATCHED
        with workspace.aside():
            attempt = fetcher.batches.tries.attempt(trial.index, mode)
        self._slots[progress.PHASE] = progress.IDLE
        loaded, sample = attempt.error is None, None
        if loaded:
            fetcher.batches.tries.loaded(trial.index)
        if loaded and trial.keep:
            with suppress(Exception):
                sample = pickle.dumps(attempt.sample)
        opened = tuple(attempt.context.opened)
        seconds = perf_counter() - began
        return Tried(loaded, attempt.rescued, opened, attempt.saw_all_reads, sample, seconds)


def _drop_frames(events: Sequence[Event]) -> None:
    """An exception's frames hold the batch, whose slab would look as if the user had kept it."""
    for event in events:
        if isinstance(event, FaultEvent) and event.error is not None:
            event.error.error = None
    gc.collect(1)
