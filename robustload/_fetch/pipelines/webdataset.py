"""A WebDataset pipeline, whose stages are the library's own, joined so that holes get through."""

import functools
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import count, islice, product
from types import ModuleType
from typing import Any, NamedTuple

from robustload._faults.event import Incident
from robustload._fetch.pipelines import webdataset_shards
from robustload._fetch.pipelines.buffers import Buffer
from robustload._fetch.pipelines.crossing import Crossing
from robustload._fetch.pipelines.guard import (
    WRAPPER,
    Address,
    Guard,
    Item,
    Pairing,
    changed,
    current,
)
from robustload._fetch.pipelines.stages import Stage
from robustload._fetch.pipelines.webdataset_shards import TarShards, options_of
from robustload._user import rng
from robustload._user.copies import copied

_PER_SAMPLE = {
    *("_decode", "_xdecode", "_map", "_map_dict", "_map_tuple", "_select", "_associate"),
    *("_to_tuple", "_rename", "_rename_keys", "_extract_keys"),
}
"""The generators of `webdataset.filters` that keep nothing from one sample to the next."""
_HOLDING = {"_shuffle", "detshuffle", "_batched"}
_READERS = (
    ["StreamingOpen", "tar_file_expander", "group_by_keys"],
    ["FileCache", "tar_file_expander", "group_by_keys"],
    ["url_opener", "tar_file_expander", "group_by_keys"],
    ["tarfile_samples"],
)
_CACHES = ("Cached", "LMDBCached")
_SEEDED = ("detshuffle", "ResampledShards", "SimpleShardList")


def adapt(module: ModuleType) -> None:
    kind, original = module.DataPipeline, module.DataPipeline.__iter__
    methods = ("__iter__", "iterator", "iterator1", "invoke")

    @functools.wraps(original)
    def __iter__(pipeline: Any) -> Any:
        stock = [getattr(type(pipeline), name) is getattr(kind, name) for name in methods]
        if (guard := current()) is None or not all(stock[1:]):
            return original(pipeline)
        if stock[0] and id(pipeline) in guard.in_sight:
            items = _Pipeline(guard, pipeline, guard.in_sight[id(pipeline)]).items()
        else:
            items = guard.to_wrapper(_Pipeline(guard, pipeline, WRAPPER).items())
        return (value for _, value in items)

    kind.__iter__ = __iter__
    webdataset_shards.hear_of_bad_headers()


def _name_of(step: Any) -> str | None:
    """The name of a stage that is the library's own."""
    code = step.f if type(step).__name__ == "FilterFunction" else step
    code = code if hasattr(code, "__name__") else type(code)
    own = str(getattr(code, "__module__", "")).startswith("webdataset.") or code is islice
    return code.__name__ if own else None


def _with_address(sample: Any) -> Item:
    """WebDataset's format gives each sample two fields that say where it is from."""
    if type(sample) is not dict or (key := sample.get("__key__")) is None:
        return Address(), sample
    shard = sample.get("__url__")
    return Address(shard if isinstance(shard, str) else None, f"key {key!r}"), sample


def _reader_of(steps: list[Any], names: list[str | None]) -> range:
    """The stages from a shard to its samples. Those before them run as they are. A pipeline without
    any gets an empty range, at its first stage that holes can go through."""
    for first, reader in product(range(1, len(steps)), _READERS):
        stop = first + len(reader)
        if names[first:stop] == reader and not any(map(inspect.isfunction, steps[first:stop])):
            return range(first, stop)
    known = (n for n, name in enumerate(names) if n and name in _PER_SAMPLE | _HOLDING)
    first = next(known, len(steps))
    return range(first, first)


class _Link(NamedTuple):
    """The pipeline up to some stage, and how to learn the place of its next item."""

    items: Iterator[Item]
    tell: Callable[[], Any] = list


class _Pipeline:
    def __init__(self, guard: Guard, pipeline: Any, pairing: Pairing | None) -> None:
        self._guard, self._pipeline, self._outer = guard, pipeline, pairing
        self._steps, self._number = list(pipeline.pipeline), next(guard.numbers["webdataset"])
        names = self._names = [_name_of(step) for step in self._steps]
        self._reader = _reader_of(self._steps, names)
        self._pass = self._given = 0
        self._tell: Callable[[], Any] = list
        if self._reader.start == 1 and not self._reader:
            guard.admit(self._steps[0], self._pairing(0))
        if self._reader:
            endless = pipeline.repetitions == sys.maxsize or names[0] == "ResampledShards"
            steps, after = self._steps[self._reader.start : self._reader.stop], self._reader[-1]
            self._shards = TarShards(guard, self._pairing(after), endless, steps, self._steps[0])

    def items(self) -> Iterator[Item]:
        guard = self._guard
        if not (self._reader and self._pipeline is guard.space.config.dataset):
            yield from self._passes(None)
            return
        guard.tell = lambda: [self._pass, self._given, self._tell()]
        try:
            yield from self._passes(guard.place)
        finally:
            guard.tell, self._tell = None, list  # so that the stages are closed now

    def _passes(self, saved: Any) -> Iterator[Item]:
        """As `DataPipeline.__iter__`, with its repetitions and `with_epoch`."""
        guard, pipeline = self._guard, self._pipeline
        first, self._given, place = saved or (0, 0, None)
        limit = pipeline.nsamples if pipeline.repetitions != 1 else -1
        takes_next = limit > 0 and not guard.repeats and self._outer is None
        for number in range(first, pipeline.repetitions):
            self._pass, empty = number, place is None
            (items, self._tell), place = self._link(len(self._steps) - 1, place), None
            for item in items:
                empty = False
                if takes_next and type(item[1]) is Incident:
                    guard.report(item[1])
                    continue
                self._given += 1
                yield item
                if self._given == limit:
                    return
            if empty:
                return

    def _pairing(self, number: int) -> Pairing | None:
        """The first code after a stage that is not the library's, or that keeps its samples."""
        for step, name in list(zip(self._steps, self._names, strict=True))[number + 1 :]:
            if name in _CACHES:
                return Pairing("a cache, which would hide the loss in later epochs", certain=True)
            if name is None:
                code = getattr(step, "f", step)
                title = getattr(code, "__name__", type(code).__name__)
                return Pairing(f"the stage {title!r}, which may pair samples by their position")
        return self._outer

    def _link(self, number: int, place: Any) -> _Link:
        """The pipeline up to this stage, started from a place that its `tell` has given."""
        guard, name, step = self._guard, self._names[number], self._steps[number]
        if number < self._reader.stop:
            return self._source(place)
        if name == "check_empty" and number == self._reader.stop and self._reader:
            before = self._link(number - 1, place)
            return _Link(self._unless_damaged(step, before.items), before.tell)
        if name in _PER_SAMPLE:
            before = self._link(number - 1, place)
            items = self._each(number, before.items)
            if not guard.holes:
                items = Crossing(guard, self._pairing(number)).inward(items)
            return _Link(items, before.tell)
        if name in _HOLDING:
            before = self._link(number - 1, place and place[0])
            if name == "_batched":
                return self._batched(number, before, place)
            buffer = Buffer(before.tell, place)
            shuffle = functools.partial(self._invoke, number)
            return _Link(buffer.of_samples(shuffle, before.items), buffer.place)
        guard.replays, items = True, self._link(number - 1, None).items
        if name in ("islice", "_rsample"):  # they do not look at what they pass
            return _Link(self._invoke(number, items))
        return _Link(self._foreign(number, items))

    def _invoke(self, number: int, *source: Any) -> Any:
        """Run a stage. Its seed and its count of epochs are kept, so that a restart has the same.
        Where the library would take a seed from the clock, any will do."""
        step, name, key = self._steps[number], self._names[number], f"{self._number} {number}"

        def pinned(what: str, value: Any) -> Any:
            plain = value is None or type(value) in (int, float, str)
            return self._guard.pins.setdefault(f"{key} {what}", value) if plain else value

        def drawn() -> int:
            return int(pinned("drawn", int.from_bytes(os.urandom(6)))) + self._pass

        if name == "_shuffle" and (options := options_of(step))["rng"] is None:
            seed = pinned("seed", options["seed"])
            options["seed"] = drawn() if seed is None else seed
            step = functools.partial(step.f, **options)
        elif name == "_shuffle":
            self._guard.replays = True
        elif name in _SEEDED:
            settings = {"seed": pinned("seed", step.seed)}
            if hasattr(step, "epoch"):
                settings["epoch"] = pinned("epoch", step.epoch) + self._pass
                step.epoch = settings["epoch"] + 1
            if not getattr(step, "deterministic", True):
                settings |= {"deterministic": True, "seed": drawn()}
            step = changed(step, **settings)
        return self._pipeline.invoke(step, *source)

    def _source(self, place: Any) -> _Link:
        source = self._invoke(0)
        for number in range(1, self._reader.start):
            source = self._invoke(number, source)
        if not self._reader:
            return _Link(map(_with_address, source))
        shard, read = place or (0, 0)

        def items() -> Iterator[Item]:
            nonlocal shard, read
            self._shards.stopped = False
            for one in islice(source, shard, None):
                for (sample,) in islice(self._shards.read(one), read, None):
                    read += 1
                    yield _with_address(sample)
                shard, read = shard + 1, 0
                if self._shards.stopped:
                    return

        return _Link(items(), lambda: [shard, read])

    def _unless_damaged(self, check_empty: Any, items: Iterator[Item]) -> Iterator[Item]:
        """A worker has nothing to give if its only shard is lost, or if it resumes at the end."""
        if (first := next(items, None)) is not None:
            yield first
            yield from items
        elif not (self._guard.damaged or self._guard.place):
            yield from check_empty(items)

    def _each(self, number: int, items: Iterator[Item]) -> Iterator[Item]:
        guard, step, name = self._guard, self._steps[number], self._names[number]
        options, before, ended = dict(step.kw), self._names[:number], False

        def counting(handler: Callable[[Exception], Any], error: Exception) -> Any:
            nonlocal ended
            ended = not handler(error)
            guard.dropped(guard.loss(error, origin))
            return not ended

        def apply(values: list[Any], first: int) -> list[Any]:
            return list(step.f(iter(values), *step.args, **options))

        if "handler" in options:
            options["handler"] = functools.partial(counting, options["handler"])
        arguments = [*step.args, *(one for key, one in step.kw.items() if key != "handler")]
        functions = list(filter(callable, arguments))
        title, pairing = f"{self._number} {number}", self._pairing(number)
        stage = Stage(guard, title, apply, functions, pairing, filters=name == "_select")
        unbatched = before.count("_unbatched") + before.count("_unlisted")
        for origin, value in items:
            if before.count("_batched") > unbatched and type(value) is not Incident:
                outputs = stage.unguarded(value)  # a whole batch is too much to lose as one sample
            else:
                outputs = stage.one(origin, value, tag=True)
            for output in outputs:
                yield origin, output
            if ended:
                return

    def _batched(self, number: int, before: _Link, saved: Any) -> _Link:
        """The library takes a batch's first sample before it gives the previous batch. So the place
        is that of this sample, with the random states that it was made from and that it left."""
        guard, step, random = self._guard, self._steps[number], self._guard.space.random
        options = options_of(step)
        pairing, collate, place = self._pairing(number), options["collation_fn"], saved

        def take() -> Any:
            for item in before.items:
                if type(item[1]) is not Incident or guard.repeats:
                    return item
                guard.leave_out(item[1], pairing)
            return None

        def samples() -> Iterator[Any]:
            nonlocal place
            for taken in count():
                if taken % options["batchsize"]:
                    item = take()
                else:
                    at, now = before.tell(), random.snapshot()
                    random.restore(saved[1] if saved and not taken else {})
                    start, item = random.snapshot(), take()
                    left = rng.moved(start, random.snapshot())
                    if saved and not taken and left == saved[2]:
                        random.restore({name: now[name] for name in left})
                    place = [at, {name: start[name] for name in left}, left]
                if item is None:
                    place = [before.tell(), {}, {}]
                    return
                yield item[1]

        def filled(batch: list[Any]) -> Any:
            holes = [row for row, sample in enumerate(batch) if type(sample) is Incident]
            good = [sample for sample in batch if type(sample) is not Incident]
            guard.space.read += len(batch) - 1
            for turn, row in enumerate(holes if good else holes[1:]):
                guard.leave_out(replace(batch[row], substitute=(None,)), pairing)
                batch[row] = copied(good[turn % len(good)]) if good else None
            return batch[0] if not good else batch if collate is None else collate(batch)

        batches = step.f(samples(), **options | {"collation_fn": filled})
        items = ((Address(), batch) for batch in batches)
        return _Link(items, lambda: place or [before.tell(), {}, {}])

    def _foreign(self, number: int, items: Iterator[Item]) -> Iterator[Item]:
        """A stage that is not known to let holes through."""
        in_step = self._names[number] not in _CACHES
        crossing = Crossing(self._guard, self._pairing(number - 1), in_step=in_step)
        outputs = iter(self._invoke(number, (value for _, value in crossing.inward(items))))
        with suppress(StopIteration):
            while True:
                yield _with_address(crossing.pull(outputs))
