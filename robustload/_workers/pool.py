"""The supervisor: hands out tasks, takes in answers, and replaces workers that die or hang.

It has no thread and no signal handler. It runs inside `wait`, and never blocks on one worker.
"""

import os
import select
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch.multiprocessing

from robustload._faults.incident import Incident, Known, key_of
from robustload._faults.ledger import Account
from robustload._fetch import generators, rng
from robustload._fetch.job import BATCH, ERROR, Job, Mark
from robustload._workers.blame import Inquest, Stopped
from robustload._workers.channel import Spinner
from robustload._workers.leases import Kept
from robustload._workers.messages import Ask, Begin, Extras, Identity, Learn, Offer
from robustload._workers.process import WorkerProcess
from robustload._workers.seat import TICK, Clock, Seat
from robustload._workers.task import Substitutes, Task

_PATIENCE = 2.0
"""Seconds that dismissed workers get to finish the batch in hand."""


class Pool:
    _account: Account
    _substitutes: Substitutes

    def __init__(
        self,
        context: Any,
        identities: list[Identity],
        known: Known,
        timeout: float | None,
        kept: Kept,
    ) -> None:
        self._seats = [Seat(context, identity, known, timeout, kept) for identity in identities]
        self._known = known
        self._stand_in = rng.Watch() if not identities[0].workers else None
        """For the child that loads in place of the main process, and shares its random state."""
        self._held = generators.held(identities[0].job.dataset) if self._stand_in else {}
        self._good: list[Any] = []
        self._clock = Clock()
        self._poller = select.poll()
        self._spinner = Spinner()
        self._polled: dict[int, Seat] = {}
        self._staffed = False
        self._owner = os.getpid()

    def begin(
        self, account: Account, substitutes: Substitutes, marks: list[Mark], seed: int | None
    ) -> None:
        self._account, self._substitutes = account, substitutes
        for seat, mark in zip(self._seats, marks, strict=True):
            seat.mark, seat.shared_seed = dict(mark), seed
            if seat.process is not None:
                seat.process.channel.send(Begin(self._known, {}, seed))
        self._staff()

    def submit(self, task: Task) -> None:
        if self._stand_in is not None:
            self._stand_in.changes()
            task.extras = Extras(rng=self._stand_in.states)
        seat = self._seats[task.worker]
        seat.tasks.append(task)
        if self._staffed:
            seat.send(task)

    def wait(self, seconds: float) -> None:
        if not self._staffed:
            self._staff()
        for descriptor, seat in self._polled.items():
            if seat.process is not None and seat.process.channel.unsent:
                self._poller.modify(descriptor, select.POLLIN | select.POLLOUT)
        for descriptor, events in self._spinner.poll(self._poller, min(seconds, TICK)):
            seat = self._polled[descriptor]
            process = seat.process
            assert process is not None
            if events & select.POLLOUT:
                process.channel.flush()
                self._poller.modify(descriptor, select.POLLIN)
            if process.receive():
                self._read(seat, process)
            elif process.channel.closed:
                self._replace(seat, None)
                break  # the other events are from before the replacement
        if (now := time.monotonic()) >= self._clock.due and self._staffed:
            self._supervise(self._clock.tick(now))

    def drain(self) -> list[Mark]:
        """Let the workers finish an abandoned epoch's tasks, as torch's do. Returns their marks."""
        while self._staffed and any(seat.tasks for seat in self._seats):
            self.wait(TICK)
        if not self._staffed:
            self.stop()
        for seat in self._seats:
            seat.tasks.clear()
        return [seat.mark for seat in self._seats]

    def stop(self) -> None:
        if os.getpid() != self._owner:
            return
        self._staffed = False
        processes = [seat.process for seat in self._seats if seat.process is not None]
        for seat in self._seats:
            seat.process = None
        for process in processes:
            process.dismiss()
        end = time.monotonic() + _PATIENCE
        try:
            for process in processes:
                process.close(end - time.monotonic())
        except BaseException:  # a second Ctrl-C
            for process in processes:
                process.close()
            raise

    def flush_output(self) -> None:
        for seat in self._seats:
            if seat.process is not None:
                seat.process.forward_stderr()

    def _staff(self) -> None:
        """Fill the empty seats, and give each new process its seat's unanswered tasks."""
        self._poller, self._polled = select.poll(), {}
        for seat in self._seats:
            process = seat.start()
            self._poller.register(process.channel.socket, select.POLLIN)
            self._polled[process.channel.socket.fileno()] = seat
            for task in list(seat.tasks)[seat.sent :]:
                seat.send(task)
        self._staffed = True

    def _read(self, seat: Seat, process: WorkerProcess) -> None:
        while (message := process.next_message()) is not None:
            if isinstance(message, Ask):
                offer = self._substitutes(seat.tasks[0], message.taken, message.bad)
                process.channel.send(Offer(offer))
                continue
            status, parcel, incidents, changes, error = message
            task = seat.tasks.popleft()
            seat.sent -= 1
            if status == BATCH:
                task.parcel = parcel, process.leases, process.leases.lease(parcel[1])
                if not incidents and not self._good and not seat.identity.job.stream:
                    self._good[:] = seat.indices_of(task)[:1]
            if changes:
                seat.mark.update(changes)
                if self._stand_in is not None:
                    rng.restore(changes)
                    generators.restore(self._held, changes.get("held", {}))
            if seat.deaths:
                seat.deaths.clear()
            if seat.unclaimed:
                incidents, seat.unclaimed = _merged(seat.unclaimed, incidents), []
            task.incidents, task.changes, task.error = incidents, changes, error
            task.status = status

    def _supervise(self, seconds: float) -> None:
        for seat in self._seats:
            if (process := seat.process) is None:
                continue
            process.observe(seconds if seat.tasks else 0.0)
            if process.has_exited():
                self._replace(seat, None)
            elif (hung_for := seat.hung_for()) is not None:
                self._replace(seat, hung_for)

    def _replace(self, seat: Seat, hung_for: float | None) -> None:
        process = seat.process
        assert process is not None
        while process.receive():  # what it said before it died still counts
            self._read(seat, process)
            if hung_for is not None:
                return
        self._staffed = False
        try:
            Inquest(seat, self._account, seat.examine(hung_for), self._good).hold()
        except Stopped as stopped:
            seat.vacate()
            incidents, seat.unclaimed = [*seat.unclaimed, stopped.incident], []
            if not seat.tasks:
                seat.unclaimed = incidents
            else:
                task = seat.tasks.popleft()
                task.incidents, task.status = incidents, ERROR
            return
        for other in self._seats:
            if other.process is not None:
                other.process.channel.send(Learn(self._known))
        self._staff()


def make_pool(
    job: Job,
    known: Known,
    timeout: float | None,
    kept: Kept,
    context: Any = None,
    workers: int = 0,
    base_seed: int = 0,
    init: Callable[[int], None] | None = None,
    prefetched: int = 0,
) -> Pool:
    """With no `workers`, a pool of the one child that loads in place of this process."""
    spare = prefetched // (workers or 1) + 2
    identities = [Identity(job, n, workers, base_seed, init, spare) for n in range(workers or 1)]
    return Pool(context or torch.multiprocessing.get_context(), identities, known, timeout, kept)


def _merged(deaths: list[Incident], incidents: Sequence[Incident]) -> list[Incident]:
    """A death is one fault with whatever the replay then said of the same sample."""
    alone = []
    for death in deaths:
        same = (
            incident
            for incident in incidents
            if death.index is not None
            and key_of(incident.index) == key_of(death.index)
            and (incident.lost or incident.outcome == "rescued")
        )
        if (incident := next(same, None)) is None:
            alone.append(death)
        elif not incident.message.startswith("the worker"):
            incident.kind, incident.report = death.kind, death.report
            incident.message = f"{death.message}; then {incident.message}"
    return [*alone, *incidents]
