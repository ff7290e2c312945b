"""The arguments of `read_image` and `open_image`, checked before any file is touched."""

import math
from collections.abc import Iterable, Sequence
from enum import Enum
from numbers import Integral
from typing import Literal

from PIL import ImageColor

Background = float | str | Sequence[float]
Page = int | Literal["all"]


class _NotChosen(int):
    """A 0 that can be told from the caller's own."""


FIRST_PAGE = _NotChosen(0)
"""The default of `page=`. Unlike an explicit 0, it reads the pages that are declared to be
channels, and warns where other pages are left out."""

_CHANNELS = {"UNCHANGED": 0, "GRAY": 1, "GRAY_ALPHA": 2, "RGB": 3, "RGBA": 4}
_CHANNELS |= {"L": 1, "LA": 2, "RGB_ALPHA": 4}  # Pillow's names, and torchvision's


def channels(mode: str | Enum) -> int:
    """The channels that a mode asks for; 0 leaves that to the file."""
    if type(mode) is str and mode in _CHANNELS:
        return _CHANNELS[mode]
    name = mode.name if isinstance(mode, Enum) else str(mode).upper()
    if name not in _CHANNELS:
        raise ValueError(f"mode must be one of {', '.join(_CHANNELS)}, not {mode!r}")
    return _CHANNELS[name]


def size(value: int | Sequence[int]) -> int | tuple[int, int]:
    """Check `size=`, and give the shorter side, or height and width."""
    match value:  # the usual forms, which every sample passes
        case int() if type(value) is int and value > 0:
            return value
        case (height, width) if type(height) is type(width) is int and height > 0 < width:
            return height, width
    given = value.tolist() if hasattr(value, "tolist") else value
    sides = given if isinstance(given, (tuple, list)) else (given,)
    if len(sides) in (1, 2) and all(map(is_count, sides)):
        return (int(sides[0]), int(sides[1])) if len(sides) == 2 else int(sides[0])
    raise ValueError(f"size must be a whole number above 0 or (height, width), not {value!r}")


def is_count(value: object) -> bool:
    """Whether `value` is a whole number above 0."""
    whole = type(value) is int or (isinstance(value, Integral) and not isinstance(value, bool))
    return whole and value > 0  # type: ignore[operator]


def page(value: Page) -> Page | None:
    """Check `page=`, and give the number of a page, `"all"`, or `None` for the default."""
    if value is FIRST_PAGE:
        return None
    if isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 0:
        return int(value)
    if isinstance(value, str) and value == "all":
        return value
    raise ValueError(f'page must be a whole number from 0 or "all", not {value!r}')


def value_range(value: Sequence[float]) -> tuple[float, float]:
    """Check `value_range=`, and give the stored values that become black and white."""
    try:
        low, high = map(float, value)
    except (TypeError, ValueError):
        low = high = math.nan
    if not -math.inf < low < high < math.inf:
        raise ValueError(f"value_range must be (low, high) with low below high, not {value!r}")
    return low, high


def background(value: Background, wanted: int) -> tuple[float, ...]:
    """Check `background=`, and give one grey level or three colour values, from 0 to 255."""
    if wanted in (2, 4):
        raise ValueError("background= replaces alpha, so it needs a mode without alpha")
    try:
        levels = ImageColor.getrgb(value) if isinstance(value, str) else value
        color = tuple(map(float, levels if isinstance(levels, Iterable) else (levels,)))
    except (TypeError, ValueError):
        color = ()
    if len(color) not in (1, 3) or not all(0 <= level <= 255 for level in color):
        raise ValueError(
            f"background must be a grey level or (R, G, B) from 0 to 255, or a name, not {value!r}"
        )
    return color[:1] if len(set(color)) == 1 else color
