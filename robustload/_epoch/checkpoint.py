"""Where a loader stands, to and from the plain values of its `state_dict`."""

import copy
import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np
from torch.utils.data import BatchSampler, DistributedSampler, IterableDataset

from robustload import _tree
from robustload._epoch import state_check
from robustload._fetch.config import WorkerState
from robustload._sampling import samplers
from robustload._sampling.indices import CannotResume, SamplerPlace
from robustload._user import rng
from robustload._user.dataset_info import length_of

FORMAT = 2
"""Format 2 adds the position's `offset`, and its substitutes are copies. The rest of an epoch that
began under format 1 keeps that format's substitutes, and so its number."""


@dataclass(frozen=True)
class EpochPlace:
    """An epoch as of the last batch that the user was given."""

    finished: bool
    delivered: int
    base_seed: int
    pipe_seed: int | None
    """What the workers seed a DataPipe's shufflers with."""
    states: Sequence[WorkerState]
    pending: Sequence[tuple[int, int]]
    """The number and the worker of each task that is handed out and not delivered."""
    handed_out: int
    next_worker: int
    format: int = FORMAT


@dataclass(frozen=True)
class Checkpoint:
    loader: Mapping[str, Any]
    """The settings that the state depends on."""
    rank: int
    initial_seed: int
    random: rng.Snapshot
    epoch: int
    dtypes: Sequence[Any]
    sampler: SamplerPlace
    place: EpochPlace | None
    """`None` before the first epoch."""
    dataset: Sequence[Any] = ()
    """The `state_dict` of a dataset that loads in the main process, if it has one."""

    @property
    def mid_epoch(self) -> bool:
        return self.place is not None and not self.place.finished

    def to_dict(self) -> dict[str, Any]:
        state = {
            "format": self.place.format if self.place else FORMAT,
            "loader": self.loader,
            "rank": self.rank,
            "initial_seed": self.initial_seed,
            "rng": self.random,
            "epoch": self.epoch,
            "dtypes": _plain(self.dtypes),
            "samplers": self.sampler.own,
            "position": self.place and _position(self.place, self.sampler),
        }
        if self.dataset:
            state["dataset"] = self.dataset[0]
        return copied(state | {"checksum": state_check.checksum(state)})

    @classmethod
    def from_dict(cls, state: Any) -> "Checkpoint":
        """Raises `ValueError` for what is no whole state."""
        state_check.check(state, FORMAT)
        state = copied(state)
        sampler, place = SamplerPlace(own=state["samplers"]), None
        if (position := state["position"]) is not None:
            sampler, place = _places(position, state["samplers"])
            place = replace(place, format=state["format"])
        return cls(
            loader=state["loader"],
            rank=state["rank"],
            initial_seed=state["initial_seed"],
            random=state["rng"],
            epoch=state["epoch"],
            dtypes=state["dtypes"],
            sampler=sampler,
            place=place,
            dataset=[state["dataset"]] if "dataset" in state else (),
        )

    def check_fits(self, loader: Any) -> None:
        now, sampler = settings_of(loader), samplers.sampler_of(loader)
        free = set() if self.mid_epoch else {"num_workers", "drop_last", "number of ranks"}
        if not isinstance(loader.dataset, IterableDataset):
            free.add("num_workers")
        stock = (
            type(sampler).__iter__ is DistributedSampler.__iter__ and self.sampler.epoch is not None
        )
        stock &= loader.batch_sampler is None or type(loader.batch_sampler) is BatchSampler
        if now["number of ranks"] != self.loader["number of ranks"] and (
            stock or not self.mid_epoch
        ):
            free |= {"number of ranks", "batch_size"}
        for name, value in now.items():
            if name not in free and (saved := self.loader[name]) != value:
                raise CannotResume(
                    f"the state was saved with {name} {saved!r}, and this loader has {name} "
                    f"{value!r}",
                    "Build the loader as it was, or start the epoch afresh.",
                )


def settings_of(loader: Any) -> dict[str, Any]:
    stream = isinstance(loader.dataset, IterableDataset)
    size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
    return {
        "dataset length": None if stream else length_of(loader.dataset),
        "batch_size": int(size) if isinstance(size, Integral) else None,
        "num_workers": int(loader.num_workers),
        "drop_last": bool(loader.drop_last),
        "number of ranks": samplers.ranks(samplers.sampler_of(loader))[0],
    }


def _position(place: EpochPlace, sampler: SamplerPlace) -> dict[str, Any]:
    batches = {number: _plain(indices) for number, indices in sampler.batches.items()}
    return {
        "finished": place.finished,
        "delivered": place.delivered,
        "base_seed": place.base_seed,
        "pipe_seed": place.pipe_seed,
        "marks": list(map(_plain_state, place.states)),
        "pending": [list(task) for task in place.pending],
        "next_worker": place.next_worker,
        "last_clean": None,
        "rng_at_iter": sampler.at_iter,
        "rng_at_first_draw": sampler.at_first_draw,
        "rng_at_draws": sampler.at_draws,
        "sampler_epoch": sampler.epoch,
        "sampler_iterator": sampler.own_iterator,
        "sampler_states_at": sampler.own_at,
        "drawn": sampler.drawn,
        "exhausted": sampler.exhausted,
        "recent": {number: batches[number] for number in batches if number < place.handed_out},
        "ahead": [batches[number] for number in range(place.handed_out, sampler.drawn)],
    } | ({"offset": sampler.offset} if place.format > 1 else {})


def _places(position: dict[str, Any], own: dict[str, Any]) -> tuple[SamplerPlace, EpochPlace]:
    drawn, own_iterator = position["drawn"], position["sampler_iterator"]
    handed_out = drawn - len(position["ahead"])
    sampler = SamplerPlace(
        own=own,
        own_iterator=own_iterator,
        own_at=position.get("sampler_states_at", drawn if own or own_iterator is not None else 0),
        epoch=position["sampler_epoch"],
        at_iter=position["rng_at_iter"],
        at_first_draw=position["rng_at_first_draw"],
        at_draws=position.get("rng_at_draws"),
        drawn=drawn,
        exhausted=position["exhausted"],
        batches=position["recent"] | dict(enumerate(position["ahead"], handed_out)),
        offset=position.get("offset", 0),
    )
    place = EpochPlace(
        finished=position["finished"],
        delivered=position["delivered"],
        base_seed=position["base_seed"],
        pipe_seed=position["pipe_seed"],
        states=position["marks"],
        pending=[(number, worker) for number, worker in position["pending"]],
        handed_out=handed_out,
        next_worker=position["next_worker"],
    )
    return sampler, place


def _plain_state(state: WorkerState) -> Any:
    if "spare" not in state:
        return state
    return state | {"spare": state["spare"] | {"index": _plain(state["spare"]["index"])}}


def _plain(indices: Any) -> Any:
    """`torch.load(weights_only=True)` takes neither numpy's values nor ranges."""

    def convert(_: Any, leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray | np.generic):
            return leaf.tolist()
        return list(leaf) if isinstance(leaf, range) else leaf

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
