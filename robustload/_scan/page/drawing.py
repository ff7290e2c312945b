"""Draw masks and boxes on a small copy of their image, as training gets them."""

import colorsys
from contextlib import suppress
from itertools import pairwise
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from robustload._faults.types import LabelError
from robustload._images import color
from robustload._images.masks import read_mask
from robustload._images.sniff import identify, read_header
from robustload._images.source import load
from robustload._images.types import Array
from robustload._scan.findings import DrawnBox
from robustload._scan.listening import captured_repairs
from robustload._scan.page.requests import Key

Color = tuple[int, int, int]

_FLAG: Color = (255, 32, 48)
_IGNORED: Color = (255, 255, 255)
_LINE, _DASH = 4, 14
_MOST_KEYS = 12


def draw_boxes(image: Image.Image, boxes: tuple[DrawnBox, ...]) -> list[Key]:
    """Each box has its class's colour. A flagged box is red and dashed, and lies on top."""
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(20)
    keys: dict[Key, None] = {}
    for box in sorted(boxes, key=lambda box: box.flagged):
        sides = [image.width - 1, image.height - 1] * 2
        left, top, right, bottom = (a * b for a, b in zip(box.corners, sides, strict=True))
        ink = _FLAG if box.flagged else _ink(box.number)
        # The font has Latin letters only, so the legend gives other names by their number.
        tag = box.name[:24] if box.name.isascii() and box.name.isprintable() else f"#{box.number}"
        name = box.name if tag == box.name[:24] else f"{tag} {box.name}"
        if box.flagged:
            _dashed_rectangle(draw, left, top, right, bottom)
        else:
            draw.rectangle((left, top, right, bottom), outline=ink, width=_LINE)
        corner = min(left, image.width - font.getlength(tag)), max(top - 24, 0)
        draw.rectangle(draw.textbbox(corner, tag, font), fill=ink)
        draw.text(corner, tag, "white" if box.flagged else "black", font)
        keys[Key(f"{name}: flagged" if box.flagged else name, _css(ink), box.flagged)] = None
    return _shortened(sorted(keys, key=lambda key: not key.dashed))


def draw_mask(
    image: Image.Image, path: str, spec: Any, shape: tuple[int, int] | None
) -> tuple[Image.Image, list[Key]]:
    """Tint every class but the first. A class has the same colour in every mask.

    With the image's full `shape`, the mask is not stretched to fit: both keep their proportions
    and their top left corner, and the mask has a dashed outline.
    """
    ids, names = _class_ids(path, spec)
    width, height = image.size
    if shape is not None:
        scale = max(image.size) / max(*shape, *ids.shape)
        height, width, *sides = (max(round(side * scale), 1) for side in (*ids.shape, *shape))
        canvas = Image.new("RGB", (max(width, sides[1]), max(height, sides[0])), (128, 128, 128))
        canvas.paste(image.resize((sides[1], sides[0])))
        image = canvas
    values = np.unique(ids)
    inks = np.array([_ink(v) if v in names else _IGNORED for v in values.tolist()], np.uint8)
    rows, columns = (
        (2 * np.arange(new) + 1) * old // (2 * new)
        for old, new in zip(ids.shape, (height, width), strict=True)
    )
    small, pixels = ids[rows][:, columns], np.array(image)
    under = pixels[:height, :width]
    tinted = 0.4 * under + 0.6 * inks[np.searchsorted(values, small)]
    under[...] = np.where(small[..., None] != 0, tinted, under)
    image = Image.fromarray(pixels)
    keys = [
        Key(
            f"value {names[v]}" if v in names else "ignored",
            _css(tuple(ink)) if v else "transparent",
        )
        for v, ink in zip(values.tolist(), inks.tolist(), strict=True)
    ]
    if shape is not None:
        _dashed_rectangle(ImageDraw.Draw(image), 0, 0, width - 1, height - 1)
        keys.insert(0, Key("the mask's edge", _css(_FLAG), dashed=True))
    return image, _shortened(keys)


def mask_shape(path: str) -> tuple[int, int]:
    height, width = _class_ids(path, None)[0].shape
    return height, width


def _class_ids(path: str, spec: Any) -> tuple[Array, dict[int, object]]:
    """A mask's upright H×W ids, and each id's raw value. With no spec that fits, ids are ranks."""
    mask, found = read_mask(path), None
    with suppress(LabelError), captured_repairs():
        found = spec and (spec(mask).numpy(), dict(enumerate(spec._raw_classes())))
    if not found:
        planes = np.nan_to_num(mask.numpy()).reshape(-1, mask.shape[-2] * mask.shape[-1])
        codes = 257.0 ** np.arange(len(planes)) @ planes
        distinct, places, ranks = np.unique(codes, return_index=True, return_inverse=True)
        first = int(distinct[0] != 0)
        raws = [raw[0] if len(raw) == 1 else tuple(raw) for raw in planes[:, places].T.tolist()]
        found = ranks.reshape(mask.shape[-2:]) + first, dict(enumerate(raws, first))
    ids, names = found
    if identify(load(path, 0)[0]) is not None:
        ids = color.upright(ids[..., None], read_header(path).orientation)[..., 0]
    return ids, names


def _dashed_rectangle(
    draw: ImageDraw.ImageDraw, left: float, top: float, right: float, bottom: float
) -> None:
    """Red on white, which shows on any picture. A box without area still leaves a mark."""
    right, bottom = max(right, left + _LINE), max(bottom, top + _LINE)
    corners = np.array([(left, top), (right, top), (right, bottom), (left, bottom), (left, top)])
    for start, end in pairwise(corners):
        dashes = 2 * int(np.abs(end - start).max() // (2 * _DASH)) + 1
        for number, (a, b) in enumerate(pairwise(np.linspace(start, end, dashes + 1).tolist())):
            draw.line((*a, *b), _IGNORED if number % 2 else _FLAG, 2 * _LINE)


def _ink(number: int) -> Color:
    """Neighbouring ids get far-apart hues, none of them the red of a flag."""
    saturation, value = ((0.45, 1), (0.85, 1), (0.9, 0.7))[number % 3]
    hue = 0.1 + 0.75 * (number * 0.618034 % 1)
    red, green, blue = colorsys.hsv_to_rgb(hue, saturation, value)
    return round(255 * red), round(255 * green), round(255 * blue)


def _css(ink: tuple[int, ...]) -> str:
    return f"#{bytes(ink).hex()}"


def _shortened(keys: list[Key]) -> list[Key]:
    if len(keys) <= _MOST_KEYS:
        return keys
    return [*keys[: _MOST_KEYS - 1], Key(f"and {len(keys) - _MOST_KEYS + 1:,} more", "")]
