"""WebDataset: a pipeline calls `invoke` for each of its stages, as it is iterated."""

import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from types import ModuleType
from typing import Any

from robustload._fetch.pipelines.guard import Address, current
from robustload._fetch.pipelines.stages import Stage, guarded

_PER_SAMPLE = {
    *("_decode", "_xdecode", "_map", "_map_dict", "_map_tuple", "_select", "_associate"),
    *("_to_tuple", "_rename", "_rename_keys", "_extract_keys"),
}
"""The generators of `webdataset.filters` that keep nothing from one sample to the next."""


def adapt(module: ModuleType) -> None:
    original, filters = module.DataPipeline.invoke, sys.modules["webdataset.filters"]
    filter_class = filters.FilterFunction

    def name_of(step: Any) -> str | None:
        ours = isinstance(step, filter_class) and step.f.__module__ == filters.__name__
        return step.f.__name__ if ours else None

    def gets_batches(pipeline: Any, step: Any) -> bool:
        """Whether a step comes after `batched`. A whole batch is too much to lose as one sample."""
        names = [name_of(one) for one in pipeline.pipeline[: pipeline.pipeline.index(step)]]
        return names.count("_batched") > names.count("_unbatched") + names.count("_unlisted")

    @functools.wraps(original)
    def invoke(pipeline: Any, step: Any, *args: Any, **kwargs: Any) -> Any:
        wanted = current() and len(args) == 1 and name_of(step) in _PER_SAMPLE
        if wanted and step in pipeline.pipeline and not gets_batches(pipeline, step):
            return _Outputs(step, args[0])
        return original(pipeline, step, *args, **kwargs)

    module.DataPipeline.invoke = invoke


class _Outputs:
    """The iterator over a guarded stage. The next stage learns each output's origin from it."""

    def __init__(self, step: Any, source: Iterable[Any]) -> None:
        self.stage = _Filter(step)
        self._outputs = guarded(self.stage, _with_origins(source))

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return next(self._outputs)


class _Filter(Stage):
    """An item is an origin and a sample, since a sample that has become a tuple has no key."""

    def __init__(self, step: Any) -> None:
        self._step = step
        self.latest = Address()
        """The origin of the sample that the stage works on, or has just given."""

    def run(self, items: Iterable[Any], first: int) -> Iterator[Any]:
        options = dict(self._step.kw)
        if "handler" in options:
            options["handler"] = functools.partial(self._counting, options["handler"])
        outputs: Iterator[Any] = self._step.f(self._samples(items), *self._step.args, **options)
        return outputs

    def origin(self, item: Any) -> Address:
        return Address(*item[0])

    def copy(self, item: Any) -> Any:
        origin, sample = item
        return origin, sample.copy() if type(sample) is dict else sample

    def _samples(self, items: Iterable[Any]) -> Iterator[Any]:
        for origin, sample in items:
            self.latest = origin
            yield sample

    def _counting(self, handler: Callable[[Exception], Any], error: Exception) -> Any:
        """A sample that the user's handler drops is counted, and spends no budget."""
        goes_on = handler(error)
        if (guard := current()) is not None:
            guard.report(replace(guard.loss(error, self.latest), result="filtered", error=None))
        return goes_on


def _with_origins(source: Iterable[Any]) -> Iterator[tuple[Address, Any]]:
    for sample in source:
        yield source.stage.latest if isinstance(source, _Outputs) else origin_in(sample), sample


def origin_in(sample: Any) -> Address:
    """A sample's origin, from the two fields that WebDataset's format gives each sample."""
    if type(sample) is not dict or (key := sample.get("__key__")) is None:
        return Address()
    shard = sample.get("__url__")
    return Address(shard if isinstance(shard, str) else None, f"key {key!r}")
