"""`RobustDataset`: the loader's protection, for a loader that the user cannot swap."""

import multiprocessing.util
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, Literal, TypeVar

from torch.utils.data import Dataset, IterableDataset

from robustload._faults.log import FaultLog
from robustload._faults.types import Fault, FaultList
from robustload._fetch.config import BATCH
from robustload._loader.options import DEFAULT_TIMEOUT, LoadOptions
from robustload._loader.session import Session, Shared
from robustload._user import dataset_info

_T_co = TypeVar("_T_co", covariant=True)


class RobustDataset(Dataset[_T_co]):
    """Wraps a dataset so that a bad sample is retried, rescued or replaced, under any loader.

    The arguments are those of `robustload.DataLoader`. With `isolate=True` the samples load in a
    child process, so that crashes and hangs are survived too. The child gets a new copy of the
    dataset when you set an attribute, or call a method named `set_...` or `load_...`.

    Other attributes are the wrapped dataset's, for reading and for writing. `on_fault` is called,
    and `faults` is kept, in the process that asks for the samples: under a loader with workers,
    that is the worker.
    """

    __module__ = "robustload"

    dataset: Any
    _shared: Shared
    _sessions: dict[tuple[int, int], Session]

    def __new__(cls, dataset: Any = None, **arguments: Any) -> "RobustDataset[Any]":
        stream = cls is RobustDataset and isinstance(dataset, IterableDataset)
        return object.__new__(_RobustStream if stream else cls)

    def __init__(
        self,
        dataset: Dataset[_T_co],
        *,
        quarantine_dir: str | os.PathLike[str] | None = None,
        on_error: Literal["auto", "replace", "raise"] = "auto",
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
        if on_error not in ("auto", "replace", "raise"):
            raise ValueError(
                f'on_error must be "auto", "replace" or "raise", not {on_error!r}: a dataset '
                "cannot leave a sample out. robustload.DataLoader can."
            )
        options = LoadOptions(
            quarantine_dir=quarantine_dir,
            on_error=on_error,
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
        shared = Shared(dataset, options, FaultLog(quarantine_dir))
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
            session = self._sessions[key] = Session(self._shared)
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

    def _renew_children(self) -> None:
        """An isolated child has a copy of the dataset from before the change."""
        for session in self._sessions.values():
            session.renew()


class _RobustStream(RobustDataset[_T_co], IterableDataset[_T_co]):
    def __iter__(self) -> Iterator[_T_co]:
        session = Session(self._shared)
        try:
            while (answer := session.run(None))[0] == BATCH:
                yield answer[1]
        finally:
            session.close()
