"""A Hugging Face stream: a tree of iterables, which yield keys with examples or with Arrow tables.

Each iterable runs its own code, as a copy whose sources are `_Node`s. The copy shares its state, so
the stream's `state_dict` moves as under torch. The user never sees a key, so keys are origins.
"""

import functools
import inspect
import sys
from collections import deque
from collections.abc import Callable, Iterator
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from robustload._faults import classify
from robustload._faults.event import Incident
from robustload._fetch.pipelines.buffers import Buffer
from robustload._fetch.pipelines.crossing import WRAPPER, Crossing
from robustload._fetch.pipelines.guard import Address, Guard, Item, Pairing, changed, current
from robustload._fetch.pipelines.huggingface_origins import RecentRows, Row
from robustload._fetch.pipelines.huggingface_shards import ParquetShards, is_parquet, shard_in
from robustload._fetch.pipelines.stages import Stage
from robustload._user.boundary import call_user_code
from robustload._user.copies import plain_copy

_OLDEST = 3, 6
"""Earlier versions keep their state in another shape, and count as any other generator."""
_BOX = "===ROW==="
_INDEX = "previous_state_example_idx"
_BLIND = {
    *("RebatchedArrow", "Step", "Skip", "Take", "Repeat", "InterleavedShards"),
    *("CyclingMultiSources", "RandomlyCyclingMultiSources", "VerticallyConcatenatedMultiSources"),
}
"""The iterables that pass examples on without looking at them."""
_INDICES = Pairing("add_column or with_indices=True, which go by a row's position", certain=True)
_COLUMNS = Pairing("concatenate_datasets(axis=1), which pairs rows by position", certain=True)


class _Context(NamedTuple):
    """What a node knows of the stream, and of the nodes that come after it."""

    guard: Guard
    library: ModuleType
    dataset: Any
    recent: RecentRows
    pairing: Pairing | None
    endless: bool = False
    depth: int = 0


def adapt(module: ModuleType) -> None:
    original, version = module.IterableDataset.__iter__, sys.modules["datasets"].__version__
    if tuple(map(int, version.split(".")[:2])) < _OLDEST:
        return

    @functools.wraps(original)
    def __iter__(dataset: Any) -> Any:
        if (guard := current()) is None:
            return original(dataset)
        in_sight = type(dataset).__iter__ is __iter__ and id(dataset) in guard.in_sight
        pairing = guard.in_sight[id(dataset)] if in_sight else WRAPPER
        context = _Context(guard, module, dataset, RecentRows(), pairing)

        def prepare() -> _Root:
            return _Root(dataset._prepare_ex_iterable_for_iteration(), context, in_sight)

        return original(
            changed(dataset, _formatting=None, _prepare_ex_iterable_for_iteration=prepare)
        )

    module.IterableDataset.__iter__ = __iter__


class _Node:
    """Stands for `ex_iterable`. `through` is applied to the examples that it yields."""

    def __init__(self, ex_iterable: Any, context: _Context, through: Any = iter) -> None:
        self.ex_iterable, self._context, self._through = ex_iterable, context, through
        kind = type(ex_iterable)
        name = kind.__name__.removeprefix("ShuffledDataSources").removesuffix("Iterable")
        own = kind.__module__ == context.library.__name__
        self._kind = name.removesuffix("Examples") if own else None

    def __getattr__(self, name: str) -> Any:
        if name in ("ex_iterable", "ex_iterables", "shift_rngs") or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.ex_iterable, name)

    def load_state_dict(self, state: Any) -> Any:
        if self._context.guard.place is None:
            return self.ex_iterable.load_state_dict(state)
        # Without a shuffle's warning that its buffer is lost.
        return self._context.library._BaseExamplesIterable.load_state_dict(self.ex_iterable, state)

    @property
    def iter_arrow(self) -> Any:
        return self._iter_arrow if self.ex_iterable.iter_arrow else None

    def _iter_arrow(self) -> Iterator[Any]:
        if self._kind == "Arrow":
            yield from self._source()._iter_arrow()
        elif self._kind == "BufferShuffled":
            yield from self._shuffled(tables=True)
        else:
            yield from self._copy()._iter_arrow()

    def __iter__(self) -> Iterator[Any]:
        """A generator, since a later node may load this one's state before it takes an item."""
        guard, node, kind = self._context.guard, self.ex_iterable, self._kind
        items: Iterator[Any]
        if kind in ("", "Arrow"):
            items = self._read()
        elif kind == "BufferShuffled":
            items = self._shuffled(tables=False)
        elif kind == "HorizontallyConcatenatedMultiSources":
            items = map(_unboxed, self._copy(_boxed))
        elif kind == "Formatted" and node.ex_iterable.iter_arrow:
            decoder = changed(node)
            items = self._decoded(self._copy()._iter_arrow(), functools.partial(_decode, decoder))
        elif kind in ("Formatted", "SelectColumns"):
            stage = self._stage(self._alone(type(node).__iter__))
            items = (
                (origin, output)
                for origin, value in map(_with_origin, self._copy().ex_iterable)
                for output in stage.one(origin, value)
            )
        elif kind in ("Mapped", "Filtered") and not node.iter_arrow:
            items = self._mapped()
        else:
            items = iter(self._copy())
        if not guard.holes and kind in ("Formatted", "Mapped", "Filtered"):
            items = Crossing(guard, self._context.pairing).inward(items)
        yield from self._through(items)

    def _copy(self, through: Any = iter) -> Any:
        """The iterable with nodes for its sources. One of an unknown class runs as it is."""
        node, kind, context = self.ex_iterable, self._kind, self._context
        mapped, sideways = kind in ("Mapped", "Filtered"), str(kind).startswith("Horizontally")
        others = ("Formatted", "SelectColumns", "BufferShuffled")
        if not (mapped or sideways or kind in _BLIND or kind in others):
            context.guard.replays = True
            return node
        below = context._replace(
            pairing=_COLUMNS
            if sideways
            else _INDICES
            if mapped and node.with_indices
            else context.pairing,
            endless=context.endless or (kind == "Repeat" and node.num_times is None),
            depth=context.depth + 1,
        )
        context.guard.replays |= bool(mapped and node.iter_arrow)
        if kind == "RebatchedArrow" and node.iter_arrow and not node.ex_iterable.iter_arrow:
            through = Crossing(context.guard, context.pairing).inward  # a table cannot hold a hole
        if hasattr(node, "ex_iterables"):
            return changed(
                node, ex_iterables=[_Node(one, below, through) for one in node.ex_iterables]
            )
        name = "_interleaved" if kind == "InterleavedShards" else "ex_iterable"
        return changed(node, **{name: _Node(getattr(node, name), below, through)})

    def _stage(self, apply: Any, *functions: Any) -> Stage:
        context = self._context
        return Stage(context.guard, str(context.depth), apply, functions, context.pairing)

    def _alone(self, method: Any, **attributes: Any) -> Callable[[list[Any], int], list[Any]]:
        """A function that runs the iterable's own code on just the examples that it is given."""
        source = _Given(is_typed=self.ex_iterable.ex_iterable.is_typed)
        node = changed(self.ex_iterable, ex_iterable=source, **attributes)

        def apply(examples: list[Any], first: int) -> list[Any]:
            source.examples = examples
            node._state_dict = {"previous_state": None, _INDEX: first}
            return [example for _, example in method(node)]

        return apply

    # Shards.

    def _source(self, marks: bool = True) -> Any:
        node, context = self.ex_iterable, self._context
        name = "generate_tables_fn" if self._kind == "Arrow" else "generate_examples_fn"
        generate = getattr(node, name)

        def parts(arguments: Any, tables: Any = None) -> Iterator[Any]:
            shard, row = shard_in(arguments), 0
            for part in tables or _values(generate(**arguments)):
                context.guard.space.progress.beat()
                if marks:
                    context.recent.add(shard, row, part)
                    row += len(part)
                yield part

        read: Callable[[Any], Iterator[Any]] = parts
        if self._kind == "Arrow" and is_parquet(node):
            whole, after = context.dataset._ex_iterable, (context.pairing, context.endless)
            read = ParquetShards(context.guard, *after, generate, parts, whole).read

        def keyed(**arguments: Any) -> Iterator[Any]:
            shard = shard_in(arguments)
            return ((shard, part) for part in read(arguments))

        return changed(node, **{name: keyed})

    def _read(self) -> Iterator[Item]:
        source = self._source(marks=False)
        for shard, example in source:
            row = f"row {source._state_dict['shard_example_idx'] - 1}"
            yield Address(shard, row if shard else f"{row} of its shard"), example

    # Steps on samples.

    def _decoded(self, tables: Iterator[Any], decode: Callable[[Any], list[Any]]) -> Iterator[Item]:
        """Decoding leaves a table as it is, so its rows can be tried alone."""
        guard, recent = self._context.guard, self._context.recent
        stage = self._stage(lambda tables, _: decode(tables[0]))
        for _, table in tables:
            rows, examples = [Row(recent, table, row) for row in range(len(table))], None
            if len(table) > 1 and not guard.watching:
                examples, _ = call_user_code(decode, table)
            if examples is None:
                alone = (
                    [table] if len(table) == 1 else (table.slice(n, 1) for n in range(len(rows)))
                )
                examples = [stage.one(*item)[0] for item in zip(rows, alone, strict=True)]
            yield from zip(rows, examples, strict=True)

    def _mapped(self) -> Iterator[Item]:
        node, context = self.ex_iterable, self._context
        method, filters = context.library.MappedExamplesIterable._iter, self._kind == "Filtered"
        function = node.mask_function if filters else node.function
        waits = inspect.iscoroutinefunction(node.function)
        apply = self._alone(method, drop_last_batch=False)
        stage = self._stage(apply, function)
        stage.filters = filters

        def singly() -> Iterator[Item]:
            state, source = node._state_dict, map(_with_origin, self._copy().ex_iterable)
            for index, (origin, value) in enumerate(source, state[_INDEX]):
                state[_INDEX] = index + 1
                yield origin, stage.one(origin, value, index)[0]

        def group(boxes: Any, indices: list[int]) -> Any:
            items = boxes[_BOX]
            outputs = stage.group(items, indices[0], node.with_indices, _is_batch(function))
            origins = [origin for origin, _ in items]
            if len(outputs) != len(items):
                origins = [Address()] * len(outputs)
                context.guard.space.read += max(len(items) - len(outputs), 0)
            return {_BOX: list(zip(origins, outputs, strict=True))}

        items: Iterator[Item]
        if waits and node.batched:
            pairing = _INDICES if node.with_indices else context.pairing
            items = method(self._copy(Crossing(context.guard, pairing).inward))
        elif waits:
            items = self._awaited(method, stage)
        elif not node.batched:
            items = singly()
        else:  # the library makes the batches and keeps their state, on boxed items
            outer = self._copy(lambda items: ((0, {_BOX: _with_origin(item)}) for item in items))
            vars(outer).update(function=group, with_indices=True)
            vars(outer).update(
                input_columns=None, remove_columns=None, formatting=None, fn_kwargs={}
            )
            items = (box[_BOX] for _, box in method(outer))
        for origin, example in items:
            if not filters or type(example) is Incident or example.pop(node.mask_column_name):
                yield origin, example

    def _awaited(self, method: Any, stage: Stage) -> Iterator[Item]:
        """Many calls of an async function run at once, and an exception would cancel them all. A
        dropped connection is still raised: the loader then restarts the stream."""
        node, waiting = self.ex_iterable, deque[tuple[Any, Any]]()
        self._context.guard.replays = True

        def queued(items: Iterator[Any]) -> Iterator[Any]:
            for origin, value in map(_with_origin, items):
                waiting.append((origin, plain_copy(value)))
                yield (
                    0,
                    dict.fromkeys(node.input_columns or ()) if type(value) is Incident else value,
                )

        async def call(*args: Any, **options: Any) -> Any:
            (origin, kept), result, failure = waiting.popleft(), {}, None
            try:
                if type(kept) is not Incident:
                    result = await node.function(*args, **options)
                    result = result if result is args[0] else dict(result)
            except Exception as error:
                if classify.cause_of(error) == "storage":
                    raise
                result, failure = {}, error
            result[_BOX] = origin, kept, failure
            return result

        for index, example in method(changed(self._copy(queued), function=call)):
            origin, kept, error = example.pop(_BOX)
            if error is not None:
                example = stage.failed(origin, kept, index, error)[0]
            yield origin, stage.passed(kept) if type(kept) is Incident else example

    # A shuffle buffer.

    def _shuffled(self, tables: bool) -> Iterator[Any]:
        """The library's state of a shuffle is that of its source. Ours goes along on its `type`."""
        node, guard, source = self.ex_iterable, self._context.guard, self._copy().ex_iterable
        state, inner = node._state_dict, vars(source.ex_iterable).get("ex_iterable")
        if not hasattr(self._context.library, "InterleavedShardsExamplesIterable"):
            guard.replays = True  # an older library, whose state cannot be relied on
            shuffle = changed(node, ex_iterable=source)
            yield from shuffle._iter_arrow() if tables else shuffle
            return
        # A shuffle right behind another would share its state.
        guard.replays |= (
            source._kind != "InterleavedShards" and getattr(inner, "_state_dict", 0) is state
        )
        name, *saved = state["type"] if isinstance(state["type"], list) else [state["type"]]

        def tell() -> Any:
            return _plain(source.state_dict() | {"type": name})

        buffer = Buffer(tell, [tell(), *saved] if saved and guard.place is not None else None)
        if tables:
            outputs = buffer.of_tables(
                functools.partial(_shuffle, node, tables), _values(source._iter_arrow())
            )
        else:  # a `Row` would keep its whole table in memory for as long as it is in the buffer
            items = ((Address(), one) if type(key) is Row else (key, one) for key, one in source)
            outputs = buffer.of_samples(functools.partial(_shuffle, node, tables), items)
        for output in outputs:
            state["type"] = _Carrier(name, buffer.place())
            yield (None, output) if tables else output


class _Root(_Node):
    """Stands for the last iterable, and does the formatting that `IterableDataset` would."""

    iter_arrow = None

    def __init__(self, ex_iterable: Any, context: _Context, in_sight: bool) -> None:
        super().__init__(ex_iterable, context)
        self._in_sight = in_sight

    def shard_data_sources(self, **options: Any) -> "_Root":
        return _Root(self.ex_iterable.shard_data_sources(**options), self._context, self._in_sight)

    def __iter__(self) -> Iterator[Any]:
        guard, library, dataset = self._context[:3]
        node = _Node(self.ex_iterable, self._context._replace(depth=1))
        if self._in_sight and dataset is guard.space.config.dataset:
            if guard.place is not None:
                node.load_state_dict(guard.place)
            guard.tell = lambda: _plain(node._state_dict)
        dataset._state_dict = {
            "examples_iterable": _UsersView(node._state_dict),
            "epoch": dataset.epoch,
        }
        items = iter(node)
        if dataset._formatting and node.iter_arrow:
            formatter = library.get_formatter(
                dataset._formatting.format_type, features=dataset.features
            )
            items = self._decoded(node._iter_arrow(), lambda table: [formatter.format_row(table)])
        if not guard.holes:
            items = Crossing(guard, self._context.pairing).inward(items)
        return items if self._in_sight else Crossing.of_wrapper(guard).inward(items)


class _Given(SimpleNamespace):
    """A source of the examples at hand."""

    iter_arrow = None

    def __iter__(self) -> Iterator[Any]:
        return enumerate(self.examples)

    def state_dict(self) -> None:
        return None


class _Carrier(NamedTuple):
    """In place of a state's `type`, which nothing reads: that name, and a buffer's place. Later
    iterables copy it with the rest of that state when they note their own place."""

    name: str
    place: list[Any]

    def __deepcopy__(self, memo: Any) -> "_Carrier":
        return self


class _UsersView(NamedTuple):
    """The stream's own `state_dict` copies this, and so gets the state as the library has it."""

    state: Any

    def __deepcopy__(self, memo: Any) -> Any:
        return _plain(self.state, rewound=False)


def _plain(state: Any, rewound: bool = True) -> Any:
    """A copy of a state. If `rewound`, each buffer's source stands at the oldest row in it."""
    if type(state) is list:
        return [_plain(part, rewound) for part in state]
    if type(state) is not dict:
        return state.name if type(state) is _Carrier else state
    if rewound and type(carrier := state.get("type")) is _Carrier:
        return carrier.place[0] | {"type": [carrier.name, *carrier.place[1:]]}
    return {key: _plain(part, rewound) for key, part in state.items()}


def _shuffle(node: Any, tables: bool, numbers: Iterator[Any]) -> Any:
    if not tables:
        return iter(changed(node, ex_iterable=numbers))
    source = SimpleNamespace(iter_arrow=lambda: enumerate(numbers))
    return _values(changed(node, ex_iterable=source)._iter_arrow())


def _decode(formatted: Any, table: Any) -> list[Any]:
    formatted._iter_arrow = lambda: [(0, table)]
    return list(_values(formatted))


def _values(items: Any) -> Iterator[Any]:
    return (value for _, value in items)


def _with_origin(item: Any) -> Item:
    return item if isinstance(item[0], Address | Row) else (Address(), item[1])


def _is_batch(function: Any) -> bool:
    """Whether this is what `IterableDataset.batch` maps with."""
    return getattr(function, "__qualname__", "") == "_batch_fn"


def _boxed(items: Iterator[Any]) -> Iterator[Any]:
    """A hole as an example, for joining it with its partners."""
    for key, value in items:
        yield key, {(_BOX, id(value)): value} if type(value) is Incident else value


def _unboxed(item: Any) -> Item:
    holes = [value for value in item[1].values() if type(value) is Incident]
    return Address(), holes[0] if holes else item[1]
