"""imagecodecs: libdeflate with libpng, and libjpeg, libtiff, libwebp, giflib, OpenJPEG, libavif."""

import imagecodecs

from robustload._images.decoders.unfilter import unfilter
from robustload._images.formats import bmp, gif, jpeg, jpeg2000, png, webp
from robustload._images.types import Array, Header, Unsupported


def decode_png(data: bytes, header: Header, shrink: int, partial: bool) -> Array:
    return png.decode(data, header, partial, unfilter, inflate)


def inflate(stream: bytes, size: int) -> bytes:
    try:
        return bytes(imagecodecs.deflate_decode(stream, out=size))
    except imagecodecs.DeflateError:
        return b""


def decode_jpeg(data: bytes, header: Header, shrink: int, partial: bool) -> Array:
    return jpeg.inks(jpeg.decode(data, header, partial, imagecodecs.jpeg8_decode), header)


def decode_tiff(data: bytes, header: Header, shrink: int, partial: bool) -> Array:
    _whole_only(partial)
    return imagecodecs.tiff_decode(data, 0)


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


def decode_avif(data: bytes, header: Header, shrink: int, partial: bool) -> Array:
    _whole_only(partial)
    pixels = imagecodecs.avif_decode(data, numthreads=1)  # one frame of several would crash it
    return pixels[0].copy() if pixels.ndim > 2 + (header.samples > 1) else pixels


def _whole_only(partial: bool) -> None:
    if partial:
        raise Unsupported("it reads only whole files")
