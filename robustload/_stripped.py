"""Tell from the stack which framework is handling a loader, since none of them says so.

Accelerate and Ray put a plain torch loader in its place, and the user must hear of that. Lightning
keeps the class, but has its own idea of where an epoch ends. No framework is imported here, and one
that is not recognised is treated like the user's own code.
"""

import dataclasses
import math
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from robustload._epoch import settings, state
from robustload._faults import trace
from robustload._fetch.fetcher import is_stateful
from robustload._fetch.sources import length_of

_LIGHTNING = ("lightning", "pytorch_lightning", "lightning_fabric")
_STRIPPING = {"prepare_data_loader", "skip_first_batches"}
_REMEDIES = {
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


def rebuilt_from(loader: Any) -> Any:
    """The loader that Lightning is making this one from, or None."""
    for module, frame in _callers():
        for other in list(frame.f_locals.values()) if _package(module) in _LIGHTNING else ():
            alike = type(other) is type(loader) and other is not loader
            if alike and vars(other).get("dataset") is loader.dataset:
                return other
    return None


def lightning_fit(loader: Any) -> "LightningFit | None":
    """The fit that is now iterating, saving or restoring this loader, if there is one."""
    in_loader = False
    for module, frame in _callers():
        if _package(module) in _LIGHTNING:
            in_loader = in_loader or module.endswith(".combined_loader")
            if in_loader and module.endswith(".fit_loop") and "self" in frame.f_locals:
                return LightningFit(loader, frame)
    return None


class LightningFit:
    """Makes a loader's state mean what the checkpoint around it means."""

    def __init__(self, loader: Any, frame: FrameType) -> None:
        self._loader, self._history = loader, loader._history
        self._loop = frame.f_locals["self"]
        self._setting_up = frame.f_code.co_name == "setup_data"

    def state(self) -> dict[str, Any]:
        position, trainer = self._history.position, self._loop.trainer
        one_back: dict[str, Any] | None = self._loader._state_one_back
        if position is not None and position.delivered:
            if trainer.is_last_batch:  # it ends an epoch without exhausting the iterator
                position = dataclasses.replace(position, finished=True)
            elif one_back is not None and trainer.num_training_batches == math.inf:
                return one_back
        return self._capture(position)

    def accepts(self, saved: dict[str, Any]) -> bool:
        """A checkpoint that would load under torch's loader must load under ours."""
        try:
            state.check(self._loader, saved)
        except ValueError as error:
            advice = "The checkpoint's place in the data is passed over, and a new order begins."
            self._history.ledger.warn("resume", f"{str(error).partition('. ')[0]}. {advice}")
            return False
        sampler = settings.sampler_of(self._loader)
        epoch = saved["position"]["sampler_epoch"] if _finished(saved) else None
        if epoch is not None and hasattr(sampler, "set_epoch"):
            sampler.set_epoch(epoch + 1)  # Lightning's own call comes after iter()
        return True

    def iterate(self, start: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        if self._setting_up:
            self._load_withheld_state()
        iterator = start()
        return self._keeping_state(iterator) if length_of(self._loader) is None else iterator

    def _load_withheld_state(self) -> None:
        """It does not hand back a state from between epochs, so the first epoch's order recurs."""
        states = getattr(self._loop, "_combined_loader_states_to_load", None)
        if states and getattr(self._loop, "is_resuming", False):
            stateful = filter(is_stateful, self._loop._combined_loader.flattened)
            for loader, saved in zip(stateful, states, strict=False):
                if loader is self._loader and _finished(saved):
                    loader.load_state_dict(saved)

    def _keeping_state(self, iterator: Iterator[Any]) -> Iterator[Any]:
        """It reads a loader that has no length one batch ahead of what it has trained on."""
        history = self._history
        before = history.to_resume or self._capture(history.position)
        for batch in iterator:
            self._loader._state_one_back, before = before, self._capture(history.position)
            yield batch

    def _capture(self, position: Any) -> dict[str, Any]:
        history = self._history
        return state.capture(self._loader, position, history.epochs, history.steady.fields)


def _finished(saved: dict[str, Any]) -> bool:
    return bool((saved.get("position") or {}).get("finished"))
