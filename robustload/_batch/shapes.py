"""The shape of a sample, field by field, and how two shapes differ."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from robustload import _tree
from robustload._batch.collate import dtype_name


class Leaf(NamedTuple):
    shape: tuple[int, ...] | None
    """`None` for what is no number."""
    words: str


Shape = frozenset[tuple[_tree.Field, Leaf]]


def shape_of(sample: Any, dtypes: bool = False) -> Shape:
    return frozenset(
        (field, _describe(leaf, dtypes)) for field, leaf in _tree.leaves(sample, Mapping)
    )


def _describe(leaf: Any, dtypes: bool) -> Leaf:
    name = dtype_name(leaf)
    if name is None:
        return Leaf(None, "None" if leaf is None else f"a {type(leaf).__name__}")
    shape = tuple(getattr(leaf, "shape", ()))
    kind = f"{type(leaf).__name__} of {name}, " if dtypes else ""
    return Leaf(shape, f"{kind}shape {shape}")


def agreed(shapes: Sequence[Shape], earlier: Sequence[Shape]) -> Shape | None:
    """The shape that earlier batches, or else a clear majority of this one, agree on."""
    if len(earlier) > 1 and len(set(earlier)) == 1 and earlier[0] in shapes:
        return earlier[0]
    for votes in (shapes, [*shapes, *earlier]):
        shape, count = Counter(votes).most_common(1)[0]
        if count > 1 and 3 * count >= 2 * len(votes) and shape in shapes:
            return shape
    return None


def needed_collation(shapes: Sequence[Shape]) -> str | None:
    """Images with an unusual number of boxes are not bad samples; dropping them would be a bias."""
    boxes = {one for shape in shapes for field, one in shape if field[-1:] == ("boxes",)}
    if len(boxes) > 1:
        return "The samples differ in their boxes: pass collate_fn=robustload.collate_detection."
    return None


def _differing(odd: Shape, usual: Shape) -> list[tuple[_tree.Field, Leaf | None, Leaf | None]]:
    has, needs = dict(odd), dict(usual)
    fields = sorted(has.keys() | needs.keys(), key=str)
    return [(f, has.get(f), needs.get(f)) for f in fields if has.get(f) != needs.get(f)]


def difference(odd: Shape, usual: Shape) -> str:
    def phrase(has: Leaf | None) -> str:
        if has is None:
            return "is missing"
        return f"{'has' if has.words == f'shape {has.shape}' else 'is'} {has.words}"

    return "; ".join(
        f"{_tree.name(field)} {phrase(has)}, where the other samples have "
        f"{needs.words if needs else 'no such field'}"
        for field, has, needs in _differing(odd, usual)[:3]
    )


def only_channels_differ(odd: Shape, usual: Shape) -> bool:
    """Whether two samples are images of one size, such as one grey and one RGB."""

    def sizes(leaf: Leaf | None) -> set[tuple[int, ...]]:
        shape = leaf and leaf.shape
        if shape is None or len(shape) != 3:
            return {shape} if shape and len(shape) == 2 else set()
        options = ((shape[0], shape[1:]), (shape[2], shape[:2]))
        return {size for channels, size in options if channels <= 4 < min(size)}

    return all(
        sizes(has) & sizes(needs) and has and needs and has.shape != needs.shape
        for _, has, needs in _differing(odd, usual)
    )


def field_that_fails(samples: Sequence[Any], collate: Callable[[Any], Any]) -> str | None:
    """The first field that cannot be collated, of samples that all have one shape."""
    columns: dict[_tree.Field, list[Any]] = {}
    for sample in samples:
        for field, leaf in _tree.leaves(sample, Mapping):
            columns.setdefault(field, []).append(leaf)
    for field, column in columns.items():
        try:
            collate(column)
        except Exception:
            return f"{_tree.name(field)}, which is {_describe(column[0], True).words}"
    return None
