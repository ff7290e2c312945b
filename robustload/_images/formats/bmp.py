"""BMP. Colours of five and six bits are delivered as eight."""

import struct

import numpy as np

from robustload._images.types import Damaged, Data, Header, Incomplete, Unsupported

_NONE, _BIT_FIELDS = 0, 3
_RUNS = {8: 1, 4: 2}
"""The compression that means run lengths, by bits per pixel."""


def parse(data: Data) -> Header:
    start, length = struct.unpack("<II", data[10:18])
    if length == 12:
        width, height, bits = struct.unpack("<HH2xH", data[18:26])
        compression, count, entry = _NONE, 0, 3
    else:
        width, height, bits, compression, count = struct.unpack("<ii2xHI12xI", data[18:50])
        entry = 4
    if bits not in (1, 4, 8, 16, 24, 32) or compression > _BIT_FIELDS:
        if compression > 13 or bits > 64:
            raise Damaged("damaged: its header is not valid")
        raise Unsupported(f"{bits} bits per pixel with compression {compression}")
    if start >= len(data):
        raise Incomplete("truncated or damaged: it ends before its pixel data begins")
    header = Header("BMP", width, abs(height), 8, "rgb", 3)
    if compression in (_NONE, _BIT_FIELDS):
        padded, row = (width * bits + 31) // 32 * 4, (width * bits + 7) // 8
        header.extent = start + padded * (header.height - 1) + row
    if bits <= 8:
        count = min(count or 256, 1 << bits)
        (table,) = struct.unpack(
            f"{count * entry}s", data[14 + length : 14 + length + count * entry]
        )
        palette = np.frombuffer(table, np.uint8).reshape(count, entry)[:, 2::-1]
        header.depth, header.samples = bits, 1
        if compression == _RUNS.get(bits):
            header.traits = ("runs",) if height > 0 else ("runs", "top-down")
            header.spans = [(start, _end_of_runs(data, start, length))]
        ramp = np.arange(count) * (255 // header.peak)
        if bits != 4 and (palette == ramp[:, None]).all():  # how BMP stores grey and 1-bit
            header.color = "gray"
        else:
            header.color, header.palette = "palette", np.ascontiguousarray(palette)
    elif bits == 32 and compression == _BIT_FIELDS and length >= 56 and any(data[66:70]):
        header.samples, header.alpha = 4, True
    elif bits == 24 and compression == _NONE:
        header.traits = ("plain",)
    return header


def _end_of_runs(data: Data, start: int, length: int) -> int:
    """By their stated size, if any. A colour profile or junk may follow them."""
    size = int.from_bytes(data[34:38], "little")
    profile = 14 + int.from_bytes(data[126:130], "little") if length >= 124 else 0
    return min(end for end in (start + size, profile, len(data)) if end > start)


def tidy(data: bytes, header: Header, partial: bool) -> bytes:
    """The file with the padding of its last row, and under `partial` with all that it lacks."""
    return data.ljust(header.extent + 3, b"\0") if partial or header.extent <= len(data) else data
