"""Accelerate and Ray put a plain torch loader in the place of ours. The user must hear of that."""

from robustload._faults import trace
from robustload._loader import install
from robustload._loader.callers import callers, rebuilders

_REMEDIES = {
    "transformers": "from robustload.integrations.transformers import Trainer",
    "accelerate": "from robustload.integrations.accelerate import Accelerator",
    "ray": "from robustload.integrations.ray import prepare_data_loader",
}


class WatchedTimeout(float):
    """A loader's `timeout`. A framework copies it into the plain loader that it builds, whose
    `__init__` checks that it is not negative. That check is the only sign of the swap."""

    def __lt__(self, other: float) -> bool:
        _warn_if_stripping()
        return super().__lt__(other)

    def __repr__(self) -> str:
        return f"{self:g}"


def plain(timeout: float) -> float:
    """A timeout that another robustload loader can take without a warning."""
    return float(timeout) if isinstance(timeout, WatchedTimeout) else timeout


def _warn_if_stripping() -> None:
    """Under `install` the plain loader is protected too, and has the options of ours."""
    modules = [module for module, _ in callers()]
    if install.active or any(module.startswith("robustload.integrations.") for module in modules):
        return
    for package, frame in rebuilders():
        if package in _REMEDIES:
            line = _REMEDIES["transformers" if "transformers.trainer" in modules else package]
            trace.warn_once(
                f"stripped by {package}",
                f"robustload: {package}'s {frame.f_code.co_name} puts a plain torch DataLoader in "
                "the place of this one, so a bad sample or a crash will stop the run. To stay "
                f"protected, call robustload.install() first, or use this instead:\n    {line}",
            )
            return
