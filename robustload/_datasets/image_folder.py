"""torchvision's folder-per-class layout, with its samples, order and class ids, less the litter."""

import inspect
import os
from collections import UserList
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableSequence, Sequence
from functools import cached_property
from typing import Any, SupportsIndex

import numpy as np
import torchvision

from robustload._datasets import splits
from robustload._datasets.files import PathArray, subfolders, walk_entries
from robustload._datasets.pixels.readers import chosen_options
from robustload._images import options
from robustload._images.read import open_image
from robustload._images.sniff import EXTENSIONS
from robustload._labels.classes import Classes
from robustload._tables import label_error, printable

Sample = tuple[str, int]


class ImageFolder(torchvision.datasets.ImageFolder):  # type: ignore[misc]
    """Images in a folder per class: `root/cat/1.jpg`, `root/dog/a/2.png`.

    The arguments are torchvision's, and these:

    Args:
        classes: The class names in id order. By default they are the sorted folder names or, for
            `val` or `test` beside `train`, those of `train`.
        size: The shorter side, or `(height, width)`, for a `loader` that resizes as it decodes.
        value_range: The stored values that are black and white in images deeper than 8 bits.
    """

    __module__ = "robustload"

    def __init__(
        self,
        root: str | os.PathLike[str],
        transform: Callable[..., Any] | None = None,
        target_transform: Callable[..., Any] | None = None,
        loader: Callable[..., Any] = open_image,
        is_valid_file: Callable[[str], bool] | None = None,
        allow_empty: bool = False,
        *,
        classes: Sequence[str] | None = None,
        size: int | tuple[int, int] | None = None,
        value_range: Sequence[float] | None = None,
    ) -> None:
        # torchvision's own constructor would make a Python object for each file.
        torchvision.datasets.VisionDataset.__init__(
            self, root, transform=transform, target_transform=target_transform
        )
        if size is not None and not _takes_size(loader):
            raise TypeError(
                f"size={size!r} is passed on to the loader, but {loader!r} takes no size. "
                "Use robustload.open_image as the loader, or resize in the transform."
            )
        self.loader = loader
        self._size = None if size is None else options.size(size)
        self.extensions = tuple(sorted(EXTENSIONS)) if is_valid_file is None else None

        directory = os.path.expanduser(root)
        self.classes, self.class_to_idx = self.find_classes(directory)
        present, agreed = self.class_to_idx, None
        if classes is not None:
            agreed = _names(classes, self.classes, directory)
        elif type(self).find_classes is ImageFolder.find_classes:
            agreed = splits.folder_classes(directory)
        if agreed is not None:
            self.classes = agreed
            self.class_to_idx = {name: number for number, name in enumerate(agreed)}
        self.samples = self.imgs = self.make_dataset(
            directory,
            self.class_to_idx
            if classes is not None
            else {name: self.class_to_idx[name] for name in present},
            self.extensions,
            is_valid_file,
            allow_empty or classes is not None,  # One split may lack some of another's classes.
        )
        if not (self.samples or allow_empty):
            raise FileNotFoundError(f"There are no images in the class folders of {directory!r}.")
        self.labels = Classes(self.classes)
        samples = self.samples  # A subclass's own methods may not work yet.
        chosen = chosen_options(loader, len(samples), lambda n: samples[n][0], value_range)
        self._chosen = loader, chosen

    def find_classes(self, directory: str) -> tuple[list[str], dict[str, int]]:
        if not (names := subfolders(directory)):
            raise FileNotFoundError(
                f"Couldn't find any class folder in {directory!r}. "
                "Each class needs a folder of its own there, such as 'cat/1.jpg'."
            )
        return names, {name: number for number, name in enumerate(names)}

    @staticmethod
    def make_dataset(
        directory: str,
        class_to_idx: dict[str, int],
        extensions: tuple[str, ...] | None = None,
        is_valid_file: Callable[[str], bool] | None = None,
        allow_empty: bool = False,
    ) -> MutableSequence[Sample]:
        wanted = is_valid_file or (lambda path: path.lower().endswith(extensions or ()))
        files = {
            name: list(filter(wanted, _files(os.path.join(directory, name))))
            for name in sorted(class_to_idx)
        }
        if not allow_empty and (empty := [name for name in files if not files[name]]):
            raise FileNotFoundError(
                f"Found no valid file for the classes {printable(', '.join(empty))} in "
                f"{directory!r}. Remove those folders, or pass allow_empty=True to keep them."
                + (f" Supported extensions are: {', '.join(extensions)}" if extensions else "")
            )
        ids = np.repeat([class_to_idx[name] for name in files], list(map(len, files.values())))
        return _Samples(PathArray(path for paths in files.values() for path in paths), ids)

    @cached_property
    def targets(self) -> list[int]:
        return [target for _, target in self.samples]

    def sample_path(self, index: int) -> str:
        return self.samples[index][0]

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        path, target = self.samples[index]
        loader = self.loader
        chosen = self._chosen[1] if loader is self._chosen[0] else {}  # A program may swap it.
        if self._size is not None:
            chosen = {**chosen, "size": self._size}
        image = loader(path, **chosen)
        return (
            image if self.transform is None else self.transform(image),
            target if self.target_transform is None else self.target_transform(target),
        )


class _Samples(UserList[Sample]):
    """A list of `(path, class id)`, held in arrays until something needs the whole of it."""

    def __init__(self, paths: PathArray, ids: np.ndarray[Any, Any]) -> None:
        self._paths, self._ids = paths, ids

    @cached_property
    def data(self) -> list[Sample]:  # type: ignore[override]
        return list(self)

    def __len__(self) -> int:
        return len(vars(self).get("data", self._paths))

    def __getitem__(self, index: Any) -> Any:
        if "data" in vars(self):
            return self.data[index]
        if isinstance(index, slice):
            return list(zip(self._paths[index], self._ids[index].tolist(), strict=True))
        position = range(len(self))[index]
        return self._paths[position], self._ids.item(position)

    def __iter__(self) -> Iterator[Sample]:
        if "data" in vars(self):
            return iter(self.data)
        return zip(self._paths, self._ids.tolist(), strict=True)

    # What makes a new list makes a plain one.
    def copy(self) -> Any:
        return list(self)

    def __add__(self, other: Iterable[Sample]) -> Any:
        return [*self, *other]

    def __radd__(self, other: Iterable[Sample]) -> Any:
        return [*other, *self]

    def __mul__(self, times: SupportsIndex) -> Any:
        return list(self) * times

    __copy__, __rmul__ = copy, __mul__


def _files(folder: str) -> list[str]:
    """The files below a class folder in torchvision's order: by folder, then by name."""
    if not os.path.isdir(folder):
        return []
    names = [name for name, _, is_folder in walk_entries(folder) if not is_folder]
    names.sort(key=lambda name: name.rpartition("/")[::2])
    prefix = os.path.join(folder, "")
    return [prefix + name.replace("/", os.sep) for name in names]


def _names(classes: Sequence[str], present: list[str], directory: str) -> list[str]:
    if isinstance(classes, str | int | Mapping | set):
        raise TypeError(
            f"classes must list the folder names in id order, as train.classes does: {classes!r}"
        )
    names = [str(name) for name in classes]
    if len(set(names)) < len(names):
        raise ValueError(f"classes has a name twice: {names}")
    if unknown := sorted(set(present) - set(names)):
        raise label_error(
            f"The folders {unknown} in {directory!r} are not among the classes {names}. "
            "Rename the folders, or add them to classes."
        )
    return names


def _takes_size(loader: Callable[..., Any]) -> bool:
    try:
        inspect.signature(loader).bind_partial(size=None)
    except (TypeError, ValueError):
        return False
    return True
