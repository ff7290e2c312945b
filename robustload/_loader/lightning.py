"""Lightning keeps our class, but rebuilds the loader and has its own idea of an epoch's end."""

import math
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

from robustload._fetch.dataset_info import length_of
from robustload._fetch.own_state import is_stateful
from robustload._loader import loader_info
from robustload._loader.callers import LIGHTNING, callers, package_of
from robustload._loader.checkpoint import Checkpoint
from robustload._loader.delivery import NoteBatch
from robustload._loader.sampling import CannotResume


def with_true_indices(loader: Any, note: NoteBatch) -> NoteBatch:
    """`note` is called with each delivered batch. In `predict`, Lightning wraps the batch sampler
    to list its indices for a `BasePredictionWriter`; there the result also corrects that list."""
    wrapper = loader.batch_sampler
    if type(wrapper).__name__ != "_IndexBatchSamplerWrapper":
        return note

    def correcting(epoch: int, number: int, indices: Sequence[Any], *rest: Any) -> None:
        wrapper.seen_batch_indices[number : number + 1] = [list(indices)]
        note(epoch, number, indices, *rest)

    return correcting


def lightning_fit(loader: Any) -> "LightningFit | None":
    """The fit that is now iterating, saving or restoring this loader, if there is one."""
    in_loader = False
    for module, frame in callers():
        if package_of(module) in LIGHTNING:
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
        epoch, trainer = self._history.epoch, self._loop.trainer
        one_back: dict[str, Any] | None = self._loader._state_one_back
        begun = epoch is not None and epoch.position.delivered > 0
        # Lightning ends an epoch without exhausting the iterator.
        finished = begun and trainer.is_last_batch
        if begun and not finished and one_back and trainer.num_training_batches == math.inf:
            return one_back
        state: dict[str, Any] = self._loader._state(finished)
        return state

    def accepts(self, state: dict[str, Any]) -> bool:
        """A checkpoint that would load under torch's loader must load under ours."""
        try:
            saved = Checkpoint.from_dict(state)
            saved.check_fits(self._loader)
        except ValueError as error:
            self._start_afresh(error)
            return False
        sampler, epoch = loader_info.sampler_of(self._loader), saved.sampler.epoch
        if not saved.mid_epoch and epoch is not None and hasattr(sampler, "set_epoch"):
            sampler.set_epoch(epoch + 1)  # Lightning's own call comes after iter()
        return True

    def iterate(self, start: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        if self._setting_up:
            self._load_withheld_state()
        try:
            iterator = start()
        except CannotResume as error:
            self._start_afresh(error)
            iterator = start()
        return self._keeping_state(iterator) if length_of(self._loader) is None else iterator

    def _start_afresh(self, error: ValueError) -> None:
        advice = "The checkpoint's place in the data is passed over, and a new order begins."
        reason = f"cannot resume: {error.reason}." if isinstance(error, CannotResume) else error
        self._history.log.warn("resume", f"{reason} {advice}")
        self._history.to_resume = None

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
        before = self._history.to_resume or self._loader._state()
        for batch in iterator:
            self._loader._state_one_back, before = before, self._loader._state()
            yield batch


def _finished(saved: dict[str, Any]) -> bool:
    return bool((saved.get("position") or {}).get("finished"))
