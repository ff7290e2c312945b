"""Refuse a `state_dict` that is damaged, before any of it is used."""

import array
import random
import zlib
from collections.abc import Iterator
from typing import Any, TypedDict

import msgspec
import numpy as np
import torch

from robustload._user import generators

_Settings = TypedDict(
    "_Settings",
    {
        "dataset length": Any,
        "batch_size": Any,
        "num_workers": Any,
        "drop_last": Any,
        "number of ranks": Any,
    },
)


class _Position(TypedDict):
    finished: bool
    exhausted: bool
    delivered: int
    base_seed: int
    drawn: int
    next_worker: int
    marks: list[dict[str, Any]]
    pending: list[tuple[int, int]]
    ahead: list[Any]
    recent: dict[int, Any]
    pipe_seed: int | None
    sampler_epoch: int | None
    sampler_iterator: Any
    rng_at_iter: dict[str, Any]
    rng_at_first_draw: dict[str, Any] | None


class _State(TypedDict):
    rank: int
    initial_seed: int
    epoch: int
    loader: _Settings
    rng: dict[str, Any]
    samplers: dict[str, Any]
    dtypes: list[Any]
    position: _Position | None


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
    try:
        msgspec.convert(state, _State)
    except msgspec.ValidationError as error:
        yield str(error)
    if state["position"] and (state["format"] > 1) != ("offset" in state["position"]):
        yield "its format is not that of its content"
    randoms = [state["rng"]]
    if (position := state["position"]) is not None:
        if not _is_consistent(position, state["loader"]["num_workers"] or 1):
            yield "its position contradicts itself"
        randoms += [position["rng_at_iter"], *position["marks"]]
    if not all(map(_are_random_states, randoms)):
        yield "a random generator's state is not whole"
    if "checksum" in state and state["checksum"] != checksum(state):
        yield "it does not match its checksum"


def _is_consistent(position: dict[str, Any], workers: int) -> bool:
    handed_out = position["drawn"] - len(position["ahead"])
    return (
        len(position["marks"]) == workers
        and position["next_worker"] in range(workers)
        and 0 <= position["delivered"] <= handed_out - len(position["pending"])
        and all(n in range(handed_out) and w in range(workers) for n, w in position["pending"])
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
    return _crc({name: state[name] for name in _State.__annotations__}, 0)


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
