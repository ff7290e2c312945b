"""What the methods that `install` wraps do. Each is given the original."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from torch.utils import data

from robustload import _torch
from robustload._frameworks import lightning
from robustload._frameworks.callers import asked_by_protocol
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
    # Before Python 3.12 a protocol would find these. A framework that goes by one must not count
    # the loader as stateful, or its checkpoints would load only under `install`, or only without.
    if name != "gather" and (not _offers_state(loader) or asked_by_protocol()):
        raise AttributeError(f"{type(loader).__name__!r} object has no attribute {name!r}")
    return partial(getattr(keeper, name), loader)


def _offers_state(loader: Any) -> bool:
    return iterator.is_inherited(loader) and keeper_of(loader).offers_state


def on_save_checkpoint(original: Callable[[Any], Any], loop: Any) -> Any:
    """Of Lightning's fit loop. The states go under a key that Lightning itself passes over."""
    saved, states = original(loop), {}
    for number, loader in enumerate(lightning.training_loaders(loop)):
        if isinstance(loader, data.DataLoader) and _offers_state(loader):
            fit = lightning.LightningFit(loader, keeper := keeper_of(loader), loop, False)
            with suppress(Exception):  # torch never asks a dataset or a sampler for its state
                if keeper.epoch is not None and not hasattr(type(loader), "state_dict"):
                    states[number] = keeper.to_resume or fit.state()
    return saved | {lightning.STATES: states} if states else saved


def on_load_checkpoint(original: Callable[[Any, Any], None], loop: Any, saved: Any) -> None:
    vars(loop)[lightning.STATES] = dict(saved.get(lightning.STATES, {}))
    original(loop, saved)
