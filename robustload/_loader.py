"""`DataLoader`: its arguments, and nothing that runs.

Frameworks rebuild a loader from its signature and its attributes. So every argument is named,
is stored unchanged under its own name, and starts nothing.
"""

import os
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, Literal, TypeVar

import torch
from torch.utils.data import Dataset, Sampler

from robustload import _device
from robustload._epoch import settings, state
from robustload._epoch.iterator import EpochIterator, History
from robustload._faults.ledger import Ledger
from robustload._faults.types import Fault
from robustload._frameworks import lightning, stripping
from robustload._labels.checker import LabelChecker

_T_co = TypeVar("_T_co", covariant=True)


class DataLoader(torch.utils.data.DataLoader[_T_co]):
    """torch's `DataLoader`, which also survives bad samples and dying workers.

    All of torch's arguments have torch's meaning. On clean data the batches are the same.

    Args:
        quarantine_dir: Where entries and crash reports go; made at the first fault. The default is
            `$ROBUSTLOAD_QUARANTINE_DIR`. Without either, faults are logged and kept in memory.
        on_error: What a lost sample leads to. `"replace"`: another takes its place. `"skip"`: the
            batch is shorter. `"raise"`: the run stops. `"auto"`: skip under a sequential sampler,
            else replace.
        retries: Further tries after a fault that may pass.
        max_bad: The share (a float) or number (an int) of samples that an epoch may lose before
            the run stops, or `None` for no limit.
        sample_timeout: Seconds without progress after which a worker counts as hung, or `None`.
            The default does not apply to streams.
        isolate: With `num_workers=0`, load in one child process, so that crashes are survived.
        rescue: Try a failed sample again with its image reads routed to the fallback decoders.
        labels: A label spec, or `{position or key: spec}`, that every sample is checked against.
        device: Deliver batches on this device.
        on_fault: Called in the main process with each `Fault`.
    """

    timeout: Any = stripping.WatchedTimeout()
    _state_one_back: dict[str, Any] | None = None

    def __init__(
        self,
        dataset: Dataset[_T_co],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Sampler[Any] | Iterable[Any] | None = None,
        batch_sampler: Sampler[list[Any]] | Iterable[list[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        quarantine_dir: str | os.PathLike[str] | None = None,
        on_error: Literal["auto", "replace", "skip", "raise"] = "auto",
        retries: int = 2,
        max_bad: float | None = 0.01,
        sample_timeout: float | None = settings.DEFAULT_TIMEOUT,
        isolate: bool = False,
        rescue: bool = True,
        labels: Any = None,
        device: str | int | torch.device | None = None,
        on_fault: Callable[[Fault], object] | None = None,
    ) -> None:
        if on_error not in ("auto", "replace", "skip", "raise"):
            raise ValueError(
                f'on_error must be "auto", "replace", "skip" or "raise", not {on_error!r}'
            )
        settings.check_policy(retries, max_bad, sample_timeout, on_fault)
        if labels is not None:
            LabelChecker(labels, dataset)
        if device is not None:
            _device.check(device)
        super().__init__(
            dataset,
            batch_size=batch_size,
            shuffle=shuffle,
            sampler=sampler,
            batch_sampler=batch_sampler,
            num_workers=num_workers,
            collate_fn=collate_fn,
            pin_memory=pin_memory,
            drop_last=drop_last,
            timeout=timeout,
            worker_init_fn=worker_init_fn,
            multiprocessing_context=multiprocessing_context,
            generator=generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            in_order=in_order,
        )
        self.quarantine_dir = quarantine_dir
        self.on_error = on_error
        self.retries = retries
        self.max_bad = max_bad
        self.sample_timeout = sample_timeout
        self.isolate = isolate
        self.rescue = rescue
        self.labels = labels
        self.device = device
        self.on_fault = on_fault
        self._history = History(Ledger(quarantine_dir))
        if (original := lightning.rebuilt_from(self)) is not None:
            self._report_to(original)

    def _report_to(self, original: "DataLoader[Any]") -> None:
        """Keep the faults where the user looks for them: in the loader that this one replaces."""
        own, other = self._history.ledger, original._history.ledger
        own.faults, own.counts = other.faults, other.counts

    @property
    def faults(self) -> list[Fault]:
        """The latest 10,000 faults, oldest first."""
        return list(self._history.ledger.faults)

    @property
    def fault_counts(self) -> Counter[str]:
        """How many faults there have been, by action."""
        return self._history.ledger.counts.copy()

    def state_dict(self) -> dict[str, Any]:
        """Where the latest iterator stands, as of the last batch that it delivered."""
        history = self._history
        if history.to_resume is not None:
            return state.copied(history.to_resume)
        if (fit := lightning.lightning_fit(self)) is not None:
            return fit.state()
        return state.capture(self, history.position, history.epochs, history.steady.fields)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Have the next iterator go on from a saved state. It also restores the random state."""
        if (fit := lightning.lightning_fit(self)) is not None and not fit.accepts(state_dict):
            return
        state.check(self, state_dict)
        self._history.to_resume = state.copied(state_dict)
        self._history.steady.fields.update(state_dict["dtypes"])

    def __iter__(self) -> EpochIterator:
        fit = lightning.lightning_fit(self)
        return self._start() if fit is None else fit.iterate(self._start)  # type: ignore[return-value]

    def _start(self) -> EpochIterator:
        if self._history.to_resume is not None:
            self._iterator = None
        return super().__iter__()  # type: ignore[return-value]

    def _get_iterator(self) -> EpochIterator:
        self.check_worker_number_rationality()
        return EpochIterator(self, self._history)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_iterator": None}
