"""`DataLoader`: its arguments, and nothing that runs.

Frameworks rebuild a loader from its signature and its attributes. So every argument is named,
is stored unchanged under its own name, and starts nothing.
"""

import functools
import os
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, Generic, Literal, TypeVar

import torch
from torch.utils.data import Dataset, IterableDataset, Sampler

from robustload._faults.log import FaultLog
from robustload._faults.types import Fault, FaultList
from robustload._labels.checker import LabelChecker
from robustload._loader import device as _device
from robustload._loader import install, lightning, mistakes, old_pickles, options, stripping
from robustload._loader.batch_info import BatchInfo
from robustload._loader.callers import rebuilt_from
from robustload._loader.checkpoint import Checkpoint, copied
from robustload._loader.history import History
from robustload._loader.iterator import EpochIterator
from robustload._loader.options import DEFAULT_TIMEOUT, LoadOptions
from robustload._loader.stats import EpochStats

_NEW_NAMES = ("cache", "cache_bytes", "value_range")
"""A subclass may test for an attribute of such a name, and fill it later. So in a subclass these
attributes stand for the options only where those are given."""
_COMMON_NAMES = ("labels", "device", *_NEW_NAMES)
"""Options whose names a subclass may well have used before it was derived from this class."""
_T = TypeVar("_T")
_T_co = TypeVar("_T_co", covariant=True)


class _Overridable(Generic[_T]):
    """A read-only property that gives way to a subclass's own attribute of the same name."""

    def __init__(self, read: Callable[[Any], _T]) -> None:
        self._read, self.__doc__ = read, read.__doc__

    def __get__(self, loader: Any, kind: type | None = None) -> _T:
        return self if loader is None else self._read(loader)  # type: ignore[return-value]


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
        check_finite: A sample with NaN or infinity in any float field is a fault.
        max_worker_memory: Bytes of private memory past which a worker is replaced between batches.
            `"auto"`: when memory runs short and the worker has grown. `None`: never.
        cache: Keep decoded images: with `True` in memory that the workers share, or in a directory,
            which also serves other ranks and later runs. Either also reads coming files ahead.
        cache_bytes: The cache's greatest size. The default is half of what is free.
        value_range: The stored values that become black and white where a deep image is made 8-bit.
    """

    _state_one_back: dict[str, Any] | None = None
    _subclass_names: frozenset[str] = frozenset()
    """Options whose attribute a subclass uses for something of its own."""

    def __init_subclass__(cls, **arguments: Any) -> None:
        super().__init_subclass__(**arguments)
        if "__init__" in vars(cls):
            cls.__init__ = _noting_own_names(cls.__init__)  # type: ignore[method-assign]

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
        sample_timeout: float | None = DEFAULT_TIMEOUT,
        isolate: bool = False,
        rescue: bool = True,
        labels: Any = None,
        device: str | int | torch.device | None = None,
        on_fault: Callable[[Fault], object] | None = None,
        check_finite: bool = False,
        max_worker_memory: float | Literal["auto"] | None = "auto",
        cache: bool | str | os.PathLike[str] | None = None,
        cache_bytes: float | None = None,
        value_range: tuple[float, float] | None = None,
    ) -> None:
        given = locals()
        self._given = LoadOptions(**{name: given[name] for name in options.NAMES})
        del given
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
            timeout=stripping.plain(timeout),
            worker_init_fn=worker_init_fn,
            multiprocessing_context=multiprocessing_context,
            generator=generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            in_order=in_order,
        )
        self.timeout = stripping.WatchedTimeout(self.timeout)
        self._subclass_names = frozenset(name for name in _COMMON_NAMES if _has(self, name))
        if type(self) is not DataLoader:
            self._subclass_names |= {
                name for name in _NEW_NAMES if getattr(self._given, name) is None
            }
        for name in set(options.NAMES) - self._subclass_names:
            setattr(self, name, getattr(self._given, name))
        self._history = History(FaultLog(quarantine_dir))
        if isinstance(original := rebuilt_from(self), DataLoader):
            self._history.report_to(original._history)
        mistakes.watch_set_epoch(self)

    @property
    def faults(self) -> list[Fault]:
        """The latest 10,000 faults, oldest first."""
        return FaultList(self._history.log.faults)

    @property
    def fault_counts(self) -> Counter[str]:
        """How many faults there have been, by action."""
        return self._history.log.counts.copy()

    @_Overridable
    def last_batch(self) -> BatchInfo | None:
        """The samples of the batch that the loop was given last."""
        return self._history.recent.last_batch

    @_Overridable
    def recent_batches(self) -> list[BatchInfo]:
        """The same for the latest 1,000 batches, oldest first."""
        return self._history.recent.recent_batches

    @_Overridable
    def stats(self) -> EpochStats | None:
        """Where the time of the current or last epoch went."""
        return self._history.stats(self, isinstance(self.dataset, IterableDataset))

    def state_dict(self) -> dict[str, Any]:
        """Where the latest iterator stands, as of the last batch that it delivered."""
        history = self._history
        if (earlier := history.to_resume or history.before_start) is not None:
            return copied(earlier)
        if (fit := lightning.lightning_fit(self)) is not None:
            return fit.state()
        return self._state()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Have the next iterator go on from a saved state. It also restores the random state."""
        if (fit := lightning.lightning_fit(self)) is not None and not fit.accepts(state_dict):
            return
        saved = Checkpoint.from_dict(state_dict)
        saved.check_fits(self)
        self._history.to_resume = copied(state_dict)
        self._history.dtypes.fields.update(saved.dtypes)

    def __iter__(self) -> EpochIterator:
        fit = lightning.lightning_fit(self)
        return self._start() if fit is None else fit.iterate(self._start)  # type: ignore[return-value]

    def _start(self) -> EpochIterator:
        if self._history.to_resume is not None:
            self._iterator = None
        return super().__iter__()  # type: ignore[return-value]

    def _get_iterator(self) -> EpochIterator:
        self.check_worker_number_rationality()
        install.note_iteration(self)
        if options_of(self).quarantine_dir is None:
            self._history.log.record_in(_options_in_force(self).quarantine_dir)
        return EpochIterator(self, self._history, _options_in_force)

    def _state(self, finished: bool = False) -> dict[str, Any]:
        in_main = not self.num_workers and not _options_in_force(self).isolate
        return self._history.checkpoint(self, in_main, finished).to_dict()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_iterator": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if isinstance(old := state["_history"], old_pickles.Attributes):
            self._given = LoadOptions()
            if type(self) is not DataLoader:
                self._subclass_names = frozenset(_NEW_NAMES)
            names = set(options.NAMES) - self._subclass_names
            vars(self).update({name: state.get(name, getattr(self._given, name)) for name in names})
            kept = {name: getattr(old, name) for name in ("epochs", "to_resume")}
            self._history = History(old_pickles.fault_log(vars(old)["ledger"]), **kept)


def options_of(loader: DataLoader[Any]) -> LoadOptions:
    """A loader's options as they are now: setting an attribute changes its option."""
    return LoadOptions(
        **{
            name: getattr(loader._given if name in loader._subclass_names else loader, name)
            for name in options.NAMES
        }
    )


def _options_in_force(loader: DataLoader[Any]) -> LoadOptions:
    return install.options_for(options_of(loader))


def _has(loader: DataLoader[Any], name: str) -> bool:
    return name in vars(loader) or hasattr(type(loader), name)


def _noting_own_names(init: Callable[..., None]) -> Callable[..., None]:
    """A subclass that was written for torch may have its own `device` or `labels`. What its
    `__init__` leaves in such an attribute is no option."""

    @functools.wraps(init)
    def wrapper(self: DataLoader[Any], /, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **kwargs)
        if (given := vars(self).get("_given")) is not None:
            self._subclass_names |= {
                name for name in _COMMON_NAMES if vars(self).get(name) is not getattr(given, name)
            }

    return wrapper
