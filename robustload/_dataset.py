"""`RobustDataset`: the loader's protection, for a loader that the user cannot swap."""

import multiprocessing.util
import os
import random
import threading
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

import torch
from torch.utils.data import Dataset, IterableDataset

from robustload._epoch import settings
from robustload._faults import policy
from robustload._faults.incident import Incident, key_of
from robustload._faults.ledger import Account, Ledger
from robustload._faults.types import Fault
from robustload._fetch import sources
from robustload._fetch.job import BATCH, Job
from robustload._labels.checker import LabelChecker
from robustload._workers.leases import Kept
from robustload._workers.local import Local
from robustload._workers.pool import Pool, make_pool
from robustload._workers.seat import TICK
from robustload._workers.task import Task, detached

_T_co = TypeVar("_T_co", covariant=True)
_RECENT = 1024
_TALLY_SLOTS = 2**20


def _unchanged(samples: Any) -> Any:
    return samples


class _Guard:
    """The arguments, and the ledger that all threads of a process share."""

    def __init__(self, job: Job, ledger: Ledger, **arguments: Any) -> None:
        self.job, self.ledger = job, ledger
        self.max_bad: float | None = arguments["max_bad"]
        self.isolate: bool = arguments["isolate"]
        self.timeout = settings.sample_timeout(arguments["sample_timeout"], job.stream)
        self.on_fault: Callable[[Fault], object] | None = arguments["on_fault"]
        self.length = None if job.stream else sources.length_of(job.dataset)
        # The other loader's workers each have a copy of us, and share one budget through this.
        self._lost = torch.zeros(min(self.length or 0, _TALLY_SLOTS), dtype=torch.bool)
        self._lost.share_memory_()  # type: ignore[no-untyped-call]

    def tally(self, incident: Incident) -> int:
        key = key_of(incident.index)
        if isinstance(key, int) and len(self._lost):
            self._lost[key % len(self._lost)] = True
        return int(self._lost.sum())


class _Session:
    """One thread's use of the dataset, in one process."""

    def __init__(self, guard: _Guard) -> None:
        job, ledger = guard.job, guard.ledger
        ledger.archive.refresh()
        self._guard = guard
        self._recent: deque[Any] = deque(maxlen=_RECENT)
        self._chance = random.Random(0)
        self._seen = 0
        self._account = Account(
            ledger=ledger,
            epoch=0,
            rank=settings.ranks()[1],
            max_bad=guard.max_bad,
            allowance=self._allowance,
            label_of=sources.Labels(None if job.stream else job.dataset),
            judge_labels=(job.checker or LabelChecker(None, job.dataset)).verdict,
            on_fault=guard.on_fault,
            tally=guard.tally,
        )
        self.runner: Local | Pool = (
            make_pool(job, ledger.known, guard.timeout, Kept())
            if guard.isolate
            else Local(job, ledger.known)
        )
        self.runner.begin(self._account, self._substitute, [{}], None)

    def run(self, indices: Any) -> Task:
        task = Task(0, 0, indices if indices is None else detached(indices))
        try:
            self.runner.submit(task)
            while task.status is None:
                self.runner.wait(TICK)
        except BaseException:
            self.close()
            raise
        if self._guard.job.stream:
            self._seen += 1
        else:
            self._seen += len(indices)
            self._recent.extend(indices)
        self._account.settle(task.incidents)
        if task.error is not None:
            raise task.error.rebuild()
        return task

    def close(self) -> None:
        self.runner.stop()
        if isinstance(self.runner, Pool):
            self.runner.drain()
        self._account.summarise()

    def _allowance(self) -> float:
        length = self._guard.length
        return policy.allowance(
            self._guard.max_bad, length or self._seen, counted_so_far=not length
        )

    def _substitute(self, task: Task, taken: list[Any], bad: set[Hashable]) -> list[Any]:
        """An index that the other loader has asked for. Any other only when none of them loads."""
        anywhere = sources.probes(self._guard.job.dataset, task.indices[0], _RECENT)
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
    _guard: _Guard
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
        sample_timeout: float | None = settings.DEFAULT_TIMEOUT,
        on_fault: Callable[[Fault], object] | None = None,
    ) -> None:
        settings.check_policy(retries, max_bad, sample_timeout, on_fault)
        stream = isinstance(dataset, IterableDataset)
        job = Job(
            dataset=dataset,
            collate_fn=_unchanged,
            batched=not stream,
            stream=stream,
            drop_last=False,
            mode="replace",
            keep_batches=settings.ranks()[0] > 1,
            retries=retries,
            rescue=rescue,
            checker=None if labels is None else LabelChecker(labels, dataset),
            tracks_state=stream,
        )
        guard = _Guard(
            job,
            Ledger(quarantine_dir),
            max_bad=max_bad,
            isolate=isolate,
            sample_timeout=sample_timeout,
            on_fault=on_fault,
        )
        vars(self).update(dataset=dataset, _guard=guard, _applied_labels=labels, _sessions={})

    @property
    def faults(self) -> list[Fault]:
        """The latest 10,000 faults in this process, oldest first."""
        return list(self._guard.ledger.faults)

    @property
    def fault_counts(self) -> Counter[str]:
        """How many faults there have been in this process, by action."""
        return self._guard.ledger.counts.copy()

    def sample_path(self, index: Any) -> str | tuple[str, ...] | None:
        paths = sources.paths_of(self.dataset, index)
        return paths[0] if len(paths) == 1 else paths or None

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: Any) -> _T_co:
        length = self._guard.length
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
            session = self._sessions[key] = _Session(self._guard)
            multiprocessing.util.Finalize(self, session.close, exitpriority=10)
        return session.run(indices).take_batch()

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

    def _renew_children(self) -> None:
        """An isolated child has a copy of the dataset from before the change."""
        for session in self._sessions.values():
            session.runner.stop()


class _RobustStream(RobustDataset[_T_co], IterableDataset[_T_co]):
    def __iter__(self) -> Iterator[_T_co]:
        session = _Session(self._guard)
        try:
            while (task := session.run(None)).status == BATCH:
                yield task.take_batch()
        finally:
            session.close()
