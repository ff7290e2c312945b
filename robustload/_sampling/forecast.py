"""Which batches come next, for reading ahead. Nothing is drawn from the loader's sampler.

The forecast comes from a copy of the sampler with a random generator of its own. So it cannot
change a batch, and a wrong one costs only speed. Only torch's own samplers can be copied so.
"""

import copy
from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch
from torch.utils import data

from robustload._cache import batches_ahead
from robustload._sampling.indices import IndexSource
from robustload._sampling.samplers import RANDOM, SELF_CONTAINED
from robustload._user import generators


class Forecast:
    """For one epoch, whose batches go to `workers` fetchers in turn."""

    def __init__(self, workers: int) -> None:
        self._workers = workers
        self._batches: Iterator[tuple[int, Any]] | None = None
        self._untold: dict[int, Any] = {}
        self._foreseen = 0
        """How many of the epoch's batches the copy has given."""

    def after(self, number: int, source: IndexSource) -> list[Any]:
        """The next batches of the fetcher that gets batch `number`, which has just been drawn.
        Each batch is told once."""
        size = 1 if source.stock is None else source.stock.batch_size
        if self._batches is None:
            self._batches = enumerate(_batches(source))
        end = number + self._workers * batches_ahead(size) + 1
        for later, indices in islice(self._batches, max(end - self._foreseen, 0)):
            if later > number:
                self._untold[later] = indices
        self._foreseen = max(end, self._foreseen)
        self._untold.pop(number, None)
        own = range(number, end, self._workers)
        return [self._untold.pop(later) for later in own if later in self._untold]


def _batches(source: IndexSource) -> Iterator[Any]:
    stock = source.stock
    sampler = _copy_of(source.samplers.of_batches if stock is None else stock.sampler, source)
    if stock is not None:
        sampler = data.BatchSampler(sampler, stock.batch_size, stock.drop_last)
    yield from sampler


def _copy_of(sampler: Any, source: IndexSource) -> Any:
    """A sampler that gives this epoch's indices from their start, or else gives none."""
    if type(sampler) in SELF_CONTAINED:
        return sampler
    if type(sampler) not in RANDOM:
        return ()
    own = sampler.generator or torch.default_generator
    names = (name for name, one in source.samplers.random.by_name.items() if one is own)
    at_first_draw = source.at_first_draw or {}
    state = next((at_first_draw[name] for name in names if name in at_first_draw), None)
    if state is None or own.device.type != "cpu":
        return ()
    twin = copy.copy(sampler)
    twin.generator = generator = torch.Generator()
    generators.set_state(generator, state)
    if type(sampler) is data.RandomSampler and sampler.generator is None:
        seed = torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator)
        generator.manual_seed(int(seed))
    return twin
