"""simplejpeg: libjpeg-turbo with its warnings as errors, so a sound file is decoded only once."""

import re

import simplejpeg

from robustload._images.formats import jpeg
from robustload._images.types import Array, Damaged, Header

_SPACES = {"gray": "GRAY", "rgb": "RGB", "cmyk": "CMYK"}
_WARNING = re.compile("Corrupt JPEG data|Premature end|Inconsistent progression")
"""What libjpeg can say of a tidy file's scans and still go on."""
_HOLE = re.compile(rb"[^\0]\0{512,}+[^\0\xff]")


def decode_jpeg(data: bytes, header: Header, shrink: int, partial: bool) -> Array:
    space = _SPACES[header.color]
    height, width = -(-header.height // shrink), -(-header.width // shrink)

    def run(stream: bytes, strict: bool = False) -> Array:
        pixels: Array = simplejpeg.decode_jpeg(
            stream, space, min_height=height, min_width=width, strict=strict
        )
        return pixels

    scans = "scans" in header.traits
    if not scans:  # libjpeg does not notice that a file ends between two scans
        try:
            return jpeg.inks(run(data, strict=True), header)
        except ValueError:
            pass
    if "arithmetic" in header.traits and not partial:  # nor that such a scan stops early
        jpeg.decode(data, header, False, run)
    body = jpeg.tidy(data, header, partial)
    try:
        return jpeg.inks(run(body + jpeg.END, strict=True), header)
    except ValueError as error:
        warning = str(error)
        # Unless strict, an error that follows a warning passes for one, with no pixel written.
        if scans and not _WARNING.match(warning):
            raise
    pixels = jpeg.decode(data, header, partial, run)
    # Bytes left over are harmless padding, unless a blank stretch made the decoder finish early.
    lost = _HOLE.search(body) if "extraneous" in warning else _WARNING.match(warning)
    if lost and not partial:
        if shrink > 1:  # a cut in the finest detail shows only at full size
            return decode_jpeg(data, header, 1, False)
        raise Damaged(f"damaged: its pixel data is corrupt or truncated ({warning})")
    return jpeg.inks(pixels, header)
