"""What a loader's arguments and its sampler imply."""

import os
from typing import Any

from torch.utils import data

from robustload import _torch
from robustload._user import generators, rng
from robustload._user.dataset_info import length_of

RANDOM = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)
"""torch's samplers that have a `generator`."""
SELF_CONTAINED = (data.SequentialSampler, data.DistributedSampler, range, list)
"""Those whose order depends on nothing outside them."""


def sampler_of(loader: Any) -> Any:
    """The sampler of single indices, or a batch sampler that has none."""
    if loader.batch_sampler is None:
        return loader.sampler
    sampler = getattr(loader.batch_sampler, "sampler", loader.batch_sampler)
    nested = isinstance(sampler, data.BatchSampler)
    return getattr(sampler, "sampler", sampler) if nested else sampler


def ranks(sampler: Any = None) -> tuple[int, int]:
    """How many ranks there are, and which this is."""
    world, rank = _torch.ranks()
    if world == 1 and isinstance(getattr(sampler, "num_replicas", None), int):
        return sampler.num_replicas, getattr(sampler, "rank", 0)
    launched = os.environ.get("WORLD_SIZE", ""), os.environ.get("RANK", "")
    if world == 1 and all(number.isdecimal() for number in launched):
        return int(launched[0]), int(launched[1])
    return world, rank


def samples_per_epoch(loader: Any) -> int | None:
    """The distinct samples that this rank can meet."""
    sampler, in_dataset = sampler_of(loader), length_of(loader.dataset)
    sampled = length_of(sampler)
    if sampled is not None and sampler is loader.batch_sampler:
        size = getattr(sampler, "batch_size", None)
        sampled = sampled * size if isinstance(size, int) else None
    return min((count for count in (sampled, in_dataset) if count is not None), default=None)


def sampler_generators(loader: Any) -> dict[str, Any]:
    """The generators that the loader shuffles and seeds with, by the names that a state has."""
    found = {} if loader.generator is None else {"loader": loader.generator}
    for name in ("sampler", "batch_sampler"):
        found |= generators.held(getattr(loader, name), name, skip=loader.dataset)
    return found


def random_states(loader: Any) -> rng.RandomStates:
    """Every generator of the main process that a resumed run must get back."""
    return rng.RandomStates(sampler_generators(loader) | generators.held(loader.dataset))
