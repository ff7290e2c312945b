"""One batch, from the sampler to its delivery."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from robustload._faults.caught import Caught
from robustload._faults.incident import Incident, key_of
from robustload._fetch.job import Mark
from robustload._workers import packing
from robustload._workers.leases import Leases
from robustload._workers.messages import Extras


class Task:
    status: int | None = None
    """`None` until the worker has answered."""
    batch: Any = None
    parcel: tuple[packing.Parcel, Leases, dict[int, Any]] | None = None
    incidents: Sequence[Incident] = ()
    changes: Mark | None = None
    error: Caught | None = None
    extras: Extras | None = None
    spares: Sequence[Any] = ()
    """The first substitutes, which save a worker from waiting for the main process's answer."""
    prepared = False

    def __init__(self, number: int, worker: int, indices: Any) -> None:
        self.number, self.worker, self.indices = number, worker, indices

    def take_batch(self) -> Any:
        """The batch, of which the task then holds nothing."""
        if self.parcel is None:
            batch, self.batch = self.batch, None
            return batch
        ((data, spans), leases, windows), self.parcel = self.parcel, None
        return packing.unpack(data, leases.buffers(spans, windows) if spans else [])


Substitutes = Callable[[Task, list[Any], set[Hashable]], list[Any]]


def next_spare(spares: Sequence[Any], taken: list[Any], bad: set[Hashable]) -> list[Any]:
    """The spare whose turn it is, in a list that is empty if there is none or it will not do."""
    if len(taken) >= len(spares):
        return []
    key = key_of(spares[len(taken)])
    return [] if key in bad or key in map(key_of, taken) else [spares[len(taken)]]


def detached(indices: Any) -> Any:
    """A tensor that is a view of a long list of indices would be pickled with all of that list."""
    if type(indices) is not list:
        return indices.clone() if isinstance(indices, torch.Tensor) else indices
    if indices and type(indices[0]) is not int and isinstance(indices[0], torch.Tensor):
        return [detached(index) for index in indices]
    return indices
