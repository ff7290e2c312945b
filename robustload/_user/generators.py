"""The random generators that a dataset or a sampler holds itself, rather than the global ones."""

import ctypes
import random
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from robustload._user import attributes

_KINDS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_GLOBAL = (random.random.__self__, np.random.get_state.__self__, torch.default_generator)  # type: ignore[attr-defined]


def held(
    holder: Any, name: str = "dataset", skip: Any = None, *, with_globals: bool = False
) -> dict[str, Any]:
    """The generators anywhere in an object, by their path. One may have several paths."""
    return {
        path: part
        for path, part in attributes.walk(holder, name, skip=skip, with_globals=with_globals)
        if issubclass(type(part), _KINDS) and _has_own_state(part)
    }


def _has_own_state(generator: Any) -> bool:
    if isinstance(generator, random.SystemRandom) or any(generator is one for one in _GLOBAL):
        return False
    return not isinstance(generator, torch.Generator) or generator.device.type == "cpu"


def distinct(generators: Mapping[str, Any]) -> dict[str, Any]:
    """Each generator under the first of its paths."""
    first = {id(generator): path for path, generator in reversed(list(generators.items()))}
    return {path: one for path, one in generators.items() if first[id(one)] == path}


def held_states(holder: Any) -> dict[str, Any]:
    return {path: state_of(generator) for path, generator in distinct(held(holder)).items()}


def state_of(generator: Any) -> Any:
    """As plain values, which `torch.load(weights_only=True)` takes."""
    if isinstance(generator, torch.Generator):
        state = generator.get_state()  # this runs for every batch, and `numpy()` is slow
        return ctypes.string_at(state.data_ptr(), state.nbytes)
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.Generator):
        return _without_arrays(generator.bit_generator.state)
    return _without_arrays(generator.get_state(legacy=False))


def _without_arrays(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _without_arrays(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(generator, random.Random):
        version, words, gauss = state
        generator.setstate((version, tuple(words), gauss))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)


def reseed(generator: Any, salt: int) -> None:
    """Move a generator to a state that follows from its present one and from `salt`."""
    seed = zlib.crc32(repr((state_of(generator), salt)).encode())
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        generator.seed(seed)


def advice(name: str) -> str:
    return (
        f"{name} is a random generator that every worker has a copy of, in the same state, so the "
        "workers repeat each other's augmentations. Seed it in worker_init_fn from "
        "get_worker_info().seed, or draw from torch, random or numpy.random, which are seeded "
        "for each worker."
    )
