"""Pillow, through its plugin classes, so that neither a patched `Image.open` nor the program's
`LOAD_TRUNCATED_IMAGES` and `MAX_IMAGE_PIXELS` have any say, and none of them is changed."""

import ctypes
import io
import zlib
from collections.abc import Iterator
from functools import cache
from importlib import import_module
from itertools import count
from typing import Any

import numpy as np
from PIL import Image

from robustload._images.formats import bmp, jpeg, jpeg2000, png, webp
from robustload._images.types import Array, Color, Header, Truncated, Unavailable, Unsupported

_BYTE_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
_FRAME_PLUGINS = {"GIF": "Gif", "PNG": "Png", "WEBP": "WebP", "AVIF": "Avif", "JPEG": "Mpo"}
_COMPRESSION, _PHOTOMETRIC, _PACKBITS = 259, 262, 32773


def _open(plugin: str, data: bytes) -> Any:
    module = import_module(f"PIL.{plugin}ImagePlugin")
    try:
        return getattr(module, f"{plugin}ImageFile")(io.BytesIO(data))
    except Image.DecompressionBombError as error:  # the WebP and GIF plugins check for themselves
        raise Unsupported(str(error)) from None


def _load_tiles(image: Any, partial: bool) -> Array:
    """`ImageFile.load`, which would pass over errors if the program had told Pillow to."""
    image.load_prepare()
    for codec, box, offset, arguments in image.tile:
        image.fp.seek(offset)
        decoder = Image._getdecoder(image.mode, codec, arguments, image.decoderconfig)
        try:
            decoder.setimage(image.im, box)
            if decoder.pulls_fd:
                decoder.setfd(image.fp)
            used, status = decoder.decode(b"" if decoder.pulls_fd else image.fp.read())
        finally:
            decoder.cleanup()
        if status < 0:
            raise OSError(f"broken data stream (decoder error {status})")
        if used >= 0 and not decoder.pulls_fd and not partial:
            raise Truncated()
    return _array(image)


def _array(image: Any) -> Array:
    pixels: Array = np.asarray(image._new(image.im))
    return (pixels.view(np.uint8) != 0).view(np.uint8) if pixels.dtype == bool else pixels.copy()


def decode_png(data: bytes, header: Header, shrink: int, partial: bool) -> Array:
    return png.decode(data, header, partial, _unfilter)


def _unfilter(filtered: bytes, filters: bytes, columns: int, samples: int, depth: int) -> Array:
    stored, rows, size = zlib.compress(filtered, 0), len(filters), samples * depth // 8

    def run(mode: str, layout: str) -> Array:
        image = Image.frombytes(mode, (columns, rows), stored, "zip", layout)
        return np.array(image).reshape(rows, columns, -1)

    if size in _BYTE_MODES:
        image = run(_BYTE_MODES[size], _BYTE_MODES[size])
        return image.view(">u2").astype(np.uint16) if depth == 16 else image
    # Pillow keeps one byte of each 16-bit colour sample, so ask for each byte in turn.
    mode = _BYTE_MODES[samples]
    pixels: Array = run(mode, f"{mode};16B").astype(np.uint16) << 8 | run(mode, f"{mode};16L")
    return pixels


def decode_jpeg(data: bytes, header: Header, shrink: int, partial: bool) -> Array:
    def run(stream: bytes) -> Array:
        image = _open("Jpeg", stream)
        if shrink > 1:
            image.draft(None, (header.width // shrink, header.height // shrink))
        return _load_tiles(image, partial)

    return jpeg.decode(data, header, partial, run)


@cache
def _libtiff_lacks(compression: int) -> bool:
    """Whether Pillow's libtiff was built without a codec. Its error would look like damage."""
    try:
        return not ctypes.CDLL(import_module("PIL._imaging").__file__).TIFFIsCODECConfigured(
            compression
        )
    except (OSError, AttributeError):  # linked in such a way that it cannot be asked
        return False


def decode_tiff(data: bytes, header: Header, shrink: int, partial: bool) -> Array:
    image = _open("Tiff", data)
    image.seek(header.page)
    if image.use_load_libtiff and _libtiff_lacks(compression := image.tag_v2.get(_COMPRESSION, 1)):
        raise Unavailable(f"it has no codec for compression {compression}")
    if "ycbcr" in header.traits and not image.use_load_libtiff:
        # Only libtiff converts these. It gets what seems compressed, and reads the tags itself.
        image.tag_v2[_COMPRESSION] = _PACKBITS
        image._setup()
    # With its memory in place the plugin skips its size check; `load_end` would rotate the image.
    image.im = Image.new(image.mode, (header.width, header.height)).im
    image.load_end = lambda: None
    if image.use_load_libtiff:
        image.load()
        pixels = _array(image)
    else:
        pixels = _load_tiles(image, partial)
    # Pillow inverts 1 and 8 bits where zero is white, and where the file does not say.
    inverted = header.samples == 1 and header.depth <= 8 and not image.tag_v2.get(_PHOTOMETRIC)
    return header.peak - pixels if inverted else pixels


def decode_webp(data: bytes, header: Header, shrink: int, partial: bool) -> Array:
    return _load_frame(_open("WebP", webp.tidy(data, header)), header)


def decode_avif(data: bytes, header: Header, shrink: int, partial: bool) -> Array:
    return _load_frame(_open("Avif", data), header)


def _load_frame(image: Any, header: Header) -> Array:
    """The pixels from a plugin whose library decodes the whole frame or raises."""
    mode = _BYTE_MODES[header.samples]
    return np.array(image if image.mode == mode else image.convert(mode))


def decode_frames(data: bytes, header: Header) -> Iterator[tuple[Array, Header]]:
    """The frames after the first as they are shown: 8-bit, with the first frame's channels."""
    if header.format == "JPEG" and b"MPF\0" not in data[: 1 << 18]:
        return
    image, mode = _open(_FRAME_PLUGINS[header.format], data), _BYTE_MODES[header.channels]
    color: Color = "rgb" if header.channels > 2 else "gray"
    shown = Header(header.format, header.width, header.height, 8, color, header.channels)
    shown.alpha, shown.orientation = header.channels % 2 == 0, header.orientation
    for number in count(1):
        try:
            image.seek(number)
        except EOFError:
            return
        if header.depth > 8:
            raise Unsupported("Pillow would cut them to 8 bits")
        if image.size != (header.width, header.height):
            if header.format == "JPEG":  # A camera's MPO has previews among its frames.
                continue
            raise Unsupported(f"frame {number} has another size than the first")
        yield np.atleast_3d(np.array(image.convert(mode))), shown


def decode_gif(data: bytes, header: Header, shrink: int, partial: bool) -> Array:
    # `LOADING_STRATEGY` turns indices into colours only in `load_end`, which is never called.
    return _load_tiles(_open("Gif", data), partial)


def decode_bmp(data: bytes, header: Header, shrink: int, partial: bool) -> Array:
    try:
        image = _open("Bmp", bmp.tidy(data, header, partial))
    except OSError as error:
        if "bitfields layout" in str(error):  # a sound file, such as one of four bits a colour
            raise Unsupported(str(error)) from None
        raise
    if header.samples == 1:  # given a grey palette, Pillow guesses the depth from its length
        tile, layout = image.tile[0], "P" if header.depth == 8 else f"P;{header.depth}"
        image._mode, image.palette = "P", None
        image.tile = [tile._replace(args=(layout, *tile.args[1:]))]
    pixels = _load_tiles(image, partial)
    # Under `USE_RAW_ALPHA`, Pillow takes a spare byte for alpha.
    return np.ascontiguousarray(pixels[..., :3]) if header.samples == 3 else pixels


def decode_pnm(data: bytes, header: Header, shrink: int, partial: bool) -> Array:
    image = _open("Ppm", data)
    if "text" not in header.traits:
        image.tile = [image.tile[0]._replace(offset=header.spans[0][0])]
    return _load_tiles(image, partial)


def decode_jpeg2000(data: bytes, header: Header, shrink: int, partial: bool) -> Array:
    return _load_tiles(_open("Jpeg2K", jpeg2000.tidy(data, header)), partial)
