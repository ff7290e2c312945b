"""What is profiled: a dataset or a loader, and the settings that a profile may change."""

from typing import Any, NamedTuple

from torch.utils import data

from robustload._faults import classify
from robustload._frameworks.arguments import arguments_of
from robustload._loader.dataloader import DataLoader, options_of
from robustload._loader.options import NAMES, LoadOptions
from robustload._scan.options import UsageError
from robustload._scan.sources.factory import Factory
from robustload._user.dataset_info import length_of

_BATCH_SIZE = 32
_DATA = (data.DataLoader, data.Dataset)


class Settings(NamedTuple):
    num_workers: int
    persistent_workers: bool = False
    cache: bool = False
    one_thread: bool = False
    """Each worker limits BLAS, OpenMP and OpenCV to one thread."""

    def in_words(self, earlier: "Settings | None" = None) -> str:
        """What differs from `earlier`, or else the worker count and whatever is turned on."""
        words = [f"{name}={value}" for name, value in self._asdict().items()]
        words[-1] = "one thread a worker"
        changes = zip(words, self, earlier or Settings(-1), strict=True)
        return ", ".join(word for word, new, old in changes if new != old)


class Target:
    """The loader that `module:factory` gives, or a plain one round its dataset. That loader is
    never iterated. `step` is the seconds that training takes for a batch, where the user says."""

    def __init__(self, name: str, batch_size: int | None, step: float | None = None) -> None:
        if not all(name.rpartition(":")):
            raise UsageError(
                f"{name!r} is not module:factory. Name a dataset, a DataLoader, or a function "
                "that makes one without arguments, as in train:make_loader or train.py:dataset."
            )
        self.name, self.factory, self.step = name, Factory(name), step
        found = _loader_in(self.factory.made())
        if found is not None and batch_size is not None:
            raise UsageError(f"{name} gives a DataLoader, so set the batch size there.")
        loader: Any = found[1] if found else _plain_loader(self.factory, batch_size)
        self.within = found[0] if found else None
        """The attributes that lead to the factory's loader, as in `.loader`, if it gives one."""
        options = options_of(loader) if isinstance(loader, DataLoader) else LoadOptions()
        self.arguments = arguments_of(loader) | {one: getattr(options, one) for one in NAMES}
        self.settings = Settings(loader.num_workers, loader.persistent_workers, bool(options.cache))
        self.loader, self.is_stream = loader, isinstance(loader.dataset, data.IterableDataset)
        self.batches = length_of(loader) or None
        """In an epoch, where the loader can tell, or a stream has been seen to end."""
        self.may_repeat = self.is_stream and loader.num_workers < 2
        """A stream that does not split itself gives every sample once for each worker."""


def _plain_loader(factory: Factory, batch_size: int | None) -> Any:
    made, name = factory.made(), factory.target
    members = made.values() if isinstance(made, dict) else made
    if isinstance(made, tuple | list | dict) and isinstance(next(iter(members), None), _DATA):
        raise UsageError(
            f"{name} gives a {type(made).__name__} of datasets or loaders. Name a function "
            "that returns one of them."
        )
    dataset = factory.dataset()
    try:
        shuffle = not isinstance(dataset, data.IterableDataset) and len(dataset) > 0
        return DataLoader(dataset, batch_size or _BATCH_SIZE, shuffle)
    except Exception as error:
        raise UsageError(f"{name} cannot be loaded: {classify.describe(error)}") from None


def _loader_in(made: Any, depth: int = 3) -> tuple[str, Any] | None:
    """The loader that this is or wraps, as timm's `PrefetchLoader` does, and the way to it."""
    if isinstance(made, data.DataLoader):
        return "", made
    is_dataset = isinstance(made, data.Dataset) or hasattr(made, "__getitem__")
    if not depth or is_dataset or not hasattr(made, "__iter__"):
        return None
    found = [
        (f".{name}{inner[0]}", inner[1])
        for name, value in getattr(made, "__dict__", {}).items()
        if (inner := _loader_in(value, depth - 1)) is not None
    ]
    return found[0] if len({id(loader) for _, loader in found}) == 1 else None
