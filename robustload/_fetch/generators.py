"""Spot a random generator that a dataset holds itself: every worker gets a copy in one state."""

import pickle
import random
from typing import Any

import numpy as np
import torch

from robustload._fetch.rng import torch_state

_KINDS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_HOLDERS = ("dataset", "datasets", "transform", "transforms")


def held_states(holder: Any, name: str = "dataset", depth: int = 0) -> dict[str, bytes]:
    """The states of the generators in a dataset, its inner datasets and its transforms."""
    if type(holder) in (list, tuple):
        parts = {f"{name}[{number}]": part for number, part in enumerate(holder[:16])}
    else:
        attributes = list(getattr(holder, "__dict__", {}).items())
        parts = {f"{name}.{k}": v for k, v in attributes if k in _HOLDERS or isinstance(v, _KINDS)}
    states = {}
    for path, part in parts.items():
        if isinstance(part, torch.Generator):
            states[path] = torch_state(part)
        elif isinstance(part, _KINDS):
            if not isinstance(part, random.SystemRandom):
                states[path] = pickle.dumps(part)
        elif depth < 4:
            states.update(held_states(part, path, depth + 1))
    return states


def advice(name: str) -> str:
    return (
        f"{name} is a random generator that every worker has a copy of, in the same state, so the "
        "workers repeat each other's augmentations. Seed it in worker_init_fn from "
        "get_worker_info().seed, or draw from torch, random or numpy.random, which are seeded "
        "for each worker."
    )
