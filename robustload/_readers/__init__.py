"""The image reads that a user's own dataset makes, with Pillow, OpenCV and the like.

Each library's reading functions are patched once, for good. A patch passes every call on unchanged
unless its thread is inside a load, which is when `trace.current.context` is set.

| module | job |
| --- | --- |
| `read` | One read in three steps: the crash guard, the cache, and rescue. |
| `adapters/` | For each library, its `PATCHES`, and our pixels in the shape of its own. |
| `patching`, `aliases` | How a function is replaced, under all of its names. |
| `stored` | What the decoder chain found in a file, from which a rescued read is made. |

A new reader takes one module in `adapters/` and one row in `_ADAPTERS`.
"""

import sys
from functools import cache
from importlib import import_module
from types import ModuleType

from robustload._faults import trace
from robustload._faults.text import logger
from robustload._faults.types import DecodeError
from robustload._import_hook import ImportHook

__all__ = ["READERS", "diagnose", "patch"]

_ADAPTERS = {
    # The module whose import calls for it: the adapter, and its reader's name in records.
    "PIL.Image": ("pillow", "PIL.Image.open"),
    "torchvision.io": ("torchvision", "torchvision.io"),
    "torchcodec.decoders": ("torchcodec", "torchcodec.decoders"),
    "cv2": ("opencv", "cv2.imread"),
    "imageio": ("imageio", "imageio.imread"),
    "robustload._cache.reads": ("files", None),
}

READERS = frozenset(name for _, name in _ADAPTERS.values() if name)
"""The names under which records store the user's readers."""


def patch() -> None:
    """Patch the libraries that are imported, and from now on each one that is imported later.

    Nothing is imported in order to be patched. A further call only looks for functions that the
    program has put in a reader's place since.
    """
    _imports.install()
    for module, (name, _) in _ADAPTERS.items():
        if _is_imported(module):
            # An adapter has no patches yet while its own imports run, which may lead here.
            for one in getattr(_adapter(name), "PATCHES", ()):
                _imports.modules.update(one.modules)
                if all(map(_is_imported, one.modules)):
                    one.apply()


@cache
def _adapter(name: str) -> ModuleType | None:
    """`None` where the library is not the one that the adapter knows, such as a program's stub."""
    try:
        return import_module(f"{__name__}.adapters.{name}")
    except (ImportError, AttributeError, TypeError) as error:
        logger.warning("robustload: reads through %s get no rescue and no cache: %s", name, error)
        return None


def _is_imported(module: str) -> bool:
    return sys.modules.get(module) is not None and module not in _imports.running


def diagnose(path: str) -> DecodeError | None:
    """Why a file that a reader failed on is bad. `None` if our decoders read it, or if it cannot
    be opened, which says nothing about its content."""
    from robustload._readers.stored import problem_with

    context, trace.current.context = trace.current.context, None
    try:
        return problem_with(path, path)
    finally:
        trace.current.context = context


_imports = ImportHook(patch, _ADAPTERS)
