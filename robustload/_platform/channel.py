"""Pickled messages over a connected socket. Only `wait` blocks, even on half a message."""

import os
import pickle
import select
import socket
import struct
import sys
import time
from collections import deque
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

_LENGTH = struct.Struct("<Q")
_CHUNK = 2**18
_SOCKET_BUFFER = 2**20


class Channel:
    """One end of a connection. What the socket cannot take waits in `unsent` for `flush`."""

    def __init__(self, end: socket.socket) -> None:
        end.setblocking(False)
        for option in (socket.SO_SNDBUF, socket.SO_RCVBUF):
            with suppress(OSError):
                end.setsockopt(socket.SOL_SOCKET, option, _SOCKET_BUFFER)
        self.socket = end
        self.messages: deque[Any] = deque()
        self.unsent = bytearray()
        self.closed = False
        """The other end has gone."""
        self.outgoing: deque[int] = deque()
        self.incoming: deque[int] = deque()
        """Descriptors on their way, which only a `UnixChannel` carries. The channel closes them."""
        self._chunk = memoryview(bytearray(_CHUNK))
        self._partial = bytearray()

    def send(self, message: Any) -> None:
        body = pickle.dumps(message, 5)
        data = _LENGTH.pack(len(body)) + body
        if self.unsent:
            self.unsent += data
            self.flush()
        elif (sent := self._try_write(data)) < len(data):
            self.unsent += memoryview(data)[sent:]

    def flush(self) -> None:
        while self.unsent and (sent := self._try_write(self.unsent[:_CHUNK])):
            del self.unsent[:sent]

    def receive(self) -> bool:
        """Read once, adding whole messages to `messages`. False if there was nothing to read."""
        try:
            size = self._read(self._chunk)
        except BlockingIOError:
            return False
        except ConnectionError:
            size = 0
        if not size:
            self.closed = True
            return False
        if self._partial:
            self._partial += self._chunk[:size]
            with memoryview(self._partial) as data:
                used = self._parse(data)
            del self._partial[:used]
        elif (used := self._parse(self._chunk[:size])) < size:
            self._partial += self._chunk[used:size]
        return True

    def hang_up(self) -> None:
        """Tell the other end that no more will be said or read."""
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.socket.close()
        for descriptors in (self.outgoing, self.incoming):
            while descriptors:
                os.close(descriptors.pop())

    def _try_write(self, data: bytes | bytearray) -> int:
        try:
            return self._write(data)
        except BlockingIOError:
            return 0
        except ConnectionError:
            self.closed = True
            return len(data)

    def _write(self, data: bytes | bytearray) -> int:
        return self.socket.send(data)

    def _read(self, into: memoryview) -> int:
        return self.socket.recv_into(into)

    def _parse(self, data: memoryview) -> int:
        start, size = 0, len(data)
        while size - start >= _LENGTH.size:
            body = start + _LENGTH.size
            end = body + _LENGTH.unpack_from(data, start)[0]
            if end > size:
                break
            self.messages.append(pickle.loads(data[body:end]))
            start = end
        return start


def wait(
    readers: Collection[Channel], writers: Sequence[Channel], seconds: float | None
) -> list[Channel]:
    """Block until some channel is ready. Returns the readers that have data, or have closed."""
    if sys.platform == "win32":  # where `select` takes 1 to 512 sockets, and ignores Ctrl-C
        if not (readers or writers):
            time.sleep(seconds or 0)
            return []
        by_socket = {channel.socket: channel for channel in readers}
        ready = select.select(by_socket, [channel.socket for channel in writers], (), seconds)[0]
        return [by_socket[end] for end in ready]
    poller, by_number = select.poll(), {}
    for channel in readers:
        by_number[number := channel.socket.fileno()] = channel
        poller.register(number, select.POLLIN)
    for channel in writers:
        number = channel.socket.fileno()
        poller.register(number, select.POLLOUT | (select.POLLIN if number in by_number else 0))
    events = poller.poll(None if seconds is None else 1000 * seconds)
    return [by_number[n] for n, event in events if event != select.POLLOUT and n in by_number]
