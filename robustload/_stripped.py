"""Tell from the stack which framework is handling a loader, since none of them says so.

Accelerate and Ray put a plain torch loader in its place, and the user must hear of that. Lightning
keeps the class, but has its own idea of where an epoch ends. No framework is imported here, and one
that is not recognised is treated like the user's own code.
"""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from robustload._faults import trace

_LIGHTNING = ("lightning", "pytorch_lightning", "lightning_fabric")
_STRIPPING = {"prepare_data_loader", "skip_first_batches"}
_REMEDIES = {  # a framework comes before the one that it is built on
    "transformers": "from robustload.integrations.transformers import Trainer",
    "accelerate": "from robustload.integrations.accelerate import Accelerator",
    "ray": "from robustload.integrations.ray import prepare_data_loader",
}


def _callers() -> Iterator[tuple[str, FrameType]]:
    """Each frame's module and the frame, innermost first."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        yield str(frame.f_globals.get("__name__")), frame
        frame = frame.f_back


def _package(module: str) -> str:
    return module.partition(".")[0]


class WatchedTimeout:
    """A loader's `timeout`, which Accelerate and Ray read only to build another loader."""

    def __get__(self, loader: Any, kind: type | None = None) -> Any:
        if loader is None:
            return self
        _warn_if_stripping()
        return vars(loader)["timeout"]

    def __set__(self, loader: Any, seconds: float) -> None:
        vars(loader)["timeout"] = seconds


def _warn_if_stripping() -> None:
    calls = [(module, frame.f_code.co_name) for module, frame in _callers()]
    if any(module.startswith("robustload.integrations.") for module, _ in calls):
        return
    stripping = [(_package(module), name) for module, name in calls if name in _STRIPPING]
    for package, function in stripping:
        if package in _REMEDIES:
            under_trainer = any(module == "transformers.trainer" for module, _ in calls)
            line = _REMEDIES["transformers" if under_trainer else package]
            trace.warn_once(
                f"stripped by {package}",
                f"robustload: {package}'s {function} puts a plain torch DataLoader in the place of "
                "this one, so a bad sample or a crash will stop the run. To stay protected, go "
                f"through this instead:\n    {line}",
            )
            return


def _lightning_locals() -> Iterator[Any]:
    for module, frame in _callers():
        if _package(module) in _LIGHTNING:
            yield from list(frame.f_locals.values())


def rebuilt_from(loader: Any) -> Any:
    """The loader that Lightning is making this one from, or None."""
    alike = (other for other in _lightning_locals() if type(other) is type(loader))
    same_data = (other for other in alike if vars(other).get("dataset") is loader.dataset)
    return next((other for other in same_data if other is not loader), None)


def lightning_trainer() -> Any:
    """The Lightning trainer whose loop is iterating, saving or restoring a loader, or None."""
    in_loader = False
    for module, frame in _callers():
        if _package(module) in _LIGHTNING:
            in_loader = in_loader or module.endswith(".combined_loader")
            if in_loader and module.endswith(".fit_loop"):
                return getattr(frame.f_locals.get("self"), "trainer", None)
    return None
