"""Where an epoch stands, as of the last batch that the user was given. It holds no process."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any

from robustload._epoch.order import Order
from robustload._fetch import generators, rng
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
    pipe_seed: int | None = None
    """What the workers seed a DataPipe's shufflers with."""
    sampler_epoch: int | None = None
    pending: deque[Task] = field(default_factory=deque)
    """Handed to a worker and not yet delivered, in the sampler's order."""
    next_worker: int = 0
    delivered: int = 0
    finished: bool = False
    """The iterator has raised StopIteration."""


def _generators(loader: Any) -> dict[str, Any]:
    found = {} if loader.generator is None else {"loader": loader.generator}
    for name in ("sampler", "batch_sampler", "dataset"):
        found |= generators.held(getattr(loader, name), name)
    return found


def random_state(loader: Any) -> dict[str, Any]:
    """All that the main process shuffles and seeds with."""
    return rng.snapshot() | generators.states(_generators(loader))


def set_random_state(loader: Any, state: dict[str, Any]) -> None:
    rng.restore(state)
    generators.restore(_generators(loader), state)
