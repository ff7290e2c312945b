"""Temporary files that a worker appends to, and its parent reads: its stderr and its stacks."""

import codecs
import io
import os
import sys
import tempfile
from contextlib import suppress


class WorkerFile:
    """The parent's side. Windows deletes the file with its last handle, even after a kill."""

    def __init__(self) -> None:
        self._file = tempfile.NamedTemporaryFile(buffering=0, prefix="robustload-")  # noqa: SIM115
        self.name = self._file.name
        self._forwarded = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")

    def size(self) -> int:
        return self._file.seek(0, os.SEEK_END)

    def tail(self, longest: int, start: int = 0) -> str:
        self._file.seek(max(start, self.size() - longest))
        return self._file.read(longest).decode(errors="backslashreplace").replace("\r\n", "\n")

    def forward(self) -> None:
        """Copy what is new to our stderr, as text: the console's code page is seldom UTF-8."""
        self._file.seek(self._forwarded)
        while data := self._file.read(2**16):
            self._forwarded += len(data)
            if (stderr := sys.__stderr__) is not None:
                with suppress(OSError, ValueError):
                    stderr.write(self._decoder.decode(data).replace("\r\n", "\n"))
                    stderr.flush()

    def close(self) -> None:
        self._file.close()


def open_for_worker(name: str) -> int:
    """A descriptor with a position of its own. Only `O_TEMPORARY` can open such a file again."""
    return os.open(name, os.O_WRONLY | os.O_APPEND | os.O_BINARY | os.O_TEMPORARY)


def send_stderr_to(name: str) -> None:
    descriptor = open_for_worker(name)
    os.dup2(descriptor, 2)
    os.close(descriptor)
    if (stderr := sys.__stderr__) is not None:
        # A console's stream would fail on a file with "the handle is invalid". The object is set
        # up again rather than replaced, since logging handlers hold it from before.
        file = open(2, "wb", closefd=False)  # noqa: SIM115
        io.TextIOWrapper.__init__(stderr, file, "utf-8", "backslashreplace", line_buffering=True)
