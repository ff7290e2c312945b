"""The installations that are in force, and what they mean for a loader. This imports no torch."""

import os
from collections import Counter, deque
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from robustload._faults.text import logger
from robustload._faults.types import Fault
from robustload._loader.options import NAMES, LoadOptions

_T = TypeVar("_T")
_KEPT_FAULTS = 10_000
_DEFAULTS = LoadOptions()
NextBatch = Callable[[], tuple[Any, Any]]
"""Gives a batch, and the epoch's position after it."""


class Settings:
    """The options of one `install`, and what has happened under it."""

    _totals_folder: Path | None = None
    """Where each process is to store the totals of its loaders."""

    def __init__(self, options: Mapping[str, Any], caller: str) -> None:
        if unknown := sorted(options.keys() - set(NAMES)):
            raise TypeError(
                f"{caller} has no option {unknown[0]!r}. Its options are {', '.join(NAMES)}; "
                "torch's own arguments stay with each DataLoader."
            )
        LoadOptions(**options)
        self._options, self._caller = dict(options), caller
        if directory := options.get("quarantine_dir"):
            self._options["quarantine_dir"] = os.path.abspath(os.path.expanduser(directory))
        self._faults: deque[Fault] = deque(maxlen=_KEPT_FAULTS)
        self._counts: Counter[str] = Counter()
        self._left_alone: set[str] = set()
        self._said: dict[str, Any] = {}

    def _note_fault(self, fault: Fault, loader_name: str | None) -> None:
        self._faults.append(fault)
        self._counts[fault.action] += 1

    def _note_loader(self, loader: Any) -> None:
        """A protected loader is about to make an iterator."""

    def _note_epoch(self, loader: Any, next_batch: NextBatch, clock: Any) -> NextBatch:
        """An epoch is about to start. Returns what is to be called for each of its batches."""
        return next_batch

    def _note_dropped(self, keeper: Any) -> None:
        """The program has let go of an iterator. `keeper` is that of its loader."""

    def _note_left_alone(self, name: str) -> None:
        self._left_alone.add(name)


installations: list[Settings] = []
"""Oldest first."""
_iterated: WeakValueDictionary[int, Any] = WeakValueDictionary()
"""The loaders whose persistent workers were started under them."""


def options_for(own: LoadOptions | None, loader_name: str | None = None) -> LoadOptions:
    """The options in force for a loader. `own` are those of a `robustload.DataLoader`."""
    if not (now := tuple(installations)):
        return own or _DEFAULTS
    own = own or LoadOptions(caller=now[-1]._caller)
    given = {name: value for one in now for name, value in one._options.items()}
    options = replace(own, **{name: given[name] for name in given if _is_default(own, name)})
    return replace(options, on_fault=counting_faults(options.on_fault, loader_name))


def counting_faults(
    on_fault: Callable[[Fault], object] | None, loader_name: str | None = None
) -> Callable[[Fault], None]:
    """A callback that gives a fault to each installation that is active now, and to `on_fault`."""
    now = tuple(installations)

    def callback(fault: Fault) -> None:
        for installation in now:
            installation._note_fault(fault, loader_name)
        if on_fault is not None:
            on_fault(fault)

    return callback


def _is_default(options: LoadOptions, name: str) -> bool:
    value, default = getattr(options, name), getattr(_DEFAULTS, name)
    return type(value) is type(default) and bool(value == default)


def note_iteration(loader: Any) -> None:
    """A loader is making an iterator under the installations that are active now."""
    if installations and loader.persistent_workers:
        _iterated[id(loader)] = loader
    for installation in installations:
        installation._note_loader(loader)


def note_epoch(loader: Any, next_batch: NextBatch, clock: Any) -> NextBatch:
    for installation in installations:
        next_batch = installation._note_epoch(loader, next_batch, clock)
    return next_batch


def said_about(loader_name: str, own: _T) -> _T:
    """What has been logged about loaders of this name. A program may make one for each round."""
    return installations[-1]._said.setdefault(loader_name, own) if installations else own


def forget_persistent_iterators() -> None:
    """Persistent workers keep the options that they were started with."""
    while _iterated:
        _iterated.popitem()[1]._iterator = None


def leave_alone(loader: Any) -> None:
    """Warn, once for each class, of a loader that iterates in a way of its own."""
    name = f"{type(loader).__module__}.{type(loader).__qualname__}"
    if installations and name not in installations[-1]._left_alone:
        installations[-1]._note_left_alone(name)
        logger.warning(
            "robustload: %s has an iterator or workers of its own, on which its batches and its "
            "state depend. So it is left alone, and a bad sample or a crash will stop it. To "
            "protect it, wrap its dataset in robustload.RobustDataset.",
            name,
        )
