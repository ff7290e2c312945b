"""The iterator that a loader gives. It owns the workers, and makes an `Epoch` for each pass."""

import multiprocessing.util
import os
import warnings
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from robustload import _torch
from robustload._faults.budget import EpochBudget
from robustload._faults.log import EpochLog
from robustload._faults.types import LoadError
from robustload._fetch import own_state
from robustload._fetch.dataset_info import Labels
from robustload._labels.checker import LabelChecker
from robustload._loader import device, lightning, loader_info, mistakes, plan
from robustload._loader.checkpoint import Checkpoint
from robustload._loader.delivery import Delivery
from robustload._loader.epoch import Epoch, Pace, TimedOut
from robustload._loader.history import History
from robustload._loader.options import LoadOptions
from robustload._loader.stats import EpochClock
from robustload._workers.inline import InlineRunner
from robustload._workers.pool import WorkerPool
from robustload._workers.protocol import WorkerConfig
from robustload._workers.task import Runner


def _close_at_exit(reference: "weakref.ref[EpochIterator]") -> None:
    if (iterator := reference()) is not None:
        iterator._close()
        iterator._owner = None  # `__del__` may come when this module's globals are gone


class EpochIterator(_torch.BaseIterator):
    """`loader` is any torch `DataLoader`. `options` gives its further settings as they are now."""

    _epoch: Epoch
    _owner: int | None = None
    """The process in which an epoch was started."""

    def __init__(
        self, loader: Any, history: History, options: Callable[[Any], LoadOptions]
    ) -> None:
        self._history, self._options_of = history, options
        settings, workers = options(loader), loader.num_workers
        if not workers and loader.timeout and not settings.isolate:
            raise AssertionError("timeout needs num_workers > 0, or isolate=True")
        if workers and loader.prefetch_factor <= 0:
            raise AssertionError("prefetch_factor must be greater than 0")
        config = loader_info.fetch_config(loader, settings)
        self._config = config = replace(config, cache=history.open_cache(settings))
        self._in_main = not workers and not settings.isolate
        depth = workers * (loader.prefetch_factor or 0)
        self._pace = Pace(depth, loader.in_order, loader.timeout, loader.persistent_workers)
        # This runs before multiprocessing waits for children that ignore SIGTERM. It must hold
        # nothing: a `collate_fn` may lead back to the loader, and so to this iterator.
        multiprocessing.util.Finalize(self, _close_at_exit, (weakref.ref(self),), exitpriority=10)

        clock = self._before_epoch(loader)
        if history.to_resume is None:
            first = plan.fresh_plan(loader, plan.TorchStart(self, loader), history.epochs)
        else:
            saved = Checkpoint.from_dict(history.to_resume)
            first = plan.resumed_plan(loader, self, saved, config.stream)
        made = _torch.state_of(self)
        self._stager = device.stager(settings.device, made.pin, made.pin_device)
        self._start(loader, first, self._runner_for(loader, settings, first), clock)

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        """The next epoch, on persistent workers. torch's `DataLoader.__iter__` calls this."""
        last, pool = self._epoch, self._epoch.runner
        assert isinstance(pool, WorkerPool)
        try:
            last.stop_pinning()
            if last.is_working:
                pool.close()
            states = last.position.states if pool.closed else pool.finish_tasks()
        except BaseException:
            pool.close()
            raise
        last.delivery.log.summarise()
        clock, start = self._before_epoch(loader), plan.TorchStart(self, loader)
        carried = [plan.between_epochs(state) for state in states]
        following = plan.next_plan(loader, start, self._history.epochs, last.base_seed, carried)
        self._start(loader, following, pool, clock)

    def _shutdown_workers(self) -> None:
        """Private in torch, but widely called to free persistent workers."""
        self._close()
        self._history.starter.close()

    def _close(self) -> None:
        if self._owner == os.getpid():
            self._epoch.close()

    def __del__(self) -> None:
        if self._owner is not None:
            self._close()
            if isinstance(runner := self._epoch.runner, InlineRunner):
                runner.discard()

    def _before_epoch(self, loader: Any) -> EpochClock:
        clock, history = EpochClock(), self._history
        if history.to_resume is None and history.before_start is None:
            with suppress(Exception):  # torch never asks for a state, so that must not stop a run
                history.before_start = history.checkpoint(loader, self._in_main).to_dict()
        if history.epoch is not None:
            mistakes.check_set_epoch(loader, history.epoch.position.delivered, history.log)
        history.forget_indices_if_changed(loader.dataset)
        history.log.records.refresh()
        history.log.known.proven |= bool(history.epoch and history.epoch.position.delivered)
        return clock

    def _runner_for(self, loader: Any, options: LoadOptions, first: plan.EpochPlan) -> Runner:
        config, known, workers = self._config, self._history.log.known, loader.num_workers
        init = _torch.sharding_init(config.dataset, loader.worker_init_fn, workers > 0)
        if self._in_main:
            return InlineRunner(config, known)
        self._history.starter.chosen = loader.multiprocessing_context
        spare_slabs = (loader.prefetch_factor or 0) + 2
        return WorkerPool(
            WorkerConfig(
                config,
                known,
                0,
                workers,
                first.place.base_seed,
                init,
                spare_slabs,
                options.max_worker_memory,
            ),
            options.timeout_for(config.stream),
            self._history.held,
            self._history.starter,
            loader.persistent_workers,
        )

    def _start(self, loader: Any, start: plan.EpochPlan, runner: Runner, clock: EpochClock) -> None:
        config, history = self._config, self._history
        if (
            self._in_main
            and not config.stream
            and own_state.can_be_tracked(config.dataset, sent=False)
        ):
            states = [{"dataset": own_state.state_of(config.dataset)}]
            start = replace(start, place=replace(start.place, states=states))  # type: ignore[arg-type]
        log = self._log_for(loader, start)
        stager, random = self._stager, loader_info.random_states(loader)
        note_batch = lightning.with_true_indices(loader, history.recent.add)
        delivery = Delivery(config, runner, log, history.dtypes, stager, note_batch, clock)
        if config.stream:
            delivery.repeats = mistakes.RepeatedStream(loader, history.log)
        epoch = Epoch(start, config, self._pace, runner, delivery, random)
        self._epoch, self._owner = epoch, os.getpid()
        self._reported_length = _torch.state_of(self).reported_length if config.stream else None
        try:
            epoch.start()
        except BaseException:
            runner.close()
            raise
        history.recent.start_epoch(loader, epoch)
        history.epoch, history.epochs, history.before_start = epoch, start.epoch + 1, None
        clock.started()

    def _log_for(self, loader: Any, start: plan.EpochPlan) -> EpochLog:
        config, options = self._config, self._options_of(loader)
        checker = config.checker or LabelChecker(None, config.dataset)
        samples = None if config.stream else loader_info.samples_per_epoch(loader)
        budget = EpochBudget(options.max_bad, samples, checker.verdict, options.caller)
        if config.stream:
            budget.seen = sum(state.get("count", 0) for state in start.place.states)
        return EpochLog(
            self._history.log,
            budget,
            epoch=start.epoch,
            rank=loader_info.ranks(loader_info.sampler_of(loader))[1],
            dataset_name=type(config.dataset).__qualname__,
            label_of=Labels(None if config.stream else config.dataset),
            on_fault=options.on_fault,
        )

    def __next__(self) -> Any:
        epoch = self._epoch
        try:
            self._history.to_resume = None
            if _torch.profiling():
                with torch.profiler.record_function(self._profile_name):
                    batch, position = epoch.next_batch()
            else:
                batch, position = epoch.next_batch()
            if self._reported_length is not None and position.delivered > self._reported_length:
                self._warn_of_length(position.delivered)
        except StopIteration:
            raise
        except BaseException as error:
            self._after_error(error)
            raise
        # Python looks for signals only at calls and loops, so none can come between these lines.
        epoch.position = position
        return batch

    def _after_error(self, error: BaseException) -> None:
        """The workers go, lest a traceback keep them. They come back if the user goes on."""
        expected = self._config.mode == "raise" and not isinstance(error, LoadError)
        if (expected or isinstance(error, TimedOut)) and not self._epoch.is_working:
            self._epoch.runner.forward_output()
        else:
            self._close()

    def _warn_of_length(self, count: int) -> None:
        warnings.warn(
            f"Length of IterableDataset {self._dataset} was reported to be {self._reported_length}"
            f"(when accessing len(dataloader)), but {count} samples have been fetched. For "
            "multiprocessing data-loading, this means that each worker yields more than its "
            "own share: see get_worker_info().",
            stacklevel=3,
        )
