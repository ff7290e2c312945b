"""What `PIL.Image.open` gives for a stored image: the same mode, palette and transparency."""

from contextlib import suppress
from typing import Any

import numpy as np
import PIL
from PIL import ExifTags, Image

from robustload._images import color
from robustload._images.formats import ifd
from robustload._images.source import refusal
from robustload._images.types import Array
from robustload._rescue.stored import Stored, as_rgb, high_bytes

_FORMATS = {"PNM": "PPM", "HEIC": "HEIF"}
_GRAY_AVIF = tuple(map(int, PIL.__version__.split(".")[:2])) >= (12, 3)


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


def pillow_format(stored: Stored) -> str:
    return _FORMATS.get(stored.header.format, stored.header.format)


def opened(stored: Stored) -> Image.Image:
    header = stored.header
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
    if (transparency := _transparency(stored)) is not None:
        image.info["transparency"] = transparency
    if orientation != 1 and not turned:
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        image.info["exif"] = exif.tobytes()
    image.__class__ = Rescued
    image.format = pillow_format(stored)
    vars(image).update(filename=stored.path or "", is_animated=stored.has_more_frames())
    return image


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
