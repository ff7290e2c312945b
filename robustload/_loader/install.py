"""`install`: make every torch `DataLoader` iterate as ours does.

Importing this module, and calling `install`, loads neither torch nor a decoder. torch's class is
patched once torch has been imported, and the loader's code is imported when a loader is first made.
"""

import functools
import logging
import os
import sys
from collections import Counter, deque
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Self
from weakref import WeakValueDictionary

from robustload._faults.types import Fault, FaultList
from robustload._import_hook import ImportHook
from robustload._loader.options import NAMES, LoadOptions

_KEPT_FAULTS = 10_000
_DEFAULTS = LoadOptions()

active: list["Installation"] = []
"""The installations in force, oldest first."""


class Installation:
    """What `install` returns. As a context manager, it uninstalls at the end of the block."""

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
        active.append(self)
        _forget_persistent_iterators()
        _patch_torch_when_imported()

    @property
    def faults(self) -> list[Fault]:
        """The latest 10,000 faults of this process's loaders and `RobustDataset`s, oldest first."""
        return FaultList(self._faults)

    @property
    def fault_counts(self) -> Counter[str]:
        """How many faults there have been, by action."""
        return self._counts.copy()

    def uninstall(self) -> None:
        """Undo this `install`. A loop that is running goes on as it began."""
        if self in active:
            active.remove(self)
            _forget_persistent_iterators()
        if not active:
            _torch_imported.remove()
            _unpatch_torch()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.uninstall()

    def _note_fault(self, fault: Fault) -> None:
        self._faults.append(fault)
        self._counts[fault.action] += 1

    def _note_loader(self) -> None:
        """A protected loader is about to be iterated."""

    def _note_left_alone(self, name: str) -> None:
        self._left_alone.add(name)


def install(**options: Any) -> Installation:
    """From now on every torch `DataLoader`, of any subclass, iterates as robustload's does.

    The options are those that `robustload.DataLoader` adds to torch's. They also apply to a
    `robustload.DataLoader`, wherever that has left an option at its default. A later `install`
    adds its options to those of an earlier one. Only this process and its forks are affected.
    """
    return Installation(options, "robustload.install")


def options_for(own: LoadOptions | None) -> LoadOptions:
    """The options in force for a loader. `own` are those of a `robustload.DataLoader`."""
    if not (installations := tuple(active)):
        return own or _DEFAULTS
    own = own or LoadOptions(caller=installations[-1]._caller)
    given = {name: value for one in installations for name, value in one._options.items()}
    options = replace(own, **{name: given[name] for name in given if _is_default(own, name)})
    return replace(options, on_fault=counting_faults(options.on_fault))


def counting_faults(on_fault: Callable[[Fault], object] | None) -> Callable[[Fault], None]:
    """A callback that gives a fault to each installation that is active now, and to `on_fault`."""
    installations = tuple(active)

    def callback(fault: Fault) -> None:
        for installation in installations:
            installation._note_fault(fault)
        if on_fault is not None:
            on_fault(fault)

    return callback


def _is_default(options: LoadOptions, name: str) -> bool:
    value, default = getattr(options, name), getattr(_DEFAULTS, name)
    return type(value) is type(default) and bool(value == default)


_iterated: WeakValueDictionary[int, Any] = WeakValueDictionary()
"""The loaders whose persistent workers were started under the active installations."""


def note_iteration(loader: Any) -> None:
    """A loader is making an iterator under the installations that are active now."""
    if active and loader.persistent_workers:
        _iterated[id(loader)] = loader
    for installation in active:
        installation._note_loader()


def _forget_persistent_iterators() -> None:
    """Persistent workers keep the options that they were started with."""
    while _iterated:
        _iterated.popitem()[1]._iterator = None


def leave_alone(loader: Any) -> None:
    """Warn, once for each class, of a loader that iterates in a way of its own."""
    name = f"{type(loader).__module__}.{type(loader).__qualname__}"
    if active and name not in active[-1]._left_alone:
        active[-1]._note_left_alone(name)
        logging.getLogger("robustload").warning(
            "robustload: %s has an iterator of its own, so it is left alone, and a bad sample or a "
            "crash will stop it. To protect it, wrap its dataset in robustload.RobustDataset.",
            name,
        )


_ABSENT = object()
_patched: dict[tuple[type, str], tuple[Any, Any]] = {}
"""For each attribute of a class: what torch had there, and what stands in its place."""


def _patch_torch_when_imported() -> None:
    if "torch.utils.data" in sys.modules:
        _patch_torch()
    else:
        _torch_imported.install()


def _patch_torch() -> None:
    from torch.utils.data import DataLoader

    from robustload._torch import BaseIterator

    _torch_imported.remove()
    wanted = {
        (DataLoader, "__init__"): _handled_by("init", DataLoader.__init__),
        (DataLoader, "__iter__"): _handled_by("iterate", DataLoader.__iter__),
        (DataLoader, "_get_iterator"): _handled_by("get_iterator", DataLoader._get_iterator),
        (BaseIterator, "__init__"): _handled_by("init_iterator", BaseIterator.__init__),
        (DataLoader, "last_batch"): _Offered("last_batch", DataLoader),
        (DataLoader, "recent_batches"): _Offered("recent_batches", DataLoader),
    }
    for (kind, name), ours in wanted.items():
        if (kind, name) not in _patched:
            _patched[kind, name] = vars(kind).get(name, _ABSENT), ours
            setattr(kind, name, ours)


def _unpatch_torch() -> None:
    """A method that another library has wrapped since stays, and only passes its calls on."""
    for (kind, name), (original, ours) in list(_patched.items()):
        if vars(kind).get(name) is ours and original is _ABSENT:
            delattr(kind, name)
        elif vars(kind).get(name) is ours:
            setattr(kind, name, original)
    _patched.clear()


_torch_imported = ImportHook(_patch_torch)
_torch_imported.modules.add("torch")


def _handled_by(handler: str, original: Callable[..., Any]) -> Callable[..., Any]:
    """A method that calls the function named `handler` in `installed.py`, with torch's method."""

    @functools.wraps(original)
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not active:
            return original(self, *args, **kwargs)
        from robustload._loader import installed

        return getattr(installed, handler)(original, self, *args, **kwargs)

    return method


class _Offered:
    """An attribute of torch's class that gives way to any other of the same name."""

    def __init__(self, name: str, owner: type) -> None:
        self._name, self._owner = name, owner

    def __get__(self, loader: Any, kind: type | None = None) -> Any:
        if loader is None:
            return self
        from robustload._loader import installed

        ours = getattr(installed.history_of(loader).recent, self._name)
        return getattr(super(self._owner, loader), self._name, ours)
