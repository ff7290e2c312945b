"""Answer Pillow's decoding from the cache.

Pillow opens the file and reads its header as ever, and `load` runs as ever, apart from the decoder.
So the image is Pillow's own, with its class, palette, metadata and `draft`.
"""

import io
import os
import sys
import zipfile
from collections.abc import Callable
from functools import partial
from typing import Any

from robustload._cache import current, forms
from robustload._cache.files import LARGEST_FILE, Content, MemoryFile, stamp_of

_DECODERS = {
    ("PIL.JpegImagePlugin", "jpeg"),
    ("PIL.MpoImagePlugin", "jpeg"),
    ("PIL.PngImagePlugin", "zip"),
    ("PIL.TiffImagePlugin", "libtiff"),
    ("PIL.Jpeg2KImagePlugin", "jpeg2k"),
}
"""By the image class's module. Raw formats have no decoding to save."""
_REREADABLE = (io.BufferedReader, io.BytesIO, io.FileIO, zipfile.ZipExtFile)
_PNG_END = b"IEND\xaeB`\x82"
_ORIENTATION = 274
_DONE = "robustload"
_LIBRARIES = ("libjpeg_turbo", "jpeglib", "zlib", "zlib_ng", "libtiff", "jp2klib")
_VERSIONS = tuple(f"{name}_version" for name in _LIBRARIES)


class _Done:
    """A decoder for an image whose pixels are in place already."""

    pulls_fd = True

    def __init__(self, *arguments: object) -> None:
        pass

    setimage = setfd = cleanup = __init__

    def decode(self, data: bytes) -> tuple[int, int]:
        return -1, 0


def load(original: Callable[..., Any], image: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Handles the `load` of an image file."""
    reads, load_it = current.reads, partial(original, image, *args, **kwargs)
    if reads is None or reads.decoding or not _can_be_kept(image):
        return load_it()
    if (content := _content_of(image.fp)) is None:
        return load_it()
    codec, extents, offset, options = image.tile[0]
    # After the pixels, Pillow goes through the chunks that it has not read, and needs them whole.
    if codec == "zip" and _PNG_END not in content.data[-4096:]:
        return load_it()
    if codec == "jpeg2k":
        options = options[:3]  # then comes a descriptor
    truncated = bool(sys.modules["PIL.ImageFile"].LOAD_TRUNCATED_IMAGES)
    how = image.mode, image.size, codec, extents, offset, options, image.decoderconfig, truncated

    def decode() -> Any:
        load_it()
        return image.im

    pixels = reads.from_bytes(content, (_versions(), how), forms.PIXELS, decode)
    if image.tile:
        _finish_with(pixels, image, load_it)
    return sys.modules["PIL.Image"].Image.load(image)


def _can_be_kept(image: Any) -> bool:
    if len(image.tile) != 1 or image._im is not None:
        return False
    if (type(image).__module__, image.tile[0][0]) not in _DECODERS:
        return False
    if image.format == "TIFF":  # Pillow turns it upright as it loads it.
        return not image.is_animated and image.getexif().get(_ORIENTATION, 1) == 1
    return image.format != "PNG" or image.png.im_n_frames is None


def _content_of(file: Any) -> Content | None:
    raw = getattr(file, "raw", file)
    if type(raw) is MemoryFile and raw.content is not None:
        in_memory = Content(raw.content.data, raw.name)
        in_memory.digest = raw.content.digest
        return in_memory
    if not isinstance(file, _REREADABLE):
        return None
    path = stamp = None
    if type(raw) is io.FileIO:
        if isinstance(raw.name, int) or (stamp := stamp_of(raw.fileno())) is None:
            return None
        path = os.fsdecode(raw.name)
    position = file.tell()
    file.seek(0)
    data = file.read(stamp.size + 1) if stamp else file.read()
    file.seek(position)
    if len(data) != (stamp.size if stamp else min(len(data), LARGEST_FILE)):
        return None
    return Content(data, path, stamp)


def _finish_with(pixels: Any, image: Any, load_it: Callable[[], Any]) -> None:
    """Have Pillow do the rest of a load: the palette, a PNG's late text, the file's closing."""
    sys.modules["PIL.Image"].DECODERS[_DONE] = _Done
    image.im, image.tile = pixels, [image.tile[0]._replace(codec_name=_DONE, args=None)]
    if image.format != "TIFF":
        load_it()
        return
    file, image.use_load_libtiff = image.fp, False
    try:
        load_it()
    finally:
        image.use_load_libtiff = True
    if not image._exclusive_fp:  # as libtiff's way of loading leaves it
        image.fp = file


def _versions() -> list[Any]:
    core = vars(sys.modules["PIL.Image"].core)
    return [sys.modules["PIL"].__version__, *map(core.get, _VERSIONS)]


class _StillDecoder:
    """Stands for the decoder of a WebP or an AVIF with one frame, which that decoder gives as a
    tuple of bytes and numbers."""

    def __init__(self, decoder: Any, data: bytes, request: object) -> None:
        self._decoder, self._content, self._request = decoder, Content(data), request

    def __getattr__(self, name: str) -> Any:
        method = getattr(self._decoder, name)
        return partial(self._frame, method) if name in ("get_next", "get_frame") else method

    def _frame(self, method: Callable[..., Any], *args: Any) -> Any:
        if (reads := current.reads) is None:
            return method(*args)
        request = self._request, args
        return reads.from_bytes(self._content, request, forms.RECORD, partial(method, *args))


def _new_decoder(
    module: str, version: str, frames_at: int, make: Callable[..., Any], data: Any, /, *args: Any
) -> Any:
    """`module` has the library's version under the name `version`, and the decoder's `get_info`
    has the number of frames at `frames_at`."""
    decoder, reads = make(data, *args), current.reads
    if reads is None or reads.decoding or decoder.get_info()[frames_at] != 1:
        return decoder
    library = getattr(sys.modules[module], version, None)
    request = _versions(), version, library() if callable(library) else library, args[:1]
    return _StillDecoder(decoder, data, request)


webp = partial(_new_decoder, "PIL._webp", "webpdecoder_version", 3)
avif = partial(_new_decoder, "PIL._avif", "codec_versions", 1)
