"""Messages and descriptors over one socket pair. The main process's end never blocks."""

import array
import os
import pickle
import select
import socket
import struct
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

_LENGTH = struct.Struct("<Q")
_CHUNK = 2**18
_DESCRIPTOR_SPACE = socket.CMSG_SPACE(4 * 64)
_SEND_FLAGS = getattr(socket, "MSG_NOSIGNAL", 0)
_RECEIVE_FLAGS = getattr(socket, "MSG_CMSG_CLOEXEC", 0)
_SPIN = 0.0003


class Spinner:
    """While messages come in quick succession, waits for the next without going to sleep: being
    woken costs as much as a batch of small samples."""

    def __init__(self) -> None:
        self._brisk = False

    def poll(self, poller: "select.poll", seconds: float | None) -> list[tuple[int, int]]:
        if events := poller.poll(0):
            return events
        if seconds == 0:
            return []
        start = time.perf_counter()
        while self._brisk and not events and time.perf_counter() - start < _SPIN:
            os.sched_yield()
            events = poller.poll(0)
        events = events or poller.poll(None if seconds is None else 1000 * seconds)
        self._brisk = time.perf_counter() - start < 3 * _SPIN
        return events


class Channel:
    def __init__(self, end: socket.socket, *, blocking: bool) -> None:
        end.setblocking(blocking)
        self.socket = end
        self.messages: deque[Any] = deque()
        self.descriptors: deque[int] = deque()
        """In the order sent. Each arrives no later than the message that it belongs to."""
        self.unsent = bytearray()
        self.closed = False
        self._chunk = memoryview(bytearray(_CHUNK))
        self._partial = bytearray()

    def send(self, message: Any, descriptors: Sequence[int] = ()) -> None:
        """On the end that never blocks, only the first message may carry descriptors."""
        body = pickle.dumps(message, 5)
        data = _LENGTH.pack(len(body)) + body
        if self.unsent:
            self.unsent += data
        elif (sent := self._write(data, descriptors)) < len(data):
            self.unsent += memoryview(data)[sent:]
        if self.unsent:
            self.flush()

    def flush(self) -> None:
        while self.unsent and (sent := self._write(self.unsent[:_CHUNK], ())):
            del self.unsent[:sent]

    def _write(self, data: bytes | bytearray, descriptors: Sequence[int]) -> int:
        try:
            if not descriptors:
                return self.socket.send(data, _SEND_FLAGS)
            rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors))
            return self.socket.sendmsg([data], [rights], _SEND_FLAGS)
        except BlockingIOError:
            return 0
        except (BrokenPipeError, ConnectionResetError):
            self.closed = True
            return len(data)

    def receive(self) -> bool:
        """Read once, adding whole messages to `messages`. False if there was nothing to read."""
        try:
            size, extras, flags, _ = self.socket.recvmsg_into(
                (self._chunk,), _DESCRIPTOR_SPACE, _RECEIVE_FLAGS
            )
        except BlockingIOError:
            return False
        except ConnectionResetError:
            size = 0
        if not size:
            self.closed = True
            return False
        for _, _, numbers in extras:
            self.descriptors.extend(array.array("i", numbers))
        if flags and flags & int(socket.MSG_CTRUNC):
            raise OSError("robustload: too many open files to receive a batch; raise `ulimit -n`")
        if self._partial:
            self._partial += self._chunk[:size]
            with memoryview(self._partial) as data:
                used = self._parse(data)
            del self._partial[:used]
        elif (used := self._parse(self._chunk[:size])) < size:
            self._partial += self._chunk[used:size]
        return True

    def _parse(self, data: memoryview) -> int:
        start, size = 0, len(data)
        while size - start >= 8:
            end = start + 8 + _LENGTH.unpack_from(data, start)[0]
            if end > size:
                break
            self.messages.append(pickle.loads(data[start + 8 : end]))
            start = end
        return start

    def close(self) -> None:
        self.socket.close()
        while self.descriptors:
            os.close(self.descriptors.pop())
