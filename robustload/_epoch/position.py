"""Where an epoch stands, as of the last batch that the user was given. It holds no process."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any

import torch

from robustload._epoch.order import Order
from robustload._epoch.settings import sampler_of
from robustload._fetch import rng
from robustload._fetch.job import Mark
from robustload._workers.task import Task


@dataclass
class Position:
    epoch: int
    base_seed: int
    order: Order
    marks: list[Mark]
    """One for each worker."""
    rng_at_iter: dict[str, Any]
    rng_at_first_draw: dict[str, Any] | None = None
    sampler_epoch: int | None = None
    pending: deque[Task] = field(default_factory=deque)
    """Handed to a worker and not yet delivered, in the sampler's order."""
    next_worker: int = 0
    delivered: int = 0
    finished: bool = False
    """The iterator has raised StopIteration."""


def _generators(loader: Any) -> dict[str, torch.Generator]:
    found = {
        "loader": loader.generator,
        "sampler": getattr(sampler_of(loader), "generator", None),
        "batch_sampler": getattr(loader.batch_sampler, "generator", None),
    }
    return {name: one for name, one in found.items() if isinstance(one, torch.Generator)}


def random_state(loader: Any) -> dict[str, Any]:
    """All that the main process shuffles and seeds with."""
    own = {name: rng.torch_state(one) for name, one in _generators(loader).items()}
    return rng.snapshot() | own


def set_random_state(loader: Any, state: dict[str, Any]) -> None:
    rng.restore(state)
    for name, generator in _generators(loader).items():
        if name in state:
            rng.set_torch_state(generator, state[name])
