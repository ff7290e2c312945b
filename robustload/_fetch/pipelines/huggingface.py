"""A Hugging Face stream: a tree of iterables, which yield keys with examples or with Arrow tables.

Each iterable runs its own code, as a copy whose sources are `_Node`s. The copy shares its state, so
the stream's `state_dict` moves as under torch. The user never sees a key, so an example's key is
its `Address`, and a table's key holds the origins of its rows.
"""

import inspect
import sys
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial, wraps
from itertools import count, islice, starmap
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from robustload._faults import classify
from robustload._faults.event import Incident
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
from robustload._fetch.pipelines.huggingface_origins import (
    COLUMN,
    OrderWatch,
    Origins,
    attach,
    detach,
)
from robustload._fetch.pipelines.huggingface_shards import ParquetShards, is_parquet, shard_in
from robustload._fetch.pipelines.stages import Apply, Stage
from robustload._user.boundary import call_user_code
from robustload._user.copies import plain_copy

_OLDEST = 3, 6
"""Earlier versions keep their state in another shape, and count as any other generator."""
_BOX = "===ROW==="
_INDEX = "previous_state_example_idx"
_CUTTING = {"RebatchedArrow", "Step", "Skip", "Take"}
"""The iterables that cut tables anew."""
_SIDEWAYS = "HorizontallyConcatenatedMultiSources"
_KNOWN = {
    *(*_CUTTING, _SIDEWAYS, "Repeat", "InterleavedShards", "BufferShuffled"),
    *("CyclingMultiSources", "RandomlyCyclingMultiSources", "VerticallyConcatenatedMultiSources"),
    *("Mapped", "Filtered", "Formatted", "SelectColumns"),
}
"""Those that holes can go through."""
_INDICES = Pairing("add_column or with_indices=True, which go by a row's position", certain=True)
_COLUMNS = Pairing("concatenate_datasets(axis=1), which pairs rows by position", certain=True)


class _Context(NamedTuple):
    """What a node knows of the stream, and of the nodes that come after it."""

    guard: Guard
    library: ModuleType
    dataset: Any
    origins: Origins
    pairing: Pairing | None
    path: tuple[int, ...]
    """The stream's number, and at each level down to the node, which of the sources it is."""
    endless: bool = False


def adapt(module: ModuleType) -> None:
    original, version = module.IterableDataset.__iter__, sys.modules["datasets"].__version__
    if tuple(map(int, version.split(".")[:2])) < _OLDEST:
        return

    @wraps(original)
    def __iter__(dataset: Any) -> Any:
        if (guard := current()) is None:
            return original(dataset)
        in_sight = type(dataset).__iter__ is __iter__ and id(dataset) in guard.in_sight
        pairing = guard.in_sight[id(dataset)] if in_sight else WRAPPER
        path = (next(guard.numbers["datasets"]),)
        context = _Context(guard, module, dataset, Origins(), pairing, path)

        def prepare() -> _Root:
            return _Root(dataset._prepare_ex_iterable_for_iteration(), context, in_sight)

        clone = changed(dataset, _formatting=None, _prepare_ex_iterable_for_iteration=prepare)
        return original(clone)

    module.IterableDataset.__iter__ = __iter__


class _Node:
    """Stands for `ex_iterable`. `through` is applied to the items that it yields."""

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
        node, kind, checked = self.ex_iterable, self._kind, self._context.origins.checked
        tables: Iterator[Any]
        if kind == "Arrow":
            tables = _detached(self._with_origins())
        elif kind == "BufferShuffled":
            tables = map(detach, self._shuffled(tables=True))
        elif kind == _SIDEWAYS:
            tables = self._sideways(tables=True)
        elif kind in _CUTTING and node.ex_iterable.iter_arrow:
            tables = _detached(self._copy(_attached))
        elif kind == "RebatchedArrow":  # it turns examples into tables, which cannot hold a hole
            tables = self._copy(self._crossing().inward)._iter_arrow()
        elif kind == "Filtered":  # the library's own filter would leave the origins behind
            masked = self._context.library.MappedExamplesIterable._iter_arrow(self._copy())
            whole, mask = starmap(attach, starmap(checked, masked)), node.mask_column_name
            tables = (detach(table.drop(mask).filter(table[mask])) for table in whole)
        elif kind == "Mapped" and node.batched and node.ex_iterable.iter_arrow:
            watch = OrderWatch()
            tables = starmap(watch.made, self._copy(watch.given)._iter_arrow())
        else:
            tables = self._copy()._iter_arrow()
        yield from self._through(starmap(checked, tables))

    def __iter__(self) -> Iterator[Any]:
        """A generator, since a later node may load this one's state before it takes an item."""
        context, node, kind = self._context, self.ex_iterable, self._kind
        items: Iterator[Any]
        if kind == "":
            items = iter(changed(node, generate_examples_fn=self._numbered))
        elif kind == "Arrow":
            examples = _values(self._with_origins())
            items = ((context.origins.address(one.pop(COLUMN)), one) for one in examples)
        elif kind == "BufferShuffled":
            items = self._shuffled(tables=False)
        elif kind == _SIDEWAYS:
            items = self._sideways(tables=False)
        elif kind == "Formatted" and node.ex_iterable.iter_arrow:
            decode = _kept_running(partial(_decode, node), tables=True)
            items = self._decoded(self._copy()._iter_arrow(), decode)
        elif kind in ("Formatted", "SelectColumns"):
            stage = self._stage(_kept_running(partial(self._run_on, type(node).__iter__)))
            items = ((key, stage.one(key, one)[0]) for key, one in self._copy().ex_iterable)
        elif kind in ("Mapped", "Filtered") and not node.iter_arrow:
            items = self._mapped()
        else:
            items = iter(self._copy())
        if not context.guard.holes and kind in ("Formatted", "Mapped", "Filtered"):
            items = self._crossing().inward(items)
        yield from self._through(map(_with_address, items))

    def _copy(self, through: Any = iter) -> Any:
        """The iterable with nodes for its sources. One of an unknown class runs as it is."""
        node, kind, context = self.ex_iterable, self._kind, self._context
        mapped = kind in ("Mapped", "Filtered")
        context.guard.replays |= kind not in _KNOWN or bool(mapped and node.iter_arrow)
        if kind not in _KNOWN:
            return node
        if kind == _SIDEWAYS or (mapped and node.with_indices):
            context = context._replace(pairing=_INDICES if mapped else _COLUMNS)
        elif kind == "Repeat" and node.num_times is None:
            context = context._replace(endless=True)

        def source(number: int, ex_iterable: Any) -> _Node:
            return _Node(ex_iterable, context._replace(path=(*context.path, number)), through)

        if hasattr(node, "ex_iterables"):
            return changed(node, ex_iterables=list(starmap(source, enumerate(node.ex_iterables))))
        name = "_interleaved" if kind == "InterleavedShards" else "ex_iterable"
        return changed(node, **{name: source(0, getattr(node, name))})

    def _crossing(self) -> Crossing:
        return Crossing(self._context.guard, self._context.pairing)

    def _stage(self, apply: Apply, *functions: Any) -> Stage:
        context = self._context
        return Stage(context.guard, str(len(context.path)), apply, functions, context.pairing)

    def _run_on(self, method: Any, examples: Any, first: int = 0) -> Iterator[Any]:
        """Run the iterable's own code on just these examples, of which the first has that index."""
        source = _Given(examples=examples, is_typed=self.ex_iterable.ex_iterable.is_typed)
        node = changed(self.ex_iterable, ex_iterable=source, drop_last_batch=False)
        node._state_dict = {"previous_state": None, _INDEX: first}
        return _values(method(node))

    # Shards.

    def _shard(self, arguments: Any) -> Address:
        number = self.ex_iterable._state_dict["shard_idx"]
        name = shard_in(arguments)
        return Address(name) if name else Address(source=f"{self._context.path} {number}")

    def _numbered(self, **arguments: Any) -> Iterator[Item]:
        """The examples of one shard."""
        shard = self._shard(arguments)
        for row, example in enumerate(_values(self.ex_iterable.generate_examples_fn(**arguments))):
            self._context.guard.space.progress.beat()
            yield Address(shard.shard, f"row {row}", shard.source), example

    def _with_origins(self) -> Any:
        """A copy of a source of tables, which gives them with their origins attached."""
        node, context = self.ex_iterable, self._context
        generate = node.generate_tables_fn

        def noted(arguments: Any, tables: Any = None) -> Iterator[Any]:
            shard, row = self._shard(arguments), 0
            for table in tables or _values(generate(**arguments)):
                context.guard.space.progress.beat()
                yield attach(context.origins.of(table, shard, row), table)
                row += len(table)

        read: Callable[[Any], Iterator[Any]] = noted
        if is_parquet(node):
            whole, after = context.dataset._ex_iterable, (context.pairing, context.endless)
            read = ParquetShards(context.guard, *after, generate, noted, whole).read
        return changed(node, generate_tables_fn=lambda **arguments: enumerate(read(arguments)))

    # Steps on samples.

    def _decoded(self, tables: Iterator[Any], decode: Apply) -> Iterator[Item]:
        """Decoding leaves a table as it is, so its rows can be tried alone."""
        guard, origins = self._context.guard, self._context.origins
        stage = self._stage(decode)
        for key, table in tables:
            rows, examples = list(map(origins.address, key.to_pylist())), None
            if len(rows) == 1:
                examples = stage.one(rows[0], table)
            elif rows and not guard.watching:
                examples, _ = call_user_code(decode, [table], 0)
            if examples is None:
                examples = [stage.one(row, table.slice(n, 1))[0] for n, row in enumerate(rows)]
            yield from zip(rows, examples, strict=True)

    def _mapped(self) -> Iterator[Item]:
        node, context = self.ex_iterable, self._context
        method, filters = context.library.MappedExamplesIterable._iter, self._kind == "Filtered"
        function = node.mask_function if filters else node.function
        waits, start = inspect.iscoroutinefunction(node.function), partial(self._run_on, method)
        stage = self._stage(lambda examples, first: list(start(examples, first)), function)
        stage.filters = filters
        if not (waits or node.batched or node.with_indices):
            stage.apply = _kept_running(start)
        if waits and node.batched:
            pairing = _INDICES if node.with_indices else context.pairing
            items = method(self._copy(Crossing(context.guard, pairing).inward))
        elif waits:
            items = self._awaited(method, stage)
        elif node.batched:
            items = self._in_batches(method, stage, function)
        else:
            items = self._singly(stage)
        for origin, example in items:
            if not filters or type(example) is Incident or example.pop(node.mask_column_name):
                yield origin, example

    def _singly(self, stage: Stage) -> Iterator[Item]:
        state = self.ex_iterable._state_dict
        for index, (origin, value) in enumerate(self._copy().ex_iterable, state[_INDEX]):
            state[_INDEX] = index + 1
            yield origin, stage.one(origin, value, index)[0]

    def _in_batches(self, method: Any, stage: Stage, function: Any) -> Iterator[Item]:
        """The library makes the batches and keeps their state, on items that are boxed."""
        joins = getattr(function, "__qualname__", "") == "_batch_fn"  # as `batch` maps with

        def group(boxes: Any, indices: list[int]) -> Any:
            items = boxes[_BOX]
            outputs = stage.group(items, indices[0], self.ex_iterable.with_indices, joins)
            origins = [origin for origin, _ in items]
            if len(outputs) != len(items):
                origins = [Address()] * len(outputs)
                self._context.guard.space.read += max(len(items) - len(outputs), 0)
            return {_BOX: list(zip(origins, outputs, strict=True))}

        outer = self._copy(lambda items: ((0, {_BOX: item}) for item in items))
        vars(outer).update(function=group, with_indices=True, fn_kwargs={})
        vars(outer).update(input_columns=None, remove_columns=None, formatting=None)
        return (box[_BOX] for box in _values(method(outer)))

    def _awaited(self, method: Any, stage: Stage) -> Iterator[Item]:
        """Many calls of an async function run at once, and an exception would cancel them all. A
        dropped connection is still raised: the loader then restarts the stream."""
        node, waiting = self.ex_iterable, deque[tuple[Any, Any]]()
        self._context.guard.replays = True

        def queued(items: Iterator[Any]) -> Iterator[Any]:
            for origin, value in items:
                waiting.append((origin, plain_copy(value)))
                is_hole = type(value) is Incident
                yield 0, dict.fromkeys(node.input_columns or ()) if is_hole else value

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

    def _sideways(self, tables: bool) -> Iterator[Any]:
        """A joined row goes by the origin of its first part, and is lost with any part."""
        keys, holes = list[Any](), list[Incident]()

        def noted(items: Iterator[Any]) -> Iterator[Any]:
            for key, value in items:
                keys.append(key)
                if type(value) is Incident:
                    holes.append(value)
                yield 0, {} if type(value) is Incident else value

        node = self._copy(noted)
        for joined in _values(node._iter_arrow() if tables else node):
            yield keys[0], holes[0] if holes else joined
            del keys[:], holes[:]

    # A shuffle buffer.

    def _shuffled(self, tables: bool) -> Iterator[Any]:
        """The library's state of a shuffle is that of its source. Ours goes along on its `type`."""
        node, guard = self.ex_iterable, self._context.guard
        source = self._copy(_attached if tables else iter).ex_iterable
        state, inner = node._state_dict, vars(source.ex_iterable).get("ex_iterable")
        if not hasattr(self._context.library, "InterleavedShardsExamplesIterable"):
            guard.replays = True  # an older library, whose state cannot be relied on
            shuffle = changed(node, ex_iterable=source)
            yield from _values(shuffle._iter_arrow()) if tables else shuffle
            return
        # A shuffle right behind another would share its state.
        shared = source._kind != "InterleavedShards" and getattr(inner, "_state_dict", 0) is state
        guard.replays |= shared
        name, *saved = state["type"] if isinstance(state["type"], list) else [state["type"]]

        def tell() -> Any:
            return _plain(source.state_dict() | {"type": name})

        buffer = Buffer(tell, [tell(), *saved] if saved and guard.place is not None else None)
        if tables:
            given = _values(source._iter_arrow())
            outputs = buffer.of_tables(partial(_shuffle_tables, node), given)
        else:
            outputs = buffer.of_samples(lambda ids: changed(node, ex_iterable=ids), iter(source))
        for output in outputs:
            state["type"] = _Carrier(name, buffer.place())
            yield output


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
        node = _Node(self.ex_iterable, self._context)
        if self._in_sight and dataset is guard.space.config.dataset:
            if guard.place is not None:
                node.load_state_dict(guard.place)
            guard.tell = lambda: _plain(node._state_dict)
        view = _UsersView(node._state_dict)
        dataset._state_dict = {"examples_iterable": view, "epoch": dataset.epoch}
        items = iter(node)
        if dataset._formatting and node.iter_arrow:
            kind = dataset._formatting.format_type
            format_row = library.get_formatter(kind, features=dataset.features).format_row
            items = self._decoded(node._iter_arrow(), lambda tables, _: [format_row(tables[0])])
        if not guard.holes:
            items = self._crossing().inward(items)
        return items if self._in_sight else guard.to_wrapper(items)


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


def _shuffle_tables(node: Any, numbers: Iterator[Any]) -> Any:
    source = SimpleNamespace(iter_arrow=lambda: enumerate(numbers))
    return _values(changed(node, ex_iterable=source)._iter_arrow())


def _kept_running(start: Callable[[Any], Iterator[Any]], tables: bool = False) -> Apply:
    """For a step that gives an output for each example or row at once. One generator serves until
    it raises, since starting one costs more than a small sample does."""
    given, running = list[Any](), list[Iterator[Any]]()

    def apply(values: list[Any], first: int) -> list[Any]:
        given.append(values[0])
        source = running.pop() if running else start(given.pop() for _ in count())
        outputs = list(islice(source, len(values[0]) if tables else 1))
        running.append(source)
        return outputs

    return apply


def _decode(formatted: Any, tables: Iterator[Any]) -> Iterator[Any]:
    return _values(changed(formatted, _iter_arrow=lambda: enumerate(tables)))


def _values(items: Any) -> Iterator[Any]:
    return (value for _, value in items)


def _attached(tables: Iterator[Any]) -> Iterator[Any]:
    return enumerate(starmap(attach, tables))


def _detached(ex_iterable: Any) -> Iterator[Any]:
    return map(detach, _values(ex_iterable._iter_arrow()))


def _with_address(item: Any) -> Item:
    """Some iterables make keys of their own."""
    return item if type(item[0]) is Address else (Address(), item[1])
