"""Name the damaged files that Pillow passes in silence under `LOAD_TRUNCATED_IMAGES`.

The pixels stay Pillow's. A sound file costs only a look at how its decoder ended.
"""

import threading
from collections.abc import Callable
from typing import Any

from PIL import ImageFile

from robustload._faults.trace import current
from robustload._readers.read import path_of
from robustload._readers.stored import problem_with


class _Thread(threading.local):
    unfinished = False
    """A decoder has been given up before the image's last pixel."""


_thread = _Thread()


class _WatchedDecoder:
    def __init__(self, decoder: Any) -> None:
        self._decoder, self._finished = decoder, False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._decoder, name)

    def decode(self, data: Any) -> Any:
        consumed, error = result = self._decoder.decode(data)
        self._finished = consumed < 0 <= error
        return result

    def cleanup(self) -> None:
        _thread.unfinished |= not self._finished
        self._decoder.cleanup()


def new_decoder(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Handles Pillow's making of a decoder."""
    decoder = function(*args, **kwargs)
    in_a_read = current.context and current.in_reader and not current.decoder
    return _WatchedDecoder(decoder) if in_a_read and ImageFile.LOAD_TRUNCATED_IMAGES else decoder


def load(function: Callable[..., Any], image: Any) -> Any:
    """`function(image)`, which is Pillow's `load`, and a report of what that has tolerated."""
    if not ImageFile.LOAD_TRUNCATED_IMAGES:
        return function(image)
    path, file, _thread.unfinished = path_of(image), image.fp, False
    result = function(image)
    unfinished, _thread.unfinished = _thread.unfinished, False
    # Pillow ends a JPEG that is cut off with an end marker, which may be all that it lacked.
    if (unfinished or hasattr(image, "_ended")) and (context := current.context) is not None:
        error = problem_with(path or file, path)
        setting = "LOAD_TRUNCATED_IMAGES had Pillow fill in the missing pixels"
        if error is not None and error._damaged:
            problem = error._problem.partition(". ")[0]
            context.tolerated(path, f"{problem}, and {setting}", error._cause)
        elif unfinished:
            context.tolerated(path, f"decoding this image stopped early, and {setting}", "damaged")
    return result
