"""Which framework is handling a loader. None of them says so, so the stack is read."""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from torch.utils.data import DataLoader

LIGHTNING = ("lightning", "pytorch_lightning", "lightning_fabric")
_REBUILDING = {
    *((package, "_reinstantiate_wrapped_cls") for package in LIGHTNING),
    ("accelerate", "prepare_data_loader"),
    ("accelerate", "skip_first_batches"),
    ("ray", "prepare_data_loader"),
}
"""The functions that make a new loader from the one that they are given."""


def callers() -> Iterator[tuple[str, FrameType]]:
    """Each frame's module and the frame, innermost first."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        yield str(frame.f_globals.get("__name__")), frame
        frame = frame.f_back


def package_of(module: str) -> str:
    return module.partition(".")[0]


def rebuilders() -> Iterator[tuple[str, FrameType]]:
    """The package and the frame of each caller that is rebuilding a loader, innermost first."""
    for module, frame in callers():
        if (package_of(module), frame.f_code.co_name) in _REBUILDING:
            yield package_of(module), frame


def rebuilt_from(loader: Any) -> Any:
    """The loader that a framework is making this one from, or None."""
    for _, frame in rebuilders():
        for other in list(frame.f_locals.values()):
            if isinstance(other, DataLoader) and other is not loader:
                return inside_accelerates(other)
    return None


def inside_accelerates(loader: Any) -> Any:
    """The loader that does the work, where `loader` is the shell that Accelerate puts round one."""
    return vars(loader).get("base_dataloader", loader)
