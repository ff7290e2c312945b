"""Find out whether loading a sample changes it, as `boxes *= scale` on stored boxes does.

Two fresh workers each load a few samples twice, always from the same random state. One goes
forwards and the other backwards. A field is blamed only if the two agree on all its values, and
yet a second load differs from the first. A source of chance that cannot be reset, or a dataset
that depends on the order, makes them disagree, and nothing is blamed.
"""

import random
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from robustload import _tree
from robustload._faults.event import Incident
from robustload._scan import isolation
from robustload._scan.sources.factory import Maker
from robustload._user import generators
from robustload._user.fingerprint import digest
from robustload._user.rng import RandomStates

_TRIED = 16
_FAILED = "whether it loads"

_Loads = dict[int, list[dict[str, int]]]
"""For each sample, the checksum of each field at the first load and at the second."""


def changes(factory: Maker, rows: Sequence[int], timeout: float) -> str | None:
    """In words, what loading changes in some of these samples."""
    tried = rows[:: len(rows) // _TRIED or 1][:_TRIED]
    results: list[_Loads] = []
    for order in (tried, tried[::-1]):
        work = partial(_load_twice, factory)
        ((_, loads, deaths),) = isolation.each(work, [order], 1, 2 * _TRIED * timeout)
        if isinstance(loads, Incident) or deaths or not (changed := _changed(loads)):
            return None
        results.append(loads)
    for name, found in changed.items():
        forwards, backwards = ([load.get(name) for at in tried for load in r[at]] for r in results)
        if forwards == backwards:
            return (
                f"{name} differs at a second load from the same random state, in {len(found)} of "
                f"the {len(tried)} samples that were tried, such as sample {min(found)}"
            )
    return None


def _changed(loads: _Loads) -> dict[str, list[int]]:
    """Each field that differs between the two loads of some samples, with those samples."""
    changed: dict[str, list[int]] = {}
    for row, (first, second) in loads.items():
        for name in (name for name in first if first[name] != second.get(name)):
            changed.setdefault(name, []).append(row)
    return changed


def _load_twice(factory: Maker, rows: Sequence[int]) -> _Loads:
    dataset = factory.dataset()
    states = RandomStates(generators.held(dataset))
    start = states.snapshot()
    loads: _Loads = {row: [] for row in rows}
    for row in [*rows] * 2:
        states.restore(start)
        for seed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
            seed(row % 2**32)
        try:
            fields = {_tree.name(at): digest(value) for at, value in _tree.leaves(dataset[row])}
            loads[row].append({_FAILED: 0} | fields)
        except Exception:
            loads[row].append({_FAILED: 1})
    return loads
