"""The life of a worker process."""

import gc
import io
import pickle
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from time import perf_counter
from typing import Any, NoReturn

import torch

from robustload import _fuse, _platform, _torch
from robustload._batch.collate import Collator
from robustload._faults import trace
from robustload._faults.event import Event, Incident, Notice
from robustload._faults.remote import RemoteError
from robustload._fetch import progress
from robustload._fetch.config import BATCH, ERROR, BatchResult, Details, Orders, Where
from robustload._fetch.fetcher import Fetcher
from robustload._transport import serialize
from robustload._transport.buffers import Slabs
from robustload._transport.leases import Span
from robustload._transport.outbox import Outbox
from robustload._transport.waiting import Waiter
from robustload._user import boundary, fingerprint, generators
from robustload._user.boundary import call_user_code
from robustload._user.drift import Drift
from robustload._workers.memory import MemoryWatch
from robustload._workers.protocol import (
    Alone,
    Ask,
    Begin,
    Drifted,
    Learn,
    Offer,
    Past,
    Rehearse,
    StartFailed,
    Tried,
    WorkerConfig,
)
from robustload._workers.start import code_pickler
from robustload._workers.start.messages import Assignment, Deferred, Piece
from robustload._workers.start.open_files import OpenFiles

_STATE_LOST = (
    "a worker has ended, and {} had changed in it. A new worker could not get that state back, and "
    "would give other data. Give the dataset state_dict and load_state_dict, or let each sample "
    "depend only on its index."
)


class _Dismissed(BaseException):
    """The main process has closed the channel."""


def forked(child_end: Any, configs: list[WorkerConfig], files: OpenFiles) -> None:
    """The list is emptied, so that the dataset can be freed before the interpreter ends."""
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

    def load() -> WorkerConfig:
        with _platform.taking_over(channel):
            config: WorkerConfig = code_pickler.load(data.getvalue())
        pickle.loads(message.settings).apply()
        return replace(config, number=message.number)

    config, failure = (None, failure) if failure else call_user_code(load)
    if failure is not None:
        Outbox(channel).send(StartFailed(RemoteError(failure, message.number)))
    return config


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
    _fetcher: Fetcher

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
        self._is_set_up = False
        self._refusal: BatchResult | None = None
        """The answer to every task, where this process cannot do the work."""
        self._unseeded: dict[str, Any] = {}
        """The states of the dataset's generators that `worker_init_fn` has left as they were."""
        self._notices: list[Event] = [*notices]
        self._drift: Drift | None = None
        self._memory = MemoryWatch(config, self._outbox)
        trace.current.context, boundary.in_worker = None, True
        torch.set_num_threads(1)
        _platform.keep_freed_memory()

    def serve(self) -> None:
        while not self._channel.closed:
            message = self._postponed.popleft() if self._postponed else self._receive()
            if type(message) is tuple:
                self._answer(*message)
            elif isinstance(message, Learn):
                self._config.known.apply(message.changes)
            elif isinstance(message, Begin):
                self._begin(message)
            elif isinstance(message, Rehearse):
                self._rehearse(message.tasks)
            elif isinstance(message, Alone):
                self._outbox.send(self._try(message))

    def _receive(self) -> Any:
        message = _next_message(self._channel, self._waiter)
        return code_pickler.load(message.data) if type(message) is Deferred else message

    def _begin(self, begin: Begin) -> None:
        self._slots[progress.PHASE] = progress.SETUP
        self._memory.begin()
        self._route: str | None = None
        """Of the fused transforms, as far as the main process has heard in this epoch."""
        if (error := call_user_code(self._start_epoch, begin)[1]) is not None:
            self._refusal = BatchResult(ERROR, error=RemoteError(error, self._config.number))
        elif self._refusal is not None and self._refusal.error is not None:
            self._refusal = None
        self._slots[progress.PEAK_RSS] = _platform.peak_memory()
        self._slots[progress.PHASE] = progress.IDLE

    def _start_epoch(self, begin: Begin) -> None:
        config, dataset = self._config, self._config.fetch.dataset
        if self._is_set_up:
            _torch.seed_pipe(dataset, begin.pipe_seed)
        else:
            self._set_up(begin.pipe_seed)
        self._fetcher.begin(begin.rules, begin.state, open_stream=config.workers > 0)
        if self._drift is None and not (config.fetch.stream or self._fetcher.stateful):
            self._drift = Drift(dataset)

    def _set_up(self, pipe_seed: int | None) -> None:
        config, dataset = self._config, self._config.fetch.dataset
        for holder, name, value in config.rebound:
            object.__setattr__(holder, name, value)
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
        if config.fetch.fuse:
            _fuse.activate()
        collator = Collator(self._allocate if config.workers else None)
        _torch.collate_map.update(collator.map)  # for a collate_fn that calls default_collate
        self._fetcher = Fetcher(
            config.fetch, config.known, self._progress, collator, self._ask, config.number
        )
        self._is_set_up = True

    def _allocate(self, shape: tuple[int, ...], dtype: torch.dtype, size: int) -> Any:
        collating = self._slots[progress.PHASE] == progress.COLLATE
        return self._slabs.tensor(shape, dtype, size) if collating else None

    def _answer(
        self, number: int, indices: Any, returned: list[int], orders: Orders | None
    ) -> None:
        slots, start = self._slots, perf_counter()
        if start >= self._memory.due and self._memory.ends_worker():
            _await_dismissal(self._channel)
        if returned:
            self._slabs.take_back(returned)
        status, batch, events, changes, error, *rest = self._refusal or self._fetch(
            number, indices, orders
        )
        if (drift := self._drift) is not None and drift.after_batch():
            digest = None if events or status != BATCH else fingerprint.digest(batch)
            self._outbox.send(Drifted(drift.attributes, digest, perf_counter() - start))
        data, spans = None, list[Span]()
        if status == BATCH:
            packed, failure = call_user_code(serialize.pack, batch, self._slabs)
            if failure is None:
                data, spans = packed
            else:
                failure.add_note("robustload: a worker's batch must be picklable.")
                status, error = ERROR, RemoteError(failure, self._config.number)
        del batch
        self._memory.answered(status, changes)
        if events:
            gc.collect(1)  # an exception's frames hold the batch, whose slab would look kept
        packed = data, self._slabs.seal(spans)
        if not slots[progress.ANSWERED] % 32:
            slots[progress.PEAK_RSS] = _platform.peak_memory()
            if self._unseeded or self._notices:
                events, self._notices = [*events, *self._notices, *self._copied_generators()], []
        slots[progress.PHASE] = progress.IDLE
        slots[progress.ANSWERED] += 1
        self._outbox.send((status, packed, events, changes, error, *rest))

    def _fetch(self, number: int, indices: Any, orders: Orders | None) -> BatchResult:
        if self._config.fetch.cache is not None:
            self._channel.receive()
            queued = [message[1] for message in self._channel.messages if type(message) is tuple]
            self._fetcher.expect(orders.foreseen if orders else (), queued)
        if orders is not None and orders.random is not None:
            self._fetcher.set_random(orders.random)
        result = self._fetcher.fetch(number, indices, orders)
        if self._config.fetch.fuse and (route := _fuse.status()) != self._route:
            self._route = route
            return result._replace(details=(result.details or Details())._replace(fuse=route))
        return result

    def _rehearse(self, tasks: Sequence[Past]) -> None:
        self._slots[progress.REHEARSING], same = 1, False
        for task in tasks if self._refusal is None else ():
            batch = self._fetch(task.number, task.indices, task.orders).batch
            if task.drifted is None or task.drifted.digest is not None:
                same = task.drifted is None or fingerprint.digest(batch) == task.drifted.digest
            del batch
            self._slabs.seal([])
        self._slots[progress.REHEARSING] = 0
        if (drifted := tasks[-1].drifted) is not None and self._drift is not None:
            self._drift.attributes = tuple(drifted.attributes)
            if not same and any(task.drifted and task.drifted.digest for task in tasks):
                message = _STATE_LOST.format(" and ".join(drifted.attributes))
                lost = Incident(None, "lost", "bug", message, obstacle="state lost")
                self._refusal = BatchResult(ERROR, events=[lost])

    def _copied_generators(self) -> list[Event]:
        """A warning for a generator that the first batch drew from, as every worker's did."""
        before, self._unseeded = self._unseeded, {}
        after = generators.held_states(self._config.fetch.dataset) if before else {}
        used = [name for name, state in before.items() if after.get(name, state) != state]
        return [Notice("generator", generators.advice(name)) for name in used[:1]]

    def _ask(self, where: Where) -> list[Any]:
        self._slots[progress.PHASE] = progress.SETUP  # the user may be training for a long while
        self._outbox.send(Ask(where))
        while not isinstance(message := self._receive(), Offer):
            self._postponed.append(message)
        self._slots[progress.PHASE] = progress.COLLATE
        return message.indices

    def _try(self, alone: Alone) -> Tried:
        if self._refusal is not None or (source := self._fetcher.indexed) is None:
            return Tried()
        start, attempt = perf_counter(), source.alone(alone.index, alone.suspect)
        self._slots[progress.PHASE], loaded = progress.IDLE, attempt.error is None
        sample = call_user_code(pickle.dumps, attempt.sample)[0] if loaded and alone.keep else None
        return Tried(loaded, sample, perf_counter() - start)
