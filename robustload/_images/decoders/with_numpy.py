"""Rasters that need no library: PNM, uncompressed TIFF in one piece, and some BMPs."""

import re

import numpy as np

from robustload._images.formats import bmp
from robustload._images.types import Array, Damaged, Header, Truncated

_NIBBLES = bytes.maketrans(b"0123456789abcdef", bytes(range(16)))
_END_OF_IMAGE, _MOVE = 1, 2


def _raster(data: bytes, header: Header, dtype: str, partial: bool) -> Array:
    start, end = header.spans[0]
    if end <= len(data):
        return np.frombuffer(memoryview(data)[start:end], dtype).astype(dtype[1:])
    if not partial or start >= len(data):
        raise Truncated(len(data) / end)
    return np.frombuffer(data[start:].ljust(end - start, b"\0"), dtype).astype(dtype[1:])


def decode_tiff(data: bytes, header: Header, shrink: int, partial: bool) -> Array:
    dtype = f"{'<' if data.startswith(b'II') else '>'}{header.kind}{header.depth // 8}"
    return _raster(data, header, dtype, partial).reshape(header.height, header.width, -1)


def decode_bmp(data: bytes, header: Header, shrink: int, partial: bool) -> Array:
    if "masks" in header.traits:
        return _bit_fields(data, header, partial)
    pixels = _unbroken_runs(data, header)
    if pixels is None:
        pixels = _runs_in_rows(data, header, partial)
    return pixels if "top-down" in header.traits else pixels[::-1].copy()


def _bit_fields(data: bytes, header: Header, partial: bool) -> Array:
    """Decode a BMP with colours at any bits, which Pillow refuses and imagecodecs misreads."""
    if header.extent > len(data) and not partial:
        raise Truncated(len(data) / header.extent)
    size, top_down = data[28] // 8, data[25] > 127
    shape, strides = (header.height, header.width), ((header.width * size + 3) // 4 * 4, size)
    padded = bmp.tidy(data, header, partial)
    words = np.ndarray(shape, f"<u{size}", padded, header.spans[0][0], strides)
    pixels = np.empty((*shape, header.samples), f"u{header.depth // 8}")
    for channel, mask in enumerate(bmp.color_masks(data)[: header.samples]):
        pixels[..., channel] = np.rint((words & np.uint32(mask)) * (header.peak / (mask or 1)))
    return pixels if top_down else pixels[::-1].copy()


def _run(data: bytes, at: int, count: int, code: int, depth: int) -> tuple[int, bytes, int]:
    """The run whose two leading bytes end at `at`: its stated length, its pixels, and its end."""
    if count:
        run = bytes([code]) * count
    else:  # so many pixels as they are, padded to an even number of bytes
        count, run = code, data[at : at + (code * depth + 7) // 8]
        at += len(run) + len(run) % 2
    return count, (run.hex().encode().translate(_NIBBLES) if depth == 4 else run)[:count], at


def _unbroken_runs(data: bytes, header: Header) -> Array | None:
    """The image, if its runs fill each row exactly and no mark comes between them."""
    width, depth, size = header.width, header.depth, header.width * header.height
    at, pixels = header.spans[0][0], bytearray()
    while len(pixels) < size and at + 2 <= len(data):
        count, code, at = data[at], data[at + 1], at + 2
        if not count and code <= _MOVE:
            return None
        count, run, at = _run(data, at, count, code, depth)
        if len(pixels) % width + count > width:
            return None
        pixels += run
    # A narrow image's first row and its padding may be as long, but other rows follow them.
    if len(pixels) < size or _more_runs(data[at : header.spans[0][1]]):
        return None
    return np.frombuffer(pixels, np.uint8).reshape(-1, width)


def _runs_in_rows(data: bytes, header: Header, partial: bool) -> Array:
    height, width, depth = header.height, header.width, header.depth
    padded = width + -width % (32 // depth)  # some writers encode the padding of a plain row too
    pixels = np.zeros((height, width), np.uint8)  # what the runs pass over keeps index 0
    flat, (at, end) = pixels.reshape(-1).data, header.spans[0]
    x, y, whole, painted = 0, 0, False, False
    while not whole and at + 2 <= len(data):
        count, code, at = data[at], data[at + 1], at + 2
        if count or code > _MOVE:
            count, run, at = _run(data, at, count, code, depth)
        elif code == _MOVE:
            right, up = data[at : at + 2].ljust(2, b"\0")
            x, y, at = x + right, y + up, at + 2
            continue
        else:
            whole = code == _END_OF_IMAGE
            if whole and y < height and _more_runs(data[at:end]):
                raise Damaged("damaged: its pixel data goes on after its end mark")
            x, y = 0, y + 1
            continue
        if y >= height:
            raise Damaged("damaged: its pixel data goes on past the last row")
        if x >= width:
            x += count
            if x > padded:
                raise Damaged("damaged: its pixel data goes on past the end of a row")
            continue
        run = run[: width - x]
        flat[y * width + x : y * width + x + len(run)] = run
        x += len(run)
        whole, painted = y == height - 1 and x >= width, True
    if not whole and not (partial and painted):
        raise Truncated(y / height if y < height else None)
    if not painted:
        raise Damaged("damaged: its pixel data holds no pixel")
    return pixels


def _more_runs(rest: bytes) -> bool:
    """Whether `rest` holds more than padding and marks for the end of a row or the image."""
    return bool(rest[:-1:2].strip(b"\0") or rest[1::2].strip(b"\0\1"))


def decode_pnm(data: bytes, header: Header, shrink: int, partial: bool) -> Array:
    dtype = ">u2" if header.depth > 8 else ">u1"
    if "text" in header.traits:
        values = _numbers(data[header.spans[0][0] :], header, partial)
    else:
        values = _raster(data, header, dtype, partial)
        if header.depth == 1:
            values = np.unpackbits(values.reshape(header.height, -1), axis=1, count=header.width)
    if header.peak < np.iinfo(values.dtype).max and values.max() > header.peak:
        raise Damaged(f"damaged: it holds values above its stated largest, {header.peak}")
    values = values.astype(dtype[1:], copy=False).reshape(header.height, header.width, -1)
    return 1 - values if header.depth == 1 else values  # in a bitmap, 1 is black


def _numbers(text: bytes, header: Header, partial: bool) -> Array:
    count = header.height * header.width * header.samples
    text = re.sub(rb"#[^\r\n]*", b"", text)
    words = re.findall(rb"\S" if header.depth == 1 else rb"\S+", text)[:count]
    if len(words) < count and not partial:
        raise Truncated(len(words) / count)
    values = np.zeros(count, np.uint32)
    values[: len(words)] = list(map(int, words))
    return values
