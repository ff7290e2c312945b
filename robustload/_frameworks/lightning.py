"""Lightning keeps our class, but rebuilds the loader and has its own idea of an epoch's end."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from robustload._epoch.checkpoint import Checkpoint
from robustload._sampling import samplers
from robustload._sampling.indices import CannotResume
from robustload._user.dataset_info import length_of
from robustload._user.own_state import is_stateful


class LightningFit:
    """Makes a loader's state mean what the checkpoint around it means. `keeper` is the loader's."""

    def __init__(self, loader: Any, keeper: Any, loop: Any, setting_up: bool) -> None:
        self._loader, self._keeper, self._loop, self._setting_up = loader, keeper, loop, setting_up

    def state(self) -> dict[str, Any]:
        epoch, trainer = self._keeper.epoch, self._loop.trainer
        one_back: dict[str, Any] | None = self._keeper.one_back
        begun = epoch is not None and epoch.position.delivered > 0
        # Lightning ends an epoch without exhausting the iterator.
        finished = begun and trainer.is_last_batch
        if begun and not finished and one_back and trainer.num_training_batches == math.inf:
            return one_back
        state: dict[str, Any] = self._keeper.state(self._loader, finished)
        return state

    def accepts(self, state: dict[str, Any]) -> bool:
        """A checkpoint that would load under torch's loader must load under ours."""
        try:
            saved = Checkpoint.from_dict(state)
            saved.check_fits(self._loader)
        except ValueError as error:
            self._start_afresh(error)
            return False
        sampler, epoch = samplers.sampler_of(self._loader), saved.sampler.epoch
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
        self._keeper.log.warn("resume", f"{reason} {advice}")
        self._keeper.to_resume = None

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
        before = self._keeper.to_resume or self._keeper.state(self._loader)
        for batch in iterator:
            self._keeper.one_back, before = before, self._keeper.state(self._loader)
            yield batch


def _finished(saved: dict[str, Any]) -> bool:
    return bool((saved.get("position") or {}).get("finished"))
