"""Accelerate and Ray put a plain torch loader in the place of ours. The user must hear of that."""

from typing import Any

from robustload._faults import trace
from robustload._frameworks.stack import callers, package_of

_STRIPPING = {"prepare_data_loader", "skip_first_batches"}
_REMEDIES = {
    "transformers": "from robustload.integrations.transformers import Trainer",
    "accelerate": "from robustload.integrations.accelerate import Accelerator",
    "ray": "from robustload.integrations.ray import prepare_data_loader",
}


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
    calls = [(module, frame.f_code.co_name) for module, frame in callers()]
    if any(module.startswith("robustload.integrations.") for module, _ in calls):
        return
    stripping = [(package_of(module), name) for module, name in calls if name in _STRIPPING]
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
