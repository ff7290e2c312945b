"""Wait for messages, without going to sleep while they come in quick succession."""

from collections.abc import Collection, Sequence
from time import perf_counter

from robustload._platform import Channel, wait, yield_core

_SPIN = 0.0003


class Waiter:
    """Being woken costs as much as a batch of small samples, so this polls for 0.3 ms first
    whenever the last wait was under a millisecond."""

    def __init__(self) -> None:
        self._brisk = False

    def wait(
        self, readers: Collection[Channel], writers: Sequence[Channel], seconds: float | None
    ) -> list[Channel]:
        ready = wait(readers, (), 0)
        if ready or seconds == 0:
            return ready
        start = perf_counter()
        while self._brisk and not ready and perf_counter() - start < _SPIN:
            yield_core()
            ready = wait(readers, (), 0)
        ready = ready or wait(readers, writers, seconds)
        self._brisk = perf_counter() - start < 3 * _SPIN
        return ready
