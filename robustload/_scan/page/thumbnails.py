"""Small pictures for the page, made in workers: the files are the very ones that crash decoders."""

import base64
import colorsys
import io
import os
from importlib import import_module
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageDraw

from robustload._faults import trace
from robustload._faults.types import DecodeError, Fault
from robustload._images import color
from robustload._images.masks import read_mask
from robustload._images.read import read_image
from robustload._images.sniff import identify, read_header
from robustload._images.source import load
from robustload._images.types import Array
from robustload._scan import isolation, stock
from robustload._scan.findings import Overlay
from robustload._scan.machine import cores

_SIDE, _OVERLAY_SIDE = 128, 320
_MOST_PIXELS = 2**27
_TIMEOUT = 20.0


class Request(NamedTuple):
    path: str
    deadly: frozenset[str] = frozenset()
    """The readers that are known to crash on it."""
    value_range: tuple[float, float] | None = None
    overlay: Overlay | None = None


class Panel(NamedTuple):
    caption: str
    picture: str | None
    """A `data:` address."""
    text: str = ""
    """What stands in a missing picture's place."""


def make(requests: list[Request]) -> dict[Request, list[Panel]]:
    """The panels of each request for which there is anything to show."""
    import_module(stock.TORCHVISION.module)  # once, and not in each worker
    present = [request for request in requests if os.path.isfile(request.path)]
    answers = isolation.each(_draw, present, min(cores(), 4), _TIMEOUT)
    return {item: panels for item, panels, _ in answers if not isinstance(panels, Fault) and panels}


def _draw(request: Request) -> list[Panel]:
    try:
        if request.overlay is not None:
            return [Panel("", _address(_overlaid(request, request.overlay)))]
        return _compared(request)
    except Exception:  # the finding says what is wrong with the file; it only lacks a picture
        return []


def _compared(request: Request) -> list[Panel]:
    path = request.path
    format = identify(load(path, 0)[0])
    try:
        header = read_header(path)
    except DecodeError:
        return []
    if header.width * header.height > _MOST_PIXELS:
        return []
    panels = []
    for reader in (reader for reader in stock.COMPARED if reader.suits(format)):
        if reader.name in request.deadly or reader.title in trace.banned(path):
            panels.append(Panel(reader.title, None, "ends the process"))
        elif isinstance(pixels := reader.read(path), str):
            panels.append(Panel(reader.title, None, "raises"))
        else:
            panels.append(Panel(reader.title, _address(_small(pixels, _SIDE))))
    for partial, caption in enumerate(("robustload", "allow_truncated")):
        try:
            ours = _small(_ours(request, True, bool(partial)), _SIDE)
        except DecodeError:
            continue
        return [*panels, Panel(caption, _address(ours))]
    return [*panels, Panel("robustload", None, "refuses")]


def _ours(request: Request, upright: bool, partial: bool = False) -> Array:
    """Floats and signed values that have no range of the dataset's are shown over their own."""
    window = request.value_range
    if window is None and read_header(request.path).kind != "u":
        stored = read_image(request.path, dtype=None).to(torch.float64).nan_to_num(0, 0, 0)
        window = min(stored.min().item(), 0), max(stored.max().item(), 1)
    image = read_image(
        request.path, "UNCHANGED", upright, value_range=window, allow_truncated=partial
    )
    return image.permute(1, 2, 0).numpy()


def _small(pixels: Array, side: int) -> Image.Image:
    """As a model would take them: four channels are RGBA, whatever they were meant to be."""
    pixels = pixels[..., :4] >> 8 * (pixels.itemsize - 1)
    image = Image.fromarray((pixels[..., 0] if pixels.shape[2] == 1 else pixels).astype(np.uint8))
    scale = side / max(image.size)
    size = max(round(image.width * scale), 1), max(round(image.height * scale), 1)
    return image.resize(size, Image.Resampling.NEAREST if scale > 1 else Image.Resampling.BILINEAR)


def _overlaid(request: Request, overlay: Overlay) -> Image.Image:
    pixels = _ours(request, overlay.upright)
    image = _small(pixels, _OVERLAY_SIDE).convert("RGB")
    if overlay.mask is not None:
        image = _tinted(image, overlay.mask)
    draw, scale = ImageDraw.Draw(image), image.width / pixels.shape[1]
    for name, corners in overlay.boxes:
        left, top, right, bottom = (corner * scale for corner in corners)
        ink, text = _ink(sum(name.encode(errors="replace"))), ascii(name[:24])[1:-1]
        draw.rectangle((left, top, right, bottom), outline=ink, width=2)
        draw.rectangle(draw.textbbox((left + 2, top), text), fill=ink)
        draw.text((left + 2, top), text, fill="black")
    return image


def _tinted(image: Image.Image, path: str) -> Image.Image:
    """Each value but 0 has a colour, the same in every mask."""
    mask = read_mask(path).numpy()
    planes = mask[..., None] if mask.ndim == 2 else mask.transpose(1, 2, 0)
    if identify(load(path, 0)[0]) is not None:
        planes = color.upright(planes, read_header(path).orientation)
    rows = np.arange(image.height) * planes.shape[0] // image.height
    columns = np.arange(image.width) * planes.shape[1] // image.width
    planes = planes[rows][:, columns] * (255 if planes.dtype.kind == "f" else 1)
    codes = np.nan_to_num(planes).round() @ 257 ** np.arange(planes.shape[2])
    values, places = np.unique(codes.ravel(), return_inverse=True)
    inks = np.array([_ink(value) for value in values])[places].reshape(*codes.shape, 3)
    plain = np.asarray(image)
    mixed = np.where(codes[..., None] != 0, 0.45 * plain + 0.55 * inks, plain)
    return Image.fromarray(mixed.astype(np.uint8))


def _ink(number: float) -> tuple[int, ...]:
    """Neighbouring numbers get far-apart hues."""
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(number * 0.618034 % 1, 0.75, 1))


def _address(image: Image.Image) -> str:
    format, file = "png" if "A" in image.mode else "jpeg", io.BytesIO()
    image.save(file, format, quality=85)
    return f"data:image/{format};base64,{base64.b64encode(file.getvalue()).decode()}"
