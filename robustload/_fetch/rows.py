"""A batch in the making."""

from typing import Any

from robustload._faults.event import Incident


class Abandoned(Exception):
    """The batch is not made. The main process hears why from its incidents."""

    def __init__(self, incident: Incident | None = None) -> None:
        self.incident = incident


class Opaque:
    """Stands for a sample of a dataset whose `__getitems__` returns a finished batch."""

    def __init__(self, batch: Any) -> None:
        self.batch = batch


class Rows:
    """A batch's samples beside their indices. A row without a sample holds `None`."""

    __slots__ = ("checked", "holes", "indices", "nones", "repeats", "samples")

    def __init__(self, indices: list[Any]) -> None:
        self.indices = indices
        self.samples: list[Any] = []
        self.checked = 0
        """How many of the rows have been through the label checks."""
        self.nones = False
        """The dataset has given `None` for some row, which the user's `collate_fn` may expect."""
        self.holes: dict[int, Incident | None] = {}
        """The rows that lack a sample, each with the loss that is the reason."""
        self.repeats: dict[int, Incident | None] = {}
        """The holes that have been filled with a copy."""
