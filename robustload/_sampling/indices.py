"""The sampler's indices, drawn when torch would draw them, and the way back to any such place."""

import copy
import pickle
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain, cycle, islice
from typing import Any

import torch
from torch.utils import data

from robustload import _torch
from robustload._faults.store import plain_index
from robustload._fetch.config import Where
from robustload._sampling import samplers as of_loader
from robustload._user import own_state, rng
from robustload._user.boundary import call_user_code
from robustload._user.dataset_info import length_of, spread

EXHAUSTED = object()
WINDOW = 16
"""So many delivered batches are remembered, to find substitutes in."""
_LISTED = 512
_CANDIDATES = 32
_KEPT_DRAWS = 64


class CannotResume(ValueError):
    """`reason` is the message without its advice."""

    def __init__(self, reason: str, advice: str = "") -> None:
        super().__init__(f"cannot resume: {reason}. {advice}".rstrip())
        self.reason = reason


@dataclass(frozen=True)
class SamplerPlace:
    """How far a sampler has come, and what it takes to bring one there again.

    A sampler is given its own saved states, if it has any. Those are from after `own_at` batches.
    The batches from there on are drawn again, under the random states that they were drawn under.
    """

    own: Mapping[str, Any] = field(default_factory=dict)
    """The `state_dict` of the sampler and of the batch sampler."""
    own_iterator: Any = None
    own_at: int = 0
    epoch: int | None = None
    """For `set_epoch`."""
    at_iter: rng.Snapshot = field(default_factory=dict)
    at_first_draw: rng.Snapshot | None = None
    at_draws: Mapping[int, rng.Snapshot] | None = None
    """For the latest draws that took random numbers. The first release kept none."""
    drawn: int = 0
    exhausted: bool = False
    batches: Mapping[int, Any] = field(default_factory=dict)
    """The latest ones, by number."""
    offset: int = 0
    """The samples of a `DistributedSampler`'s order that another number of ranks had delivered."""


class Samplers:
    """A loader's samplers, and the generators that they may draw from."""

    def __init__(self, loader: Any) -> None:
        self.of_batches = _torch.index_sampler(loader)
        self.of_indices = of_loader.sampler_of(loader)
        self.batched = loader.batch_sampler is not None
        self.stream = isinstance(loader.dataset, data.IterableDataset)
        self.random = rng.RandomStates(of_loader.sampler_generators(loader))
        found = {"sampler": self.of_indices}
        if loader.batch_sampler is not self.of_indices:
            found["batch_sampler"] = loader.batch_sampler
        self._stateful = {name: one for name, one in found.items() if own_state.is_stateful(one)}

    def states(self) -> dict[str, Any]:
        return {name: sampler.state_dict() for name, sampler in self._stateful.items()}

    def copied_states(self) -> dict[str, Any]:
        with suppress(Exception):  # torch never asks for a state, so that must not stop a run
            return copy.deepcopy(self.states())
        return {}

    def start(self) -> SamplerPlace:
        """The place before an epoch's `iter(sampler)`."""
        epoch, own = getattr(self.of_indices, "epoch", None), self.copied_states()
        epoch = epoch if isinstance(epoch, int) else None
        return SamplerPlace(own=own, epoch=epoch, at_iter=self.random.snapshot(), at_draws={})

    def prepare(self, place: SamplerPlace) -> None:
        """Call just before the `iter(sampler)` whose iterator is to be brought to `place`."""
        if place.epoch is not None and hasattr(self.of_indices, "set_epoch"):
            self.of_indices.set_epoch(place.epoch)
        for name in self._stateful.keys() & place.own.keys():
            own_state.load(self._stateful[name], place.own[name])
        self.random.restore(place.at_iter)


class IndexSource:
    """Draws batches of indices from `iterator`, which was made from the samplers at `start`."""

    def __init__(self, samplers: Samplers, iterator: Iterator[Any], start: SamplerPlace) -> None:
        self.samplers, self._start = samplers, start
        self.drawn, self.exhausted = 0, False
        self.batches: dict[int, Any] = {}
        """By number: those that are drawn and not yet forgotten."""
        self.drawing: tuple[int, rng.Snapshot] | None = None
        """During a draw, and after one that was interrupted: the count of batches and the random
        state before that draw. An interrupted sampler is spoilt."""
        of_batches = samplers.of_batches
        # torch's BatchSampler hides its sampler's iterator, so its batching is done here.
        self.stock = of_batches if type(of_batches) is data.BatchSampler else None
        self._iterator = iterator if self.stock is None else None
        self._size: int | None = None
        sampler = samplers.of_indices
        if start.offset:
            self._iterator = iter(share_of(sampler, start.offset, *of_loader.ranks(sampler)))
        plain = self.stock is not None or not samplers.batched
        stock = plain and type(sampler) in (*of_loader.RANDOM, *of_loader.SELF_CONTAINED)
        self._watch = not (samplers.stream or stock)
        """The sampler may draw from the global generators after its first index too."""
        self.at_first_draw = start.at_first_draw
        self._at_draws = dict(start.at_draws or {})
        self._own_after_first: Mapping[str, Any] = {}

    def get(self, number: int) -> Any:
        """The indices of a batch, or `EXHAUSTED`."""
        while number >= self.drawn:
            if self.exhausted:
                return EXHAUSTED
            self._draw()
        return self.batches[number]

    def is_resized(self) -> bool:
        """Whether the program has changed the size of torch's batches since the last draw."""
        return self.stock is not None and self._size not in (None, self.stock.batch_size)

    def take_back(self, number: int) -> None:
        """Have the indices of this batch and of the later ones drawn again."""
        later = [self.batches.pop(other) for other in range(number, self.drawn)]
        self._iterator = chain(*later, self._open())
        self.drawn, self.exhausted = number, False

    def around(self, number: int, where: Where) -> list[Any]:
        """Indices to take substitutes for a batch from. They are the sampler's, so none is of
        another split, and they depend on the batch's number alone."""
        if where == "listed":
            return self._listed()
        found, later = list[Any](), where == "later"
        earlier = range(number - 1, number - WINDOW - 1, -1)
        for other in range(number + 1, number + _CANDIDATES) if later else earlier:
            known = other in self.batches or other >= self.drawn
            if len(found) < _CANDIDATES and known and (batch := self.get(other)) is not EXHAUSTED:
                found += batch if self.samplers.batched else [batch]
        if later and isinstance(sampler := self.samplers.of_indices, data.DistributedSampler):
            found += spread(sampler.dataset, _CANDIDATES)  # a rank may have only one sample
        return found

    def _listed(self) -> list[Any]:
        whole = self.stock is None and self.samplers.batched
        listed = self.samplers.of_batches if whole else self.samplers.of_indices
        if not isinstance(listed, Sequence):
            return []
        found = [listed[place] for place in spread(listed, _LISTED)]
        return [index for batch in found for index in batch] if whole else found

    def early_limit(self) -> int:
        """How many batches may be drawn sooner than torch would, without moving any generator that
        the program can see. torch's `RandomSampler` draws again at its end."""
        sampler = self.samplers.of_indices
        if self._watch or self.samplers.stream:
            return 0
        shared = type(sampler) is data.RandomSampler and sampler.generator is not None
        if shared and (sampler.replacement or sampler.num_samples > len(sampler.data_source)):
            return 0
        return (length_of(self.samplers.of_batches) or 1) - 1

    def place(self) -> tuple[SamplerPlace, rng.Snapshot]:
        """Where the samplers stand, and the states that the generators have there, if not now's."""
        drawn, random = self.drawing or (self.drawn, {})
        place = replace(
            self._start,
            at_first_draw=self.at_first_draw,
            at_draws=dict(self._at_draws),
            drawn=drawn,
            exhausted=self.exhausted and not self.drawing,
            batches={number: batch for number, batch in self.batches.items() if number < drawn},
        )
        if self.drawing:  # the samplers' own states are now from the middle of a batch
            return place, random
        iterator: Any = self._iterator
        own_iterator = iterator.state_dict() if drawn and own_state.is_stateful(iterator) else None
        own = self.samplers.states()
        if own_iterator is None and drawn and not self._holds_a_position(own):
            return place, random
        own_at = drawn if own or own_iterator is not None else 0
        return replace(place, own=own, own_iterator=own_iterator, own_at=own_at), random

    def _holds_a_position(self, own: Mapping[str, Any]) -> bool:
        """A sampler's state that stays the same from batch to batch holds only such things as its
        epoch. That sampler is brought back from its start, by drawing again."""
        earlier = self._start.own if self.drawn <= self._start.drawn + 1 else self._own_after_first
        try:
            unmoved = pickle.dumps(dict(own)) == pickle.dumps(dict(earlier))
        except Exception:
            return True
        return not (own and unmoved)

    def move_to(self, place: SamplerPlace, *, verify: bool = True) -> None:
        """Bring a new source to a saved place. No sample is loaded. Without `verify` the place is
        another rank's, so this sampler's own indices take the place of the saved ones."""
        self.batches = dict(place.batches)
        self.drawn, self.exhausted = place.drawn, place.exhausted
        if self.samplers.stream:
            return
        random, again = self.samplers.random, {}
        random.restore(place.at_first_draw or {})
        if place.own_iterator is not None:
            own_state.load(self._open(), place.own_iterator)
        # A state of the first release lacks its draws. A sampler that draws afresh for every batch
        # goes on from such a state all the same, as it did then.
        excused = place.at_draws is None
        for number in range(place.own_at, place.drawn):
            random.restore((place.at_draws or {}).get(number, {}))
            before = random.snapshot() if excused else {}
            if (indices := self._next()[0]) is EXHAUSTED:
                raise CannotResume(
                    f"the sampler now gives {number} batches, and the state is from batch "
                    f"{place.drawn}",
                    "Build the loader as it was.",
                )
            excused = excused and bool(rng.moved(before, random.snapshot()))
            if number in place.batches:
                again[number] = indices
        if not verify:
            self.batches = again
        elif all(_key(again[number]) == _key(place.batches[number]) for number in again):
            self.batches |= again  # a state holds arrays of indices only as lists
        elif not excused:
            raise CannotResume(
                "the sampler now gives other indices than it gave then",
                "Give it state_dict and load_state_dict, a generator of its own, or an `epoch` "
                "attribute and set_epoch.",
            )

    def _draw(self) -> None:
        random, number = self.samplers.random, self.drawn
        first = number == self._start.drawn
        before = random.snapshot() if first or self._watch or random.held else {}
        self.at_first_draw = self.at_first_draw or before
        self.drawing = number, before
        drawn, error = call_user_code(self._next)
        if error is not None:
            self.drawing = None
            raise error
        indices, self.exhausted = drawn
        if self._watch and (moved := rng.moved(before, random.snapshot())):
            self._at_draws[number] = {name: before[name] for name in moved}
            if len(self._at_draws) > _KEPT_DRAWS:
                del self._at_draws[next(iter(self._at_draws))]
        if first:
            self._own_after_first = self.samplers.copied_states()
        if indices is not EXHAUSTED:
            self.batches[number], self.drawn = indices, number + 1
        self.drawing = None

    def _open(self) -> Iterator[Any]:
        if self._iterator is None:
            self._iterator = iter(self.samplers.of_batches.sampler)
        return self._iterator

    def _next(self) -> tuple[Any, bool]:
        """The next indices or `EXHAUSTED`, and whether the sampler has ended."""
        if (stock := self.stock) is not None:
            self._size = stock.batch_size
            indices: Any = list(islice(self._open(), stock.batch_size))
            short = len(indices) < stock.batch_size
            dropped = not indices or (short and stock.drop_last)
            return EXHAUSTED if dropped else detached(indices), short
        indices = next(self._open(), EXHAUSTED)
        if self.samplers.batched and (type(indices) is list or isinstance(indices, Iterator)):
            indices = list(indices)  # a sampler may fill the same list again
        return detached(indices), indices is EXHAUSTED


def share_of(sampler: Any, offset: int, world: int, rank: int) -> list[int]:
    """One rank's indices from a `DistributedSampler`'s order, without its first `offset`."""
    whole = copy.copy(sampler)
    whole.num_replicas, whole.rank = 1, 0
    whole.num_samples = whole.total_size = len(sampler.dataset)
    rest = list(whole)[offset:]
    each = len(rest) // world if sampler.drop_last else -(-len(rest) // world)
    return list(islice(cycle(rest), rank, each * world, world))


def detached(indices: Any) -> Any:
    """A tensor that is a view of a long list of indices would be pickled with all of that list."""
    if type(indices) is not list:
        return indices.clone() if isinstance(indices, torch.Tensor) else indices
    if indices and type(indices[0]) is not int and isinstance(indices[0], torch.Tensor):
        return [detached(index) for index in indices]
    return indices


def _key(indices: Any) -> str:
    return repr(plain_index(list(indices) if isinstance(indices, range) else indices))
