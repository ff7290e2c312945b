"""What is profiled: a dataset or a loader, and the settings that a profile may change."""

import sys
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils.data import IterableDataset

from robustload._faults import classify
from robustload._loader.dataloader import DataLoader, options_of
from robustload._loader.options import LoadOptions
from robustload._scan.options import UsageError
from robustload._scan.sources.factory import Factory
from robustload._user.dataset_info import length_of

_BATCH_SIZE = 32


class Settings(NamedTuple):
    num_workers: int
    persistent_workers: bool = False
    cache: bool = False
    one_thread: bool = False
    """Each worker limits BLAS, OpenMP and OpenCV to one thread."""

    def changes_from(self, earlier: "Settings | None") -> list[str]:
        """In words. Without `earlier`, the worker count and whatever is turned on."""
        words = [f"{name}={value}" for name, value in zip(self._fields, self, strict=True)]
        words[-1] = "one thread a worker"
        before = earlier or Settings(-1)
        return [word for word, new, old in zip(words, self, before, strict=True) if new != old]


@dataclass(frozen=True)
class Target:
    factory: Factory
    loader: Any
    """The factory's loader, or a plain one around its dataset. It is never iterated."""
    gives_loader: bool
    within: str = ""
    """The attributes that lead from the factory's wrapper to its loader, as in `.loader`."""

    @classmethod
    def open(cls, name: str, batch_size: int | None) -> "Target":
        module, _, attribute = name.rpartition(":")
        if not (module and attribute):
            raise UsageError(
                f"{name!r} is not module:factory. Name a dataset, a DataLoader, or a function "
                "that makes one without arguments, as in train:make_loader or train.py:dataset."
            )
        factory = Factory(name)
        made = factory.made()
        if (found := _loader_in(made)) is not None:
            if batch_size is not None:
                raise UsageError(f"{name} gives a DataLoader, so set the batch size there.")
            return cls(factory, found[1], gives_loader=True, within=found[0])
        if isinstance(made, tuple | list | dict) and any(map(_is_data, _members(made))):
            raise UsageError(
                f"{name} gives a {type(made).__name__} of datasets or loaders. Name a function "
                "that returns one of them."
            )
        dataset = factory.dataset()
        shuffle = not isinstance(dataset, IterableDataset)
        try:
            loader = DataLoader(dataset, batch_size or _BATCH_SIZE, shuffle and len(dataset) > 0)
        except Exception as error:
            raise UsageError(f"{name} cannot be loaded: {classify.describe(error)}") from None
        return cls(factory, loader, gives_loader=False)

    @property
    def is_stream(self) -> bool:
        return isinstance(self.loader.dataset, IterableDataset)

    @property
    def options(self) -> LoadOptions:
        return options_of(self.loader) if isinstance(self.loader, DataLoader) else LoadOptions()

    @property
    def settings(self) -> Settings:
        loader = self.loader
        return Settings(loader.num_workers, loader.persistent_workers, bool(self.options.cache))

    @property
    def caches_in_memory(self) -> bool:
        """Whether a cache, if one is recommended, is not in a directory of the user's."""
        return isinstance(self.options.cache, bool | None)

    @property
    def batches(self) -> int | None:
        """In an epoch, where the loader can tell."""
        return length_of(self.loader) or None


def limit_threads() -> None:
    """torch limits only its own threads in a worker. `code.py` prints these same calls."""
    import threadpoolctl

    threadpoolctl.threadpool_limits(1)
    if "cv2" in sys.modules:
        sys.modules["cv2"].setNumThreads(1)


def _loader_in(made: Any, depth: int = 3) -> tuple[str, Any] | None:
    """The loader that this is or wraps, as timm's `PrefetchLoader` does, and the way to it."""
    if isinstance(made, torch.utils.data.DataLoader):
        return "", made
    if not depth or not hasattr(made, "__iter__") or _is_data(made) or hasattr(made, "__getitem__"):
        return None
    found = [
        (f".{name}{inner[0]}", inner[1])
        for name, value in getattr(made, "__dict__", {}).items()
        if (inner := _loader_in(value, depth - 1)) is not None
    ]
    return found[0] if len({id(loader) for _, loader in found}) == 1 else None


def _members(several: Any) -> list[Any]:
    return list(several.values())[:1] if isinstance(several, dict) else list(several[:1])


def _is_data(thing: object) -> bool:
    return isinstance(thing, torch.utils.data.DataLoader | torch.utils.data.Dataset)
