"""imagecodecs, which wraps each format's own C library. PNG is inflated by libdeflate."""

import imagecodecs
import numpy as np

from robustload._images.decoders.unfilter import unfilter
from robustload._images.formats import bmp, gif, jpeg, jpeg2000, png, webp
from robustload._images.types import Array, Header, Truncated, Unsupported


def decode_png(data: bytes, header: Header, shrink: int, partial: bool) -> Array:
    return png.decode(data, header, partial, unfilter, inflate)


def inflate(stream: bytes, size: int) -> bytes:
    try:
        return bytes(imagecodecs.deflate_decode(stream, out=size))
    except imagecodecs.DeflateError:
        return b""


def decode_jpeg(data: bytes, header: Header, shrink: int, partial: bool) -> Array:
    if "JPEG-LS" in header.traits:
        _whole_only(partial)
        if jpeg.END not in data:
            raise Truncated()
        return np.ascontiguousarray(imagecodecs.jpegls_decode(data))
    return jpeg.inks(jpeg.decode(data, header, partial, imagecodecs.jpeg8_decode), header)


def decode_tiff(data: bytes, header: Header, shrink: int, partial: bool) -> Array:
    _whole_only(partial)
    return imagecodecs.tiff_decode(data, header.page)


def decode_webp(data: bytes, header: Header, shrink: int, partial: bool) -> Array:
    _whole_only(partial)
    return imagecodecs.webp_decode(webp.tidy(data, header), hasalpha=header.alpha)


def decode_gif(data: bytes, header: Header, shrink: int, partial: bool) -> Array:
    _whole_only(partial)
    return imagecodecs.gif_decode(gif.tidy(data, header), 0, asrgb=False)


def decode_bmp(data: bytes, header: Header, shrink: int, partial: bool) -> Array:
    return imagecodecs.bmp_decode(bmp.tidy(data, header, partial))


def decode_jpeg2000(data: bytes, header: Header, shrink: int, partial: bool) -> Array:
    _whole_only(partial)
    return imagecodecs.jpeg2k_decode(jpeg2000.tidy(data, header), planar=False)


def decode_jxl(data: bytes, header: Header, shrink: int, partial: bool) -> Array:
    _whole_only(partial)
    pixels: Array = _jxl_frames(data, header, 0)[0]
    return pixels


def decode_frames(data: bytes, header: Header) -> list[tuple[Array, Header]]:
    frames = _jxl_frames(data, header, None)[1:] if "animated" in header.traits else ()
    return [(frame, header) for frame in frames]


def _jxl_frames(data: bytes, header: Header, index: int | None) -> Array:
    """N×H×W×C samples of every frame, or of frame 0. A later `index` may give unwritten memory."""
    try:
        frames = imagecodecs.jpegxl_decode(data, index, keeporientation=True, numthreads=1)
    except imagecodecs.JpegxlError as error:
        if "NEED_MORE_INPUT" in str(error):
            raise Truncated() from None
        raise
    if header.color == "gray" and not header.alpha:  # Bands come plane by plane.
        planes = frames.reshape(-1, header.samples, header.height, header.width)
        return np.ascontiguousarray(planes.transpose(0, 2, 3, 1))
    return frames.reshape(-1, header.height, header.width, header.samples)


def decode_avif(data: bytes, header: Header, shrink: int, partial: bool) -> Array:
    _whole_only(partial)
    pixels = imagecodecs.avif_decode(data, numthreads=1)  # one frame of several would crash it
    return pixels[0].copy() if pixels.ndim > 2 + (header.samples > 1) else pixels


def _whole_only(partial: bool) -> None:
    if partial:
        raise Unsupported("it reads only whole files")
