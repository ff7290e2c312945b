"""Take a stream past code that cannot be given a hole, such as the user's own generator.

That code may pair samples with something by their position. As long as it has made one output of
each sample, it is given a copy of a good one in a hole's place, and what it makes of that becomes
the hole again. Otherwise the sample is left out there, or among ranks the copy stays in.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from robustload._faults.event import Incident
from robustload._fetch.pipelines.guard import Guard, Item, Pairing
from robustload._user.copies import NO_COPY, copied, plain_copy


class Crossing:
    """`in_step` says that the code's outputs come through `pull`."""

    def __init__(self, guard: Guard, pairing: Pairing | None, *, in_step: bool = False) -> None:
        self._guard, self._pairing, self._in_step = guard, pairing, in_step
        self._taken = 0
        """Samples since the last output."""
        self._hole: Incident | None = None
        """The one whose stand-in the code has in hand."""
        self._last: Incident | None = None
        """The last output, if that was a hole."""

    def inward(self, items: Iterable[Item]) -> Iterator[Item]:
        """What the code is to be given: the items without their holes."""
        owed: list[Incident] = []
        spare: Item | None = None
        self._guard.replays = True
        for origin, value in items:
            if type(value) is Incident:
                in_step = self._in_step and not self._taken
                if in_step and spare is not None and spare[1] is not NO_COPY:
                    # The code is done with this one, and may have edited its own data for it.
                    yield spare[0], self._stand_in(value, spare[1])
                elif in_step or self._guard.repeats:
                    owed.append(value)
                else:
                    self._guard.leave_out(value, self._pairing)
                continue
            spare = spare or (origin, plain_copy(value))
            while owed:
                yield origin, self._stand_in(owed.pop(0), value)
            self._taken += 1
            yield origin, value
        for hole in owed:
            if spare is None or spare[1] is NO_COPY:
                self._guard.leave_out(hole, self._pairing)
            else:
                yield spare[0], self._stand_in(hole, spare[1])

    def pull(self, outputs: Iterator[Any]) -> Any:
        """The code's next output, or a hole."""
        self._taken, last = 0, self._last
        try:
            output = next(outputs)
        except Exception:
            self._keep_stand_in()
            raise
        if self._taken != 1:
            self._in_step = False
            self._guard.space.read += max(self._taken - 1, 0)
            self._keep_stand_in()
            if last is not None and not self._taken:  # a further output of its stand-in
                self._guard.moves(last, self._pairing)
        self._last, self._hole = self._hole, None
        return output if self._last is None else self._last

    def _stand_in(self, hole: Incident, value: Any) -> Any:
        self._keep_stand_in()
        self._hole, self._taken = hole, self._taken + 1
        if not self._in_step:
            self._keep_stand_in()
        return copied(value)

    def _keep_stand_in(self) -> None:
        if (hole := self._hole) is not None:
            self._hole = None
            self._guard.leave_out(replace(hole, substitute=(None,)), self._pairing)
