"""After the default collation has failed: find the samples that do not fit the rest."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from robustload import _tree
from robustload._fetch.collate import dtype_name

Shape = frozenset[tuple[_tree.Field, str]]


def shape_of(sample: Any, dtypes: bool = False) -> Shape:
    return frozenset((field, _describe(leaf, dtypes)) for field, leaf in _tree.leaves(sample))


def _describe(leaf: Any, dtypes: bool) -> str:
    name = dtype_name(leaf)
    if name is None:
        return "None" if leaf is None else f"a {type(leaf).__name__}"
    shape = f"shape {tuple(getattr(leaf, 'shape', ()))}"
    return f"{type(leaf).__name__} of {name}, {shape}" if dtypes else shape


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


def difference(odd: Shape, usual: Shape) -> str:
    has, needs = dict(odd), dict(usual)
    fields = [f for f in sorted(has.keys() | needs.keys(), key=str) if has.get(f) != needs.get(f)]
    return "; ".join(
        f"{_tree.name(field)} is {has.get(field, 'missing')}, where the other samples have "
        f"{needs.get(field, 'no such field')}"
        for field in fields[:3]
    ).replace("is shape", "has shape")
