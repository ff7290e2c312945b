"""A rescued image for Pillow: loaded, and with the mode, palette, transparency and metadata that
Pillow would have given it."""

import io
import re
import zlib
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import PIL
from PIL import Image

from robustload._images import color
from robustload._images.formats import ifd, png
from robustload._images.source import refusal
from robustload._images.types import Array
from robustload._readers.stored import Stored, as_rgb, high_bytes

_FORMATS = {"PNM": "PPM", "HEIC": "HEIF"}
_GRAY_AVIF = tuple(map(int, PIL.__version__.split(".")[:2])) >= (12, 3)
_PILLOWS_OWN_LIMIT = 2**30 // 4 // 3
_PNG_METADATA = (b"tEXt", b"zTXt", b"iTXt", b"eXIf", b"pHYs", b"iCCP", b"gAMA", b"sRGB", b"cHRM")
_WEBP_EXIF = re.compile(rb"EXIF(....)(?=Exif\0\0|II\*\0|MM\0\*)", re.DOTALL)


class Rescued(Image.Image):
    """A loaded image with the attributes of one that came from a file."""

    filename = ""
    is_animated = False

    @property
    def n_frames(self) -> int:
        self._require_still()
        return 1

    def seek(self, frame: int) -> None:
        if frame:
            self._require_still()
        super().seek(frame)

    def _require_still(self) -> None:
        if self.is_animated:
            raise refusal(self.filename or None, "only its first frame could be rescued")

    def _getexif(self) -> dict[int, Any] | None:
        return dict(self.getexif()) or None


def shaped(stored: Stored, formats: Sequence[str] | None = None) -> Image.Image:
    """What `Image.open` gives for a stored image, once that is loaded."""
    header = stored.header
    format = _FORMATS.get(header.format, header.format)
    if formats is not None and format not in map(str.upper, formats):
        raise stored.beyond(f"formats={formats!r}")
    if Image.MAX_IMAGE_PIXELS != _PILLOWS_OWN_LIMIT:  # The program has set a limit of its own.
        Image._decompression_bomb_check((header.width, header.height))
    mode, pixels = _samples(stored)
    orientation = _orientation(stored)
    # Pillow turns these upright as it loads them, and leaves the rest to `exif_transpose`.
    turned = header.format == "TIFF"
    if turned:
        pixels = color.upright(pixels, orientation)
    layout = "1;8" if mode == "1" else mode
    size = pixels.shape[1], pixels.shape[0]
    image = Image.frombytes(mode, size, np.ascontiguousarray(pixels).data, "raw", layout)
    if getattr(stored.in_pillow, "mode", None) == "YCbCr":
        image = image.convert("YCbCr")
    if header.palette is not None and mode != "L":
        image.putpalette(header.palette[:, :3].tobytes())
    image.__class__ = Rescued
    _add_metadata(image, stored)
    image.info.pop("transparency", None)
    if (transparency := _transparency(stored)) is not None:
        image.info["transparency"] = transparency
    _set_orientation(image, 1 if turned else orientation)
    image.format = format
    vars(image).update(filename=stored.path or "", is_animated=stored.has_more_frames())
    return image


def _add_metadata(image: Image.Image, stored: Stored) -> None:
    """Whatever of it is sound."""
    data = stored.data
    if stored.header.format == "PNG":
        from PIL.PngImagePlugin import PngStream

        stream = PngStream(file := io.BytesIO(data))
        for name, start, end in png.chunks(data):
            sound = data[end : end + 4] == zlib.crc32(data[start - 4 : end]).to_bytes(4)
            if name in _PNG_METADATA and sound:
                file.seek(start)
                with suppress(Exception):
                    stream.call(name, start, end - start)
        image.info.update(stream.im_info)
        vars(image)["text"] = stream.im_text
    elif stored.in_pillow is not None:
        image.info.update(stored.in_pillow.info)
        if stored.header.format == "TIFF":
            with suppress(Exception):
                image.getexif().update(stored.in_pillow.getexif())
            vars(image)["tag_v2"] = stored.in_pillow.tag_v2  # `getexif` would look for a file
    elif stored.header.format == "WEBP" and (found := _WEBP_EXIF.search(data)):
        image.info["exif"] = data[found.end() : found.end() + int.from_bytes(found[1], "little")]


def _set_orientation(image: Image.Image, orientation: int) -> None:
    try:
        exif = image.getexif()
    except Exception:  # The EXIF may be what is damaged.
        image.info.pop("exif", None)
        exif = image._exif = Image.Exif()
    if exif.get(ifd.ORIENTATION, 1) == orientation:
        return
    if orientation == 1:
        del exif[ifd.ORIENTATION]
    else:
        exif[ifd.ORIENTATION] = orientation
        image.info["exif"] = exif.tobytes()  # A copy of the image has only its `info`.


def _orientation(stored: Stored) -> int:
    """Pillow also finds it in XMP, and in the text chunk that ImageMagick writes."""
    if stored.header.orientation == 1 and stored.in_pillow is not None:
        with suppress(Exception):  # A PNG's own `getexif` would decode the pixels.
            exif = Image.Image.getexif(stored.in_pillow)
            return ifd.orientation({ifd.ORIENTATION: (int(exif[ifd.ORIENTATION]),)})
    return stored.header.orientation


def _colors(stored: Stored) -> tuple[Array, Array | None]:
    header = stored.header
    if header.format == "JPEG2000" and header.depth <= 16 and header.samples <= 4:
        # Signed levels are raised to start at 0, and all are shifted to the top of their type.
        dtype = np.dtype(np.uint8 if header.depth <= 8 else np.uint16)
        levels = stored.samples().astype(int) + (
            2 ** (header.depth - 1) if header.kind == "i" else 0
        )
        pixels = (levels << (8 * dtype.itemsize - header.depth)).astype(dtype)
        return (pixels[..., :-1], pixels[..., -1:]) if header.alpha else (pixels, None)
    if header.format == "TIFF" and header.color in ("gray", "rgb") and not header.alpha:
        # Pillow drops the bands after RGB, and inverts only grey of up to 8 bits.
        padded = header.color == "rgb" and header.samples > 3 and header.depth >= 8
        if padded or (header.samples == 1 and header.depth > 8):
            return stored.levels()[0], None
    return stored.colors()


def _samples(stored: Stored) -> tuple[str, Array]:
    header = stored.header
    if header.format == "GIF" and getattr(stored.in_pillow, "mode", None) == "L":
        return "L", stored.samples()  # Its palette maps each index to that level of grey.
    if header.palette is not None and header.depth <= 8:
        return "PA" if header.alpha else "P", stored.samples()
    if header.color == "cmyk" and header.samples == 4 and header.kind == "u":
        return "CMYK", high_bytes(stored.samples())
    pixels, alpha = _colors(stored)
    if header.format == "PNM" and header.peak > 255:
        pixels = color.cast(pixels / header.peak * 65535, pixels.dtype)
    if pixels.shape[2] == 1 and not header.alpha:
        return _gray(stored, pixels)
    if header.format == "PNG" and header.depth == 16:
        pixels = np.broadcast_to(pixels, (*pixels.shape[:2], 3))
    mode = "L" if pixels.shape[2] == 1 else "RGB"
    if header.alpha and alpha is not None:
        mode, pixels = f"{mode}A", np.dstack([pixels, alpha])
    if pixels.dtype not in (np.uint8, np.uint16):
        raise stored.beyond(f"colours of {pixels.dtype}")
    return mode, high_bytes(pixels)


def _gray(stored: Stored, pixels: Array) -> tuple[str, Array]:
    header = stored.header
    if header.kind == "f":
        return "F", pixels.astype(np.float32)
    if header.format == "AVIF":
        return ("L", high_bytes(pixels)) if _GRAY_AVIF else ("RGB", as_rgb(high_bytes(pixels)))
    if pixels.itemsize == 1:
        return "1" if header.depth == 1 and header.format != "JPEG2000" else "L", pixels
    if pixels.dtype != np.uint16 or header.format == "PNM":
        return "I", pixels.astype(np.int32)
    if stored.data.startswith(b"MM"):
        return "I;16B", pixels.astype(">u2")
    return "I;16", pixels.astype("<u2")


def _transparency(stored: Stored) -> object:
    header = stored.header
    if header.key is not None:
        if header.depth == 1:
            return 255 * header.key[0]
        return header.key[0] if header.color == "gray" else header.key
    if header.palette is None or header.palette.shape[1] == 3:
        return None
    opacity = header.palette[:, 3].tobytes().rstrip(b"\xff")
    return len(opacity) - 1 if opacity.lstrip(b"\xff") == b"\0" else opacity
