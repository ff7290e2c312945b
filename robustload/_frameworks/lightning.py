"""Lightning keeps our class, but rebuilds the loader and has its own idea of an epoch's end."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import BatchSampler

from robustload._epoch.checkpoint import Checkpoint
from robustload._sampling import samplers
from robustload._sampling.indices import CannotResume, share_of
from robustload._user.dataset_info import length_of

STATES = "robustload_states"
"""Under `install`, where a checkpoint and the fit loop keep the states of torch's loaders."""


class LightningFit:
    """A training loader in a fit: its state means what the checkpoint around it means, and its
    `stats` go to the loggers. `keeper` is the loader's."""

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
        saved = self._keeper.to_resume and Checkpoint.from_dict(self._keeper.to_resume)
        try:
            iterator = start()
            if saved and saved.mid_epoch:
                self._count_on_other_ranks(saved.loader["number of ranks"])
        except CannotResume as error:
            self._start_afresh(error)
            iterator = start()
        if length_of(self._loader) is None:
            iterator = self._keeping_state(iterator)
        trainer = self._loop.trainer
        logs = trainer.loggers and trainer.log_every_n_steps and trainer.is_global_zero
        return self._logging(iterator) if logs else iterator

    def _count_on_other_ranks(self, before: int) -> None:
        """Lightning ends the epoch when its count of batches reaches the loader's length."""
        loader, sampler = self._loader, samplers.sampler_of(self._loader)
        if (ranks := samplers.ranks(sampler))[0] == before:
            return
        share = share_of(sampler, self._keeper.epoch.place()[0].offset, *ranks)
        rest = len(BatchSampler(share, loader.batch_size or 1, loader.drop_last))
        progress = self._loop.epoch_loop.batch_progress.current
        shift = len(loader) - rest - progress.ready
        for name in ("ready", "started", "processed", "completed"):
            setattr(progress, name, getattr(progress, name) + shift)

    def _logging(self, iterator: Iterator[Any]) -> Iterator[Any]:
        """Gives the loggers `stats` every `log_every_n_steps` batches, and with the last."""
        trainer, is_logged = self._loop.trainer, True
        for count, batch in enumerate(iterator, 1):
            is_last = self._loop.batch_idx + 2 == trainer.num_training_batches
            if is_logged := is_last or count % trainer.log_every_n_steps == 0:
                self._log_stats()
            yield batch
        if not is_logged:
            self._log_stats()

    def _log_stats(self) -> None:
        trainer, loaders = self._loop.trainer, training_loaders(self._loop)
        if (stats := self._keeper.stats(self._loader)) is None:
            return
        prefix = "robustload" + (f"_{self._number()}" if len(loaders) > 1 else "")
        numbers = {f"{prefix}/{name}": value for name, value in stats.as_dict().items()}
        for logger in trainer.loggers:
            step = self._loop.epoch_loop._batches_that_stepped  # as Lightning's own metrics have
            logger.log_metrics(numbers | {"epoch": trainer.current_epoch}, step=step)

    def _number(self) -> int | None:
        loaders = enumerate(training_loaders(self._loop))
        return next((number for number, one in loaders if one is self._loader), None)

    def _start_afresh(self, error: ValueError) -> None:
        advice = "The checkpoint's place in the data is passed over, and a new order begins."
        reason = f"cannot resume: {error.reason}." if isinstance(error, CannotResume) else error
        self._keeper.log.warn("resume", f"{reason} {advice}")
        self._keeper.to_resume = None

    def _load_withheld_state(self) -> None:
        """Lightning knows nothing of the states of torch's class. Nor does it hand back one from
        between epochs, so that the first epoch's order would recur."""
        if not getattr(self._loop, "is_resuming", self._loop.restarting):
            return
        saved = vars(self._loop).get(STATES, {}).pop(self._number(), None)
        if saved is not None and (self._loop.restarting or _finished(saved)):
            self._keeper.load_state_dict(self._loader, saved)
        states = getattr(self._loop, "_combined_loader_states_to_load", ())
        stateful = (one for one in training_loaders(self._loop) if _has_own_state(one))
        for loader, saved in zip(stateful, states, strict=False):
            if loader is self._loader and _finished(saved):
                self._keeper.load_state_dict(loader, saved)

    def _keeping_state(self, iterator: Iterator[Any]) -> Iterator[Any]:
        """It reads a loader that has no length one batch ahead of what it has trained on."""
        before = self._keeper.to_resume or self._keeper.state(self._loader)
        for batch in iterator:
            self._keeper.one_back, before = before, self._keeper.state(self._loader)
            yield batch


def training_loaders(loop: Any) -> list[Any]:
    return getattr(loop._combined_loader, "flattened", [])


def _has_own_state(loader: Any) -> bool:
    return hasattr(type(loader), "state_dict") and hasattr(type(loader), "load_state_dict")


def _finished(saved: dict[str, Any]) -> bool:
    return bool((saved.get("position") or {}).get("finished"))
