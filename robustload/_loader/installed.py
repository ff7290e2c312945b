"""What the methods of torch's `DataLoader` do under `install`. Each gets torch's own method first.

All that is kept for a loader lies in one private attribute, so a subclass's names are never used.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from robustload import _torch
from robustload._faults.log import FaultLog
from robustload._loader import install, mistakes
from robustload._loader.callers import rebuilt_from
from robustload._loader.dataloader import DataLoader, options_of
from robustload._loader.history import History
from robustload._loader.iterator import EpochIterator
from robustload._loader.options import LoadOptions

_ATTRIBUTE = "_robustload"


@dataclass
class _Kept:
    history: History
    own_options: LoadOptions | None = None
    """The options of the `robustload.DataLoader` that a framework has made this loader from."""

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle or a deep copy of the loader holds `None` here, and nothing of robustload."""
        return type(None), ()


def _kept(loader: Any) -> _Kept:
    kept: _Kept | None = vars(loader).get(_ATTRIBUTE)
    if kept is None:
        kept = vars(loader)[_ATTRIBUTE] = _Kept(History(FaultLog(None)))
    return kept


def history_of(loader: Any) -> History:
    """The history of a loader of ours or of torch's, or of Ray's copy of either."""
    history = vars(loader).get("_history")
    return history if isinstance(history, History) else _kept(loader).history


def init(original: Callable[..., None], loader: Any, /, *args: Any, **kwargs: Any) -> None:
    original(loader, *args, **kwargs)
    if isinstance(loader, DataLoader):
        return
    kept = _kept(loader)
    mistakes.watch_set_epoch(loader)
    if (source := rebuilt_from(loader)) is not None:
        kept.history.report_to(history_of(source))
        ours = isinstance(source, DataLoader)
        kept.own_options = options_of(source) if ours else _kept(source).own_options


def iterate(original: Callable[[Any], Any], loader: Any) -> Any:
    if type(getattr(loader, "_iterator", None)) is _torch.WorkersIterator:
        loader._iterator = None  # persistent workers from before `install`
    iterator = original(loader)
    if not isinstance(iterator, EpochIterator) and not _wraps_torchs_iterator(loader):
        install.leave_alone(loader)
    return iterator


def _wraps_torchs_iterator(loader: Any) -> bool:
    """A subclass's `_get_iterator` may return its own wrapper round the one that it inherits."""
    return history_of(loader).epoch is not None


def get_iterator(original: Callable[[Any], Any], loader: Any) -> EpochIterator:
    if loader.num_workers:
        loader.check_worker_number_rationality()
    kept = _kept(loader)
    options = install.options_for(kept.own_options)
    install.note_iteration(loader)
    kept.history.log.record_in(options.quarantine_dir)
    return EpochIterator(loader, kept.history, lambda _: options)


def init_iterator(
    original: Callable[..., None], iterator: Any, /, loader: Any, *args: Any, **kwargs: Any
) -> None:
    """torchdata's and fastai's loaders pass through none of the other methods."""
    if not isinstance(iterator, EpochIterator):
        install.leave_alone(loader)
    original(iterator, loader, *args, **kwargs)
