"""Answer `open`, and the readers of torchvision, OpenCV and imageio, from the cache.

Each function here takes the library's own function and then its arguments. Any call that is not
plainly one read of one image goes to the library unchanged. So does the call of a function that
the program has put in a reader's place, since that function may do anything.
"""

import io
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache, lru_cache, partial
from types import BuiltinFunctionType
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_64_hexdigest

from robustload._cache import current, forms
from robustload._cache.files import LARGEST_FILE, Content, MemoryFile
from robustload._faults import trace
from robustload._faults.types import DecodeError
from robustload._images import sniff
from robustload._images.formats import jpeg
from robustload._rescue.patching import GUARDING
from robustload._rescue.reader import is_path, thread

Read = Callable[..., Any]

_TORCHVISION = "torchvision.io.image"
_NOT_FOR_IMAGEIO = (".gif", ".ome.tif", ".ome.tiff")
"""Reading the first changes a setting of Pillow's. The others may take in further files."""
_PLAIN = (type(None), bool, int, str, type(...))


def open_file(open_it: Read, /, *args: Any, **kwargs: Any) -> Any:
    """Python's own `open`. Only `open(path, "rb")` is answered from memory."""
    reads = current.reads
    if reads is None or not args or (plain := _binary_read(*args, **kwargs)) is None:
        return open_it(*args, **kwargs)
    name, buffered = plain
    if not isinstance(content := reads.open(name, partial(open_it, *args, **kwargs)), Content):
        return content
    _announce(name)
    return io.BufferedReader(MemoryFile(content, name)) if buffered else MemoryFile(content, name)


def _announce(path: str) -> None:
    """No file is opened, so this is all that can keep a quarantined one out."""
    if not thread.reading:
        trace.reading(path, None)


def _binary_read(
    file: Any, /, mode: Any = "r", buffering: Any = -1, *for_text: Any, **others: Any
) -> tuple[str, bool] | None:
    """The path and whether reads are buffered. `pathlib` passes the defaults by position."""
    plain = mode == "rb" and buffering in (-1, 0) and for_text in ((), (None,) * 3) and not others
    if plain and is_path(file) and isinstance(name := os.fspath(file), str):
        return name, bool(buffering)
    return None


def _own(read: Read) -> Any:
    """The function whose `__call__` a handler is given."""
    return getattr(read, "__self__", None)


def _is_torchvisions(read: Read) -> bool:
    return getattr(_own(read), "__globals__", {}).get("__name__") == _TORCHVISION


def _request(*parts: object) -> bytes:
    return repr(parts).encode()


def _torchvision_version() -> str:
    return f"{sys.modules['torchvision'].__version__} {_torchvisions_libjpeg()}"


@cache
def _torchvisions_libjpeg() -> str:
    """Builds of one torchvision come with libjpeg or libjpeg-turbo, whose pixels differ."""
    try:
        return f"{torch.ops.image._jpeg_version()} {torch.ops.image._is_compiled_against_turbo()}"
    except (AttributeError, RuntimeError):
        return ""


@lru_cache(64, typed=True)
def _image_request(
    version: str, /, mode: Any = "UNCHANGED", apply_exif_orientation: Any = False
) -> bytes | None:
    """That of the operator which torchvision's `decode_image` calls for these arguments."""
    modes = sys.modules[_TORCHVISION].ImageReadMode
    mode = modes.__members__.get(mode.upper()) if isinstance(mode, str) else mode
    if type(mode) is modes and type(apply_exif_orientation) is bool:
        return _request(version, "decode_image", mode.value, apply_exif_orientation)
    return None


def _tensor_content(data: Any) -> Content | None:
    plain = type(data) is torch.Tensor and data.dtype is torch.uint8 and data.is_cpu
    if plain and data.ndim == 1 and data.is_contiguous() and 0 < data.nbytes <= LARGEST_FILE:
        return Content(forms.tensor_bytes(data))
    return None


def torchvision_image(read: Read, /, *args: Any, **kwargs: Any) -> Any:
    """`read_image` and `decode_image`."""
    decode, reads = partial(read, *args, **kwargs), current.reads
    if reads is None or reads.decoding or not args or not _is_torchvisions(read):
        return decode()
    try:
        request = _image_request(_torchvision_version(), *args[1:], **kwargs)
    except TypeError:  # torchvision will say what is wrong with the call
        request = None
    if request is None:
        return decode()
    if type(args[0]) is str or is_path(args[0]):
        return reads.from_file(str(args[0]), request, forms.TENSOR, decode)
    if _own(read).__name__ != "decode_image" or (content := _tensor_content(args[0])) is None:
        return decode()
    return reads.from_bytes(content, request, forms.TENSOR, decode)


def torchvision_operator(name: str, read: Read, /, *args: Any, **kwargs: Any) -> Any:
    """The `decode_` operators, which every alias of torchvision's readers comes to."""
    decode, reads = partial(read, *args, **kwargs), current.reads
    if reads is None or reads.decoding or kwargs or not args or not _is_operator(read):
        return decode()
    if (content := _tensor_content(args[0])) is None:
        return decode()
    request = _request(_torchvision_version(), name, *args[1:])
    return reads.from_bytes(content, request, forms.TENSOR, decode)


def _is_operator(read: Read) -> bool:
    return type(_own(read)).__module__.startswith("torch.")


def torchvision_file(read: Read, /, *args: Any, **kwargs: Any) -> Any:
    """`read_file`, the function or the operator."""
    reads = current.reads
    usable = len(args) == 1 and not kwargs and is_path(args[0])
    if reads is None or not usable or not (_is_torchvisions(read) or _is_operator(read)):
        return read(*args, **kwargs)
    if (content := reads.content_of(str(args[0]), read=True)) is None:
        return read(*args, **kwargs)
    data = torch.empty(len(content.data), dtype=torch.uint8, device="cpu")
    forms.tensor_bytes(data)[:] = content.data
    return data


def unguarded(handler: Read, read: Read, /, *args: Any, **kwargs: Any) -> Any:
    """A short cut past the functions that an alias of `read_image` calls, which take longer than
    a hit does. A guarded read goes the whole way, since the guard sits at the operators."""
    return read(*args, **kwargs) if GUARDING.depth else handler(read, *args, **kwargs)


def _opencv_request(read: Read, args: Any, kwargs: Any) -> tuple[str, str, int] | None:
    flags = args[1] if len(args) == 2 else kwargs.get("flags", 1)
    usable = 0 < len(args) <= 2 - len(kwargs) and kwargs.keys() <= {"flags"} and type(flags) is int
    if not (usable and isinstance(function := _own(read), BuiltinFunctionType)):
        return None
    cv2 = sys.modules["cv2"]
    return cv2.__version__ + _build_of(cv2.getBuildInformation), function.__name__, flags


@cache
def _build_of(information: Callable[[], str]) -> str:
    """Builds of one OpenCV come with different decoders."""
    return xxh3_64_hexdigest(information().encode())


def opencv_imread(read: Read, /, *args: Any, **kwargs: Any) -> Any:
    reads = current.reads
    request = reads and _opencv_request(read, args, kwargs)
    if reads is None or not request or not is_path(args[0]):
        return read(*args, **kwargs)
    path = os.fsdecode(args[0])

    def decode() -> Any:
        """OpenCV opens the file itself, which on slow storage would undo the reading ahead."""
        content = reads.content_of(path) if reads.decoding and reads.speed.is_slow else None
        image = None if content is None else _from_memory(content.data, request[2])
        return read(*args, **kwargs) if image is None else image

    return reads.from_file(path, _request(*request), forms.ARRAY, decode)


def _from_memory(data: bytes | memoryview, flags: int) -> Any:
    imdecode = getattr(sys.modules["cv2"].imdecode, "__wrapped__", None)
    if isinstance(imdecode, BuiltinFunctionType) and _is_same_from_memory(bytes(data)):
        with suppress(sys.modules["cv2"].error):
            return imdecode(np.frombuffer(data, np.uint8), flags)
    return None


def _is_same_from_memory(data: bytes) -> bool:
    """Whether `cv2.imdecode` gives what `cv2.imread` does."""
    if (format := sniff.identify(data)) == "TIFF":  # only `imread` fails on one that lies sideways
        with suppress(DecodeError):
            return sniff.parse(data, None)[0].orientation == 1
    return format in ("PNG", "WEBP", "BMP") or (format == "JPEG" and data.endswith(jpeg.END))


def opencv_imdecode(read: Read, /, *args: Any, **kwargs: Any) -> Any:
    decode, reads = partial(read, *args, **kwargs), current.reads
    if reads is None or (request := _opencv_request(read, args, kwargs)) is None:
        return decode()
    data = args[0]
    if not (isinstance(data, np.ndarray) and data.dtype == np.uint8 and data.flags.c_contiguous):
        return decode()
    if data.size != max(data.shape, default=-1):
        return decode()
    return reads.from_bytes(Content(data.reshape(-1).data), _request(*request), forms.ARRAY, decode)


def numpy_fromfile(read: Read, /, *args: Any, **kwargs: Any) -> Any:
    """`np.fromfile(path, np.uint8)`, which is how `imdecode` mostly gets its bytes."""
    reads, dtype = current.reads, args[1] if len(args) == 2 else kwargs.get("dtype")
    whole = bool(args) and len(args) + len(kwargs) == 2 and is_path(args[0])
    if reads is None or not whole or not (dtype is np.uint8 or dtype == "uint8"):
        return read(*args, **kwargs)
    if (content := reads.content_of(path := os.fsdecode(args[0]), read=True)) is None:
        return read(*args, **kwargs)
    _announce(path)
    return np.frombuffer(content.data, np.uint8).copy()


def imageio_read(read: Read, uri: Any, opening: dict[str, Any], /, **options: Any) -> Any:
    """One `imread`. `opening` has the keywords of `imopen`, and `options` those of `read`."""
    decode, reads = partial(read, uri, opening, **options), current.reads
    if reads is None or not all(type(one) in _PLAIN for one in (opening | options).values()):
        return decode()
    from PIL import Image, ImageFile

    settings = Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES
    request = reads.versions, sys.modules["imageio"].__version__, settings, opening, options
    if type(uri) is bytes:
        return reads.from_bytes(Content(uri), _request(*request), forms.ARRAY, decode)
    path = os.fsdecode(uri) if is_path(uri) else ""
    if not path.lower().endswith(sniff.EXTENSIONS) or path.lower().endswith(_NOT_FOR_IMAGEIO):
        return decode()
    return reads.from_file(path, _request(*request, os.path.splitext(path)[1]), forms.ARRAY, decode)
