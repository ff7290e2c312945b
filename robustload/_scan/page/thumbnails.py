"""Small pictures for the page, made in workers: the files are the very ones that crash decoders."""

import base64
import io
import os
from importlib import import_module

import numpy as np
import torch
from PIL import Image

from robustload._faults import trace
from robustload._faults.event import Incident
from robustload._faults.types import DecodeError
from robustload._images.read import read_image
from robustload._images.sniff import identify, read_header
from robustload._images.source import load
from robustload._images.types import Array
from robustload._platform import cores
from robustload._scan import isolation
from robustload._scan.findings import Reading
from robustload._scan.page import drawing
from robustload._scan.page.requests import Panel, Request
from robustload._scan.readers import stock

_SIDE, _LARGE_SIDE, _LABELS_SIDE = 256, 512, 640
_MOST_PIXELS = 2**27
_TIMEOUT = 20.0


def make(requests: list[Request]) -> dict[Request, list[Panel]]:
    """The panels of each request whose file is there, and has not ended its worker."""
    import_module(stock.TORCHVISION.module)  # once, and not in each worker
    present = [request for request in requests if os.path.isfile(request.path)]
    answers = isolation.each(_draw, present, min(cores(), 4), _TIMEOUT)
    return {item: panels for item, panels, _ in answers if not isinstance(panels, Incident)}


def _draw(request: Request) -> list[Panel]:
    draw = {"readers": _by_each_reader, "mask": _mask, "labels": _labels}
    try:
        if request.what != "mask":
            header = read_header(request.path)
            if header.width * header.height > _MOST_PIXELS:
                return []
        return draw.get(request.what, _plain)(request)
    except Exception:  # the finding says what is wrong with the file; it only lacks a picture
        return []


def _by_each_reader(request: Request) -> list[Panel]:
    path, panels = request.path, []
    format = identify(load(path, 0)[0])
    for reader in (reader for reader in stock.COMPARED if reader.suits(format)):
        if reader.name in request.deadly or reader.title in trace.banned(path):
            panels.append(Panel(reader.title, None, "ends the process"))
        elif isinstance(pixels := reader.read(path), str):
            panels.append(Panel(reader.title, None, "raises"))
        else:
            panels.append(Panel(reader.title, _address(_small(pixels, _SIDE))))
    for partial, caption in enumerate(("robustload", "allow_truncated")):
        try:
            ours = _small(_read(path, request.reading, partial=bool(partial)), _SIDE)
        except DecodeError:
            continue
        return [*panels, Panel(caption, _address(ours))]
    return [*panels, Panel("robustload", None, "refuses")]


def _plain(request: Request) -> list[Panel]:
    """The picture, with its size as its caption."""
    pixels = _read(request.path, request.reading)
    image = _small(pixels, _LARGE_SIDE if request.what == "large" else _SIDE)
    return [Panel(f"{pixels.shape[1]}×{pixels.shape[0]}", _address(image, fine_colors=False))]


def _mask(request: Request) -> list[Panel]:
    blank = _small(np.zeros((*drawing.mask_shape(request.path), 1), np.uint8), _LABELS_SIDE)
    image, legend = drawing.draw_mask(blank.convert("RGB"), request.path, request.spec, None)
    return [Panel("", _address(image), legend=tuple(legend))]


def _labels(request: Request) -> list[Panel]:
    overlay = request.overlay
    assert overlay is not None
    pixels = _read(request.path, request.reading, overlay.upright)
    image = _small(pixels, _LABELS_SIDE).convert("RGB")
    if overlay.mask is None:
        legend = drawing.draw_boxes(image, overlay.boxes)
    else:
        shape = None if overlay.stretch else (pixels.shape[0], pixels.shape[1])
        image, legend = drawing.draw_mask(image, overlay.mask, request.spec, shape)
    return [Panel("", _address(image), legend=tuple(legend))]


def _read(path: str, reading: Reading, upright: bool = True, partial: bool = False) -> Array:
    """As the suggested code reads a file. Floats without a range are shown over their own."""
    header, window = read_header(path), reading.value_range
    if header.kind == "u" and (reading.mixed or header.depth <= 8):
        window = None
    elif header.kind != "u" and window is None:
        stored = read_image(path, dtype=None).to(torch.float64).nan_to_num(0, 0, 0)
        window = min(stored.min().item(), 0), max(stored.max().item(), 1)
    image = read_image(path, "UNCHANGED", upright, value_range=window, allow_truncated=partial)
    if header.color == "gray" and header.samples - header.alpha > 1:
        image = image[: 3 if len(image) > 2 else 1]  # bands, of which none is alpha
    return image.permute(1, 2, 0).numpy()


def _small(pixels: Array, side: int) -> Image.Image:
    """As a model would take the pixels: four channels are RGBA, whatever they were meant to be."""
    pixels = pixels[..., :4] >> 8 * (pixels.itemsize - 1)
    image = Image.fromarray((pixels[..., 0] if pixels.shape[2] == 1 else pixels).astype(np.uint8))
    scale = side / max(image.size)
    size = max(round(image.width * scale), 1), max(round(image.height * scale), 1)
    return image.resize(size, Image.Resampling.NEAREST if scale > 2 else Image.Resampling.BILINEAR)


def _address(image: Image.Image, fine_colors: bool = True) -> str:
    """Thin coloured lines need `fine_colors`. A photo takes half the bytes without."""
    format, file = "png" if "A" in image.mode else "jpeg", io.BytesIO()
    image.save(file, format, quality=85 if fine_colors else 75, subsampling=0 if fine_colors else 2)
    return f"data:image/{format};base64,{base64.b64encode(file.getvalue()).decode()}"
