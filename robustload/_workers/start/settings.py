"""The well-known settings of image readers, which a program makes once for the whole process.

A forked worker inherits them. Any other worker is told of them.
"""

import sys
from contextlib import suppress
from importlib import import_module
from typing import Any, NamedTuple

_VARIABLES = (
    ("PIL.ImageFile", "LOAD_TRUNCATED_IMAGES"),
    ("PIL.Image", "MAX_IMAGE_PIXELS"),
    ("PIL.PngImagePlugin", "MAX_TEXT_CHUNK"),
    ("PIL.PngImagePlugin", "MAX_TEXT_MEMORY"),
)
_CALLS = (
    ("cv2", "getNumThreads", "setNumThreads"),
    ("torchvision", "get_image_backend", "set_image_backend"),
)
_DEFAULT_DTYPE = ("torch", "get_default_dtype", "set_default_dtype")


class Settings(NamedTuple):
    variables: list[tuple[str, str, Any]]
    calls: list[tuple[str, str, Any]]
    pillow_plugins: dict[str, str]
    """For each format, the module that opens it."""

    @classmethod
    def of_this_process(cls, with_dtype: bool) -> "Settings":
        """torch's spawned workers lack the default dtype, and batches depend on it."""
        modules = sys.modules
        openers = getattr(modules.get("PIL.Image"), "OPEN", {})
        homes = {name: str(opener[0].__module__) for name, opener in openers.items()}
        return cls(
            [
                (module, name, getattr(modules[module], name))
                for module, name in _VARIABLES
                if hasattr(modules.get(module), name)
            ],
            [
                (module, setter, getattr(modules[module], getter)())
                for module, getter, setter in (*_CALLS, *[_DEFAULT_DTYPE] * with_dtype)
                if hasattr(modules.get(module), getter)
            ],
            {name: home for name, home in homes.items() if not home.startswith(("PIL.", "__"))},
        )

    def apply(self) -> None:
        for module, name, value in self.variables:
            setattr(import_module(module), name, value)
        for module, setter, value in self.calls:
            if module in sys.modules:  # or the dataset has no use for it
                getattr(sys.modules[module], setter)(value)
        for name, home in self.pillow_plugins.items():
            if name not in import_module("PIL.Image").OPEN:
                with suppress(ImportError):
                    import_module(home)  # most plugins register as they are imported
                    package = sys.modules[home.partition(".")[0]]
                    if register := getattr(package, f"register_{name.lower()}_opener", None):
                        register()
