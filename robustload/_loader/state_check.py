"""Refuse a `state_dict` that is damaged, before any of it is used."""

import array
import random
import zlib
from collections.abc import Iterator
from numbers import Integral
from typing import Any

import numpy as np
import torch

from robustload._fetch import generators

_STATE: dict[str, Any] = {
    **dict.fromkeys(("rank", "initial_seed", "epoch"), int),
    **dict.fromkeys(("loader", "rng", "samplers"), dict),
    "dtypes": list,
    "position": dict | None,
}
_SETTINGS = dict.fromkeys(
    ("dataset length", "batch_size", "num_workers", "drop_last", "number of ranks"), Integral | None
)
_POSITION: dict[str, Any] = {
    **dict.fromkeys(("finished", "exhausted"), bool),
    **dict.fromkeys(("delivered", "base_seed", "drawn", "next_worker"), int),
    **dict.fromkeys(("marks", "pending", "ahead"), list),
    **dict.fromkeys(("rng_at_iter", "recent"), dict),
    **dict.fromkeys(("pipe_seed", "sampler_epoch"), int | None),
    **dict.fromkeys(("sampler_iterator", "last_clean"), object),
    "rng_at_first_draw": dict | None,
}
_USERS_OWN = ("samplers", "sampler_iterator", "dataset", "iterator")
"""What other code gave may hold anything, and frameworks may convert it."""


def check(state: Any, newest_format: int) -> None:
    if not isinstance(state, dict) or not isinstance(state.get("format"), int):
        raise ValueError("this is no state from a robustload DataLoader's state_dict()")
    if state["format"] > newest_format:
        raise ValueError(f"this state has format {state['format']}; upgrade robustload to load it")
    if (problem := next(_problems(state), None)) is not None:
        raise ValueError(f"this state is damaged: {problem}. Use an earlier checkpoint.")


def _problems(state: dict[str, Any]) -> Iterator[str]:
    """Each check may rely on those before it, so only the first problem is to be taken."""
    yield from _wrong_fields(state, _STATE)
    yield from _wrong_fields(state["loader"], _SETTINGS)
    randoms = [state["rng"]]
    if (position := state["position"]) is not None:
        yield from _wrong_fields(position, _POSITION)
        if not _is_consistent(position, state["loader"]["num_workers"] or 1):
            yield "its position contradicts itself"
        randoms += [position["rng_at_iter"], *position["marks"]]
    if not all(map(_are_random_states, randoms)):
        yield "a random generator's state is not whole"
    if "checksum" in state and state["checksum"] != checksum(state):
        yield "it does not match its checksum"


def _wrong_fields(part: dict[str, Any], types: dict[str, Any]) -> Iterator[str]:
    if missing := types.keys() - part.keys():
        yield f"it lacks {', '.join(sorted(missing))}"
    for name, kind in types.items():
        if not isinstance(part[name], kind):
            yield f"its {name} has the wrong type"


def _is_consistent(position: dict[str, Any], workers: int) -> bool:
    handed_out = position["drawn"] - len(position["ahead"])
    return (
        len(position["marks"]) == workers
        and all(isinstance(state, dict) for state in position["marks"])
        and position["next_worker"] in range(workers)
        and 0 <= position["delivered"] <= handed_out - len(position["pending"])
        and all(
            isinstance(task, list | tuple)
            and len(task) == 2
            and task[0] in range(handed_out)
            and task[1] in range(workers)
            for task in position["pending"]
        )
    )


def _are_random_states(states: dict[str, Any]) -> bool:
    spare = {"python": random.Random, "torch": torch.Generator}
    try:
        for name in spare.keys() & states.keys():
            generators.set_state(spare[name](), states[name])
        if "numpy" in states:
            bits = getattr(np.random, states["numpy"]["bit_generator"])
            generators.set_state(np.random.RandomState(bits(0)), states["numpy"])
    except Exception:
        return False
    return True


def checksum(state: dict[str, Any]) -> int:
    """Of a state's own plain values. Frameworks add keys of theirs, which do not count."""
    return _crc({name: state[name] for name in _STATE}, 0)


def _crc(node: Any, so_far: int) -> int:
    if isinstance(node, dict):
        for key in sorted((key for key in node if key not in _USERS_OWN), key=str):
            so_far = _crc(node[key], _crc(key, so_far))
        return so_far
    if isinstance(node, list | tuple):
        so_far = zlib.crc32(b"[", so_far)
        if set(map(type, node)) == {int} and min(node) >= 0 and max(node) < 2**64:
            return zlib.crc32(array.array("Q", node), so_far)
        for part in node:
            so_far = _crc(part, so_far)
        return so_far
    if isinstance(node, bytes):
        return zlib.crc32(node, so_far)
    plain = type(node) in (str, int, float, bool) or node is None
    return zlib.crc32(ascii(node).encode(), so_far) if plain else so_far
