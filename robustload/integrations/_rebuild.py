"""Let a framework build its plain loader, then make ours from that one's arguments.

So sharding and seeding stay the framework's, and clean data gives the batches that it would give.
"""

import inspect
from typing import Any, NoReturn

import torch
from torch.utils.data import IterableDataset

from robustload._epoch.epoch import Position
from robustload._frameworks.callers import inside_accelerates
from robustload._loader import active
from robustload._loader.dataloader import DataLoader, options_of
from robustload._loader.keeper import keeper_of

_OURS = inspect.signature(DataLoader.__init__).parameters
_TORCHS = inspect.signature(torch.utils.data.DataLoader.__init__).parameters
_SAMPLING = ("batch_size", "shuffle", "sampler", "batch_sampler", "drop_last")
_COPIED = [name for name in _OURS if name in _TORCHS and name not in ("self", *_SAMPLING)]
OPTIONS = [name for name in _OURS if name not in _TORCHS]


class _WithoutState(DataLoader[Any]):
    """Accelerate copies the state at every batch from a loader that has one, wanted or not."""

    @property
    def state_dict(self) -> NoReturn:
        raise AttributeError(
            "state_dict needs DataLoaderConfiguration(use_stateful_dataloader=True)"
        )


class _Dispatched(DataLoader[Any]):
    """Accelerate's dispatcher fetches a round of batches, one for each rank, a step ahead. It takes
    the state before each of them and keeps the last, so a resumed run would lose the others. This
    loader gives the state from the start of the round."""

    _round = 1
    _first = 0
    _at_round_start: dict[str, Any] | None = None

    def __iter__(self) -> Any:
        iterator = super().__iter__()
        self._first, self._at_round_start = self._position().delivered, None
        return iterator

    def state_dict(self) -> dict[str, Any]:
        if self._at_round_start is not None and keeper_of(self).to_resume is None:
            position = self._position()
            if (position.delivered - self._first) % self._round and not position.finished:
                return dict(self._at_round_start)
        self._at_round_start = super().state_dict() if keeper_of(self).epoch else None
        return dict(self._at_round_start or super().state_dict())

    def _position(self) -> Position:
        epoch = keeper_of(self).epoch
        assert epoch is not None
        return epoch.position


def _sampling(plain: Any) -> dict[str, Any]:
    if plain.batch_size is None and plain.batch_sampler is not None:
        return {"batch_sampler": plain.batch_sampler}
    sampler = None if isinstance(plain.dataset, IterableDataset) else plain.sampler
    return {"sampler": sampler, "batch_size": plain.batch_size, "drop_last": plain.drop_last}


def rebuild(plain: Any, source: Any, kind: type[DataLoader[Any]] = DataLoader) -> DataLoader[Any]:
    """Ours in the place of `plain`. A `source` of ours gives its options and gets the faults."""
    arguments = {name: getattr(plain, name) for name in _COPIED} | _sampling(plain)
    if not isinstance(source := inside_accelerates(source), DataLoader):
        loader = kind(**arguments)
        if active.installations:
            keeper_of(loader).report_to(keeper_of(source))
        return loader
    options = options_of(source)
    loader = kind(**arguments, **{name: getattr(options, name) for name in OPTIONS})
    keeper_of(loader).given = options
    keeper_of(loader).report_to(keeper_of(source))
    return loader


def _with_state(shell: Any, base: Any, source: Any) -> DataLoader[Any]:
    dispatches = type(shell).__name__ == "DataLoaderDispatcher"
    if not dispatches or shell.split_batches or getattr(shell, "submesh_tp", None):
        return rebuild(base, source)
    loader: Any = rebuild(base, source, _Dispatched)
    loader._round = shell.state.num_processes
    return loader  # type: ignore[no-any-return]


def refit(prepared: Any, source: Any) -> Any:
    """Put ours inside what Accelerate has made."""
    shell = getattr(prepared, "dataloader", prepared)  # XLA has one wrapper more
    base = getattr(shell, "base_dataloader", None)
    if base is None:
        return rebuild(prepared, source)
    if isinstance(base, DataLoader):
        return prepared
    if shell.use_stateful_dataloader:
        shell.base_dataloader = _with_state(shell, base, source)
        shell.dl_state_dict = shell.base_dataloader.state_dict()
    else:
        shell.base_dataloader = rebuild(base, source, _WithoutState)
    return prepared
