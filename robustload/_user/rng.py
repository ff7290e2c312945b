"""Snapshots of random generators: the global ones of Python, numpy and torch, and any others."""

import ctypes
import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from robustload._user import generators

Snapshot = dict[str, Any]
"""Each generator's state by its name. A snapshot is never changed."""

GLOBALS: dict[str, Any] = {
    "python": random.random.__self__,  # type: ignore[attr-defined]
    "numpy": np.random.get_state.__self__,  # type: ignore[attr-defined]
    "torch": torch.default_generator,
}
_HEADER = object().__sizeof__()
_bit_generator: Any = vars(np.random)["get_bit_generator"]


def _memory_of(instance: object, kind: type) -> Any:
    return (ctypes.c_char * (kind.__basicsize__ - _HEADER)).from_address(id(instance) + _HEADER)


class RandomStates:
    """The global generators, and those in `held`.

    `random.getstate` and `numpy.random.get_state` cost more than a whole batch of small samples.
    Both generators keep their state inside their objects, so an object whose bytes are unchanged
    has not moved. The bytes are only compared; states come from the public functions.
    """

    def __init__(self, held: Mapping[str, Any] | None = None) -> None:
        self._others: dict[str, Any] = {}
        self.hold(held or {})
        self._python_memory = _memory_of(GLOBALS["python"], random.Random.__mro__[1])
        self._numpy_memory = _memory_of(GLOBALS["numpy"], type(GLOBALS["numpy"]))
        self._bits: tuple[Any, Any] = None, None
        self._last: tuple[object, object, Snapshot] = None, None, {}

    def hold(self, more: Mapping[str, Any]) -> None:
        """Follow these generators too."""
        self._others = self._others | dict(more)
        self.by_name = GLOBALS | self._others
        self.held = generators.distinct(self._others)
        self._compared = [("torch", GLOBALS["torch"]), *self.held.items()]

    def snapshot(self) -> Snapshot:
        """The same object as at the last call, if no generator has moved since."""
        python_before, numpy_before, states = self._last
        changed = {}
        python = self._python_memory.raw, GLOBALS["python"].gauss_next
        if python != python_before:
            changed["python"] = random.getstate()
        if (bits := _bit_generator()) is not self._bits[0]:
            self._bits = bits, _memory_of(bits, type(bits))
        numpy = self._numpy_memory.raw, self._bits[1].raw
        if numpy != numpy_before:
            changed["numpy"] = generators.state_of(GLOBALS["numpy"])
        for name, generator in self._compared:
            if (state := generators.state_of(generator)) != states.get(name):
                changed[name] = state
        if changed:
            states = states | changed
            self._last = python, numpy, states
        return states

    def restore(self, saved: Mapping[str, Any]) -> None:
        """Set each generator that `saved` has a state for."""
        if not saved or (now := self.snapshot()) is saved:
            return
        for name in self.by_name.keys() & saved.keys():
            if saved[name] is not now.get(name):
                generators.set_state(self.by_name[name], saved[name])


def moved(before: Snapshot, after: Snapshot) -> Snapshot:
    """The states in `after` that are not as in `before`."""
    if after is before:
        return {}
    return {
        name: state
        for name, state in after.items()
        if state is not before.get(name) and state != before.get(name)
    }
