"""What the methods of torch's `DataLoader` do under `install`. Each is given torch's own."""

from collections.abc import Callable
from functools import partial
from typing import Any

from robustload import _torch
from robustload._loader import active, iterator, mistakes
from robustload._loader.dataloader import DataLoader
from robustload._loader.keeper import keeper_of


def init(original: Callable[..., None], loader: Any, /, *args: Any, **kwargs: Any) -> None:
    original(loader, *args, **kwargs)
    if not isinstance(loader, DataLoader):
        keeper_of(loader).follow_rebuilding(loader)
        mistakes.watch_set_epoch(loader)


def iterate(original: Callable[[Any], Any], loader: Any) -> Any:
    if isinstance(loader, DataLoader):
        return original(loader)
    if type(getattr(loader, "_iterator", None)) is _torch.WorkersIterator and iterator.can_protect(
        loader
    ):
        loader._iterator = None  # persistent workers from before `install`
    batches = iterator.iterate(loader, original)
    # A subclass's `_get_iterator` may return its own wrapper round the one that it inherits.
    if keeper_of(loader).epoch is None:
        active.leave_alone(loader)
    return batches


def get_iterator(original: Callable[[Any], Any], loader: Any) -> Any:
    return iterator.make(loader)


def init_iterator(
    original: Callable[..., None], made: Any, /, loader: Any, *args: Any, **kwargs: Any
) -> None:
    """torchdata's and fastai's loaders pass through none of the other methods."""
    if not isinstance(made, iterator.EpochIterator):
        active.leave_alone(loader)
    original(made, loader, *args, **kwargs)


def offered(loader: Any, name: str) -> Any:
    """One of the attributes that `install` adds to torch's loaders."""
    keeper = keeper_of(loader)
    if name in ("last_batch", "recent_batches"):
        return getattr(keeper.batches, name)
    if name == "stats":
        return keeper.stats(loader)
    if name != "gather" and not (keeper.offers_state and iterator.is_inherited(loader)):
        raise AttributeError(f"{type(loader).__name__!r} object has no attribute {name!r}")
    return partial(getattr(keeper, name), loader)
