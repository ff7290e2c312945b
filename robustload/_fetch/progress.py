"""What a fetcher is about to do, written in memory that its supervisor can read.

Every step is written before it is taken, so whatever ends the process, the last entry names it.
"""

import pickle
import time
from collections.abc import Mapping
from typing import Any

from robustload._faults.file_state import FileState

SIZE = 32768

# The slots. BEAT rises with any sign of life, and ANSWERED counts the finished tasks.
PHASE, POSITION, BEAT, ANSWERED, PEAK_RSS, REHEARSING = range(6)
READING_LENGTH = 6
"""Kept apart from the text, since it is written twice for every image."""
# The phases. In SAMPLE, POSITION counts within the batch or the stream. In NAMED, the index is
# written out, because the sample may be from outside the batch.
SETUP, IDLE, SAMPLE, NAMED, GETITEMS, COLLATE, REPLAY, CHECK = range(8)
PHASE_NAMES = ("set-up", "idle", "sample", "sample", "__getitems__", "collate", "replay", "collate")

_READING, _INDEX = slice(64, 4096), slice(4096, 8192)
_KEY, _OPENED = slice(8192, 10240), slice(10240, SIZE)


class Progress:
    def __init__(self, memory: memoryview | None = None) -> None:
        self._use(memoryview(bytearray(SIZE)) if memory is None else memory)

    def detach(self) -> None:
        """In a forked child: leave the parent's memory alone from now on."""
        self._use(memoryview(bytearray(SIZE)))

    def _use(self, memory: memoryview) -> None:
        self.slots = memory[:64].cast("q")
        self._reading, self._index = memory[_READING], memory[_INDEX]
        self._key, self._opened = memory[_KEY], memory[_OPENED]

    def beat(self) -> None:
        self.slots[BEAT] += 1

    def pause(self, seconds: float) -> None:
        """Sleep without looking hung."""
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0:
            self.beat()
            time.sleep(min(left, 0.05))

    def name(self, index: Any) -> None:
        self.slots[PHASE] = IDLE
        _put(self._index, pickle.dumps(index))
        _put(self._opened, b"")
        self.reading(None, None)
        self.slots[PHASE] = NAMED
        self.beat()

    def reading(self, path: str | None, decoder: str | None) -> None:
        self.slots[READING_LENGTH] = 0
        if decoder:
            text = f"{decoder}\0{path or ''}".encode("utf-8", "surrogatepass")
            if (length := len(text)) <= len(self._reading):
                self._reading[:length] = text
                self.slots[READING_LENGTH] = length

    def working_on(self, key: str | None) -> None:
        """In a stream: the key of the sample that a stage has in hand, and could pass over."""
        _put(self._key, b"" if key is None else pickle.dumps(key))

    def opened(self, files: Mapping[str, FileState | None]) -> None:
        _put(self._opened, pickle.dumps(files))

    def read_index(self) -> Any:
        return _get(self._index)

    def read_key(self) -> Any:
        return _get(self._key)

    def read_reading(self) -> tuple[str | None, str | None]:
        """The file that is being decoded, and the decoder."""
        text = bytes(self._reading[: self.slots[READING_LENGTH]])
        decoder, _, path = text.decode("utf-8", "surrogatepass").partition("\0")
        return path or None, decoder or None

    def read_opened(self) -> Mapping[str, FileState | None]:
        return _get(self._opened) or {}


def _put(area: memoryview, data: bytes) -> None:
    """The length goes in last, so a reader never takes half of the data. Too much is left out."""
    area[:2] = b"\0\0"
    if 0 < len(data) <= len(area) - 2:
        area[2 : 2 + len(data)] = data
        area[:2] = len(data).to_bytes(2, "little")


def _get(area: memoryview) -> Any:
    data = area[2 : 2 + int.from_bytes(area[:2], "little")]
    return pickle.loads(data) if data else None
