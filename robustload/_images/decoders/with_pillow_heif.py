"""pillow-heif's libheif, without registering it as a Pillow plugin."""

import io

import numpy as np
import pillow_heif

from robustload._images.types import Array, Header


def decode_heic(data: bytes, header: Header, shrink: int, partial: bool) -> Array:
    file = pillow_heif.open_heif(io.BytesIO(data), convert_hdr_to_8bit=False, hdr_to_16bit=False)
    pixels = np.array(file).reshape(header.height, header.width, -1)
    # Grey with alpha comes out as RGBA.
    return pixels[..., [0, 3]] if (header.samples, pixels.shape[2]) == (2, 4) else pixels
