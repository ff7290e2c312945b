"""The thread that pins each batch as it arrives, and copies the next one to the device.

The runner belongs to whoever holds `runner_lock`. The user's thread holds that lock for all of a
`next()`; in between, this thread takes it for moments, to read the workers' answers. Pinning needs
no lock, so a `next()` whose batch is pinned never waits for the pinning of a later one.

Nothing here draws an index, counts a fault or touches the epoch's position.
"""

import queue
import socket
import threading
from collections.abc import Sequence
from contextlib import suppress

import torch

from robustload import _platform
from robustload._device.stager import Staged, Stager, staged_batch
from robustload._fetch.config import BATCH
from robustload._workers.task import TICK, Runner, Task

_PATIENCE = 2.0
"""Seconds that `stop` waits for the batch in hand, whose own `pin_memory` may hang."""


class PinThread:
    """`follow`, `ready`, `wait` and `describe_stall` are for the holder of `runner_lock`."""

    def __init__(
        self, stager: Stager, runner: Runner, pending: Sequence[Task], in_order: bool
    ) -> None:
        self.runner_lock = threading.RLock()
        self._stager, self._runner, self._in_order = stager, runner, in_order
        self._pending = pending
        self._arrived: dict[Task, Staged] = {}
        """The pending tasks that have been answered, in the order of arrival."""
        self._batches: tuple[Staged, ...] = ()
        """The same batches, in a form that the thread can read without the lock."""
        self._next: tuple[Task, Staged] | None = None
        """The next to be delivered, once it has arrived. Only this one goes to the device."""
        self._progress: queue.SimpleQueue[None] = queue.SimpleQueue()
        """Wakes the user's thread. Unlike a `Condition`, this survives Ctrl-C at any instant."""
        self._failure: BaseException | None = None
        self._stopped = False
        self._thread = threading.Thread(
            target=self._run, args=(stager.device_index(),), name="robustload-pin", daemon=True
        )
        self._waker, self._woken = map(_platform.Channel, socket.socketpair())

    def start(self) -> None:
        torch.get_num_threads()  # settles this thread's own, before the default becomes 1
        self._thread.start()

    def follow(self, pending: Sequence[Task]) -> None:
        """These are now the tasks that have yet to be delivered."""
        self._pending, still = pending, set(pending)
        self._arrived = {task: one for task, one in self._arrived.items() if task in still}
        self._take_in()

    def ready(self) -> Sequence[Task]:
        """The task to deliver now, if there is one."""
        while not self._progress.empty():
            self._progress.get()
        if self._failure is not None:
            raise self._failure
        if self._next is None:
            return ()
        task, staged = self._next
        if staged.pinned and staged.claim_copy():
            staged.ready = True  # the thread may be busy with a later batch; delivery can copy too
        return (task,) if staged.ready else ()

    def wait(self, seconds: float) -> None:
        """Supervise the workers, and wait at most so long for the next batch to come nearer."""
        arrived = self._next is not None
        self._runner.wait(0 if arrived else seconds)
        self._take_in()
        if seconds and self._work() is not None:
            self.wake()
        if seconds and arrived:
            with suppress(queue.Empty):
                self._progress.get(timeout=min(seconds, TICK))

    def describe_stall(self, task: Task) -> str:
        if self._next is None:
            return self._runner.describe_stall(task)
        return "The batch has been loaded, and is still being pinned."

    def wake(self) -> None:
        """Have the thread look for work. Call this after releasing `runner_lock`."""
        if not self._stopped:
            self._waker.send(None)

    def stop(self) -> None:
        """Any thread may call this, even this one: the garbage collector closes loaders."""
        self._stopped = True
        with suppress(OSError):  # stopped before
            self._waker.send(None)
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(_PATIENCE)
        self._waker.close()
        self._woken.close()
        self._pending, self._arrived, self._batches, self._next = (), {}, (), None

    def _take_in(self) -> None:
        """Unpack the new answers, and choose the next to be delivered."""
        arrived = self._arrived
        for task in self._pending:
            if task.result is not None and task not in arrived:
                arrived[task] = staged_batch(task) if task.result.status == BATCH else Staged(None)
        self._batches = tuple(arrived.values())
        first = next(iter(self._pending if self._in_order else arrived), None)
        self._next = (first, arrived[first]) if first in arrived else None

    def _work(self) -> Staged | None:
        """The batch that most needs a step."""
        if (coming := self._next) is not None and not coming[1].ready:
            return coming[1]
        return next((staged for staged in self._batches if not staged.pinned), None)

    def _run(self, device_index: int) -> None:
        try:
            _platform.between_forks(lambda: _enter_thread(device_index))
            while not self._stopped:
                if (channels := _platform.between_forks(self._step)) is not None:
                    self._sleep(channels)
        except BaseException as error:
            self._failure = error
            self._progress.put(None)

    def _step(self) -> list[_platform.Channel] | None:
        """Do one thing. If there is nothing more to do, returns the channels to wait on."""
        if (staged := self._work()) is not None:
            if not staged.pinned or staged.claim_copy():
                self._stager.advance(staged)
                self._progress.put(None)
            return None
        if self._stopped or not self.runner_lock.acquire(blocking=False):
            return []
        try:
            self._runner.receive_answers()
            self._take_in()
            return self._runner.channels() if self._work() is None else None
        finally:
            self.runner_lock.release()

    def _sleep(self, channels: list[_platform.Channel]) -> None:
        try:
            _platform.wait([self._woken, *channels], (), None)
        except (OSError, ValueError):  # the user's thread has just closed a worker's channel
            _platform.wait([self._woken], (), None)
        self._woken.receive()
        self._woken.messages.clear()


def _enter_thread(device_index: int) -> None:
    torch.set_num_threads(1)  # as torch's pinning thread does, to leave the workers the cores
    torch.accelerator.set_device_index(device_index)
