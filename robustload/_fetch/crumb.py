"""The breadcrumb: what a fetcher is about to do, written where its supervisor can read it.

Every step is written before it is taken, so whatever ends the process, the last crumb names it.
"""

import pickle
from typing import Any

SIZE = 16384

# The slots.
PHASE, POSITION, BEAT, PEAK_RSS = range(4)
_READING_LENGTH = 4
"""Kept apart from the text, since it is written twice for every image."""
# The phases. In SAMPLE, POSITION counts within the batch or the stream; in NAMED, the index is
# written out, because it may be a substitute's or a canary's.
SETUP, IDLE, SAMPLE, NAMED, GETITEMS, COLLATE, REPLAY = range(7)
PHASE_NAMES = ("set-up", "idle", "sample", "sample", "__getitems__", "collate", "replay")

_READING, _INDEX, _OPENED = slice(64, 4096), slice(4096, 10240), slice(10240, SIZE)


class Crumb:
    def __init__(self, memory: memoryview | None = None) -> None:
        memory = memoryview(bytearray(SIZE)) if memory is None else memory
        self.slots = memory[:64].cast("q")
        self._reading, self._index, self._opened = memory[_READING], memory[_INDEX], memory[_OPENED]

    def beat(self) -> None:
        self.slots[BEAT] += 1

    def name(self, index: Any) -> None:
        self.slots[PHASE] = IDLE
        _put(self._index, pickle.dumps(index))
        self.opened(())
        self.done_reading()
        self.slots[PHASE] = NAMED
        self.beat()

    def reading(self, path: str | None, decoder: str) -> None:
        text = _encode(f"{decoder}\0{path or ''}")
        self.slots[_READING_LENGTH] = 0
        if (length := len(text)) <= len(self._reading):
            self._reading[:length] = text
            self.slots[_READING_LENGTH] = length

    def done_reading(self) -> None:
        self.slots[_READING_LENGTH] = 0

    def opened(self, paths: tuple[str, ...]) -> None:
        _put(self._opened, _encode("\0".join(paths)))

    def read_index(self) -> Any:
        data = _get(self._index)
        return pickle.loads(data) if data else None

    def read_reading(self) -> tuple[str | None, str | None]:
        text = bytes(self._reading[: self.slots[_READING_LENGTH]])
        decoder, _, path = _decode(text).partition("\0")
        return path or None, decoder or None

    def read_opened(self) -> tuple[str, ...]:
        return tuple(filter(None, _decode(_get(self._opened)).split("\0")))


def _put(area: memoryview, data: bytes) -> None:
    """The length goes in last, so a reader never takes half of the data. Too much is left out."""
    area[:2] = b"\0\0"
    if 0 < len(data) <= len(area) - 2:
        area[2 : 2 + len(data)] = data
        area[:2] = len(data).to_bytes(2, "little")


def _get(area: memoryview) -> bytes:
    return bytes(area[2 : 2 + int.from_bytes(area[:2], "little")])


def _encode(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")


def _decode(data: bytes) -> str:
    return data.decode("utf-8", "surrogatepass")
