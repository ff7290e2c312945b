"""Let a framework build its plain loader, then make ours from that one's arguments.

So sharding and seeding stay the framework's, and clean data gives the batches that it would give.
"""

import inspect
from typing import Any, NoReturn

import torch
from torch.utils.data import IterableDataset

from robustload._loader.dataloader import DataLoader, options_of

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


def _sampling(plain: Any) -> dict[str, Any]:
    if plain.batch_size is None and plain.batch_sampler is not None:
        return {"batch_sampler": plain.batch_sampler}
    sampler = None if isinstance(plain.dataset, IterableDataset) else plain.sampler
    return {"sampler": sampler, "batch_size": plain.batch_size, "drop_last": plain.drop_last}


def rebuild(plain: Any, source: Any, kind: type[DataLoader[Any]] = DataLoader) -> DataLoader[Any]:
    """Ours in the place of `plain`. A `source` of ours gives its options and gets the faults."""
    arguments = {name: getattr(plain, name) for name in _COPIED} | _sampling(plain)
    if not isinstance(source, DataLoader):
        return kind(**arguments)
    loader = kind(**arguments, **{name: getattr(options_of(source), name) for name in OPTIONS})
    loader._history.log.count_with(source._history.log)
    return loader


def refit(prepared: Any, source: Any) -> Any:
    """Put ours inside what Accelerate has made."""
    shell = getattr(prepared, "dataloader", prepared)  # XLA has one wrapper more
    base = getattr(shell, "base_dataloader", None)
    if base is None:
        return rebuild(prepared, source)
    if isinstance(base, DataLoader):
        return prepared
    if shell.use_stateful_dataloader:
        shell.base_dataloader = rebuild(base, source)
        shell.dl_state_dict = shell.base_dataloader.state_dict()
    else:
        shell.base_dataloader = rebuild(base, source, _WithoutState)
    return prepared
