"""imageio's `imread`, v2 and v3, which gives tifffile's array, or else Pillow's."""

import copy
import io
import math
import os
from functools import partial
from typing import Any

import imageio
import numpy as np
from imageio.config import known_extensions
from PIL import ExifTags, Image, ImageFile

from robustload._cache.forms import ARRAY
from robustload._faults import trace
from robustload._images import chain, color, sniff
from robustload._images.formats import ifd
from robustload._images.types import Array
from robustload._readers.adapters.pillow import shaping
from robustload._readers.patching import Patch
from robustload._readers.read import Reader, Request, is_binary_file, is_path
from robustload._readers.stored import Stored

_COMPRESSION, _PLANAR, _SUBSAMPLING = 259, 284, 530
_OLD_JPEG = 6
_IMITATED = frozenset({"index", "plugin", "extension", "mode", "pilmode", "rotate", "exifrotate"})
_NOT_CACHED = (".gif", ".ome.tif", ".ome.tiff")
"""Reading the first changes a setting of Pillow's. The others may take in further files."""
_PLAIN = (type(None), bool, int, str, type(...))


def _v2(uri: Any, format: Any = None, **options: Any) -> Request:
    if not options.keys().isdisjoint({"index", "plugin", "extension"}):
        return Request()
    try:
        chosen = imageio.v2.decypher_format_arg(format)
    except IndexError:
        return Request()
    if chosen["plugin"] == "TIFF":
        chosen["plugin"] = "tifffile"
    return _request("v2", uri, {**options, **chosen, "index": 0})


def _v3(uri: Any, **options: Any) -> Request:
    return _request("v3", uri, options)


def _request(api: str, uri: Any, options: dict[str, Any]) -> Request:
    if not (is_path(uri) or isinstance(uri, bytes) or (is_binary_file(uri) and uri.tell() == 0)):
        return Request()
    name = os.fsdecode(uri).lower() if is_path(uri) else ""
    get, suffix = options.get, os.path.splitext(name)[1]
    mode, rotate = get("pilmode") or get("mode"), get("exifrotate")
    rotate = get("rotate", False) if rotate is None else rotate
    plugin, extension, answer = get("plugin"), get("extension") or suffix, None
    known = options.keys() <= _IMITATED and plugin in (None, "pillow", "tifffile")
    usual = get("index") in (None, 0) and mode in (None, *Image.MODES) and extension[:1] in "."
    if known and usual:
        plugin = plugin or _plugin_for(extension)
        answer = partial(_shaped, mode=mode, rotate=rotate, index=get("index"), plugin=plugin)
    return Request(uri, answer, _key(api, uri, name, options))


def _key(api: str, uri: Any, name: str, options: dict[str, Any]) -> bytes | None:
    context = trace.current.context
    one_file = name.endswith(sniff.EXTENSIONS) and not name.endswith(_NOT_CACHED)
    plain = all(type(option) in _PLAIN for option in options.values())
    if context is None or context.cache is None or not (plain and (one_file or type(uri) is bytes)):
        return None
    versions = context.cache.versions, imageio.__version__, api
    settings = Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES
    return repr((versions, settings, options, os.path.splitext(name)[1])).encode()


def _plugin_for(extension: str) -> str | None:
    """imageio goes by the name, not the content: bytes and open files meet Pillow first."""
    formats = known_extensions.get(extension)
    return "tifffile" if formats and formats[0].priority[:1] == ["tifffile"] else None


def _shaped(
    stored: Stored, mode: str | None, rotate: bool, index: int | None, plugin: str | None
) -> Array:
    """`index` is 0 or, for every frame that the file has, `None`."""
    header = stored.header
    tifffile = plugin == "tifffile" or (plugin is None and stored.in_pillow is None)
    if header.format == "TIFF" and tifffile and mode is None and not rotate:
        return _series(stored)

    stacked = index is None and (header.format == "GIF" or stored.is_apng())
    if stacked and stored.has_more_frames():
        raise stored.beyond("several frames")
    image = shaping.shaped(stored)
    if mode is None and image.mode == "P":
        mode = "RGB"
    pixels = np.array(image if mode is None else image.convert(mode))
    if rotate:
        pixels = color.upright(pixels, image.getexif().get(ExifTags.Base.Orientation, 1))
    return pixels[None] if stacked else pixels


def _series(stored: Stored) -> Array:
    header = stored.header
    pixels = _luma_and_chroma(stored) if "ycbcr" in header.traits else stored.samples()
    pixels = pixels.astype(bool) if header.depth == 1 else pixels
    if header.samples == 1:
        pixels = pixels[..., 0]
    elif ifd.read_tags(stored.data, {_PLANAR}).get(_PLANAR) == (2,):
        pixels = np.ascontiguousarray(pixels.transpose(2, 0, 1))
    try:
        from tifffile import TiffFile

        shape = TiffFile(io.BytesIO(stored.data)).series[0].shape  # A description can add axes.
    except Exception:  # What cannot be found cannot be read either.
        return pixels
    if math.prod(shape) != pixels.size:
        raise stored.beyond("several frames")
    return pixels.reshape(shape)


def _luma_and_chroma(stored: Stored) -> Array:
    """tifffile leaves them as stored. A file that it cannot read at all gives RGB."""
    tags = ifd.read_tags(stored.data, {_COMPRESSION, _SUBSAMPLING})
    if tags.get(_COMPRESSION) == (_OLD_JPEG,) or tags.get(_SUBSAMPLING, (1, 1)) != (1, 1):
        return stored.samples()
    if "tifffile" in trace.banned(stored.path):
        raise stored.beyond("YCbCr samples")
    header = copy.copy(stored.header)
    header.traits = tuple(trait for trait in header.traits if trait != "ycbcr")
    return chain.run(header, stored.data, stored.path, only="tifffile").pixels


PATCHES = (
    Patch("imageio.v2:imread", Reader("imageio.imread", "uri", _v2, ARRAY)),
    Patch("imageio.v3:imread", Reader("imageio.imread", "uri", _v3, ARRAY)),
)
