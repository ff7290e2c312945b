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
from torch.utils.data import Dataset, Sampler

from robustload._device import stager
from robustload._epoch.batches import BatchInfo
from robustload._epoch.gather import Gathered
from robustload._epoch.stats import EpochStats
from robustload._faults.log import FaultLog
from robustload._faults.types import Fault, FaultList
from robustload._labels.checker import LabelChecker
from robustload._loader import iterator, mistakes, stripping
from robustload._loader.keeper import ATTRIBUTE, Keeper, keeper_of
from robustload._loader.options import DEFAULT_TIMEOUT, NAMES, LoadOptions

_ONLY_IF_GIVEN = ("cache", "cache_bytes", "value_range", "equal_steps", "fuse")
"""A subclass may test for an attribute of such a name, and fill it later. So in a subclass these
attributes stand for the options only where those are given."""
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
            batch is shorter. `"raise"`: the run stops. `"auto"`: replace in training and its
            validation, skip a sample that carries its name, and stop any other pass in fixed order.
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
        equal_steps: With a stream on several ranks, end every rank's epoch with the first that runs
            dry (`True`), or with the last, while the others repeat batches (`"pad"`).
        fuse: In workers, run a torchvision `Compose` by a faster route that gives the same bits.
    """

    __module__ = "robustload"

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
        equal_steps: bool | Literal["pad"] = False,
        fuse: bool = True,
    ) -> None:
        arguments = locals()
        given = LoadOptions(**{name: arguments[name] for name in NAMES})
        del arguments
        if labels is not None:
            LabelChecker(labels, dataset)
        if device is not None:
            stager.check(device)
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
        names = {name for name in NAMES if name not in vars(self) and not hasattr(type(self), name)}
        if type(self) is not DataLoader:
            names -= {
                name
                for name in _ONLY_IF_GIVEN
                if getattr(given, name) is getattr(LoadOptions, name)
            }
        for name in names:
            setattr(self, name, getattr(given, name))
        keeper = vars(self)[ATTRIBUTE] = Keeper(FaultLog(quarantine_dir), given, frozenset(names))
        keeper.follow_rebuilding(self)
        mistakes.watch_set_epoch(self)

    @_Overridable
    def faults(self) -> list[Fault]:
        """The latest 10,000 faults, oldest first."""
        return FaultList(keeper_of(self).log.faults)

    @_Overridable
    def fault_counts(self) -> Counter[str]:
        """How many faults there have been, by action."""
        return keeper_of(self).log.counts.copy()

    @_Overridable
    def last_batch(self) -> BatchInfo | None:
        """The samples of the batch that the loop was given last."""
        return keeper_of(self).batches.last_batch

    @_Overridable
    def recent_batches(self) -> list[BatchInfo]:
        """The samples of the latest 1,000 batches, oldest first."""
        return keeper_of(self).batches.recent_batches

    @_Overridable
    def stats(self) -> EpochStats | None:
        """Where the time of the current or last epoch went, or `None` before the first."""
        return keeper_of(self).stats(self)

    def gather(self, outputs: Iterable[Any]) -> Gathered:
        """Put the outputs of the epoch just run in the dataset's order, one row for each sample.

        `outputs` has a tensor, or a dict or tuple of tensors, for each batch. Substitutes and a
        sampler's padding are left out. With several ranks, every rank calls this and gets all rows.
        """
        return keeper_of(self).gather(self, outputs)

    def state_dict(self) -> dict[str, Any]:
        """Where the latest iterator stands, as of the last batch that it delivered.

        The state has the global random generators, the workers', the loader's, and those that the
        sampler and the dataset hold. The sampler comes back through its own or its iterator's
        `state_dict`, or else by drawing its indices again. Of one that draws from the global
        generators as it goes, the last 64 draws are kept. If it yields objects of its own classes,
        `torch.load` needs `weights_only=False`.
        """
        return keeper_of(self).state_dict(self)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Have the next iterator go on from a saved state.

        When that iterator starts, it also sets the random generators, the global ones included. A
        map-style dataset loads nothing that was consumed. Another dataset length is refused. So is
        another batch size, unless the number of ranks changes too, and in mid-epoch another
        `drop_last`.
        """
        keeper_of(self).load_state_dict(self, state_dict)

    def __iter__(self) -> Any:
        return iterator.iterate(self, lambda _: super(DataLoader, self).__iter__())

    def _get_iterator(self) -> Any:
        return iterator.make(self)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_iterator": None}


def options_of(loader: DataLoader[Any]) -> LoadOptions:
    """A loader's own options, as they are now."""
    return keeper_of(loader).own_options(loader) or LoadOptions()


def _noting_own_names(init: Callable[..., None]) -> Callable[..., None]:
    """A subclass that was written for torch may have its own `device` or `retries`. What its
    `__init__` leaves in such an attribute is no option."""

    @functools.wraps(init)
    def wrapper(self: DataLoader[Any], /, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **kwargs)
        if (keeper := vars(self).get(ATTRIBUTE)) is not None and keeper.in_attributes:
            own = {
                n for n in keeper.in_attributes if vars(self).get(n) is not getattr(keeper.given, n)
            }
            keeper.in_attributes -= own

    return wrapper
