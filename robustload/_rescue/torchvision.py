"""The readers of `torchvision.io`, and the operators that they look up on each call.

Each function here that gives a `Request` has the signature of the reader that it describes.
"""

import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from robustload._rescue.reader import (
    TORCHVISION,
    Reader,
    Request,
    falls_back,
    guarded,
    is_path,
    remember_origin,
)

if TYPE_CHECKING:
    from robustload._rescue.stored import Stored


def _modes() -> Any:
    return sys.modules["torchvision.io.image"].ImageReadMode


def _decode_image(
    input: Any, mode: Any = "UNCHANGED", apply_exif_orientation: bool = False
) -> Request | None:
    torch, modes = sys.modules["torch"], _modes()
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

    return Request(input, answer)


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


def _operator(data: Any, mode: Any, apply_exif_orientation: bool = False) -> Request | None:
    named = next((member for member in _modes() if member.value == mode), None)
    return _decode_bytes(data, named, apply_exif_orientation)


read_image = Reader(TORCHVISION, "path", _read_image)
decode_image = Reader(TORCHVISION, "input", _decode_image)
decode_png = Reader(TORCHVISION, "input", _decode_bytes)
decode_webp = Reader(TORCHVISION, "input", _decode_webp)
decode_gif = Reader(TORCHVISION, "input", _decode_gif)
decode_operator = Reader(TORCHVISION, "data", _operator)
_decode_one_jpeg = Reader(TORCHVISION, "input", _decode_jpeg)


def decode_jpeg(decode: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A list is left to torchvision, which calls the operator for each image."""
    if isinstance(args[0] if args else kwargs.get("input"), list):
        return decode(*args, **kwargs)
    return _decode_one_jpeg(decode, *args, **kwargs)


def read_file(read: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Keep a quarantined file out, and let the decoding of these bytes name their file."""
    if (context := guarded()) is None or not args or not isinstance(path := args[0], str):
        return read(*args, **kwargs)
    context.reading(path, None)
    try:
        data = read(*args, **kwargs)
    except RuntimeError:
        context.failed(path)
        if falls_back(context) and os.path.isfile(path) and not os.path.getsize(path):
            from robustload._rescue.stored import locate

            locate(path, path)  # Raises the DecodeError that says that the file is empty.
        raise
    remember_origin(data, path)
    return data
