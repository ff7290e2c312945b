"""Hugging Face streams: a chain of iterables, each of which yields keys with examples or tables.

Examples are decoded by a `FormattedExamplesIterable`, or by the dataset itself where it has a
format, and `map` and `filter` run in a `MappedExamplesIterable`. Those are the guarded stages. Each
runs as a copy with another source, so the dataset's own objects stay as they are. The user never
sees a key, so the keys are made to say where their examples come from.
"""

import copy
import functools
import inspect
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from types import FrameType, ModuleType
from typing import Any, NamedTuple

from robustload._faults import classify
from robustload._fetch.pipelines import huggingface_origins as origins
from robustload._fetch.pipelines.guard import Address, Guard, current
from robustload._fetch.pipelines.stages import Stage, guarded

_Method = Callable[[Any], Iterator[Any]]
_ERROR = "===ERROR==="


def adapt(module: ModuleType) -> None:
    methods = {
        (module.ExamplesIterable, "__iter__"): _read_examples,
        (module.ArrowExamplesIterable, "__iter__"): _read_tables,
        (module.ArrowExamplesIterable, "_iter_arrow"): _read_tables,
        (module.CyclingMultiSourcesExamplesIterable, "__iter__"): _interleave,
        (module.CyclingMultiSourcesExamplesIterable, "_iter_arrow"): _interleave,
        (module.FormattedExamplesIterable, "__iter__"): _decode,
        (module.MappedExamplesIterable, "_iter"): _map,
        (module.IterableDataset, "__iter__"): _format,
    }
    vars(module)["get_formatter"] = _deferring(module.get_formatter)
    for (kind, name), ours in methods.items():
        # Before version 5, a source with shuffled shards is of a subclass with its own methods.
        shuffled = getattr(module, f"ShuffledDataSources{kind.__name__}", kind)
        for owner in {kind, shuffled}:
            if name in vars(owner):
                setattr(owner, name, _when_guarded(getattr(owner, name), ours))


def _when_guarded(original: _Method, ours: Callable[[_Method, Any], Iterator[Any]]) -> _Method:
    @functools.wraps(original)
    def method(self: Any) -> Iterator[Any]:
        return original(self) if current() is None else ours(original, self)

    return method


def _changed(iterable: Any, **attributes: Any) -> Any:
    clone = copy.copy(iterable)
    vars(clone).update(attributes)
    return clone


class _Source:
    """Stands for an iterable, and yields what `wrap` makes of the method that would be called."""

    def __init__(self, real: Any, wrap: Callable[[Callable[[], Any]], Iterator[Any]]) -> None:
        self._real, self._wrap = real, wrap

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._real, name)
        is_arrow = name in ("iter_arrow", "_iter_arrow")
        return functools.partial(self._wrap, found) if found and is_arrow else found

    def __iter__(self) -> Iterator[Any]:
        return self._wrap(self._real.__iter__)


def _later(start: Callable[[], Iterable[Any]]) -> Iterator[Any]:
    """A stage may load its source's state before it takes the first item."""
    yield from start()


def _read_examples(original: _Method, source: Any) -> Iterator[Any]:
    generate = functools.partial(origins.examples, source.generate_examples_fn)
    return original(_changed(source, generate_examples_fn=generate))


def _read_tables(original: _Method, source: Any) -> Iterator[Any]:
    generate = functools.partial(origins.tables, source.generate_tables_fn)
    return original(_changed(source, generate_tables_fn=generate))


def _interleave(original: _Method, mixer: Any) -> Iterator[Any]:
    """`shuffle` and `interleave_datasets` run each of their sources in a thread."""
    guard = current()
    assert guard is not None
    wrap = functools.partial(_under, guard)
    return original(
        _changed(mixer, ex_iterables=[_Source(one, wrap) for one in mixer.ex_iterables])
    )


def _under(guard: Guard, start: Callable[[], Iterable[Any]]) -> Iterator[Any]:
    items = _later(start)
    while True:
        with guard.active():
            item = next(items, None)
        if item is None:
            return
        yield item


class _IterableStage(Stage):
    """An item is a key with an example, or with a table."""

    def __init__(self, original: _Method, iterable: Any) -> None:
        self._original, self._iterable = original, iterable

    def origin(self, item: Any) -> Address:
        return origins.find(*item)

    def _over(self, items: Iterator[Any], **attributes: Any) -> Iterator[Any]:
        source = _Source(self._iterable.ex_iterable, lambda _: items)
        return self._original(_changed(self._iterable, ex_iterable=source, **attributes))


def _decode(original: _Method, formatted: Any) -> Iterator[Any]:
    source = formatted.ex_iterable
    if source.iter_arrow:
        return guarded(_DecodeTables(original, formatted), _later(source._iter_arrow))
    return guarded(_DecodeExamples(original, formatted), _later(source.__iter__))


class _DecodeExamples(_IterableStage):
    def run(self, items: Iterable[Any], first: int) -> Iterator[Any]:
        return self._over(iter(items))


class _DecodeTables(_IterableStage):
    def run(self, items: Iterable[Any], first: int) -> Iterator[Any]:
        keys: deque[origins.RowOf] = deque()

        def tables() -> Iterator[Any]:
            for key, table in items:
                keys.clear()
                keys.extend(origins.RowOf(weakref.ref(table), row) for row in range(len(table)))
                yield key, table

        return ((keys.popleft(), example) for _, example in self._over(tables()))

    def split(self, item: Any) -> list[Any]:
        key, table = item
        return [(key, table.slice(row, 1)) for row in range(len(table))]


def _map(original: _Method, mapped: Any) -> Iterator[Any]:
    source = _later(mapped.ex_iterable.__iter__)
    if not inspect.iscoroutinefunction(mapped.function):
        return guarded(_Map(original, mapped), source)
    if mapped.batched:
        return original(mapped)
    careful = _changed(mapped, function=functools.partial(_error_as_result, mapped.function))
    return guarded(_Raise(), _Map(original, careful).run(source, 0))


class _Map(_IterableStage):
    def __init__(self, original: _Method, mapped: Any) -> None:
        super().__init__(original, mapped)
        if mapped.batched:
            self.group = mapped.batch_size if (mapped.batch_size or 0) > 0 else None
        self._first_index: int | None = None

    def run(self, items: Iterable[Any], first: int) -> Iterator[Any]:
        mapped, state = self._iterable, self._iterable._state_dict or {}
        if self._first_index is None:
            self._first_index = state.get("previous_state_example_idx", 0)
        else:  # go on with the right `with_indices`, and leave the source where it is
            state["previous_state_example_idx"] = self._first_index + first
            state["previous_state"] = None
        if mapped.batched:
            whole = not isinstance(items, list)
            return self._over(iter(items), drop_last_batch=mapped.drop_last_batch and whole)
        keys: deque[Any] = deque()

        def examples() -> Iterator[Any]:
            for key, example in items:
                keys.append(key)
                yield key, example

        return ((keys.popleft(), example) for _, example in self._over(examples()))


async def _error_as_result(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Many calls of an async function run at once, and an exception would cancel them all. A
    dropped connection is still raised: the loader then restarts the stream, and loses nothing."""
    try:
        return await function(*args, **kwargs)
    except Exception as error:
        if classify.cause_of(error) == "storage":
            raise
        return {_ERROR: error}


class _Raise(Stage):
    def run(self, items: Iterable[Any], first: int) -> Iterator[Any]:
        for key, example in items:
            if _ERROR in example:
                raise example[_ERROR]
            yield key, example

    def origin(self, item: Any) -> Address:
        return origins.find(*item)


# A dataset with a format decodes each row in its own `__iter__`, with a formatter that it gets from
# `get_formatter`. There it is given one that leaves the work to a guarded stage.


def _format(original: _Method, dataset: Any) -> Iterator[Any]:
    if not dataset._formatting:
        return original(dataset)
    return guarded(_FormatRows(), _unformatted(original(dataset)))


def _unformatted(rows: Iterator[Any]) -> Iterator[Any]:
    yield from rows


class _Unformatted(NamedTuple):
    formatter: Any
    table: Any


class _Deferring(NamedTuple):
    formatter: Any

    def format_row(self, table: Any) -> _Unformatted:
        return _Unformatted(self.formatter, table)


def _deferring(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def get_formatter(*args: Any, **kwargs: Any) -> Any:
        frame: FrameType | None = sys._getframe(1)
        while frame and frame.f_code.co_qualname.startswith("IterableDataset."):
            frame = frame.f_back
        formatter = original(*args, **kwargs)
        return (
            _Deferring(formatter) if frame and frame.f_code is _unformatted.__code__ else formatter
        )

    return get_formatter


class _FormatRows(Stage):
    def run(self, items: Iterable[Any], first: int) -> Iterator[Any]:
        for row in items:
            yield row.formatter.format_row(row.table) if type(row) is _Unformatted else row

    def origin(self, item: Any) -> Address:
        return origins.find(None, item.table)
