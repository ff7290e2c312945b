"""Find out whether the user's `collate_fn` filters out samples that are `None`, as many do."""

from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any

from robustload._fetch.workspace import Workspace
from robustload._user import attributes
from robustload._user.boundary import call_user_code
from robustload._user.copies import copied


class NoneFilter:
    def __init__(self, space: Workspace, possible: bool) -> None:
        self._space = space
        self.filters: bool | None = None if possible else False
        """`None` until it has been found out."""

    def takes(self, samples: list[Any], spares: Callable[[], Iterable[tuple[Any, Any]]]) -> bool:
        """Whether these samples can go to `collate_fn` as they are. It is tried on copies. Most
        filters fail on a batch of nothing but `None`, so such a batch is tried with a spare."""
        if self.filters is None:
            good = any(sample is not None for sample in samples)
            if self._leaves_out(samples):
                self.filters = True
            elif good:
                self.filters = False
            else:
                for _, spare in islice(spares(), 1):
                    self.filters = self._leaves_out([None, spare])
        return bool(self.filters)

    def _leaves_out(self, samples: list[Any]) -> bool:
        with self._space.aside():
            batch, _ = call_user_code(self._space.config.collate_fn, list(map(copied, samples)))
        nones = [row for row, sample in enumerate(samples) if sample is None]
        return batch is not None and not any(
            isinstance(part, list | tuple)
            and len(part) == len(samples)
            and all(part[row] is None for row in nones)
            for _, part in attributes.walk(batch, "batch", items=8)
        )
