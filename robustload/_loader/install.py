"""`install`: make every torch `DataLoader` iterate as ours does.

Importing this module, and calling `install`, loads neither torch nor a decoder. torch's class is
patched once torch has been imported, and the loader's code is imported when a loader is first made.
"""

import functools
import sys
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, Self

from robustload._faults.types import Fault, FaultList
from robustload._import_hook import ImportHook
from robustload._loader import active

_OFFERED = ("last_batch", "recent_batches", "stats", "gather", "state_dict", "load_state_dict")
_FIT_LOOPS = ("lightning.pytorch.loops.fit_loop", "pytorch_lightning.loops.fit_loop")


class Installation(active.Settings):
    """What `install` returns. As a context manager, it uninstalls at the end of the block."""

    def __init__(self, options: Mapping[str, Any], caller: str) -> None:
        super().__init__(options, caller)
        active.installations.append(self)
        active.forget_persistent_iterators()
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
        if self in active.installations:
            active.installations.remove(self)
            active.forget_persistent_iterators()
        if not active.installations:
            _imported.remove()
            _unpatch_torch()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.uninstall()


def install(**options: Any) -> Installation:
    """From now on every torch `DataLoader`, of any subclass, iterates as robustload's does.

    The options are those that `robustload.DataLoader` adds to torch's. They also apply to a
    `robustload.DataLoader`, wherever that has left an option at its default. A later `install`
    adds its options to those of an earlier one. Only this process and its forks are affected.
    """
    return Installation(options, "robustload.install")


_ABSENT = object()
_patched: dict[tuple[type, str], tuple[Any, Any]] = {}
"""For each attribute of a class: what torch had there, and what stands in its place."""


def _patch_torch_when_imported() -> None:
    if "torch.utils.data" in sys.modules:
        _patch_torch()
    _imported.install()


def _patch_torch() -> None:
    from torch.utils.data import DataLoader

    from robustload._torch import BaseIterator

    wanted: dict[tuple[type, str], Any] = {
        (DataLoader, "__init__"): _handled_by("init", DataLoader.__init__),
        (DataLoader, "__iter__"): _handled_by("iterate", DataLoader.__iter__),
        (DataLoader, "_get_iterator"): _handled_by("get_iterator", DataLoader._get_iterator),
        (BaseIterator, "__init__"): _handled_by("init_iterator", BaseIterator.__init__),
        (DataLoader, "__getattr__"): _getattr,
    }
    for module in _FIT_LOOPS:
        if (loop := getattr(sys.modules.get(module), "_FitLoop", None)) is not None:
            for name in ("on_save_checkpoint", "on_load_checkpoint"):
                wanted[loop, name] = _handled_by(name, getattr(loop, name))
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


_imported = ImportHook(_patch_torch)
_imported.modules.update(("torch", *_FIT_LOOPS))


def _handled_by(handler: str, original: Callable[..., Any]) -> Callable[..., Any]:
    """A method that calls the function named `handler` in `installed.py`, with torch's method."""

    @functools.wraps(original)
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not active.installations:
            return original(self, *args, **kwargs)
        from robustload._loader import installed

        return getattr(installed, handler)(original, self, *args, **kwargs)

    return method


def _getattr(loader: Any, name: str) -> Any:
    """torch's class gets no new names: a framework that found a `state_dict` there would rely on
    it in every subclass, and after `uninstall`. So any other attribute of the name comes first."""
    from torch.utils.data import DataLoader

    if (later := getattr(super(DataLoader, loader), "__getattr__", None)) is not None:
        with suppress(AttributeError):
            return later(name)
    if name not in _OFFERED or hasattr(type(loader), name):
        return object.__getattribute__(loader, name)  # for its own error
    from robustload._loader import installed

    return installed.offered(loader, name)
