"""Compare the height and width of a label with those of its image."""

from collections.abc import Sequence

Shape = tuple[int, int]


def is_scaled(shape: Sequence[float], other: Sequence[float]) -> bool:
    """Whether two shapes have the same proportions, to the nearest pixel."""
    (height, width), (other_height, other_width) = sorted([tuple(shape), tuple(other)])
    return abs(height * other_width - width * other_height) <= max(other_height, other_width)


def is_turned(shape: Sequence[float], other: Sequence[float]) -> bool:
    """Whether one shape is the other with height and width exchanged, at any scale."""
    swapped = tuple(shape) == tuple(other)[::-1] != tuple(other)
    return swapped or (is_scaled(shape, other[::-1]) and not is_scaled(shape, other))


def mismatch(what: str, shape: Sequence[float], path: str, actual: Shape) -> str:
    return f"{what} is {shape[1]:g}×{shape[0]:g}, but the image {path} is {actual[1]}×{actual[0]}"
