"""One step of a pipeline, run on one sample at a time or on a group, where a sample may fail."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from robustload._faults import policy, trace
from robustload._faults.event import Incident
from robustload._fetch import recovery
from robustload._fetch.pipelines import habits
from robustload._fetch.pipelines.guard import Address, Failure, Guard, Item, Pairing
from robustload._fetch.recovery import Answer, Attempt
from robustload._fetch.rows import Abandoned
from robustload._user import fingerprint, rng
from robustload._user.boundary import call_user_code
from robustload._user.copies import NO_COPY, plain_copy

Apply = Callable[[list[Any], int], list[Any]]
"""Gives a step's outputs for some values, of which the first has that index."""
_COUNTS = Pairing("a function that keeps a count or an iterator of its own")
_MIXES = Pairing("a batched function whose results depend on the rest of the batch")


@dataclass
class Stage:
    guard: Guard
    name: str
    apply: Apply
    functions: Sequence[Any]
    """The user's own in `apply`. They may edit their input, so that is copied before they run."""
    pairing: Pairing | None
    filters: bool = False
    """Not every sample makes one output, so a hole may stand for none."""
    _habits: habits.Habits | None = None
    _unjudged: Incident | None = None
    """A loss from before the functions' habits were known."""

    def one(self, origin: Address, value: Any, index: int = 0, tag: bool = False) -> list[Any]:
        """A sample's outputs, or its hole. With `tag`, the supervisor always learns which it is."""
        if type(value) is Incident:
            return [self.passed(value)]
        kept = plain_copy(value) if self.functions else value
        outputs, error = self._tagged(origin, [value], index, tag or self.guard.watching)
        if type(error) is Incident:
            return [self.passed(error)]
        return outputs if error is None else self.failed(origin, kept, index, error)

    def unguarded(self, value: Any) -> list[Any]:
        return self._run([value], 0, Address())

    def failed(self, origin: Address, kept: Any, index: int, error: BaseException) -> list[Any]:
        """Try a sample again from `kept`, its untouched copy."""
        space = self.guard.space

        def again() -> list[Any]:
            return self._run([plain_copy(kept) if self.functions else kept], index, origin)

        def ask(question: policy.Question, tries: Sequence[Attempt]) -> Answer:
            """The function may edit something of its own, such as a table of annotations."""
            if question != "repeatable" or not self.functions:
                return "unknown"
            space.random.restore(tries[-1].draws or {})
            other = recovery.attempt(space, tries[-1].index, again, watch=True).sample
            return "yes" if _same(other or [], tries[-1].sample) else "no"

        hopeless = kept is NO_COPY or (self._habits is not None and self._habits.counts)
        failure = Failure(self.guard, origin, None if hopeless else again, ask)
        result = self.guard.recover(error, failure)
        if isinstance(result, Incident):
            return [self.passed(self.guard.go_on(result, self.name))]
        return list(result.sample)

    def passed(self, hole: Incident) -> Incident:
        """The function does without this sample."""
        if self._habits is None:
            self._unjudged = hole
        elif self._habits.counts:
            self.guard.moves(hole, _COUNTS)
        if self.filters:
            self.guard.moves(hole, self.pairing)
        return hole

    # A function that takes many samples at once.

    def group(self, items: list[Item], first: int, indexed: bool, joins: bool) -> list[Any]:
        """The outputs for samples that a function takes together, and a hole for each bad one.
        `indexed`: it is given their indices. `joins`: all it does is make one batch of them."""
        guard, values = self.guard, [value for _, value in items]
        kept, faults = plain_copy(values), [value for value in values if type(value) is Incident]
        if not faults or joins:
            good = [value for value in values if type(value) is not Incident]
            outputs, error = self._tagged(items[0][0], good, first, guard.watching, "batch")
            if error is None:
                return self._without(faults, outputs)
            faults = [error if type(error) is Incident else guard.loss(error, Address())]
        if kept is NO_COPY or faults[0].obstacle:
            raise Abandoned(replace(faults[0], obstacle=faults[0].obstacle or "no copy"))
        # Each row runs alone, to find the bad ones.
        events, before = len(guard.space.events), guard.space.random.snapshot()
        single = self if joins else self._for_single_rows(items, kept, first)
        alone = [
            single.one(origin, plain_copy(kept[row]), first + row)
            for row, (origin, _) in enumerate(items)
        ]
        good = [row for row, outputs in enumerate(alone) if _whole(outputs)]
        holes = [outputs[0] for outputs in alone if not _whole(outputs)]
        if not holes and len(guard.space.events) == events:
            guard.report(replace(faults[0], result="retried"))
        drew, results = rng.moved(before, guard.space.random.snapshot()), []
        # The good rows run together, as under torch. Indices with a gap would mislead a function
        # that counts from the first.
        for _, run in groupby(enumerate(good), lambda pair: indexed and pair[1] - pair[0]):
            rows = [row for _, row in run]
            apart = [output for row in rows for output in alone[row]]
            values = [kept[row] for row in rows] * (2 if len(good) == 1 else 1)
            whole = self._twice(values, first + rows[0], (holes or faults)[0])
            whole = whole[: len(apart)] if whole and len(good) == 1 else whole
            if holes and not drew and (whole is None or not _same(whole, apart)):
                guard.moves(holes[0], _MIXES)
            results += apart if whole is None or len(good) == 1 else whole
        if len(results) != len(good) or any(len(outputs) != 1 for outputs in alone):
            return self._without(holes, results)
        rest = iter(results)
        return [next(rest) if _whole(outputs) else outputs[0] for outputs in alone]

    def _for_single_rows(self, items: list[Item], kept: list[Any], first: int) -> "Stage":
        """A function that takes no batch of one, as with `squeeze`, is given each row twice."""
        for row, (origin, _) in enumerate(items):
            if type(kept[row]) is not Incident:
                values, tag = [plain_copy(kept[row])], self.guard.watching
                if self._tagged(origin, values, first + row, tag)[1] is None:
                    return self

        def doubled(values: list[Any], first: int) -> list[Any]:
            outputs = self.apply([*values, *plain_copy(values)], first)
            return outputs[: len(outputs) // 2]

        return replace(self, apply=doubled)

    def _twice(self, values: list[Any], first: int, fault: Incident) -> list[Any] | None:
        """The outputs for rows that the function has seen before, if that has not changed them."""
        space, runs = self.guard.space, []
        before = space.random.snapshot()
        for _ in range(2):
            space.random.restore(before)
            runs.append(call_user_code(self._run, plain_copy(values), first, Address())[0])
        # Among a library's threads, random draws cannot be repeated.
        unsure = not _is_fetching(self.guard) and rng.moved(before, space.random.snapshot())
        if not (unsure or _same(runs[0] or [], runs[1] or [])):
            raise Abandoned(replace(fault, obstacle="not repeatable"))
        return runs[1]  # type: ignore[no-any-return]

    def _without(self, holes: list[Incident], outputs: list[Any]) -> list[Any]:
        """Where the outputs are not one for each sample, no place among them is a hole's."""
        for hole in holes:
            self.guard.leave_out(hole, self.pairing)
        return list(outputs)

    # Running the function.

    def _tagged(
        self, origin: Address, values: list[Any], first: int, tag: bool, what: str = "sample"
    ) -> tuple[Any, Any]:
        """The outputs and `None`, or else `None` and the exception or the known loss. With `tag`,
        the supervisor is told the sample's key, so that after a crash it can be passed over."""
        guard, named = self.guard, origin if what == "sample" else Address()
        mark = origin.checksum() if tag else None
        if mark is None and not (tag and guard.watching):
            return call_user_code(self._run, values, first, named)
        key = f"{self.name} {what} {fingerprint.digest(values) if mark is None else mark}"
        if key in guard.deadly:
            return None, guard.lost(named, *guard.deadly[key])
        with guard.lock:
            guard.space.progress.working_on(key)
            result = call_user_code(self._run, values, first, named)
            guard.space.progress.working_on(None)
        return result

    def _run(self, values: list[Any], first: int, origin: Address) -> list[Any]:
        guard, heard = self.guard, self.guard.space.reads.heard
        guard.space.progress.beat()
        known = len(heard)
        outputs = self.apply(values, first) if self._habits else self._observed(values, first)
        if len(outputs) != len(values):
            self.filters = True
        if self.filters and self._habits and self._habits.remembers:
            guard.replays = True  # it may drop what it has seen before
        guard.in_a_row.pop(self.name, None)
        if len(heard) > known and _is_fetching(guard):
            where = origin.describe()
            for number, note in enumerate(heard[known:], known):
                if where and isinstance(note, Incident):
                    heard[number] = replace(note, message=f"{where}: {note.message}")
        return outputs

    def _observed(self, values: list[Any], first: int) -> list[Any]:
        with self.guard.lock:
            before = habits.look(self.functions)
            outputs = self.apply(values, first)
            self._habits = habits.between(before, habits.look(self.functions), len(values))
        if self._habits.counts:
            self.guard.replays, self.guard.counter = True, _COUNTS
            if (loss := self._unjudged or self.guard.moved) is not None:
                self.guard.moves(loss, _COUNTS)
        return outputs


def _is_fetching(guard: Guard) -> bool:
    """Whether this is the loader's own thread."""
    return trace.current.context is guard.space.reads


def _whole(values: Sequence[Any]) -> bool:
    return Incident not in map(type, values)


def _same(ones: Sequence[Any], others: Sequence[Any]) -> bool:
    return list(map(fingerprint.digest, ones)) == list(map(fingerprint.digest, others))
