"""BMP. Colours of under eight bits are delivered as eight, and of over eight as sixteen."""

import struct

import numpy as np

from robustload._images.types import Damaged, Data, Header, Incomplete, Unsupported

_NONE, _BIT_FIELDS, _JPEG, _PNG, _ALPHA_FIELDS = 0, 3, 4, 5, 6
_RUNS = {8: 1, 4: 2}
"""The compression that means run lengths, by bits per pixel."""
_SHORT, _USUAL, _OS2 = 16, 40, 64
"""Lengths of the header: OS/2's without its optional fields, Windows', and OS/2's in full."""
_USUAL_MASKS = (
    (0xF800, 0x7E0, 0x1F, 0),
    (0x7C00, 0x3E0, 0x1F, 0),
    (0xFF0000, 0xFF00, 0xFF, 0),
    (0xFF0000, 0xFF00, 0xFF, 0xFF000000),
)


def embedded_start(data: Data) -> int:
    """Where the JPEG or PNG starts that this file only wraps, or else 0."""
    start, length, compression = struct.unpack("<II12xI", data[10:34].ljust(24, b"\0"))
    return start if length >= _USUAL and compression in (_JPEG, _PNG) else 0


def parse(data: Data) -> Header:
    start, length = struct.unpack("<II", data[10:18])
    if length == 12:
        width, height, bits = struct.unpack("<HH2xH", data[18:26])
        compression, count, entry = _NONE, 0, 3
    else:
        fields = data[18:30] + bytes(20) if length == _SHORT else data[18:50]
        width, height, bits, compression, count = struct.unpack("<ii2xHI12xI", fields)
        entry = 4
    masked = compression in (_BIT_FIELDS, _ALPHA_FIELDS) and bits > 8 and length != _OS2
    if bits not in (1, 4, 8, 16, 24, 32) or (compression >= _BIT_FIELDS and not masked):
        if compression > 13 or bits > 64:
            raise Damaged("damaged: its header is not valid")
        raise Unsupported(f"{bits} bits per pixel with compression {compression}")
    if start >= len(data):
        raise Incomplete("truncated or damaged: it ends before its pixel data begins")
    header = Header("BMP", width, abs(height), 8, "rgb", 3)
    if compression == _NONE or masked:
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
            header.spans, header.canvas = [(start, _end_of_runs(data, start, length))], True
        ramp = np.arange(count) * (255 // header.peak)
        if bits != 4 and (palette == ramp[:, None]).all():  # how BMP stores grey and 1-bit
            header.color = "gray"
        else:
            header.color, header.palette = "palette", np.ascontiguousarray(palette)
    elif masked and bits != 24:
        masks = color_masks(data)
        header.samples, header.alpha = (4, True) if masks[3] else (3, False)
        if any(masks) and (masks not in _USUAL_MASKS or compression == _ALPHA_FIELDS):
            header.traits, header.spans = ("masks",), [(start, header.extent)]
            header.depth = 16 if max(map(int.bit_count, masks)) > 8 else 8
    elif bits == 24 and compression == _NONE and length != _SHORT:
        header.traits = ("plain",)
    return header


def color_masks(data: Data) -> tuple[int, ...]:
    """Which bits of a pixel are red, green, blue and alpha, in a file with bit fields."""
    length, compression = struct.unpack("<I12xI", data[14:34])
    has_alpha = length >= 56 or compression == _ALPHA_FIELDS
    return struct.unpack("<4I", data[54:70] if has_alpha else data[54:66] + bytes(4))


def _end_of_runs(data: Data, start: int, length: int) -> int:
    """Where the runs end: at their stated size, a colour profile, or the end of the file."""
    size = int.from_bytes(data[34:38], "little")
    profile = 14 + int.from_bytes(data[126:130], "little") if length >= 124 else 0
    return min(end for end in (start + size, profile, len(data)) if end > start)


def tidy(data: bytes, header: Header, partial: bool) -> bytes:
    """The file with the padding of its last row, and under `partial` with all that it lacks."""
    if partial or header.extent <= len(data):
        data = data.ljust(header.extent + 3, b"\0")
    start, length = struct.unpack("<II", data[10:18])
    if length != _SHORT:
        return data
    absent = _USUAL - _SHORT  # Pillow needs the optional fields, whose defaults are 0.
    sizes = struct.pack("<II", start + absent, _USUAL)
    return data[:10] + sizes + data[18:30] + bytes(absent) + data[30:]
