"""Accelerate and Ray put a plain torch loader in the place of ours. The user must hear of that."""

from robustload._faults import trace
from robustload._frameworks.callers import callers
from robustload._loader import active

_REMEDIES = {
    "transformers": "from robustload.integrations.transformers import Trainer",
    "accelerate": "from robustload.integrations.accelerate import Accelerator",
    "ray": "from robustload.integrations.ray import prepare_data_loader",
}


class WatchedTimeout(float):
    """A loader's `timeout`. A framework copies it into the plain loader that it builds, whose
    `__init__` checks that it is not negative. That check is the only sign of the swap."""

    def __lt__(self, other: float) -> bool:
        found = callers()  # under `install` the plain loader is protected too
        if found.rebuilt_by in _REMEDIES and not (found.in_integration or active.installations):
            line = _REMEDIES["transformers" if found.in_trainer else found.rebuilt_by]
            trace.warn_once(
                f"stripped by {found.rebuilt_by}",
                f"robustload: {found.rebuilt_by}'s {found.rebuilt_in} puts a plain torch "
                "DataLoader in the place of this one, so a bad sample or a crash will stop the "
                "run. To stay protected, call robustload.install() first, or use this instead:"
                f"\n    {line}",
            )
        return super().__lt__(other)

    def __repr__(self) -> str:
        return f"{self:g}"


def plain(timeout: float) -> float:
    """A timeout that another robustload loader can take without a warning."""
    return float(timeout) if isinstance(timeout, WatchedTimeout) else timeout
