"""Read one shard. If it is damaged, the rest of it is lost, and the stream goes on."""

import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, cycle, islice
from typing import Any, ClassVar

from robustload import _torch
from robustload._faults import outcome, policy
from robustload._faults.event import Incident
from robustload._fetch.pipelines.guard import Address, Failure, Guard, Pairing
from robustload._fetch.recovery import Answer, Attempt
from robustload._user.boundary import call_user_code

_ASKED = 3


@dataclass
class Shards:
    """An adapter says how to read its library's shards. A part is a list or a table of samples."""

    guard: Guard
    pairing: Pairing | None
    endless: bool
    """The stream is no shorter for a loss."""
    _sizes: dict[str, int | None] = field(default_factory=dict, init=False)
    has_index: ClassVar[bool] = False
    """A damaged shard may still tell its own length."""

    def parts(self, shard: Any) -> Iterator[Any]:
        raise NotImplementedError

    def name(self, shard: Any) -> str:
        raise NotImplementedError

    def listed(self) -> Sequence[Any]:
        """All of the dataset's shards, where it lists them."""
        raise NotImplementedError

    def measure(self, shard: Any) -> int | None:
        """How many samples a shard was written with. `None`, or raises, if damage hides that."""
        raise NotImplementedError

    def read(self, shard: Any) -> Iterator[Any]:
        """Among ranks, other shards' samples make up for those that are lost."""
        guard, key = self.guard, zlib.crc32(ascii(self.name(shard)).encode())
        rules = guard.space.rules
        keeps_length = rules.keep != "nothing" and not self.endless
        # Nothing marks the samples that make up for a shard, so they must not enter a score.
        may_fill = not rules.fixed or outcome.treatment(rules, "labelled") == "replace"
        if key in guard.damaged:  # the order of all later samples depends on where it ended
            good, missing = guard.damaged[key]
            yield from rows_of(self.parts(shard), 0, good)
            if not good:
                address = Address(self.name(shard))
                guard.go_on(guard.lost(address, "damaged", "it cannot be read"), "shards")
        else:
            parts, good = self.parts(shard), 0
            while not isinstance(step := self._next(shard, parts, good), Incident):
                parts, part = step
                if part is None:
                    return
                good += len(part)
                guard.in_a_row.pop("shards", None)
                yield part
            loss, missing = self.counted(guard.go_on(step, "shards"), shard, good)
            if not (good or self._whole_others(shard)) and self._others(shard):
                guard.go_on(replace(loss, obstacle="all fail"), "shards")
            guard.moves(loss, self.pairing)
            if keeps_length:
                filled = bool(may_fill and missing and self._whole_others(shard))
                loss = replace(loss, substitute=(None,)) if filled else replace(loss, risk="uneven")
            guard.damaged[key] = [good, missing]
            guard.alerts.append((loss, {key: [good, missing]}))
        if keeps_length and may_fill and missing:
            others = map(self.parts, cycle(self._whole_others(shard)))
            yield from rows_of(chain.from_iterable(others), 0, missing)

    def counted(self, loss: Incident, shard: Any, good: int) -> tuple[Incident, int]:
        """The loss with its size, and that size, which is 0 if nothing tells it."""
        own, others = self.has_index and self._size(shard), self.whole_sizes(shard)
        size = own or (others.pop() if len(others) == 1 else 0)
        missing = max(size - good, 0)
        if missing:
            words = f"{missing} samples are lost" + ("" if own else ", going by other shards")
        else:
            words = "nothing tells how many samples are lost, so they count as one"
        return replace(
            loss,
            message=f"{loss.message}; {good} samples were read, and {words}",
            cause="damaged" if loss.cause == "exception" else loss.cause,
            count=missing or 1,
            among=size * len(self.listed()) // _torch.ranks()[0],
        ), missing

    def whole_sizes(self, shard: Any) -> set[int]:
        """The lengths of two other shards that are sound."""
        return {self._size(other) or 0 for other in self._whole_others(shard)}

    def _next(self, shard: Any, parts: Iterator[Any], good: int) -> tuple[Any, Any] | Incident:
        """The iterator to go on with and its next part, or the loss of the shard's rest."""

        def again() -> tuple[Any, Any]:
            rest = rows_of(self.parts(shard), good)
            return rest, next(rest, None)

        def ask(question: policy.Question, tries: Sequence[Attempt]) -> Answer:
            if question != "storage" or not (others := self._others(shard)):
                return "unknown"
            errors = (call_user_code(next, self.parts(other), None)[1] for other in others)
            return "yes" if None in errors else "no"

        part, error = call_user_code(next, parts, None)
        if error is None:
            return parts, part
        failure = Failure(self.guard, Address(self.name(shard)), again, ask)
        result = self.guard.recover(error, failure)
        return result if isinstance(result, Incident) else result.sample

    def _others(self, shard: Any) -> list[Any]:
        """A few from all over the list, the same in every run. The last is often a short one."""
        listed = sorted(self.listed(), key=self.name)
        others = [one for one in listed if self.name(one) != self.name(shard)]
        others = others[:-1] or others
        return others[:: -(-len(others) // _ASKED) or 1]

    def _whole_others(self, shard: Any) -> list[Any]:
        return list(islice(filter(self._size, self._others(shard)), 2))

    def _size(self, shard: Any) -> int | None:
        if (name := self.name(shard)) not in self._sizes:
            self._sizes[name] = call_user_code(self.measure, shard)[0]
        return self._sizes[name]


def rows_of(parts: Iterator[Any], start: int, stop: int | None = None) -> Iterator[Any]:
    """`islice` by samples. It reads no part beyond the last that it needs."""
    seen = 0
    while (stop is None or seen < stop) and (part := next(parts, None)) is not None:
        if seen + len(part) > start:
            yield part[max(start - seen, 0) : None if stop is None else stop - seen]
        seen += len(part)
