"""Answer Pillow's decoding from the cache.

Pillow opens the file and reads its header as ever, and `load` runs as ever, apart from the decoder.
So the image is Pillow's own, with its class, palette, metadata and `draft`.
"""

import io
import os
import sys
import threading
import zipfile
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import PIL
from PIL import Image, ImageFile

from robustload._cache import deferred, forms, in_use
from robustload._cache.deferred import Deferred
from robustload._cache.files import LARGEST_FILE, Content, MemoryFile, Stamp, stamp_of
from robustload._readers.adapters.pillow import tolerated
from robustload._readers.read import path_of

if TYPE_CHECKING:
    from robustload._cache.reads import CachedReads

_DECODERS = {
    ("PIL.JpegImagePlugin", "jpeg"),
    ("PIL.MpoImagePlugin", "jpeg"),
    ("PIL.PngImagePlugin", "zip"),
    ("PIL.TiffImagePlugin", "libtiff"),
    ("PIL.Jpeg2KImagePlugin", "jpeg2k"),
}
"""By the image class's module. Raw formats have no decoding to save."""
_DEFERRED = ("PIL.JpegImagePlugin", "PIL.PngImagePlugin")
_REREADABLE = (io.BufferedReader, io.BytesIO, io.FileIO, zipfile.ZipExtFile)
_PNG_END = b"IEND\xaeB`\x82"
_ORIENTATION = 274
_DONE = "robustload"
_LIBRARIES = ("libjpeg_turbo", "jpeglib", "zlib", "zlib_ng", "libtiff", "jp2klib")
_VERSIONS = tuple(f"{name}_version" for name in _LIBRARIES)
_deferring = threading.local()
"""Its `image` is the id of one whose caller has no use for what `load` returns."""


class _Done:
    """A decoder for an image whose pixels are in place already."""

    pulls_fd = True

    def __init__(self, *arguments: object) -> None:
        pass

    setimage = setfd = cleanup = __init__

    def decode(self, data: bytes) -> tuple[int, int]:
        return -1, 0


def load(reads: "CachedReads", original: Callable[..., Any], image: Any) -> Any:
    """In place of `original(image)`, which is Pillow's `load`."""
    core = None if reads.decoding or not _can_be_kept(image) else _core_of(reads, original, image)
    if core is None:
        return tolerated.load(original, image)
    if type(core) is not Deferred:
        return _finish_with(core, image, original) if image.tile else Image.Image.load(image)
    if image.tile:
        _finish_with(Image.new(image.mode, (0, 0)).im, image, original)
    image.im = core
    return None


def _core_of(reads: "CachedReads", original: Callable[..., Any], image: Any) -> Any:
    """The image's pixels, or `None` if its file is of no use to the cache. A miss loads it."""

    def decode() -> Any:
        tolerated.load(original, image)
        return image.im

    form = forms.PIXELS
    if getattr(_deferring, "image", 0) == id(image):
        state = image._mode, image._size, image.tile[:], image.decoderconfig
        form = form._replace(again=partial(_decode_again, original, type(image), state))
    if type(raw := _raw(image.fp)) is io.FileIO and not isinstance(raw.name, int):
        path, stamp = os.fsdecode(raw.name), stamp_of(raw.fileno())
        read = partial(_content_of, image)
        return stamp and reads.from_stamp(path, stamp, read, _request(image), form, decode)
    content = _content_of(image, path_of(image), None)
    return content and reads.from_bytes(content, _request(image), form, decode)


def _decode_again(load_it: Callable[[Any], Any], kind: Any, state: Any, data: bytes) -> Any:
    image = kind(io.BytesIO(data))
    image._mode, image._size, image.tile, image.decoderconfig = state
    load_it(image)
    return image.im


def load_deferred(image: Any) -> None:
    """Load a plain JPEG or PNG file so that it holds a `Deferred`. Leave any other image alone."""
    if not (deferred.is_on and type(image).__module__ in _DEFERRED and image._im is None):
        return
    if image.mode not in deferred.MODES or getattr(image, "is_animated", False) or not image.tile:
        return
    _deferring.image = id(image)
    try:
        image.load()
    finally:
        _deferring.image = 0
    if type(core := vars(image)["_im"]) is not Deferred:
        image.im = Deferred(core.mode, core.size, lambda: core)


def convert(function: Callable[..., Any], image: Any, mode: Any) -> Any:
    """Pillow's `convert`. From RGB or grey to the same, or to RGB, it shares the pixels."""
    if deferred.is_on and mode in ("RGB", image.mode):
        load_deferred(image)
        pixels = image._im
        shares = type(pixels) is Deferred and (pixels.mode, pixels.size) == (image.mode, image.size)
        if shares and "transparency" not in image.info:
            return image._new(pixels.converted(mode))
    return function(image, mode)


def _raw(file: Any) -> Any:
    """A subclass or a wrapper may give other bytes than the file beneath it has."""
    return file.raw if type(file) is io.BufferedReader else file


def _request(image: Any) -> bytes:
    codec, extents, offset, options = image.tile[0]
    if codec == "jpeg2k":
        options = options[:3]  # then comes a descriptor
    truncated = "reported" if ImageFile.LOAD_TRUNCATED_IMAGES else False
    how = image.mode, image.size, codec, extents, offset, options, image.decoderconfig, truncated
    return _versions() + repr((how, image.info.get("interlace"))).encode()


def _can_be_kept(image: Any) -> bool:
    if len(image.tile) != 1 or image._im is not None:
        return False
    if (type(image).__module__, image.tile[0][0]) not in _DECODERS:
        return False
    if image.format == "TIFF":  # Pillow turns it upright as it loads it.
        return not image.is_animated and image.getexif().get(_ORIENTATION, 1) == 1
    return image.format != "PNG" or image.png.im_n_frames is None


def _content_of(image: Any, path: str | None, stamp: Stamp | None) -> Content | None:
    """The bytes behind an image that is not loaded. `stamp` is of its open file, if any."""
    file = image.fp
    if type(raw := _raw(file)) is MemoryFile and raw.content is not None:
        data = raw.content.data
    elif isinstance(file, _REREADABLE) and (stamp or type(raw) is not io.FileIO):
        position = file.tell()
        if stamp:  # this empties the buffer, which may be older than the stamp
            file.seek(0, os.SEEK_END)
        file.seek(0)
        data = file.read(stamp.size + 1) if stamp else file.read()
        file.seek(position)
    else:
        return None
    if len(data) != (stamp.size if stamp else min(len(data), LARGEST_FILE)):
        return None
    # After the pixels, Pillow goes through the chunks that it has not read, and needs them whole.
    whole = image.format != "PNG" or _PNG_END in data[-4096:]
    return Content(data, path, stamp) if whole else None


def _finish_with(pixels: Any, image: Any, load_it: Callable[[Any], Any]) -> Any:
    """Have Pillow do the rest of a load: the palette, a PNG's late text, the file's closing."""
    Image.DECODERS[_DONE] = _Done  # type: ignore[assignment]
    tile = image.tile[0]
    image.im, image.tile = pixels, [type(tile)(_DONE, tile.extents, tile.offset)]
    if image.format != "TIFF":
        return load_it(image)
    file, image.use_load_libtiff = image.fp, False
    try:
        return load_it(image)
    finally:
        image.use_load_libtiff = True
        if not image._exclusive_fp:  # as libtiff's way of loading leaves it
            image.fp = file


def _versions() -> bytes:
    core = vars(Image.core)  # type: ignore[attr-defined]
    return repr((PIL.__version__, *map(core.get, _VERSIONS))).encode()


class _StillDecoder:
    """Stands for the decoder of a WebP or an AVIF with one frame, which that decoder gives as a
    tuple of bytes and numbers."""

    def __init__(self, decoder: Any, data: bytes, request: object) -> None:
        self._decoder, self._content, self._request = decoder, Content(data), request

    def __getattr__(self, name: str) -> Any:
        method = getattr(self._decoder, name)
        return partial(self._frame, method) if name in ("get_next", "get_frame") else method

    def _frame(self, method: Callable[..., Any], *args: Any) -> Any:
        if (reads := in_use()) is None:
            return method(*args)
        request = repr((self._request, args)).encode()
        return reads.from_bytes(self._content, request, forms.RECORD, partial(method, *args))


def _new_decoder(
    module: str, version: str, frames_at: int, make: Callable[..., Any], data: Any, /, *args: Any
) -> Any:
    """`module` has the library's version under the name `version`, and the decoder's `get_info`
    has the number of frames at `frames_at`."""
    decoder, reads = make(data, *args), in_use()
    if reads is None or reads.decoding or decoder.get_info()[frames_at] != 1:
        return decoder
    library = getattr(sys.modules[module], version, None)
    request = _versions(), version, library() if callable(library) else library, args[:1]
    return _StillDecoder(decoder, data, request)


webp = partial(_new_decoder, "PIL._webp", "webpdecoder_version", 3)
avif = partial(_new_decoder, "PIL._avif", "codec_versions", 1)
