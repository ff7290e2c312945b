"""Which file to blame for a sample that raised, crashed or hung. Nothing is blamed on a guess."""

import os
import sys
import traceback
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from robustload._faults.event import Blame, key_of
from robustload._platform import path_key
from robustload._user import dataset_info

_SURVEYED = 512
_CANDIDATES = 4
_HINT = "A sample_path(index) method on the dataset would say which is the sample's own."


class FileUse:
    """Which files the samples of a dataset share, by the dataset's word on some of them."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def blame(
        self, index: Any, named: Sequence[str] = (), own: Sequence[str] | None = None
    ) -> Blame:
        """The only suspect that no other sample reads. The suspects are the files that an error has
        `named`, or else the sample's `own`."""
        own = dataset_info.paths_of(self._dataset, index) if own is None else own
        if not own:
            return Blame(named[0]) if len(named) == 1 else Blame(None, tuple(named))
        # Another file that the error names may be the table that all samples come from.
        spelling = {path_key(path): path for path in own}
        alike = [spelling.get(path_key(one), one) for one in named if _stem(one) in map(_stem, own)]
        suspects = alike or own
        unshared = [path for path in suspects if not self.is_shared(path, index)]
        if len(unshared) == 1 and not self._has_shards:
            return Blame(unshared[0])
        return Blame(None, tuple(suspects))

    def neighbours_name(self, path: str | None, index: Any) -> bool:
        """Whether the dataset gives this file for the samples beside this one too."""
        near = dataset_info.neighbours(self._dataset, index)
        return any(path in dataset_info.paths_of(self._dataset, other) for other in near)

    def is_shared(self, path: str, index: Any) -> bool:
        own = path in self._survey.get(key_of(index), ())
        return self._readers[path] > own or self.neighbours_name(path, index)

    @cached_property
    def _survey(self) -> dict[Any, tuple[str, ...]]:
        indices = dataset_info.scattered(self._dataset, _SURVEYED)
        return {index: dataset_info.paths_of(self._dataset, index) for index in indices}

    @cached_property
    def _readers(self) -> Counter[str]:
        return Counter(path for paths in self._survey.values() for path in set(paths))

    @cached_property
    def _has_shards(self) -> bool:
        """Whether a typical file holds two samples or more, so that a file which no other sample
        was seen to read is most likely shared all the same.

        Of k samples out of n, with m to a file, about k(k-1)(m-1)/2n pairs share a file.
        """
        seen, length = len(self._survey), dataset_info.length_of(self._dataset) or 0
        pairs = sum(n * (n - 1) // 2 for n in self._readers.values() if n < seen)
        return seen < length and pairs > 0 and 2 * length * pairs >= seen * (seen - 1) / 2


def files_in_frames(error: BaseException) -> tuple[str, ...]:
    """The files that the code had in its variables as it raised. They are only candidates."""
    found: dict[str, None] = {}
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if not str(frame.f_globals.get("__name__")).startswith("robustload."):
            names = (one for one in frame.f_locals.values() if isinstance(one, str | os.PathLike))
            found |= dict.fromkeys(os.fsdecode(name) for name in names if os.path.isfile(name))
    return tuple(found)[:_CANDIDATES]


def hear_opens(opening: Callable[[str], None]) -> None:
    """From now on tell of each data file that Python opens. That cannot be undone, so it is only
    for a process that is about to end. A C library may read others, so these are candidates."""

    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        if (
            event == "open"
            and isinstance(arguments[0], str | os.PathLike)
            and not arguments[2] & os.O_WRONLY
        ):
            path = os.fsdecode(arguments[0])
            if not (
                path.startswith((sys.prefix, sys.base_prefix)) or path.endswith((".py", ".pyc"))
            ):
                opening(path)

    sys.addaudithook(on_event)


def explained(message: str, blame: Blame, dataset: Any, index: Any) -> str:
    """The message, with the candidates where no file is blamed."""
    if not blame.candidates:
        return message
    listed = ", ".join(map(repr, blame.candidates))
    hint = "" if dataset_info.paths_of(dataset, index) else f" {_HINT}"
    return f"{message}\nNo file is blamed. Among the sample's files are {listed}.{hint}"


def _stem(path: str) -> str:
    return os.path.basename(path).partition(".")[0]
