"""One decision on how all the images of a dataset that are deeper than 8 bits become 8-bit.

Nothing here reads a file. The caller measures a sample of the dataset's deep images with `measure`,
taken in the order of `spread` so that every worker and rank sees the same ones, and calls `decide`.

| the dataset's values                            | action                                     |
| almost all fit in 8 bits                        | "keep": they are 8-bit values already      |
| use the full range, or the files state a depth  | "scale"                                    |
| lie between, or are signed or unbounded floats  | "stop", with the `value_range` to paste    |
"""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeVar

import numpy as np

from robustload._images.types import Array, Header

MEASURED = 32
"""How many deep images a decision needs."""

_T = TypeVar("_T")
_HOT_PIXELS = 10_000
"""One pixel in so many, and at least one, may be stuck at any value."""
_FEW_VALUES = 0.01
_FEW_IMAGES = 0.1


class DeepImage(NamedTuple):
    """The facts about one deep image."""

    path: str | None
    low: float
    high: float
    """The extremes of the stored colour values. Unsigned ones leave out hot pixels."""
    over: float
    """The share of the pixels that lie outside 0 to 255."""
    peak: int
    """The format's white: 1 for floats, and 0 for signed integers, which have none."""
    stated: int = 0
    """A lower white that the file states, through `sBIT` or `MaxSampleValue`."""


class Decision(NamedTuple):
    action: Literal["keep", "scale", "stop"]
    value_range: tuple[float, float] | None = None
    """For `read_image`: (0, 255) to keep, the range to scale by (`None`: each file's format's),
    or the range to suggest."""
    problem: str = ""
    """Why to stop, in a message that names a file and ends with the argument to paste."""


def is_deep(header: Header) -> bool:
    return header.palette is None and (header.depth > 8 or header.kind != "u")


def spread(items: Sequence[_T], most: int) -> list[_T]:
    """Items from all over the sequence, in an order whose every beginning is spread out too."""
    count = min(len(items), most)
    order = sorted(range(count), key=lambda number: f"{number:032b}"[::-1])
    return [items[number * len(items) // count] for number in order]


def measure(samples: Array, header: Header, path: str | None) -> DeepImage:
    """The facts about a deep image, from its H×W×C samples as `chain.decode(raw=True)` gives."""
    colours = samples[..., :-1] if header.alpha else samples
    if header.kind == "f":
        colours = np.where(np.isfinite(colours), colours, 0)
    values = colours.max(axis=2).ravel()
    low, rank = colours.min().item(), len(values) - 1
    if header.kind == "u" and len(values) >= 16:
        rank -= max(len(values) // _HOT_PIXELS, 1)
    high = np.partition(values, rank)[rank].item()
    fits = low >= 0 and high <= 255
    over = 0 if fits else np.count_nonzero((values < 0) | (values > np.int16(255))) / len(values)
    peak = {"u": header.peak, "f": 1, "i": 0}[header.kind]
    return DeepImage(path, low, high, float(over), peak, header.stated_peak)


def decide(images: Sequence[DeepImage]) -> Decision:
    """The decision for a dataset of which these are a sample. 8-bit images have no say."""
    unclear = sorted((one for one in images if not _is_clear(one)), key=lambda one: one.high)
    if not unclear:
        return Decision("scale")
    usual, brightest = unclear[-math.ceil(_FEW_IMAGES * len(unclear))], unclear[-1]
    if all(one.stated == brightest.stated >= one.high for one in unclear) and brightest.stated:
        return Decision("scale", (0, brightest.stated))
    whole = all(one.peak != 1 for one in unclear)
    most = unclear[:-1] if len(unclear) >= MEASURED else unclear  # one odd file decides nothing
    if whole and usual.high < 512 and sum(one.over for one in most) <= _FEW_VALUES * len(most):
        return Decision("keep", (0, 255))
    if any(one.peak <= 1 for one in unclear):
        low, high = math.floor(min(one.low for one in unclear)), math.ceil(brightest.high)
        example = next(one for one in reversed(unclear) if one.peak <= 1)
        return _stop(example, "is signed or float", (min(low, high - 1), high))
    if 4 * usual.high > usual.peak:
        return Decision("scale")
    bits = max(int(usual.high).bit_length(), 8)
    return _stop(usual, f"has {usual.peak.bit_length()} bits", (0, 2 ** (bits + bits % 2) - 1))


def _is_clear(image: DeepImage) -> bool:
    """Whether the format leaves no doubt: floats from 0 to 1, or a depth such as 10 or 12 bits."""
    if image.peak == 1:
        return 0 <= image.low <= image.high <= 1
    return 0 < image.peak < 65535


def _stop(example: DeepImage, kind: str, suggested: tuple[int, int]) -> Decision:
    name = "an image" if example.path is None else repr(example.path)
    return Decision(
        "stop",
        suggested,
        f"{name} {kind}, with values from {example.low:g} to {example.high:g}, and the files do "
        "not say which value is white. Give the values that are black and white in the whole "
        f"dataset, as in value_range={suggested}.",
    )
