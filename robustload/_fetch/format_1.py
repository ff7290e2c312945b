"""The substitutes of an epoch that goes on from a state of format 1, so that its batches stay the
same. Those were other indices of the sampler, loaded in the lost sample's place."""

import random
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from robustload._faults.event import key_of

_WINDOW = 16
_GOLDEN = 0x9E3779B97F4A7C15


class Picker(NamedTuple):
    seed: int
    number: int
    batches: Mapping[int, list[Any]]
    """The indices of this batch and of the 16 before it, by number."""
    same_batch: bool
    """The loader has a batch sampler of the user's."""

    def pick(self, taken: list[Any], bad: set[Hashable]) -> list[Any]:
        """The next substitute, in a list that is empty if there is none."""
        used, number, own = set(map(key_of, taken)), self.number, self.batches[self.number]
        draw = (self.seed + number) * _GOLDEN % 2**64 >> 32
        back = 0 if self.same_batch else 1 + draw % min(number or 1, _WINDOW)
        members = self.batches.get(number - back, [])
        first = draw // _WINDOW % len(members) if members else 0
        spare = (members[first:] + members[:first])[:3][len(taken) :][:1]
        if spare and key_of(spare[0]) not in bad | used:
            return spare
        earlier = [self.batches.get(number - back, []) for back in range(1, _WINDOW + 1)]
        chance = random.Random(f"{self.seed} {number} {len(taken)} {len(bad)}")
        joined = [index for members in earlier for index in members]
        for group in [own, *earlier] if self.same_batch else [joined, own]:
            if group and key_of(index := chance.choice(group)) not in bad | used:
                return [index]
            if good := [index for index in group if key_of(index) not in bad]:
                return [chance.choice([one for one in good if key_of(one) not in used] or good)]
        return []
