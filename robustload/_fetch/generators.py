"""The random generators that a dataset or a sampler holds itself, rather than the global ones."""

import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from robustload._fetch import rng

_KINDS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_HOLDERS = ("dataset", "datasets", "transform", "transforms", "sampler")


def held(holder: Any, name: str = "dataset", depth: int = 0) -> dict[str, Any]:
    """The generators in an object, its inner datasets and its transforms, by their place."""
    if type(holder) in (list, tuple):
        parts = {f"{name}[{number}]": part for number, part in enumerate(holder[:16])}
    else:
        attributes = list(getattr(holder, "__dict__", {}).items())
        parts = {f"{name}.{k}": v for k, v in attributes if k in _HOLDERS or isinstance(v, _KINDS)}
    found = {}
    for path, part in parts.items():
        if isinstance(part, _KINDS):
            if not isinstance(part, random.SystemRandom):
                found[path] = part
        elif depth < 4:
            found.update(held(part, path, depth + 1))
    return found


def states(generators: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _state(generator) for name, generator in generators.items()}


def held_states(holder: Any) -> dict[str, Any]:
    return states(held(holder))


def _state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return rng.torch_state(generator)
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.Generator):
        return rng.without_arrays(generator.bit_generator.state)
    return rng.without_arrays(generator.get_state(legacy=False))


def restore(generators: Mapping[str, Any], saved: Mapping[str, Any]) -> None:
    for name in generators.keys() & saved.keys():
        generator, state = generators[name], saved[name]
        if isinstance(generator, torch.Generator):
            rng.set_torch_state(generator, state)
        elif isinstance(generator, random.Random):
            generator.setstate(state)
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.state = state
        else:
            generator.set_state(state)


def advice(name: str) -> str:
    return (
        f"{name} is a random generator that every worker has a copy of, in the same state, so the "
        "workers repeat each other's augmentations. Seed it in worker_init_fn from "
        "get_worker_info().seed, or draw from torch, random or numpy.random, which are seeded "
        "for each worker."
    )
