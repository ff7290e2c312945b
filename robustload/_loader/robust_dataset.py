"""`RobustDataset`: the loader's protection, for a loader that the user cannot swap."""

import multiprocessing.util
import os
import random
import threading
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterator
from itertools import islice
from typing import Any, Literal, TypeVar

import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info

from robustload._faults.budget import EpochBudget
from robustload._faults.event import FaultEvent, key_of
from robustload._faults.log import EpochLog, FaultLog
from robustload._faults.types import Fault, FaultList
from robustload._fetch import dataset_info
from robustload._fetch.config import BATCH, BatchResult, FetchConfig, WorkerState
from robustload._labels.checker import LabelChecker
from robustload._loader import install, loader_info, old_pickles
from robustload._loader.options import DEFAULT_TIMEOUT, LoadOptions
from robustload._workers.inline import InlineRunner
from robustload._workers.leases import HeldBuffers
from robustload._workers.open_files import OpenFiles
from robustload._workers.pool import WorkerPool
from robustload._workers.protocol import WorkerConfig
from robustload._workers.starter import Starter
from robustload._workers.task import TICK, Runner, Task, detached

_T_co = TypeVar("_T_co", covariant=True)
_RECENT = 1024
_COUNTED_SAMPLES = 2**20


def _unchanged(samples: Any) -> Any:
    return samples


class _Shared:
    """What all threads of a process share: the settings and the faults."""

    def __init__(self, dataset: Any, options: LoadOptions, log: FaultLog) -> None:
        stream = isinstance(dataset, IterableDataset)
        self.options, self.log = options, log
        self.pid = os.getpid()
        """Of the last process that has used this object."""
        self.config = FetchConfig(
            dataset=dataset,
            collate_fn=_unchanged,
            batched=not stream,
            stream=stream,
            drop_last=False,
            mode="replace",
            keep_batches=loader_info.ranks()[0] > 1,
            retries=options.retries,
            rescue=options.rescue,
            max_bad=options.max_bad,
            checker=None if options.labels is None else LabelChecker(options.labels, dataset),
            check_finite=options.check_finite,
            tracks_state=stream,
        )
        self.length = None if stream else dataset_info.length_of(dataset)
        # The other loader's workers each have a copy of this object, and share one budget here.
        self._lost = torch.zeros(min(self.length or 0, _COUNTED_SAMPLES), dtype=torch.bool)
        self._lost.share_memory_()  # type: ignore[no-untyped-call]

    def count_loss(self, event: FaultEvent) -> int:
        """How many samples all processes have lost, this one included."""
        key = key_of(event.index)
        if isinstance(key, int) and len(self._lost):
            self._lost[key % len(self._lost)] = True
        return int(self._lost.sum())

    def forgive(self, indices: list[Any]) -> None:
        """Samples that load again no longer count as lost."""
        if size := len(self._lost):
            keys = map(key_of, indices)
            self._lost.numpy()[[key % size for key in keys if isinstance(key, int)]] = False


class _Session:
    """One thread's use of the dataset, in one process."""

    def __init__(self, shared: _Shared) -> None:
        config, options, known = shared.config, shared.options, shared.log.known
        shared.log.records.refresh()
        if shared.pid != os.getpid() and (info := get_worker_info()) is not None:
            shared.pid = os.getpid()  # the other loader's worker, which may have been forked
            for notice in OpenFiles.before_fork(config.dataset).make_private(info.num_workers):
                shared.log.warn(notice.topic, notice.message)
        self._shared = shared
        self._recent: deque[Any] = deque(maxlen=_RECENT)
        self._chance = random.Random(0)
        verdict = (config.checker or LabelChecker(None, config.dataset)).verdict
        self._log = EpochLog(
            shared.log,
            EpochBudget(options.max_bad, shared.length, verdict, options.caller, shared.count_loss),
            epoch=0,
            rank=loader_info.ranks()[1],
            dataset_name=type(config.dataset).__qualname__,
            label_of=dataset_info.Labels(None if config.stream else config.dataset),
            on_fault=install.counting_faults(options.on_fault),
        )
        self._state = WorkerState()
        self.runner: Runner
        if options.isolate:
            timeout = options.timeout_for(config.stream)
            worker = WorkerConfig(config, known, max_memory=options.max_worker_memory)
            self.runner = WorkerPool(worker, timeout, HeldBuffers(), Starter())
        else:
            self.runner = InlineRunner(config, known)
        self.runner.begin(self._log, self._substitute, [self._state])

    def run(self, indices: Any) -> tuple[int, Any]:
        """The status and the samples."""
        task, budget = (
            Task(0, 0, indices if indices is None else detached(indices)),
            self._log.budget,
        )
        try:
            if self.runner.closed:
                self.runner.begin(self._log, self._substitute, [self._state])
            self.runner.submit(task)
            while task.result is None:
                self.runner.wait(TICK)
        except BaseException:
            self.close()
            raise
        result: BatchResult = task.result
        if self._shared.config.stream:
            self._state |= result.changes or {}
            budget.seen += 1
        else:
            budget.seen += len(indices)
            self._recent.extend(indices)
            loaded = indices if result.indices is None else result.indices
            self._shared.forgive(list(loaded) if result.status == BATCH else [])
            for index in loaded if budget.lost and result.status == BATCH else ():
                budget.lost.pop((None, key_of(index)), None)
        if (stop := self._log.settle(result.events, [])) is not None:
            raise stop
        if result.error is not None:
            raise result.error.rebuild()
        return result.status, task.take_batch()

    def close(self) -> None:
        self.runner.close()
        self._log.summarise()

    def _substitute(self, task: Task, taken: list[Any], bad: set[Hashable]) -> list[Any]:
        """An index that the other loader has asked for. Any other only when none of them loads."""
        anywhere = islice(
            dataset_info.spread(self._shared.config.dataset, task.indices[0]), _RECENT
        )
        for group in (task.indices, self._recent, anywhere):
            if good := [index for index in group if key_of(index) not in bad]:
                return [self._chance.choice(good)]
        return []


class RobustDataset(Dataset[_T_co]):
    """Wraps a dataset so that a bad sample is retried, rescued or replaced, under any loader.

    The arguments are those of `robustload.DataLoader`. With `isolate=True` the samples load in a
    child process, so that crashes and hangs are survived too. Other attributes are the wrapped
    dataset's, for reading and for writing. `on_fault` is called, and `faults` is kept, in the
    process that asks for the samples: under a loader with workers, that is the worker.
    """

    dataset: Any
    _shared: _Shared
    _sessions: dict[tuple[int, int], _Session]

    def __new__(cls, dataset: Any = None, **arguments: Any) -> "RobustDataset[Any]":
        stream = cls is RobustDataset and isinstance(dataset, IterableDataset)
        return object.__new__(_RobustStream if stream else cls)

    def __init__(
        self,
        dataset: Dataset[_T_co],
        *,
        quarantine_dir: str | os.PathLike[str] | None = None,
        retries: int = 2,
        max_bad: float | None = 0.01,
        rescue: bool = True,
        labels: Any = None,
        isolate: bool = False,
        sample_timeout: float | None = DEFAULT_TIMEOUT,
        on_fault: Callable[[Fault], object] | None = None,
        check_finite: bool = False,
        max_worker_memory: float | Literal["auto"] | None = "auto",
    ) -> None:
        options = LoadOptions(
            quarantine_dir=quarantine_dir,
            retries=retries,
            max_bad=max_bad,
            sample_timeout=sample_timeout,
            isolate=isolate,
            rescue=rescue,
            labels=labels,
            on_fault=on_fault,
            check_finite=check_finite,
            max_worker_memory=max_worker_memory,
            caller="RobustDataset",
        )
        shared = _Shared(dataset, options, FaultLog(quarantine_dir))
        vars(self).update(dataset=dataset, _shared=shared, _applied_labels=labels, _sessions={})

    @property
    def faults(self) -> list[Fault]:
        """The latest 10,000 faults in this process, oldest first."""
        return FaultList(self._shared.log.faults)

    @property
    def fault_counts(self) -> Counter[str]:
        """How many faults there have been in this process, by action."""
        return self._shared.log.counts.copy()

    def sample_path(self, index: Any) -> str | tuple[str, ...] | None:
        paths = dataset_info.paths_of(self.dataset, index)
        return paths[0] if len(paths) == 1 else paths or None

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: Any) -> _T_co:
        length = self._shared.length
        if isinstance(index, int) and length is not None and not -length <= index < length:
            raise IndexError(f"index {index} is outside a dataset of {length} samples")
        samples = self._load([index])
        sample: _T_co = samples[0] if type(samples) is list else self.dataset[index]
        return sample

    def __getitems__(self, indices: list[Any]) -> Any:
        """Without this, torch would find the wrapped dataset's, and go round the wrapper."""
        if type(self).__getitem__ is not RobustDataset.__getitem__:
            return [self[index] for index in indices]
        return self._load(indices)

    def _load(self, indices: list[Any]) -> Any:
        key = os.getpid(), threading.get_ident()
        if (session := self._sessions.get(key)) is None:
            session = self._sessions[key] = _Session(self._shared)
            multiprocessing.util.Finalize(self, session.close, exitpriority=10)
        return session.run(indices)[1]

    def __getattr__(self, name: str) -> Any:
        if "dataset" not in vars(self) or (name.startswith("__") and name.endswith("__")):
            raise AttributeError(name)  # as during unpickling
        if name.startswith(("set_", "load_")):
            self._renew_children()
        return getattr(self.dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if "dataset" not in vars(self) or name in ("__orig_class__", "__class__"):
            object.__setattr__(self, name, value)
        else:
            setattr(self.dataset, name, value)
            self._renew_children()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_sessions": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if (old := state.pop("_guard", None)) is not None:  # pickled by the first release
            options = LoadOptions(
                retries=old.job.retries,
                max_bad=old.max_bad,
                sample_timeout=old.timeout,
                isolate=old.isolate,
                rescue=old.job.rescue,
                labels=state["_applied_labels"],
                on_fault=old.on_fault,
                caller="RobustDataset",
            )
            state["_shared"] = _Shared(state["dataset"], options, old_pickles.fault_log(old.ledger))
        vars(self).update(state)

    def _renew_children(self) -> None:
        """An isolated child has a copy of the dataset from before the change."""
        for session in self._sessions.values():
            session.runner.close()


class _RobustStream(RobustDataset[_T_co], IterableDataset[_T_co]):
    def __iter__(self) -> Iterator[_T_co]:
        session = _Session(self._shared)
        try:
            while (answer := session.run(None))[0] == BATCH:
                yield answer[1]
        finally:
            session.close()
