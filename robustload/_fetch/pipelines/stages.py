"""Keep one stage of a pipeline going after a sample has raised in it.

A generator ends at its first exception, but the stages before it do not. So the stage is fed
through an iterator that remembers what it has handed in. After an exception those items are tried
apart, and then the stage is started anew on the rest. Nothing is read twice, so the stream need
not be repeatable.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from robustload._faults.event import Incident
from robustload._fetch.pipelines.guard import Address, Guard, current
from robustload._user.boundary import call_user_code
from robustload._user.copies import copied

_LOSSES_IN_A_ROW = 1000


class Stage:
    """What a library's adapter tells of one stage."""

    group: int | None = 1
    """How many items the stage takes before it works on them; `None` for all."""

    def run(self, items: Iterable[Any], first: int) -> Iterator[Any]:
        """The stage's outputs. `first` counts the items before these. A list is only a part."""
        raise NotImplementedError

    def origin(self, item: Any) -> Address:
        raise NotImplementedError

    def copy(self, item: Any) -> Any:
        """A copy of an item for another try, where the stage may change items in place."""
        return item

    def split(self, item: Any) -> list[Any]:
        """One item for each sample in this one."""
        return [item]


class _Feed:
    """A stage's input. Without a `close`, a stage that ends cannot close the stages before it."""

    def __init__(self, source: Iterable[Any], stage: Stage) -> None:
        self._source, self._copy, self._group = iter(source), stage.copy, stage.group
        self.held: list[Any] = []
        """The items that the stage is working on."""
        self.good: Any = None
        """The last item that has gone through."""
        self.count, self.failed = 0, False

    def __iter__(self) -> "_Feed":
        return self

    def __next__(self) -> Any:
        if len(self.held) == self._group:
            self.good, self.held = self.held[-1], []
        try:
            item = next(self._source)
        except BaseException as error:
            self.failed = not isinstance(error, StopIteration)
            raise
        self.held.append(self._copy(item))
        self.count += 1
        return item


def guarded(stage: Stage, source: Iterable[Any]) -> Iterator[Any]:
    """The stage's outputs for `source`, without those of the samples that fail."""
    feed = _Feed(source, stage)
    recovery = _Recovery(stage, feed)
    while True:
        outputs = stage.run(feed, feed.count)
        while True:
            output, error = call_user_code(next, outputs)
            if isinstance(error, StopIteration):
                recovery.finish()
                return
            if error is not None:
                if feed.failed or not feed.held or (guard := current()) is None:
                    raise error
                break
            while recovery.owed:
                recovery.guard.report(replace(recovery.owed.pop(0), substitute=(None,)))
                yield copied(output)
            yield output
        yield from recovery.after(error, guard)
        del error


class _Recovery:
    """Among several ranks a good item goes through the stage again in each lost one's place. So
    the stream keeps its length, whatever the later stages make of it, and every rank its steps."""

    guard: Guard

    def __init__(self, stage: Stage, feed: _Feed) -> None:
        self._stage, self._feed = stage, feed
        self.owed: list[Incident] = []
        """Losses that await a substitute."""
        self._failures = 0
        self._in_a_row, self._good_at_last_loss, self._count_at_last_loss = 0, None, 0

    def after(self, error: BaseException, guard: Guard) -> Iterator[Any]:
        """The outputs of the items that the stage held when it raised."""
        feed, self.guard, before = self._feed, guard, self._failures
        held, feed.held = feed.held, []
        items = [part for item in held for part in self._stage.split(item)] or held
        yield from self._halve(items, feed.count - len(held), error)
        if self._failures == before:
            fault = guard.loss(error, Address())
            message = f"{fault.message}; the {len(items)} samples went through in smaller groups"
            guard.report(replace(fault, result="retried", message=message))

    def finish(self) -> None:
        while self.owed:
            self.guard.report(self.owed.pop(0))

    def _halve(self, items: list[Any], first: int, error: BaseException) -> Iterator[Any]:
        if len(items) == 1:
            yield from self._alone(items[0], first, error)
            return
        middle = len(items) // 2
        for part, start in ((items[:middle], first), (items[middle:], first + middle)):
            if isinstance(outputs := self._try(part, start), BaseException):
                yield from self._halve(part, start, outputs)
            else:
                self._feed.good = part[-1]
                yield from outputs

    def _alone(self, item: Any, number: int, error: BaseException) -> list[Any]:
        guard, origin = self.guard, self._stage.origin(item)
        self._failures += 1
        result = guard.recover(error, lambda: self._run([item], number), origin)
        if isinstance(result, Incident):
            self._lose(result, error)
            return []
        self._feed.good = item
        return list(result.sample)

    def _lose(self, loss: Incident, error: BaseException) -> None:
        guard, feed, rules = self.guard, self._feed, self.guard.space.rules
        guard.space.progress.beat()
        self._in_a_row = self._in_a_row + 1 if feed.good is self._good_at_last_loss else 1
        if not guard.space.config.batched:
            guard.space.read += feed.count - self._count_at_last_loss
        self._good_at_last_loss, self._count_at_last_loss = feed.good, feed.count
        if rules.strict or loss.obstacle:
            raise guard.give_up(error, loss)
        if self._in_a_row > _LOSSES_IN_A_ROW:
            self.finish()
            raise guard.give_up(error, replace(loss, obstacle="endless"))
        if rules.repeats("labelled", whole=False):
            self.owed.append(loss)
        else:
            guard.report(loss)

    def _run(self, items: list[Any], first: int) -> list[Any]:
        return list(self._stage.run([self._stage.copy(item) for item in items], first))

    def _try(self, items: list[Any], first: int) -> list[Any] | BaseException:
        outputs, error = call_user_code(self._run, items, first)
        return error or outputs
