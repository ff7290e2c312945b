"""The iterator that a loader gives. It owns the workers, and makes an `Epoch` for each pass."""

import multiprocessing.util
import os
import threading
import warnings
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.utils import data

from robustload import _torch
from robustload._device import stager
from robustload._epoch import plan, ranks
from robustload._epoch.checkpoint import Checkpoint
from robustload._epoch.delivery import Delivery
from robustload._epoch.epoch import Epoch, Pace, Position, TimedOut
from robustload._epoch.stats import EpochClock
from robustload._faults.types import LoadError
from robustload._frameworks import read_ahead
from robustload._frameworks.callers import callers
from robustload._loader import active, ledger, mistakes, setting
from robustload._loader.keeper import keeper_of
from robustload._loader.options import LoadOptions
from robustload._user import own_state
from robustload._user.boundary import call_user_code
from robustload._workers.inline import InlineRunner
from robustload._workers.pool import WorkerPool
from robustload._workers.protocol import WorkerConfig
from robustload._workers.start.processes import method_of
from robustload._workers.task import Runner


def iterate(loader: Any, torchs_iter: Callable[[Any], Any]) -> Any:
    """`iter(loader)`."""
    keeper = keeper_of(loader)

    def start() -> Any:
        kept = getattr(loader, "_iterator", None)
        if isinstance(kept, EpochIterator) and (
            keeper.to_resume is not None or kept._owner != os.getpid()
        ):
            loader._iterator = None  # a forked child cannot use its parent's workers
        return torchs_iter(loader)

    return start() if (fit := keeper.lightning_fit(loader)) is None else fit.iterate(start)


def make(loader: Any) -> Any:
    """`loader._get_iterator()`."""
    if loader.num_workers:
        loader.check_worker_number_rationality()
    if not can_protect(loader):
        name = type(loader.multiprocessing_context).__name__
        words = f"{name} starts no processes, so this loader iterates as torch's, unprotected."
        if not active.installations:
            keeper_of(loader).log.warn("context", words)
        return _torch.WorkersIterator(loader)
    keeper_of(loader).take_name(loader)
    active.note_iteration(loader)
    return EpochIterator(loader)


def can_protect(loader: Any) -> bool:
    return not loader.num_workers or method_of(loader.multiprocessing_context) is not None


def is_inherited(loader: Any) -> bool:
    """Whether each `iter(loader)` is one epoch of torch's kind, so that a state means its place."""
    kind, stock = type(loader), data.DataLoader
    return (
        kind.__iter__ is stock.__iter__
        and kind._get_iterator is stock._get_iterator
        and can_protect(loader)
    )


def _close_at_exit(reference: "weakref.ref[EpochIterator]") -> None:
    if (iterator := reference()) is not None:
        iterator._close()
        iterator._owner = None  # `__del__` may come when this module's globals are gone


class EpochIterator(_torch.BaseIterator):
    """`loader` is any torch `DataLoader`."""

    _epoch: Epoch
    _owner: int | None = None
    """The process in which an epoch was started."""

    def __init__(self, loader: Any) -> None:
        self._keeper = keeper = keeper_of(loader)
        options, workers = keeper.options(loader), loader.num_workers
        if not workers and loader.timeout and not options.isolate:
            raise AssertionError("timeout needs num_workers > 0, or isolate=True")
        if workers and loader.prefetch_factor <= 0:
            raise AssertionError("prefetch_factor must be greater than 0")
        keeper.log.known.use(options.quarantine_dir)
        self._config = config = setting.fetch_config(loader, options, keeper.open_cache(options))
        self._in_main = not workers and not options.isolate
        depth = workers * (loader.prefetch_factor or 0)
        self._pace = Pace(depth, loader.in_order, loader.timeout, loader.persistent_workers)
        self._lock = threading.RLock()
        # This runs before multiprocessing waits for children that ignore SIGTERM. It must hold
        # nothing: a `collate_fn` may lead back to the loader, and so to this iterator.
        multiprocessing.util.Finalize(self, _close_at_exit, (weakref.ref(self),), exitpriority=10)

        clock = self._before_epoch(loader)
        if keeper.to_resume is None:
            first = plan.fresh_plan(loader, plan.TorchStart(self, loader), keeper.epochs)
        else:
            first = plan.resumed_plan(
                loader, self, Checkpoint.from_dict(keeper.to_resume), config.stream
            )
        made = _torch.state_of(self)
        self._stager = stager.for_device(options.device, made.pin, made.pin_device)
        self._start(loader, first, self._runner_for(loader, options, first), clock)

    @property
    def _num_yielded(self) -> int:
        return self._epoch.position.delivered

    @_num_yielded.setter
    def _num_yielded(self, count: int) -> None:
        """torch's base class sets this."""

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        """The next epoch, on persistent workers. torch's `DataLoader.__iter__` calls this."""
        last, pool = self._epoch, self._epoch.runner
        assert isinstance(pool, WorkerPool)
        try:
            last.stop_pinning()
            if last.is_working:
                pool.close()
            pool.finish_tasks()
        except BaseException:
            pool.close()
            raise
        carried = [plan.between_epochs(state) for state in last.states_as_under_torch()]
        last.leave()
        clock, start = self._before_epoch(loader), plan.TorchStart(self, loader)
        self._start(
            loader,
            plan.next_plan(loader, start, self._keeper.epochs, last.base_seed, carried),
            pool,
            clock,
        )

    def _shutdown_workers(self) -> None:
        """Private in torch, but widely called to free persistent workers."""
        self._close()
        self._keeper.starter.close()

    def _close(self) -> None:
        if self._owner == os.getpid():
            self._epoch.close()

    def __del__(self) -> None:
        if self._owner is not None:
            self._close()
            for installation in active.installations:
                installation._note_dropped(self._keeper)
            if isinstance(runner := self._epoch.runner, InlineRunner):
                runner.discard()

    def _before_epoch(self, loader: Any) -> EpochClock:
        clock, keeper = EpochClock(), self._keeper
        if keeper.to_resume is None and keeper.before_start is None:
            # torch never asks for a state, so that must not stop a run.
            keeper.before_start = call_user_code(keeper.state, loader)[0]
        if keeper.epoch is not None:
            mistakes.check_set_epoch(loader, keeper.epoch.position.delivered, keeper.log)
        keeper.forget_indices_if_changed(loader.dataset)
        keeper.log.known.refresh()
        return clock

    def _runner_for(self, loader: Any, options: LoadOptions, first: plan.EpochPlan) -> Runner:
        config, keeper, workers = self._config, self._keeper, loader.num_workers
        init = _torch.sharding_init(config.dataset, loader.worker_init_fn, workers > 0)
        if self._in_main:
            return InlineRunner(config, keeper.log.known)
        keeper.starter.context = loader.multiprocessing_context
        slabs, memory = (loader.prefetch_factor or 0) + 2, options.max_worker_memory
        worker = WorkerConfig(
            config, keeper.log.known, 0, workers, first.place.base_seed, init, slabs, memory
        )
        return WorkerPool(worker, keeper.held, keeper.starter, loader.persistent_workers)

    def _start(self, loader: Any, start: plan.EpochPlan, runner: Runner, clock: EpochClock) -> None:
        config, keeper, found = self._config, self._keeper, callers()
        options = keeper.options(loader)
        if (
            self._in_main
            and not config.stream
            and own_state.can_be_tracked(config.dataset, sent=False)
        ):
            state = start.place.states[0] | {"dataset": own_state.state_of(config.dataset)}
            start = replace(start, place=replace(start.place, states=[state]))
        log = setting.epoch_log(
            loader, keeper.log, config, options, start.epoch, found, keeper.dtypes.fields
        )
        if start.place.format == 1:
            log.rules = setting.as_under_format_1(log.rules, loader)
        log.seen = sum(state.get("count", 0) for state in start.place.states)
        delivery = Delivery(config, runner, log, keeper.dtypes, self._stager, keeper.batches, clock)
        if config.stream:
            delivery.watch = mistakes.RepeatedStream(loader, keeper.log).take
        epoch = Epoch(start, config, self._pace, runner, delivery, loader)
        self._epoch, self._owner = epoch, os.getpid()
        self._strict = log.rules.strict
        self._reported_length = _torch.state_of(self).reported_length if config.stream else None
        self._next_batch: Callable[[], tuple[Any, Position]] = epoch.next_batch
        # Under a dispatcher only one process takes batches, and the steps are equal anyway.
        if config.stream and options.equal_steps and not found.dispatches and _torch.ranks()[0] > 1:
            self._next_batch = ranks.EqualSteps(epoch, options.equal_steps == "pad").next_batch
        self._next_batch = active.note_epoch(loader, self._next_batch, clock)
        ledger.follow(loader, keeper.name or "", clock, log)
        try:
            epoch.start()
        except BaseException:
            runner.close()
            raise
        keeper.batches.start_epoch(config.stream, setting.is_sharded(loader, found))
        read_ahead.follow(found, loader, epoch)
        keeper.epoch, keeper.epochs, keeper.before_start = epoch, start.epoch + 1, None
        keeper.latest[:] = [epoch]
        clock.started()

    def __next__(self) -> Any:
        before = None
        try:
            with self._lock:
                epoch, self._keeper.to_resume = self._epoch, None
                if _torch.profiling():
                    with torch.profiler.record_function(self._profile_name):
                        batch, position = self._next_batch()
                else:
                    batch, position = self._next_batch()
                if self._reported_length is not None and position.delivered > self._reported_length:
                    self._warn_of_length(position.delivered)
                before, epoch.position = epoch.position, position
        except StopIteration:
            raise
        except BaseException as error:
            if before is not None:  # a signal has come as the lock was released
                epoch.position = before
            self._after_error(error)
            raise
        return batch

    def _after_error(self, error: BaseException) -> None:
        """The workers go, lest a traceback keep them. They come back if the user goes on."""
        expected = self._strict and not isinstance(error, LoadError)
        with self._lock:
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
