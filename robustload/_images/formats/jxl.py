"""JPEG XL, as a bare codestream or in boxes. The header's fields are packed bit by bit."""

from robustload._images.formats import boxes
from robustload._images.types import Data, Header, Incomplete, Unsupported

_CODESTREAM = b"\xff\x0a"
_LONGEST_HEADER = 1 << 14
_RATIOS = ((1, 1), (12, 10), (4, 3), (3, 2), (16, 9), (5, 4), (2, 1))
_ALPHA, _SPOT_COLOR, _BLACK, _FILTER_ARRAY = 0, 2, 4, 5
_GRAY = 1

_Coding = tuple[tuple[int, int], ...]
"""Four ways to store a number, each an offset and a count of bits. Two bits choose among them."""

_ENUM: _Coding = ((0, 0), (1, 0), (2, 4), (18, 6))
_SIDE: _Coding = ((1, 9), (1, 13), (1, 18), (1, 30))
_PREVIEW_SIDE: _Coding = ((1, 6), (65, 8), (321, 10), (1345, 12))
_PREVIEW_EIGHTHS: _Coding = ((16, 0), (32, 0), (1, 5), (33, 9))
_ANIMATION: tuple[_Coding, ...] = (
    ((100, 0), (1000, 0), (1, 10), (1, 30)),
    ((1, 0), (1001, 0), (1, 8), (1, 10)),
    ((0, 0), (0, 3), (0, 16), (0, 32)),
)
_INTEGER_DEPTH: _Coding = ((8, 0), (10, 0), (12, 0), (1, 6))
_FLOAT_DEPTH: _Coding = ((32, 0), (16, 0), (24, 0), (1, 6))
_EXTRA_CHANNELS: _Coding = ((0, 0), (1, 0), (2, 4), (1, 12))
_SHIFT: _Coding = ((0, 0), (3, 0), (4, 0), (1, 3))
_NAME_LENGTH: _Coding = ((0, 0), (0, 4), (16, 5), (48, 10))
_FILTER_CHANNEL: _Coding = ((1, 0), (0, 2), (3, 4), (19, 8))


class _Bits:
    """Reads fields from some bytes, the lowest bit first."""

    def __init__(self, data: bytes) -> None:
        self._data, self._at = data, 0

    def read(self, count: int = 1) -> int:
        start, self._at = self._at, self._at + count
        if self._at > 8 * len(self._data):
            raise Incomplete("truncated or damaged in its header")
        covering = int.from_bytes(self._data[start // 8 : self._at // 8 + 1], "little")
        return covering >> start % 8 & (1 << count) - 1

    def number(self, coding: _Coding) -> int:
        offset, count = coding[self.read(2)]
        return offset + self.read(count)


def parse(data: Data) -> Header:
    head, extent = _codestream(data)
    bits = _Bits(head[2:])
    header = Header("JXL", *_size(bits), 8, "rgb", 3)
    header.extent = extent
    if bits.read():  # Every other field has its default.
        header.lossy = True
        return header
    if bits.read():
        _read_presentation(bits, header)
    header.kind, header.depth = _sample_type(bits)
    bits.read()  # whether 16-bit buffers suffice
    extras = [_extra_channel(bits) for _ in range(bits.number(_EXTRA_CHANNELS))]
    header.lossy = bool(bits.read())  # coded in the XYB colour space
    has_profile, space = (0, 0) if bits.read() else (bits.read(), bits.number(_ENUM))
    if any(kind == _BLACK for kind, _ in extras):
        raise Unsupported("CMYK colours")
    if header.depth not in ((16, 32) if header.kind == "f" else range(1, 17)):
        raise Unsupported(f"samples of {header.depth} bits")
    if space == _GRAY:
        header.color, header.samples = "gray", 1
    if header.lossy and has_profile:
        # libjxl then gives linear light, which looks far too dark and has lost the shadows.
        raise Unsupported("lossy coding with an ICC profile")
    if alphas := [premultiplied for kind, premultiplied in extras if kind == _ALPHA]:
        header.samples, header.alpha = header.samples + 1, True
        header.traits += ("premultiplied",) * alphas[0]
    elif space == _GRAY:  # Further channels are bands. Beside colours they are never delivered.
        header.samples += len(extras)
    return header


def _codestream(data: Data) -> tuple[bytes, int]:
    """The start of the codestream and, where boxes tell, the end of its last part."""
    if data[:2] == _CODESTREAM:
        return data[:_LONGEST_HEADER], 0
    head, extent = b"", 0
    for name, start, end in boxes.walk(data):
        if name in (b"jxlc", b"jxlp"):
            start += 4 * (name == b"jxlp")  # the number of the part
            head, extent = head + data[start : min(end, start + _LONGEST_HEADER - len(head))], end
    if head[:2] != _CODESTREAM:
        raise Incomplete("truncated or damaged: it has no pixel data")
    return head, extent


def _size(bits: _Bits) -> tuple[int, int]:
    """Width and height."""
    small = bits.read()

    def side() -> int:
        return 8 * (bits.read(5) + 1) if small else bits.number(_SIDE)

    height = side()
    if ratio := bits.read(3):
        across, down = _RATIOS[ratio - 1]
        return height * across // down, height
    return side(), height


def _read_presentation(bits: _Bits, header: Header) -> None:
    """The orientation, a size for display, a preview and an animation's timing."""
    header.orientation = bits.read(3) + 1
    if bits.read():
        _size(bits)
    if bits.read():
        coding = _PREVIEW_EIGHTHS if bits.read() else _PREVIEW_SIDE
        bits.number(coding)
        if not bits.read(3):
            bits.number(coding)
    if bits.read():
        header.traits += ("animated",)
        for coding in _ANIMATION:
            bits.number(coding)
        bits.read()


def _sample_type(bits: _Bits) -> tuple[str, int]:
    """numpy's letter for the kind, and the depth."""
    if not bits.read():
        return "u", bits.number(_INTEGER_DEPTH)
    depth = bits.number(_FLOAT_DEPTH)
    bits.read(4)  # the exponent's length
    return "f", depth


def _extra_channel(bits: _Bits) -> tuple[int, int]:
    """The channel's kind, and whether the colours are multiplied by the channel."""
    if bits.read():
        return _ALPHA, 0
    kind = bits.number(_ENUM)
    _sample_type(bits)
    bits.number(_SHIFT)
    bits.read(8 * bits.number(_NAME_LENGTH))
    if kind == _SPOT_COLOR:
        bits.read(64)
    elif kind == _FILTER_ARRAY:
        bits.number(_FILTER_CHANNEL)
    return kind, kind == _ALPHA and bits.read()
