"""Snapshots of the global random generators of Python, numpy and torch, as plain values."""

import ctypes
import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

NAMES = ("python", "numpy", "torch")
_HEADER = object().__sizeof__()
_bit_generator: Any = vars(np.random)["get_bit_generator"]


def without_arrays(state: Mapping[str, Any]) -> dict[str, Any]:
    """A state of numpy's, which numpy takes back in this form too."""
    return {
        key: without_arrays(value) if isinstance(value, dict) else _listed(value)
        for key, value in state.items()
    }


def _listed(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray) else value


def _numpy_state() -> dict[str, Any]:
    return without_arrays(np.random.get_state(legacy=False))


def torch_state(generator: torch.Generator) -> bytes:
    return generator.get_state().numpy().tobytes()


def set_torch_state(generator: torch.Generator, state: bytes) -> None:
    generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


def snapshot() -> dict[str, Any]:
    return {
        "python": random.getstate(),
        "numpy": _numpy_state(),
        "torch": torch_state(torch.default_generator),
    }


def restore(states: Mapping[str, Any]) -> None:
    """Set the generators that `states` has a state for."""
    if "python" in states:
        version, words, gauss = states["python"]
        random.setstate((version, tuple(words), gauss))
    if "numpy" in states:
        np.random.set_state(states["numpy"])
    if "torch" in states:
        set_torch_state(torch.default_generator, states["torch"])


def _memory_of(instance: object, kind: type) -> Any:
    return (ctypes.c_char * (kind.__basicsize__ - _HEADER)).from_address(id(instance) + _HEADER)


class Watch:
    """Tells which generators have moved, in a tenth of the time that a snapshot takes.

    `random.getstate` and `numpy.random.get_state` cost more than a whole batch of small samples.
    Both generators keep their state inside their objects, so an object whose bytes are unchanged
    has not moved. The bytes are only compared; states come from the public functions.
    """

    def __init__(self) -> None:
        self._python: Any = random.random.__self__  # type: ignore[attr-defined]
        self._python_memory = _memory_of(self._python, random.Random.__mro__[1])
        legacy = np.random.get_state.__self__  # type: ignore[attr-defined]
        self._legacy_memory = _memory_of(legacy, type(legacy))
        self._bits: Any = None
        self._bits_memory: Any = None
        self._seen_python: object = None
        self._seen_numpy: object = None
        self.states: dict[str, Any] = {}

    def changes(self) -> dict[str, Any]:
        """The states that differ from those at the last call. `states` has all three."""
        changed: dict[str, Any] = {}
        seen: object = self._python_memory.raw, self._python.gauss_next
        if seen != self._seen_python:
            self._seen_python, changed["python"] = seen, random.getstate()
        if (bits := _bit_generator()) is not self._bits:
            self._bits, self._bits_memory = bits, _memory_of(bits, type(bits))
        seen = self._legacy_memory.raw, self._bits_memory.raw
        if seen != self._seen_numpy:
            self._seen_numpy, changed["numpy"] = seen, _numpy_state()
        if (state := torch_state(torch.default_generator)) != self.states.get("torch"):
            changed["torch"] = state
        if changed:
            self.states = {**self.states, **changed}
        return changed
