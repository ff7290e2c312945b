"""Uncompressed rasters, which need no library: PNM, and TIFF whose strips lie in one piece."""

import re

import numpy as np

from robustload._images.types import Array, Damaged, Header, Truncated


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
