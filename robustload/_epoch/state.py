"""A loader's `state_dict`: plain values, from which an epoch goes on as if it had not stopped.

The sampler is brought back through its own `state_dict`, or else by drawing its indices again from
the random state that the epoch began with. No sample is loaded to get there.
"""

import copy
import pickle
from collections import deque
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from robustload import _tree
from robustload._epoch import settings
from robustload._epoch.order import EXHAUSTED, Order
from robustload._epoch.position import Position, random_state, set_random_state
from robustload._faults.store import plain_index
from robustload._fetch import rng
from robustload._fetch.job import Mark
from robustload._fetch.own_state import gives_state, is_stateful
from robustload._fetch.sources import length_of
from robustload._workers.task import Task

FORMAT = 1
_REQUIRED = {"loader", "rank", "initial_seed", "rng", "epoch", "dtypes", "position"}


class CannotResume(ValueError):
    pass


def _keys(batches: dict[int, Any]) -> dict[int, str]:
    return {number: repr(plain_index(indices)) for number, indices in batches.items()}


def _shape_of(loader: Any) -> dict[str, Any]:
    stream = isinstance(loader.dataset, IterableDataset)
    return {
        "dataset length": None if stream else length_of(loader.dataset),
        "batch_size": loader.batch_size or getattr(loader.batch_sampler, "batch_size", None),
        "num_workers": loader.num_workers,
        "drop_last": bool(loader.drop_last),
        "number of ranks": settings.ranks(settings.sampler_of(loader))[0],
    }


def _rank(loader: Any) -> int:
    return settings.ranks(settings.sampler_of(loader))[1]


def _samplers(loader: Any) -> dict[str, Any]:
    found = {"sampler": settings.sampler_of(loader)}
    if loader.batch_sampler is not found["sampler"]:
        found["batch_sampler"] = loader.batch_sampler
    return {name: sampler for name, sampler in found.items() if is_stateful(sampler)}


def _plain(indices: Any) -> Any:
    """`torch.load(weights_only=True)` takes neither numpy's values nor ranges."""

    def convert(_: Any, leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray | np.generic):
            return leaf.tolist()
        return list(leaf) if isinstance(leaf, range) else leaf

    if type(indices) is dict:
        return {number: _plain(batch) for number, batch in indices.items()}
    if type(indices) is list and set(map(type, indices)) <= {int, type(None)}:
        return indices
    return _tree.map_leaves(convert, indices)


def copied(state: dict[str, Any]) -> dict[str, Any]:
    """Some trainers take a state at every step, and pickle is far quicker than deepcopy."""
    try:
        clone: dict[str, Any] = pickle.loads(pickle.dumps(state))
    except Exception:  # a dataset's own state may hold anything
        return copy.deepcopy(state)
    return clone


def capture(loader: Any, position: Position | None, epochs: int, dtypes: Any) -> dict[str, Any]:
    state = {
        "format": FORMAT,
        "loader": _shape_of(loader),
        "rank": _rank(loader),
        "initial_seed": torch.initial_seed(),
        "rng": random_state(loader),
        "epoch": epochs if position is None or position.finished else position.epoch,
        "dtypes": _plain(list(dtypes.items())),
        "samplers": {name: one.state_dict() for name, one in _samplers(loader).items()},
        "position": None,
    }
    if not loader.num_workers and not loader.isolate and gives_state(loader.dataset):
        state["dataset"] = loader.dataset.state_dict()
    if position is not None:
        order = position.order
        own_iterator = is_stateful(order.iterator) and order.drawn > 0
        state["position"] = {
            "finished": position.finished,
            "delivered": position.delivered,
            "base_seed": position.base_seed,
            "marks": position.marks,
            "rng_at_iter": position.rng_at_iter,
            "rng_at_first_draw": position.rng_at_first_draw,
            "pipe_seed": position.pipe_seed,
            "sampler_epoch": position.sampler_epoch,
            "sampler_iterator": order.iterator.state_dict() if own_iterator else None,  # type: ignore[attr-defined]
            "drawn": order.drawn,
            "exhausted": order.exhausted,
            "pending": [[task.number, task.worker] for task in position.pending],
            "next_worker": position.next_worker,
            "recent": _plain(order.recent),
            "ahead": _plain(list(order.ahead)),
            "last_clean": _plain(order.last_clean),
        }
    return copied(state)


def check(loader: Any, state: Any) -> None:
    if not isinstance(state, dict) or not isinstance(state.get("format"), int):
        raise ValueError("this is no state from a robustload DataLoader's state_dict()")
    if state["format"] > FORMAT:
        raise ValueError(f"this state has format {state['format']}; upgrade robustload to load it")
    if missing := _REQUIRED - state.keys():
        raise ValueError(f"this state is damaged: it lacks {', '.join(sorted(missing))}")
    position = state["position"]
    for name, value in _shape_of(loader).items():
        saved = state["loader"][name]
        mid_epoch = position is not None and not position["finished"]
        if saved != value and (mid_epoch or name in ("dataset length", "batch_size")):
            raise ValueError(
                f"cannot resume: the state was saved with {name} {saved!r}, and this loader has "
                f"{name} {value!r}. Build the loader as it was, or start the epoch afresh."
            )


class Resume:
    """Puts a saved state back, in step with the making of an iterator.

    Some trainers save rank 0's state and load it on every rank. Another rank takes from it only
    how far the epoch had come, and random states only if the ranks were seeded alike.
    """

    def __init__(self, loader: Any, state: dict[str, Any]) -> None:
        self._loader, self._state = loader, copied(state)
        self._saved: dict[str, Any] = self._state["position"] or {"finished": True}
        self._own = state["rank"] == _rank(loader)
        alike = self._own or state["initial_seed"] == torch.initial_seed()
        self._rng_after = state["rng"] if alike else random_state(loader)
        self.mid_epoch = not self._saved["finished"]
        same_workers = state["loader"]["num_workers"] == loader.num_workers
        self.keeps_workers = self.mid_epoch or (
            loader.persistent_workers and same_workers and "marks" in self._saved
        )

    def before_seed(self) -> None:
        """Call before torch draws the base seed of an epoch that has new workers."""
        set_random_state(self._loader, self._rng_after)

    def before_sampler(self, random_too: bool = True) -> None:
        """Call just before the `iter(sampler)` whose iterator the epoch uses."""
        loader, saved = self._loader, self._saved
        sampler = settings.sampler_of(loader)
        if self.mid_epoch and saved["sampler_epoch"] is not None and hasattr(sampler, "set_epoch"):
            sampler.set_epoch(saved["sampler_epoch"])
        if self._own:
            for name, one in _samplers(loader).items():
                if name in self._state["samplers"]:
                    one.load_state_dict(self._state["samplers"][name])
            if "dataset" in self._state and not isinstance(loader.dataset, IterableDataset):
                loader.dataset.load_state_dict(self._state["dataset"])
        if random_too:
            set_random_state(loader, saved["rng_at_iter"] if self.mid_epoch else self._rng_after)

    def carried(self) -> Mark:
        """The mark that a stream in the main process starts a new epoch with."""
        stream = isinstance(self._loader.dataset, IterableDataset)
        carries = stream and self._own and "dataset" in self._state
        return {"dataset": self._state["dataset"]} if carries else {}

    def workers(self) -> tuple[int, list[Mark]]:
        """The base seed and the marks, where `keeps_workers`."""
        marks: list[Mark] = self._saved["marks"]
        if not self.mid_epoch:
            marks = [between_epochs(mark) for mark in marks]
        if not self._own:
            kept = (*rng.NAMES, "start", "count")
            marks = [{name: mark[name] for name in kept if name in mark} for mark in marks]
        return self._saved["base_seed"], marks

    def restore(self, position: Position) -> None:
        """Bring a new epoch's position to the saved one."""
        saved, order = self._saved, position.order
        position.rng_at_iter, position.pipe_seed = saved["rng_at_iter"], saved["pipe_seed"]
        position.rng_at_first_draw = saved["rng_at_first_draw"]
        position.delivered, position.next_worker = saved["delivered"], saved["next_worker"]
        set_random_state(self._loader, saved["rng_at_first_draw"] or {})
        if self._own and (self._state["samplers"] or saved["sampler_iterator"] is not None):
            if saved["sampler_iterator"] is not None:
                order.open().load_state_dict(saved["sampler_iterator"])  # type: ignore[attr-defined]
        elif not isinstance(self._loader.dataset, IterableDataset):
            self._draw_again(order)
        order.drawn, order.exhausted = saved["drawn"], saved["exhausted"]
        order.recent = saved["recent"]
        order.ahead = deque(saved["ahead"])
        order.last_clean = saved["last_clean"] if self._own else None
        position.pending.extend(Task(n, worker, order.recent[n]) for n, worker in saved["pending"])

    def _draw_again(self, order: Order) -> None:
        saved, recent, ahead = self._saved, {}, []
        first_ahead, after_first = saved["drawn"] - len(saved["ahead"]), None
        for number in range(saved["drawn"]):
            if (indices := order.draw()) is EXHAUSTED:
                raise CannotResume(
                    f"cannot resume: the sampler now gives {number} batches, and the state is "
                    f"from batch {saved['drawn']}. Build the loader as it was."
                )
            after_first = after_first or rng.snapshot()
            if number >= first_ahead:
                ahead.append(indices)
            elif number in saved["recent"]:
                recent[number] = indices
        same = _keys(recent) == _keys(saved["recent"])
        if same or not self._own:
            saved["recent"], saved["ahead"] = recent, ahead
        # A sampler that draws from the global generators as it goes shared them with the training
        # loop. It cannot give the same again, and need not: the saved random state continues it.
        elif after_first == rng.snapshot():
            raise CannotResume(
                "cannot resume: the sampler now gives other indices than it gave then. Give it "
                "state_dict and load_state_dict, or an `epoch` attribute and set_epoch."
            )

    def after_sampler(self) -> None:
        set_random_state(self._loader, self._rng_after)


def between_epochs(mark: Mark) -> Mark:
    """What a persistent worker carries from one epoch to the next."""
    return {name: mark[name] for name in (*rng.NAMES, "dataset", "held") if name in mark}
