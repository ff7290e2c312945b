"""The functions that are wrapped, and what their arguments mean.

Each function here that gives a `Request` has the signature of the reader that it describes. The
modules that make the answers are imported only when one is needed.
"""

import os
import sys
import weakref
from collections.abc import Callable
from functools import partial
from numbers import Integral
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

from robustload._faults import trace
from robustload._rescue.patching import Handler, Patch, Plan, divert
from robustload._rescue.references import References, StandIn
from robustload._rescue.route import Reader, Request, is_binary_file, is_path

if TYPE_CHECKING:
    from robustload._rescue.stored import Stored

_GDAL, _BGR_AND_RGB = 8, 1 | 256
_origins: dict[int, str] = {}
"""The file of each live tensor that `read_file` returned, by the tensor's id."""


def _pillow(fp: Any, mode: str = "r", formats: Any = None) -> Request | None:
    source = os.fsdecode(fp) if isinstance(fp, bytes) else fp
    if mode != "r" or not isinstance(formats, list | tuple | None):
        return None
    if not (is_binary_file(source) or (is_path(source) and "\0" not in os.fsdecode(source))):
        return None

    def answer(stored: "Stored") -> Any:
        from robustload._rescue.like_pillow import opened, pillow_format

        if formats is not None and pillow_format(stored) not in map(str.upper, formats):
            raise stored.beyond(f"formats={formats!r}")
        return opened(stored)

    return Request(source, answer, finish=_proven)


def _proven(open_it: Callable[[], Any]) -> Any:
    """Load a spare copy, since `draft` and `verify` work only on an image that is not loaded."""
    with open_it() as spare:
        spare.load()
    return open_it()


def _read_file(read: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    data = read(*args, **kwargs)
    if trace.current.context is not None:
        _origins[id(data)] = str(args[0] if args else kwargs["path"])
        weakref.finalize(data, _origins.pop, id(data), None)
    return data


def _decode_image(
    input: Any, mode: Any = "UNCHANGED", apply_exif_orientation: bool = False
) -> Request | None:
    torch, modes = sys.modules["torch"], sys.modules["torchvision.io"].ImageReadMode
    mode = modes.__members__.get(mode.upper()) if isinstance(mode, str) else mode
    if isinstance(input, torch.Tensor):
        usable = input.dtype == torch.uint8 and input.ndim == 1 and input.is_cpu
    else:
        usable = is_path(input)
    if not (usable and isinstance(mode, modes) and apply_exif_orientation in (False, True)):
        return None

    def answer(stored: "Stored") -> Any:
        from robustload._rescue.like_torchvision import decoded

        return decoded(stored, mode.value, apply_exif_orientation)

    return Request(input, answer, _origins.get(id(input)))


def _read_image(
    path: Any, mode: Any = "UNCHANGED", apply_exif_orientation: bool = False
) -> Request | None:
    return _decode_image(path, mode, apply_exif_orientation) if is_path(path) else None


def _decode_bytes(
    input: Any, mode: Any = "UNCHANGED", apply_exif_orientation: bool = False
) -> Request | None:
    return None if is_path(input) else _decode_image(input, mode, apply_exif_orientation)


def _decode_jpeg(
    input: Any, mode: Any = "UNCHANGED", device: Any = "cpu", apply_exif_orientation: bool = False
) -> Request | None:
    return _decode_bytes(input, mode, apply_exif_orientation) if str(device) == "cpu" else None


def _decode_webp(input: Any, mode: Any = "UNCHANGED") -> Request | None:
    return _decode_bytes(input, mode)


def _decode_gif(input: Any) -> Request | None:
    return _decode_bytes(input, "RGB")


def _opencv(filename: Any, flags: Any = 1) -> Request | None:
    if not (is_path(filename) and isinstance(flags, Integral)):
        return None
    if int(flags) != -1 and (int(flags) & _GDAL or int(flags) & _BGR_AND_RGB == _BGR_AND_RGB):
        return None

    def answer(stored: "Stored") -> Any:
        from robustload._rescue.like_opencv import imread

        return imread(stored, int(flags))

    return Request(filename, answer)


def _imageio_v3(
    uri: Any,
    *,
    index: int | None = None,
    plugin: str | None = None,
    extension: str | None = None,
    mode: str | None = None,
    rotate: bool = False,
    pilmode: str | None = None,
    exifrotate: bool | None = None,
) -> Request | None:
    from PIL.Image import MODES

    mode, rotate = pilmode or mode, rotate if exifrotate is None else exifrotate
    if is_path(uri):  # Not a URL, a camera or the member of an archive.
        usable = os.path.isfile(uri)
    else:
        usable = isinstance(uri, bytes) or (is_binary_file(uri) and uri.tell() == 0)
    if not usable or index not in (None, 0) or plugin not in (None, "pillow", "tifffile"):
        return None
    if mode not in (None, *MODES) or not (extension or ".").startswith("."):
        return None

    def answer(stored: "Stored") -> Any:
        from robustload._rescue.like_imageio import imread, plugin_for

        suffix = extension or (os.path.splitext(uri)[1].lower() if is_path(uri) else "")
        return imread(stored, mode, rotate, index, plugin or plugin_for(suffix))

    return Request(uri, answer)


def _imageio_v2(uri: Any, format: str | None = None, **options: Any) -> Request | None:
    try:
        hints = sys.modules["imageio.v2"].decypher_format_arg(format)
    except IndexError:
        return None
    plugin = "tifffile" if hints["plugin"] == "TIFF" else hints["plugin"]
    return _imageio_v3(uri, index=0, plugin=plugin, extension=hints["extension"], **options)


def _torchvision(understand: Callable[..., Request | None]) -> Reader:
    return Reader("torchvision.io", understand)


_TORCHVISION: dict[str, Handler] = {
    "read_file": _read_file,
    "read_image": _torchvision(_read_image),
    "decode_image": _torchvision(_decode_image),
    "decode_jpeg": _torchvision(_decode_jpeg),
    "decode_png": _torchvision(_decode_bytes),
    "decode_webp": _torchvision(_decode_webp),
    "decode_gif": _torchvision(_decode_gif),
}
_HANDLERS: dict[str, dict[str, Handler]] = {
    "PIL.Image": {"open": Reader("PIL.Image.open", _pillow)},
    "torchvision.io": _TORCHVISION,
    "torchvision.io.image": _TORCHVISION,
    "cv2": {"imread": Reader("cv2.imread", _opencv)},
    "imageio.v2": {"imread": Reader("imageio.imread", _imageio_v2)},
    "imageio.v3": {"imread": Reader("imageio.imread", _imageio_v3)},
}


def plans() -> dict[str, Plan]:
    """For each module, how to wrap whatever it holds under the readers' names at the time."""
    diverted: dict[int, Patch] = {}
    searched: dict[int, References] = {}

    def plan(handlers: dict[str, Handler], module: ModuleType) -> list[Patch]:
        patches = []
        for name, handler in handlers.items():
            function = vars(module).get(name)
            key = id(function)
            if isinstance(function, FunctionType):
                if key not in diverted:
                    diverted[key] = divert(function, handler)
                patches.append(diverted[key])
            elif callable(function) and not isinstance(function, StandIn):
                if key not in searched:
                    searched[key] = References(function, handler)
                patches += searched[key].patches()
        return patches

    return {name: partial(plan, handlers) for name, handlers in _HANDLERS.items()}
