"""Run code in a forked child, so that whatever it changes is thrown away."""

import faulthandler
import gc
import os
import pickle
import signal
import socket
import warnings
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from typing import Any, NoReturn

from robustload._platform.channel import Channel, wait
from robustload._platform.exits import crash_quietly
from robustload._platform.posix import sealing
from robustload._platform.posix.positions import FilePositions


def in_fork(
    visit: Callable[[Any], Any],
    items: Sequence[Any],
    patience: float,
    beat: Callable[[], None],
    makes_files: bool = False,
) -> Generator[Any, None, None]:
    """`visit(item)` for each item, until one raises, crashes or takes `patience` seconds. The
    child starts on an item only when its result is asked for. `beat` is called during the wait.
    A child that starts workers needs `makes_files`, and must itself keep from the user's."""
    ours, theirs = socket.socketpair()
    channel, positions, child = Channel(ours), FilePositions(), None

    def serve() -> NoReturn:
        try:
            gc.disable()  # inherited garbage may hold CUDA tensors, or own temporary files
            faulthandler.disable()
            crash_quietly()
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            sealing.seal(theirs.fileno(), positions, makes_files)
            theirs.setblocking(True)
            for item in items:
                if not theirs.recv(1):
                    break
                signal.setitimer(signal.ITIMER_REAL, patience)
                body = pickle.dumps(visit(item), 5)
                signal.setitimer(signal.ITIMER_REAL, 0)
                theirs.sendall(len(body).to_bytes(8, "little") + body)
        finally:
            os._exit(0)

    try:
        with theirs, suppress(OSError), warnings.catch_warnings(action="ignore"):  # about threads
            if not (child := os.fork()):
                serve()
        for _ in items if child else ():
            with suppress(OSError):
                ours.send(b".")
            while not (channel.messages or channel.closed):
                beat()
                wait([channel], (), 0.05)
                channel.receive()
            if not channel.messages:
                return
            yield channel.messages.popleft()
    finally:
        channel.close()
        if child:
            with suppress(OSError):
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)
