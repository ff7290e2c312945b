"""A worker's messages to the main process, which reads them only when it wants a batch."""

import threading
from typing import Any

from robustload import _platform


class Outbox:
    """Sending never blocks, so a full socket does not keep a worker from loading ahead. A thread,
    started when the socket first fills, sends the rest as room appears."""

    def __init__(self, channel: _platform.Channel) -> None:
        self.channel = channel
        self._backlog = threading.Condition(threading.Lock())
        self._thread: threading.Thread | None = None

    def send(self, message: Any) -> None:
        with self._backlog:
            self.channel.send(message)
            if not self.channel.unsent:
                return
            self._backlog.notify()
        if self._thread is None:
            self._thread = threading.Thread(target=self._drain, name="robustload-send", daemon=True)
            self._thread.start()

    def _drain(self) -> None:
        while not self.channel.closed:
            with self._backlog:
                self.channel.flush()
                self._backlog.wait_for(lambda: self.channel.unsent)
            _platform.wait((), [self.channel], None)
