"""`cv2.imread` and `cv2.imdecode`, which give H×W or H×W×C arrays, blue first, or else `None`."""

import io
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from numbers import Integral
from typing import Any

import cv2
import numpy as np
from xxhash import xxh3_64_hexdigest

from robustload._cache.forms import ARRAY
from robustload._faults.trace import Context, current
from robustload._faults.types import DecodeError
from robustload._images import color, depth, sniff
from robustload._images.formats import ifd
from robustload._images.types import Array
from robustload._readers.adapters.files import fromfile
from robustload._readers.adapters.opencv import grey_fill
from robustload._readers.patching import Patch, is_original
from robustload._readers.read import Read, Reader, Request, is_path
from robustload._readers.stored import Stored, as_rgb, high_bytes

_JPEG_NAMES = (".jpg", ".jpeg", ".jpe", ".jfif")
_KEYWORDS = frozenset({"filename", "flags"})
_GDAL, _BGR_AND_RGB = 8, 1 | 256
_EXTRA_SAMPLES, _STRAIGHT_ALPHA = 338, 2
_PREFIXED_EXIF = re.compile(rb"EXIF....Exif\0\0", re.DOTALL)
_ANYTHING = cv2.IMREAD_COLOR | cv2.IMREAD_ANYCOLOR | cv2.IMREAD_ANYDEPTH
_COLOR_RGB = getattr(cv2, "IMREAD_COLOR_RGB", 0)
_REDUCED = {
    cv2.IMREAD_REDUCED_GRAYSCALE_2: 2,
    cv2.IMREAD_REDUCED_GRAYSCALE_4: 4,
    cv2.IMREAD_REDUCED_GRAYSCALE_8: 8,
}


def _imread(filename: Any, flags: Any = 1) -> Request:
    return _request("imread", filename, flags) if is_path(filename) else Request()


def _imdecode(buf: Any, flags: Any) -> Request:
    if not isinstance(buf, np.ndarray) or buf.dtype != "uint8" or buf.squeeze().ndim > 1:
        return Request()
    return _request("imdecode", buf.reshape(-1), flags)


def _request(name: str, source: Any, flags: Any) -> Request:
    if type(flags) is not int and not isinstance(flags, Integral):
        return Request()
    flags, context = int(flags), current.context
    odd = flags != -1 and (flags & _GDAL or flags & _BGR_AND_RGB == _BGR_AND_RGB)
    # Only with rescue is a result checked before it is kept.
    key = cv2.__version__, _build(cv2.getBuildInformation), name, flags, context and context.rescue
    return Request(source, None if odd else partial(_shaped, flags=flags), repr(key).encode())


@cache
def _build(information: Callable[[], str]) -> str:
    """Builds of one OpenCV come with different decoders."""
    return xxh3_64_hexdigest(information().encode())


def _call_imread(read: Read) -> Any:
    """Where the file's bytes are needed anyway, they are decoded in place of a second reading."""
    args, kwargs, path = read.args, read.kwargs, read.path
    if path is None:
        return read.plainly()
    usual = len(args) + len(kwargs) <= 2 and kwargs.keys() <= _KEYWORDS
    data = _needed_bytes(read.context, path) if usual and is_original(read.function) else None
    flags = args[1] if len(args) == 2 else kwargs.get("flags", 1)
    if not data or (image := _from_memory(data, flags)) is None:
        image = read.plainly()
    if read.context.rescue:
        grey_fill.check(image, data or path, path)
    return image


def _needed_bytes(context: Context, path: str) -> bytes | None:
    """Those of a JPEG that is to be checked, and those that the cache has from slow storage."""
    reads, checks = context.cache, context.rescue and path.lower().endswith(_JPEG_NAMES)
    if reads is not None and (checks or reads.files.speed.is_slow):
        return bytes(content.data) if (content := reads.content_of(path, read=checks)) else None
    if checks:
        with suppress(OSError, ValueError), io.FileIO(path) as file:
            return file.readall()
    return None


def _from_memory(data: bytes, flags: Any) -> Any:
    """What `cv2.imread` gives for a file of these bytes, or `None` where `imdecode` may differ."""
    same = grey_fill.is_whole(data) or (format := sniff.identify(data)) in ("PNG", "WEBP", "BMP")
    if not same and format == "TIFF":  # Only `imread` fails on one that lies sideways.
        with suppress(DecodeError):
            same = sniff.parse(data, None)[0].orientation == 1
    usual = type(flags) is int and (flags == -1 or not flags & _GDAL)
    imdecode: Any = getattr(cv2.imdecode, "__wrapped__", None)
    if same and usual and is_original(imdecode):
        with suppress(cv2.error):
            return imdecode(np.frombuffer(data, np.uint8), flags)
    return None


def _call_imdecode(read: Read) -> Any:
    image, data = read.plainly(), read.args[0] if read.args else read.kwargs.get("buf")
    checks = image is not None and read.context.rescue
    if checks and isinstance(data, np.ndarray) and data.item(0) == 0xFF:
        grey_fill.check(image, data.tobytes(), read.path)
    return image


def _shaped(stored: Stored, flags: int) -> Array:
    header = stored.header
    whole = flags == cv2.IMREAD_UNCHANGED
    shrink = next((factor for flag, factor in _REDUCED.items() if flags & flag and not whole), 1)
    jpeg = header.format == "JPEG"
    pixels, alpha = _decoded(stored, shrink if jpeg else 1, bool(flags & cv2.IMREAD_ANYDEPTH))
    if whole or (flags & _ANYTHING == _ANYTHING and _anything_is_unchanged()):
        pixels = pixels[..., ::-1]
        pixels = pixels if alpha is None else np.dstack([as_rgb(pixels), alpha])
    else:
        pixels = _converted(stored, pixels if alpha is None else as_rgb(pixels), flags)

    spare = shrink - 1 if jpeg else 0  # libjpeg rounds up, and OpenCV down.
    height, width = (max((side + spare) // shrink, 1) for side in (header.height, header.width))
    if pixels.shape[:2] != (height, width):
        pixels = cv2.resize(pixels, (width, height), interpolation=cv2.INTER_LINEAR_EXACT)
        pixels = pixels.reshape(height, width, -1)
    if header.orientation != 1 and _rotates(stored, flags):
        pixels = color.upright(pixels, header.orientation)
    return np.ascontiguousarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def _rotates(stored: Stored, flags: int) -> bool:
    """The TIFF decoder does whatever the flags say. IMREAD_UNCHANGED has every bit set."""
    kind = stored.header.format
    if kind in ("TIFF", "AVIF") or flags & cv2.IMREAD_IGNORE_ORIENTATION:
        return kind == "TIFF"
    return kind != "WEBP" or _rotates_webp(bool(_PREFIXED_EXIF.search(stored.data)))


@cache
def _rotates_webp(prefixed: bool) -> bool:
    """Older versions read no EXIF in a WebP, and newer ones none that has a JPEG's prefix."""
    from PIL import Image

    exif, file = Image.Exif(), io.BytesIO()
    exif[ifd.ORIENTATION] = 6
    Image.new("RGB", (2, 1)).save(file, "WEBP", exif=b"Exif\0\0" * prefixed + exif.tobytes())
    probe = cv2.imdecode(np.frombuffer(file.getvalue(), np.uint8), cv2.IMREAD_COLOR)
    return probe is None or len(probe) == 2


@cache
def _anything_is_unchanged() -> bool:
    """Whether these three flags together keep the file's channels, as in newer versions."""
    gray = cv2.imdecode(np.frombuffer(b"P5 1 1 255 \0", np.uint8), _ANYTHING)
    return gray is not None and gray.ndim == 2


def _decoded(stored: Stored, shrink: int, deep: bool) -> tuple[Array, Array | None]:
    """Grey or RGB at the levels that OpenCV's decoder gives, and the alpha that it keeps."""
    header = stored.header
    kind = header.format
    if kind == "TIFF":
        return _tiff(stored, deep)
    if kind == "GIF":
        return stored.on_background()
    binary_pnm = kind == "PNM" and header.depth > 1 and "text" not in header.traits
    if binary_pnm or (kind in ("JPEG2000", "AVIF") and deep and header.depth > 8):
        return stored.levels()
    pixels, alpha = stored.colors(shrink)
    if kind == "BMP" and header.palette is not None and not np.ptp(header.palette, axis=1).any():
        return pixels[..., :1], None
    return pixels, alpha if header.alpha or pixels.shape[2] == 3 else None


def _tiff(stored: Stored, deep: bool) -> tuple[Array, Array | None]:
    """Deep samples are copied. Eight bits come from libtiff's RGBA, which is premultiplied."""
    header = stored.header
    if header.color not in ("gray", "rgb") or header.depth < 8:
        pixels = high_bytes(stored.colors()[0])
        return pixels, np.full_like(pixels[..., :1], 255) if header.color == "cmyk" else None
    pixels, alpha = stored.levels()
    alpha = alpha if header.color == "rgb" else None
    if header.kind != "u" or header.depth > 16:
        return pixels, alpha
    bands = pixels if alpha is None else np.dstack([pixels, alpha])
    bands = bands << (8 * bands.itemsize - header.depth)
    if header.depth == 8 or not deep or header.samples == 2:
        if header.color == "gray":
            bands = high_bytes(bands)
            return 255 - bands if "inverted" in header.traits else bands, None
        if header.depth > 8:
            bands = depth.rescale(bands, 65535, np.dtype(np.uint8))
        extra = ifd.read_tags(stored.data, {_EXTRA_SAMPLES}).get(_EXTRA_SAMPLES, ())
        if alpha is not None and extra[:1] == (_STRAIGHT_ALPHA,):
            bands[..., :3] = (bands[..., :3].astype(np.uint16) * bands[..., 3:] + 127) // 255
    return (bands, None) if alpha is None else (bands[..., :3], bands[..., 3:])


def _converted(stored: Stored, pixels: Array, flags: int) -> Array:
    if flags & _COLOR_RGB:
        pixels = as_rgb(pixels)
    elif flags & cv2.IMREAD_COLOR or (flags & cv2.IMREAD_ANYCOLOR and pixels.shape[2] > 1):
        pixels = as_rgb(pixels)[..., ::-1]
    else:
        pixels = stored.gray(pixels, 0.299)
    if flags & cv2.IMREAD_ANYDEPTH:
        return pixels
    if pixels.dtype not in (np.uint8, np.uint16):
        raise stored.beyond(f"{pixels.dtype} samples and no IMREAD_ANYDEPTH")
    return high_bytes(pixels)


_reader = partial(Reader, "cv2.imread", form=ARRAY)
PATCHES = (
    Patch("cv2:imread", _reader("filename", _imread, call=_call_imread), find_aliases=True),
    Patch("cv2:imdecode", _reader("buf", _imdecode, call=_call_imdecode), find_aliases=True),
    Patch("numpy:fromfile", fromfile),
)
