"""The iterator: keeps the workers supplied in torch's order, and delivers their batches."""

import multiprocessing.util
import time
import warnings
from dataclasses import dataclass, field
from typing import Any

import torch

from robustload import _device, _torch
from robustload._epoch import settings
from robustload._epoch.accounts import open_account
from robustload._epoch.order import EXHAUSTED, Order
from robustload._epoch.position import Position, random_state
from robustload._epoch.state import Resume, between_epochs
from robustload._faults.caught import Caught
from robustload._faults.ledger import Account, Ledger
from robustload._faults.types import LoadError
from robustload._fetch.dtypes import Steady
from robustload._fetch.job import BATCH, END, ERROR, Mark
from robustload._fetch.sources import length_of
from robustload._workers.leases import Kept
from robustload._workers.local import Local
from robustload._workers.pool import Pool, make_pool
from robustload._workers.seat import TICK
from robustload._workers.task import Task

_NO_BATCH = object()


@dataclass
class History:
    """What a loader keeps from one epoch to the next."""

    ledger: Ledger
    steady: Steady = field(default_factory=Steady)
    kept: Kept = field(default_factory=Kept)
    epochs: int = 0
    position: Position | None = None
    to_resume: dict[str, Any] | None = None

    def catch_up(self) -> None:
        """Before an epoch: what the last one showed, and what other runs have found."""
        self.ledger.archive.refresh()
        if self.position is not None and self.position.delivered:
            self.ledger.known.proven = True

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "position": None}


class _Running:
    """What has to be shut down, in an object that does not keep the iterator alive."""

    position: Position
    account: Account

    def __init__(self, runner: Local | Pool, stager: _device.Stager | None) -> None:
        self.runner, self.stager = runner, stager

    def pause(self) -> None:
        self.runner.stop()
        if self.stager is not None:
            self.stager.stop()

    def close(self) -> None:
        self.pause()
        if hasattr(self, "account"):
            for task in self.position.pending:
                task.batch = task.parcel = None
            self.account.summarise()


class EpochIterator(_torch.BaseIterator):
    _position: Position

    def __init__(self, loader: Any, history: History) -> None:
        workers = loader.num_workers
        if not workers and loader.timeout and not loader.isolate:
            raise AssertionError("timeout needs num_workers > 0, or isolate=True")
        if workers and loader.prefetch_factor <= 0:
            raise AssertionError("prefetch_factor must be greater than 0")
        self._history = history
        history.catch_up()
        resume = Resume(loader, history.to_resume) if history.to_resume else None
        if resume is not None and not workers:
            resume.before_sampler()
        elif resume is not None and not resume.keeps_workers:
            resume.before_seed()
        at_iter = random_state(loader)
        setup = _torch.start_iterator(self, loader)
        self._seed, marks = setup.base_seed, [Mark() for _ in range(workers or 1)]
        if resume is not None and resume.keeps_workers:
            self._seed, marks = resume.workers()
        elif resume is not None and not workers:
            marks = [resume.carried()]
        self._job = job = settings.job_for(loader, setup.dataset)
        self._depth = workers * (loader.prefetch_factor or 0)
        self._in_order = loader.in_order
        init = _torch.sharding_init(setup.dataset, loader.worker_init_fn, workers > 0)
        runner: Local | Pool
        if workers or loader.isolate:
            timeout = settings.sample_timeout(loader.sample_timeout, job.stream)
            context, known = loader.multiprocessing_context, history.ledger.known
            runner = make_pool(
                job, known, timeout, history.kept, context, workers, self._seed, init, self._depth
            )
        else:
            runner = Local(job, history.ledger.known)
        self._runner = runner
        self._stager = _device.stager(loader.device, setup.pin, setup.pin_device, workers > 0)
        self._running = _Running(runner, self._stager)
        # This runs at exit too, before multiprocessing waits for children that ignore SIGTERM.
        multiprocessing.util.Finalize(self, self._running.close, exitpriority=10)
        self._begin(loader, marks, at_iter, resume)

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        """The next epoch, on persistent workers."""
        assert isinstance(self._runner, Pool)
        try:
            marks = [between_epochs(mark) for mark in self._runner.drain()]
        except BaseException:
            self._running.pause()
            raise
        self._account.summarise()
        self._history.catch_up()
        self._begin(loader, marks, {}, None)

    def _shutdown_workers(self) -> None:
        """Private in torch, but widely called to free persistent workers."""
        self._running.pause()

    def _begin(
        self, loader: Any, marks: list[Mark], at_iter: dict[str, Any], resume: Resume | None
    ) -> None:
        history = self._history
        # torch starts its workers with the seed from before its first reset.
        first_seed = None if hasattr(self, "_position") else _torch.epoch_of(self)[1]
        if self._num_workers:
            if resume is not None:
                resume.before_sampler(random_too=resume.keeps_workers)
            at_iter = random_state(loader)
            _torch.restart_iterator(self, loader)
        if history.to_resume:
            history.epochs = history.to_resume["epoch"]
        iterator, shared_seed, self._reported_length = _torch.epoch_of(self)
        self._order = Order(self._index_sampler, iterator, self._job.batched)
        self._order.seed = self._seed + history.epochs
        position = Position(history.epochs, self._seed, self._order, marks, at_iter)
        carried_over = resume is not None and resume.keeps_workers
        position.pipe_seed = shared_seed if first_seed is None or carried_over else first_seed
        sampler_epoch = getattr(settings.sampler_of(loader), "epoch", None)
        position.sampler_epoch = sampler_epoch if isinstance(sampler_epoch, int) else None
        if resume is not None and resume.mid_epoch:
            resume.restore(position)
        elif self._num_workers:
            position.rng_at_first_draw = random_state(loader)
        self._loader_for_first_draw = loader if position.rng_at_first_draw is None else None
        self._position = self._running.position = history.position = position
        self._pending = position.pending
        self._account = self._running.account = open_account(
            loader, self._job, history.ledger, position
        )
        self._batches: int | None = None
        history.epochs += 1
        try:
            self._runner.begin(self._account, self._order.substitute, marks, position.pipe_seed)
            if resume is not None and resume.mid_epoch:
                resume.after_sampler()
            for task in self._pending:
                self._runner.submit(task)
            while len(self._pending) < self._depth and self._dispatch():
                pass
        except BaseException:
            self._running.pause()
            raise

    def __next__(self) -> Any:
        try:
            if _torch.profiling():
                with torch.profiler.record_function(self._profile_name):
                    return self._next_data()
            return self._next_data()
        except StopIteration:
            raise
        except BaseException as error:
            # The workers go, lest a traceback keep them; they come back if the user goes on.
            expected = self._job.mode == "raise" or getattr(error, "_timed_out", False)
            if expected and isinstance(error, Exception) and not isinstance(error, LoadError):
                self._runner.flush_output()
            else:
                self._running.pause()
                self._account.summarise()
            raise

    def _next_data(self) -> Any:
        self._history.to_resume = None
        pending = self._pending
        while True:
            if not pending and (self._depth or not self._dispatch()):
                self._finish()
            task = pending[0]
            if task.status is None:
                task = self._wait()
            if (batch := self._deliver(task)) is not _NO_BATCH:
                return batch

    def _dispatch(self) -> bool:
        position = self._position
        if self._loader_for_first_draw is not None:
            position.rng_at_first_draw = random_state(self._loader_for_first_draw)
            self._loader_for_first_draw = None
        worker = position.next_worker
        if self._job.stream or not self._in_order:
            if (free := self._free_worker()) is None:
                return False
            worker = free
        number, indices = self._order.next()
        if indices is EXHAUSTED:
            return False
        position.next_worker = (worker + 1) % len(position.marks)
        task = Task(number, worker, indices)
        if self._depth and "replaced" in self._history.ledger.counts and not self._job.stream:
            task.spares = self._order.spares(task)
        self._pending.append(task)
        self._runner.submit(task)
        return True

    def _free_worker(self) -> int | None:
        """The next in turn whose stream goes on or, out of order, the one with the least to do."""
        marks, first = self._position.marks, self._position.next_worker
        turns = [*range(first, len(marks)), *range(first)]
        active: list[int] = [worker for worker in turns if not marks[worker].get("ended")]
        if self._in_order or not active:
            return active[0] if active else None
        busy = [task.worker for task in self._pending]
        return min(active, key=busy.count)

    def _wait(self) -> Task:
        pending, timeout = self._pending, self._timeout
        deadline = time.monotonic() + timeout if timeout else None
        while True:
            self._runner.wait(TICK if deadline is None else max(deadline - time.monotonic(), 0))
            if pending[0].status is not None:
                return pending[0]
            if not self._in_order:
                for task in pending:
                    if task.status is not None:
                        return task
            if deadline is not None and time.monotonic() >= deadline:
                error = RuntimeError(f"DataLoader timed out after {timeout} seconds")
                error._timed_out = True  # type: ignore[attr-defined]
                raise error

    def _deliver(self, task: Task) -> Any:
        position, status = self._position, task.status
        if task is self._pending[0]:
            self._pending.popleft()
        else:
            self._pending.remove(task)
        mark = position.marks[task.worker]
        if task.changes:
            mark.update(task.changes)
        if status == END:
            mark["ended"] = True
        if self._depth:
            self._dispatch()
        if status == BATCH and not task.prepared:
            self._prepare(task)
        self._order.delivered(task)
        if task.incidents:
            self._settle(task)
        if status == ERROR:
            assert task.error is not None
            caught, task.error = task.error, None
            raise caught.rebuild()
        if status != BATCH:
            return _NO_BATCH
        position.delivered += 1
        if self._reported_length is not None and self._job.stream:
            self._check_length(self._reported_length)
        batch = task.take_batch()
        if self._stager is not None:
            self._prepare_next()
            batch = self._stager.finish(batch)
        if (not self._pending and self._depth) or (self._account.counts and self._was_last(task)):
            self._wind_up()
        return batch

    def _prepare(self, task: Task) -> None:
        job = self._job
        indices = () if job.stream else task.indices if job.batched else (task.indices,)
        batch, incidents = self._history.steady(task.take_batch(), job.dataset, indices)
        if incidents:
            task.incidents = [*task.incidents, *incidents]
        task.batch = batch if self._stager is None else self._stager.start(batch)
        task.prepared = True

    def _prepare_next(self) -> None:
        """Pin and copy the next batch while the user works on this one."""
        if self._pending:
            self._runner.wait(0)
            task = self._pending[0]
            if task.status == BATCH and not task.prepared:
                try:
                    self._prepare(task)
                except Exception as error:  # it belongs to that batch's turn
                    task.status, task.error = ERROR, Caught(error)

    def _settle(self, task: Task) -> None:
        incidents, task.incidents = task.incidents, ()
        if self._job.mode == "skip" and not self._job.stream and any(i.lost for i in incidents):
            self._history.ledger.warn(
                "skip",
                "a bad sample is skipped, so its batch is shorter and outputs no longer line up "
                'with the dataset\'s rows. `.faults` has the indices; on_error="replace" keeps '
                "batches whole.",
            )
        self._account.settle(incidents, task.worker if self._job.stream else None)

    def _was_last(self, task: Task) -> bool:
        if self._depth or self._job.stream:
            return False
        if self._batches is None:
            self._batches = length_of(self._index_sampler) or 0
        return task.number + 1 == self._batches

    def _check_length(self, reported: int) -> None:
        if (count := self._position.delivered) > reported:
            warnings.warn(
                f"Length of IterableDataset {self._dataset} was reported to be {reported}"
                f"(when accessing len(dataloader)), but {count} samples have been fetched. For "
                "multiprocessing data-loading, this means that each worker yields more than its "
                "own share: see get_worker_info().",
                stacklevel=5,
            )

    def _wind_up(self) -> None:
        """Many loops never ask for one batch more than there is, so this comes with the last."""
        if self._persistent_workers:
            self._runner.flush_output()
        else:
            self._running.pause()
        self._account.summarise()

    def _finish(self) -> None:
        position, first_time = self._position, not self._position.finished
        position.finished = True
        self._wind_up()
        all_lost = self._account.lost and not position.delivered
        if first_time and all_lost and self._job.mode != "raise":
            example = next(iter(self._account.lost.values()))
            raise LoadError(
                f"robustload: no sample could be loaded; {example.sample}: {example.message}"
            )
        raise StopIteration
