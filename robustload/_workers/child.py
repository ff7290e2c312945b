"""The life of a worker process."""

import faulthandler
import fcntl
import gc
import multiprocessing.connection
import os
import pickle
import resource
import select
import signal
import socket
import sys
import threading
from collections import deque
from collections.abc import Hashable, Sequence
from contextlib import suppress
from typing import Any, NoReturn

import torch

from robustload import _rescue, _torch
from robustload._faults import trace
from robustload._faults.caught import Caught
from robustload._faults.incident import Incident, Known
from robustload._fetch import crumb, generators
from robustload._fetch.collate import Collator
from robustload._fetch.fetcher import FAILURES
from robustload._fetch.indexed import IndexedFetcher
from robustload._fetch.job import BATCH, ERROR, Outcome
from robustload._fetch.stream import StreamFetcher
from robustload._workers import memory, packing
from robustload._workers.channel import Channel, Spinner
from robustload._workers.messages import Ask, Begin, Extras, Identity, Learn, Offer, Trial, Tried
from robustload._workers.slabs import Slabs
from robustload._workers.task import next_spare


class _Dismissed(BaseException):
    """The main process has closed the channel."""


def main(end: socket.socket, identities: list[Identity]) -> None:
    """The list is emptied, so that the dataset can be freed before the interpreter ends."""
    gc.freeze()  # inherited garbage may hold CUDA tensors, which a forked child must not free
    channel = Channel(end, blocking=True)
    with suppress(_Dismissed):
        _receive(channel)
        trail = _attach(*(channel.descriptors.popleft() for _ in range(3)))
        _Worker(channel, trail, identities.pop()).serve()


def _receive(channel: Channel) -> Any:
    while not channel.messages:
        if not channel.receive():
            raise _Dismissed
    return channel.messages.popleft()


def _attach(lifeline: int, record: int, stderr: int) -> crumb.Crumb:
    """Arrange for this process to die with its parent, and to leave evidence when it does."""
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is for the main process to act on
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if hasattr(fcntl, "F_SETSIG"):
        # The kernel sends SIGKILL when the pipe's other end closes, even if a decoder holds the
        # GIL. PR_SET_PDEATHSIG would follow the thread that started us, or the fork server.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
        if multiprocessing.connection.wait([lifeline], 0):  # it closed before we asked
            raise _Dismissed
    else:
        threading.Thread(target=_exit_at_end_of, args=(lifeline,), daemon=True).start()
    os.dup2(stderr, 2)
    os.close(stderr)
    os.lseek(record, crumb.SIZE, os.SEEK_SET)
    faulthandler.disable()
    faulthandler.enable(record)
    real_exit, pid = os._exit, os.getpid()

    def exit_with_stack(status: int) -> NoReturn:
        if os.getpid() == pid:
            faulthandler.dump_traceback(record)
        real_exit(status)

    os._exit = exit_with_stack
    return crumb.Crumb(memory.view_of(memory.Mapping(record, crumb.SIZE).window()))


def _exit_at_end_of(lifeline: int) -> None:
    os.read(lifeline, 1)
    os.kill(os.getpid(), signal.SIGKILL)


def _drop_frames(incidents: Sequence[Incident]) -> None:
    """An exception's frames hold the batch, whose slab would look as if the user had kept it."""
    for incident in incidents:
        if incident.caught is not None:
            incident.caught.error = None
    gc.collect(1)


class _Worker:
    def __init__(self, channel: Channel, trail: crumb.Crumb, identity: Identity) -> None:
        self._channel, self._crumb, self._identity = channel, trail, identity
        self._slabs = Slabs(channel, identity.spare_slabs)
        self._waiting: deque[Any] = deque()
        self._spares: Sequence[Any] = ()
        self._spinner = Spinner()
        self._poller = select.poll()
        self._poller.register(channel.socket, select.POLLIN)
        self._fetcher: IndexedFetcher | StreamFetcher | None = None
        self._failed_setup: Caught | None = None
        self._held_generators: dict[str, Any] = {}
        self._where = f"in DataLoader worker process {identity.number}"
        trace.current.context = None
        torch.set_num_threads(1)
        memory.keep_freed_memory()

    def serve(self) -> None:
        while not self._channel.closed:
            message = self._waiting.popleft() if self._waiting else self._next_message()
            if type(message) is tuple:
                self._answer(*message)
            elif isinstance(message, Begin):
                self._begin(message)
            elif isinstance(message, Trial):
                self._channel.send(self._try(message))
            elif isinstance(message, Learn) and self._fetcher is not None:
                self._fetcher.witness.known = message.known

    def _next_message(self) -> Any:
        if not self._channel.messages:
            self._spinner.poll(self._poller, None)
        return _receive(self._channel)

    def _begin(self, begin: Begin) -> None:
        self._crumb.slots[crumb.PHASE] = crumb.SETUP
        try:
            if self._fetcher is None:
                self._fetcher = self._set_up(begin.known, begin.shared_seed)
            else:
                _torch.seed_pipe(self._identity.job.dataset, begin.shared_seed)
            self._fetcher.witness.known = begin.known
            if isinstance(self._fetcher, StreamFetcher):
                self._fetcher.begin(begin.mark, lazily=not self._identity.workers)
            else:
                self._fetcher.begin(begin.mark)
            self._failed_setup = None
        except FAILURES as error:
            self._failed_setup = Caught(error, self._where)
        self._weigh()
        self._crumb.slots[crumb.PHASE] = crumb.IDLE

    def _weigh(self) -> None:
        """For a crash report: a dead process has no memory left to measure."""
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        self._crumb.slots[crumb.PEAK_RSS] = peak if sys.platform == "darwin" else peak * 1024

    def _set_up(self, known: Known, shared_seed: int | None) -> IndexedFetcher | StreamFetcher:
        who, job = self._identity, self._identity.job
        if who.workers:
            _torch.become_worker(who.number, who.workers, who.base_seed, job.dataset)
            _torch.seed_pipe(job.dataset, shared_seed)
        held = generators.held_states(job.dataset) if who.number == 1 and not job.stream else {}
        if who.init is not None:
            who.init(who.number)
        # For good, which spares each batch the patching; and last, over any wrapper of the user's.
        _rescue.watching().__enter__()
        if held:
            after = generators.held_states(job.dataset)
            self._held_generators = {
                name: one for name, one in held.items() if after.get(name) == one
            }
        collator = Collator(self._allocate if who.workers else None)
        _torch.collate_map.update(collator.map)  # for a collate_fn that calls default_collate
        arguments = (job, known, self._crumb, collator, self._where)
        return StreamFetcher(*arguments) if job.stream else IndexedFetcher(self._ask, *arguments)

    def _allocate(self, shape: tuple[int, ...], dtype: torch.dtype, size: int) -> Any:
        collating = self._crumb.slots[crumb.PHASE] == crumb.COLLATE
        return self._slabs.tensor(shape, dtype, size) if collating else None

    def _answer(
        self, indices: Any, spares: Sequence[Any], returned: list[int], extras: Extras | None
    ) -> None:
        self._spares = spares
        if returned:
            self._slabs.take_back(returned)
        status, batch, incidents, changes, error = self._fetch(indices, extras)
        data, spans = None, list[packing.Span]()
        if status == BATCH:
            try:
                data, spans = packing.pack(batch, self._slabs)
            except Exception as failure:
                failure.add_note("robustload: a worker's batch must be picklable.")
                status, error = ERROR, Caught(failure, self._where)
        del batch
        if incidents:
            _drop_frames(incidents)
        parcel = data, self._slabs.seal(spans)
        if not self._crumb.slots[crumb.BEAT] % 32:
            self._weigh()
        if self._held_generators:
            incidents = [*incidents, *self._shared_generators()]
        self._crumb.slots[crumb.PHASE] = crumb.IDLE
        self._channel.send((status, parcel, incidents, changes, error))

    def _fetch(self, indices: Any, extras: Extras | None) -> Outcome:
        if self._fetcher is None or self._failed_setup is not None:
            return Outcome(ERROR, None, (), None, self._failed_setup)
        if extras is None:
            return self._fetcher.fetch(indices, own_rng=True)
        given = None
        if extras.singly or extras.given:
            given = {key: pickle.loads(sample) for key, sample in extras.given.items()}
        if extras.rng:
            self._fetcher.set_rng(extras.rng)
        return self._fetcher.fetch(indices, own_rng=True, given=given)

    def _shared_generators(self) -> list[Incident]:
        before, self._held_generators = self._held_generators, {}
        after = generators.held_states(self._identity.job.dataset)
        return [
            Incident(None, "error", "warned", generators.advice(name), topic="generator")
            for name, state in before.items()
            if after.get(name, state) != state
        ]

    def _ask(self, taken: list[Any], bad: set[Hashable]) -> list[Any]:
        if spare := next_spare(self._spares, taken, bad):
            return spare
        self._channel.send(Ask(taken, bad))
        while not isinstance(message := _receive(self._channel), Offer):
            self._waiting.append(message)
        return message.indices

    def _try(self, trial: Trial) -> Tried:
        if not isinstance(self._fetcher, IndexedFetcher) or self._failed_setup is not None:
            return Tried(False, False, (), None)
        result, rescued = self._fetcher.alone(trial.index)
        self._crumb.slots[crumb.PHASE] = crumb.IDLE
        sample = None
        if trial.keep and result.error is None:
            with suppress(Exception):
                sample = pickle.dumps(result.sample)
        return Tried(result.error is None, rescued, result.opened, sample)
