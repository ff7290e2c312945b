"""Where a loader stands, to and from the plain values of its `state_dict`."""

import copy
import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import msgspec
import numpy as np
from torch.utils.data import BatchSampler, DistributedSampler, IterableDataset

from robustload import _tree
from robustload._epoch.state_checksum import checksum
from robustload._fetch.config import WorkerState
from robustload._sampling import samplers
from robustload._sampling.indices import CannotResume, SamplerPlace
from robustload._user import rng
from robustload._user.dataset_info import length_of

FORMAT = 2
"""Format 2 adds the position's `offset`, and its substitutes are copies. The rest of an epoch that
began under format 1 keeps that format's substitutes, and so its number."""
_POSITION_KEYS = {
    "states": "marks",
    "own_iterator": "sampler_iterator",
    "own_at": "sampler_states_at",
    "epoch": "sampler_epoch",
    "at_iter": "rng_at_iter",
    "at_first_draw": "rng_at_first_draw",
    "at_draws": "rng_at_draws",
}
"""A state's `position` holds the fields of `EpochPlace` and `SamplerPlace`, some by other names."""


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
        return copied(state | {"checksum": checksum(state)})

    @classmethod
    def from_dict(cls, state: Any) -> "Checkpoint":
        """Raises `ValueError` for what is no whole state."""
        if not isinstance(state, dict) or not isinstance(state.get("format"), int):
            raise ValueError("this is no state from a robustload DataLoader's state_dict()")
        if (number := state["format"]) > FORMAT:
            raise ValueError(f"this state has format {number}; upgrade robustload to load it")
        try:
            if "checksum" in state and state["checksum"] != checksum(state):
                raise ValueError("it does not match its checksum")
            return msgspec.convert(_fields(copied(state)), cls)
        except (AttributeError, KeyError, TypeError, ValueError, msgspec.ValidationError) as error:
            why = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"this state is damaged: {why}. Use an earlier checkpoint.") from None

    def check_fits(self, loader: Any) -> None:
        """Raises `CannotResume` if the loader differs in a setting that the state depends on."""
        now = settings_of(loader)
        free = set() if self.mid_epoch else {"num_workers", "drop_last"}
        if not isinstance(loader.dataset, IterableDataset):
            free.add("num_workers")
        other_ranks = now["number of ranks"] != self.loader.get("number of ranks")
        if other_ranks and (not self.mid_epoch or self._can_share_anew(loader)):
            free |= {"number of ranks", "batch_size"}
        for name, value in now.items():
            if name not in free and (saved := self.loader.get(name)) != value:
                raise CannotResume(
                    f"the state was saved with {name} {saved!r}, and this loader has {name} "
                    f"{value!r}",
                    "Build the loader as it was, or start the epoch afresh.",
                )

    def _can_share_anew(self, loader: Any) -> bool:
        """Only torch's own samplers are known to share an epoch's order out among the ranks."""
        stock = type(samplers.sampler_of(loader)).__iter__ is DistributedSampler.__iter__
        stock &= loader.batch_sampler is None or type(loader.batch_sampler) is BatchSampler
        return stock and self.sampler.epoch is not None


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
    fields = vars(place) | vars(sampler)
    del fields["format"], fields["own"]  # those are at the top of the state
    if place.format == 1:
        del fields["offset"]
    batches, handed_out = fields.pop("batches"), fields.pop("handed_out")
    fields["recent"] = {n: _plain(batch) for n, batch in batches.items() if n < handed_out}
    fields["ahead"] = [_plain(batches[n]) for n in range(handed_out, sampler.drawn)]
    fields["states"] = list(map(_plain_state, place.states))
    fields["pending"] = list(map(list, place.pending))
    return {_POSITION_KEYS.get(name, name): value for name, value in fields.items()}


def _fields(state: dict[str, Any]) -> dict[str, Any]:
    """The values of a state of any release, under the names of a `Checkpoint`'s fields."""
    sampler, place = {"own": state["samplers"]}, None
    if (position := state["position"]) is not None:
        if (state["format"] > 1) != ("offset" in position):
            raise ValueError("its format is not that of its content")
        has_own = state["samplers"] or position["sampler_iterator"] is not None
        position.setdefault("sampler_states_at", position["drawn"] if has_own else 0)
        position.setdefault("rng_at_draws", None)
        place = position | {name: position[key] for name, key in _POSITION_KEYS.items()}
        handed_out = position["drawn"] - len(position["ahead"])
        batches = position["recent"] | dict(enumerate(position["ahead"], handed_out))
        place |= {"format": state["format"], "handed_out": handed_out, "batches": batches}
        sampler |= place
    dataset = [state["dataset"]] if "dataset" in state else []
    return state | {"random": state["rng"], "sampler": sampler, "place": place, "dataset": dataset}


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
