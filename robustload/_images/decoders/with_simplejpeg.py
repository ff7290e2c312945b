"""simplejpeg: libjpeg-turbo with its warnings as errors, so a sound file is decoded only once."""

import re

import simplejpeg

from robustload._images.formats import jpeg
from robustload._images.types import Array, Damaged, Header

_SPACES = {"gray": "GRAY", "rgb": "RGB", "cmyk": "CMYK"}
_LOST_PIXELS = re.compile("premature end|instead of RST|bad (Huffman|arithmetic) code", re.I)
_HOLE = re.compile(rb"[^\0]\0{512,}+[^\0\xff]")


def decode_jpeg(data: bytes, header: Header, shrink: int, partial: bool) -> Array:
    space = _SPACES[header.color]
    height, width = -(-header.height // shrink), -(-header.width // shrink)

    def run(stream: bytes, strict: bool = False) -> Array:
        pixels: Array = simplejpeg.decode_jpeg(
            stream, space, min_height=height, min_width=width, strict=strict
        )
        return pixels

    if partial:
        return jpeg.inks(jpeg.decode(data, header, partial, run), header)
    try:
        # libjpeg does not notice that a file ends between two scans.
        whole = jpeg.tidy(data, header, False) + jpeg.END if "scans" in header.traits else data
        return jpeg.inks(run(whole, strict=True), header)
    except ValueError:
        pass
    body = jpeg.tidy(data, header, False)
    try:
        return jpeg.inks(run(body + jpeg.END, strict=True), header)
    except ValueError as error:
        warning = str(error)
    pixels = jpeg.decode(data, header, False, run)
    # Bytes left over are harmless padding, unless a blank stretch made the decoder finish early.
    if _LOST_PIXELS.search(warning) or ("extraneous" in warning and _HOLE.search(body)):
        raise Damaged(f"damaged: its pixel data is corrupt or truncated ({warning})")
    return jpeg.inks(pixels, header)
