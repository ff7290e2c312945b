"""Pillow's `convert` on an image of more than 8 bits, which it would whiten or darken.

`_images.dataset_depth` decides once for a dataset whether such images stay as Pillow gives them,
are scaled, or stop the run. This module gathers the evidence and carries the decision out.

A sample may convert a deep image and also a mask of small ids, which must not be scaled with it. So
each place in the program that calls `convert` has a decision of its own. The evidence is the first
of these that exists, and is the same in every worker, rank and run:

1. What that place converts in a survey of other samples.
2. Where no survey can be made, the files that the dataset names.
3. The image in hand, if the dataset's other images are 8-bit.

A stream has none of these. There the first images decide, and the run stops if they disagree.
"""

import os
import random
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from robustload._faults import trace
from robustload._faults.trace import current
from robustload._images import chain, color, dataset_depth, sniff
from robustload._images.dataset_depth import MEASURED, Decision, DeepImage
from robustload._images.source import label
from robustload._images.types import Array, Header
from robustload._readers.read import path_of

_SIXTEEN_BITS = frozenset({"I;16", "I;16B", "I;16L", "I;16N"})
_DEEP = _SIXTEEN_BITS | {"I", "F"}
_COLOUR = frozenset({"RGB", "RGBA"})
_GREY = ("L", "LA")
_SURVEYED, _NAMED = 2 * MEASURED, 8 * MEASURED
_ENTRIES = ("__getitem__", "__getitems__", "__iter__", "__next__")
_PACKAGE = __file__.rpartition("_readers")[0]
_PASSED = os.path.join(_PACKAGE, "_readers", ""), os.path.join(_PACKAGE, "_fuse", "")
"""The folders whose code stands between the calls of the program."""
_KEEP = Decision("keep")

_Place = tuple[Any, ...]
"""The mode that is asked for, and then the calls that lead to `convert`, innermost first."""


class _Seen(NamedTuple):
    facts: DeepImage
    small: bool
    """It holds only whole numbers from 0 to 255, as a mask does."""


@dataclass
class _Evidence:
    """For one place."""

    images: list[_Seen]
    growing: bool = False
    """The images are those of a stream so far."""
    with_masks: bool = False
    """The place converts masks too, so an image of small values is taken for one."""
    decision: Decision | None = None


_observed: list[tuple[_Place, _Seen]] | None = None
"""Inside a survey, the deep images that a sample has converted so far."""


def is_deep(image: Any) -> bool:
    """Whether this image has 16 bits, or comes from a file with more."""
    if image.mode in _DEEP:
        return image.mode in _SIXTEEN_BITS or bool(image.format)
    # Of 16-bit colour, Pillow keeps only the high bytes once it has loaded it.
    if image._im is not None or image.mode not in _COLOUR or image.format not in ("PNG", "TIFF"):
        return False
    return bool(image.tile) and ";16" in str(image.tile[0][3]) and image.tell() == 0


def prepared(context: trace.Context, image: Any, mode: object) -> Any:
    """What to convert to `mode` in place of a deep image: itself where Pillow's result is right."""
    wanted = context.rescue or context.value_range
    if not (wanted and isinstance(mode, str)) or mode in _DEEP or mode == "1":
        return image
    place, picture = _place(mode), _Picture(image)
    if _observed is not None:
        _observed.append((place, picture.measure()))
        return image
    decision = _decision(context, place, picture)
    window = decision.value_range
    if decision.action == "stop":
        raise trace.StopRun(f"Pillow's convert({mode!r}) would spoil an image: {decision.problem}")
    if decision.action == "keep" or (picture.is_colour and window is None):
        return image
    samples, header = picture.samples(), picture.header()
    low, high = window or picture.full_range()
    unit = np.nan_to_num(samples.astype(np.float32 if samples.itemsize <= 2 else np.float64))
    unit -= low
    unit *= 255 / (high - low)
    if header.alpha:
        unit[..., -1] = samples[..., -1] / header.peak * 255
    pixels = np.rint(unit.clip(0, 255, out=unit), out=unit).astype(np.uint8)
    scaled = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    scaled.info = {key: value for key, value in image.info.items() if key != "transparency"}
    if context.value_range is None:
        message = f"convert({mode!r}) would spoil this image; {low:g} to {high:g} became 0 to 255"
        trace.repaired(message, picture.path, kind="error", cause="clipped")
    return scaled


def _place(mode: str) -> _Place:
    calls, frame = [], sys._getframe(1)
    while frame := frame.f_back:  # type: ignore[assignment]
        if (file := frame.f_code.co_filename).startswith(_PASSED):
            continue
        if file.startswith(_PACKAGE):
            break
        calls.append((file, frame.f_lineno))
        if frame.f_code.co_name in _ENTRIES:
            break
    return mode, *calls


class _Picture:
    """A deep Pillow image, in the values that its file stores."""

    def __init__(self, image: Any) -> None:
        self._image, self.is_colour = image, image.mode in _COLOUR
        self.path = getattr(image, "filename", None) or None  # A rescued image has only this.
        if hasattr(image, "tile"):
            self.path = path_of(image)
        self._source = getattr(image, "fp", None) or self.path
        self._header: Header | None = None
        self._samples: Array | None = None

    def header(self) -> Header:
        if self._header is None and self._source is not None:
            # Loading closes a file that Pillow has opened.
            source = self.path if getattr(self._source, "closed", False) else self._source
            with suppress(OSError, TypeError):
                self._header = sniff.read_header(source)  # type: ignore[arg-type]
        if self._header is None or not dataset_depth.is_deep(self._header):
            self._header = Header("", self._image.width, self._image.height, 16, "gray", 1)
            self._header.kind = {"I": "i", "F": "f"}.get(self._image.mode, "u")
        return self._header

    def samples(self) -> Array:
        header = self.header()
        if self._samples is None and self.is_colour:
            self._samples = chain.decode(self._source, raw=True).pixels  # type: ignore[arg-type]
            if header.format == "TIFF":  # Pillow turns it upright as it loads it.
                self._samples = color.upright(self._samples, header.orientation)
        elif self._samples is None:
            self._samples = np.atleast_3d(np.asarray(self._image))
            if header.format in ("PNM", "JPEG2000") and header.peak < 65535:  # Pillow widens these.
                self._samples = np.rint(self._samples * (header.peak / 65535)).astype(np.uint16)
        return self._samples

    def full_range(self) -> tuple[float, float]:
        return 0, 1 if self.header().kind == "f" else self.header().peak

    def measure(self) -> _Seen:
        return _measure(self.samples(), self.header(), self.path)

    def is_mostly_clipped(self) -> bool:
        return not self.is_colour and (np.asarray(self._image)[::4, ::4] > 255).mean() > 0.5


def _measure(samples: Array, header: Header, path: str | None) -> _Seen:
    facts = dataset_depth.measure(samples, header, path)
    fits = facts.low >= 0 and facts.high <= 255
    return _Seen(facts, fits and (header.kind != "f" or not (samples % 1).any()))


def _decision(context: trace.Context, place: _Place, picture: _Picture) -> Decision:
    places: dict[_Place, _Evidence] = context.memo.setdefault("deep images", {})
    if (evidence := places.get(place)) is None:
        evidence = places[place] = _gather(context, place)
    if evidence.with_masks and picture.measure().small:
        return _KEEP
    if evidence.growing and len(evidence.images) < MEASURED:
        evidence.images.append(picture.measure())
        earlier, decision = evidence.decision, _decide(context, place, picture, evidence.images)
        evidence.decision = decision
        if earlier in (None, decision) or decision.action == "stop" or context.value_range:
            return decision
        return _stop(picture, "is deeper than the stream's first images", decision)
    if evidence.images and evidence.decision is None:
        evidence.decision = _decide(context, place, picture, evidence.images)
    if evidence.decision is None or (evidence.decision == _KEEP and picture.is_mostly_clipped()):
        return _decide(context, place, picture, [picture.measure()])  # a lone deep image
    return evidence.decision


def _decide(
    context: trace.Context, place: _Place, picture: _Picture, images: list[_Seen]
) -> Decision:
    grey, given = place[0] in _GREY and not picture.is_colour, context.value_range
    small, decision = all(one.small for one in images), dataset_depth.decide([f for f, _ in images])
    if given is not None:
        # The range is for the dataset's images, and not for the masks that go with them.
        others = (one for sample in _survey(context) for at, one in sample if at != place)
        masks = small and given[1] > 255 and (grey or not all(one.small for one in others))
        return _KEEP if masks else Decision("scale", given)
    if picture.is_colour:  # Its high bytes are right only if it uses the full range.
        return decision._replace(action="scale") if decision.action == "keep" else decision
    if decision.action == "keep" or (small and (grey or picture.header().kind == "f")):
        return _KEEP
    if decision.action == "scale" and grey:
        return _stop(picture, "may be a picture, to be scaled, or a mask of large ids", decision)
    return decision


def _stop(picture: _Picture, problem: str, decision: Decision) -> Decision:
    window = decision.value_range or picture.full_range()
    return Decision(
        "stop",
        window,
        f"{label(picture.path)} has more than 8 bits, and {problem}. Read a mask without convert. "
        f"For pictures, give the values that are black and white, as in value_range={window}.",
    )


def _gather(context: trace.Context, place: _Place) -> _Evidence:
    if samples := _survey(context):
        # A random branch of the program may not have run in the survey. Its helper may have.
        seen = any(other == place for sample in samples for other, _ in sample)
        size = None if seen else 2
        rows = [[one for at, one in sample if at[:size] == place[:size]] for sample in samples]
    elif named := context.named_files(_NAMED):
        rows = _measure_files(named)
    else:
        return _Evidence([], growing=True)
    # One place may convert each sample's image and then its mask.
    turns = [[one for one in turn if one] for turn in zip_longest(*rows)]
    deep = [one for turn in turns if not all(one.small for one in turn) for one in turn]
    everything = [one for turn in turns for one in turn]
    with_masks = len(deep) < len(everything) or (not samples and place[0] in _GREY)
    return _Evidence(deep, with_masks=with_masks) if deep else _Evidence(everything)


def _survey(context: trace.Context) -> list[list[tuple[_Place, _Seen]]]:
    if "deep survey" not in context.memo:
        context.memo["deep survey"] = context.survey(_observe, _SURVEYED)
    return context.memo["deep survey"]  # type: ignore[no-any-return]


def _observe(load: Callable[[], object]) -> list[tuple[_Place, _Seen]]:
    """Runs where its effects are thrown away. A random crop must be the same in every worker."""
    global _observed
    random.seed(0)
    np.random.seed(0)
    torch.default_generator.manual_seed(0)
    seen = _observed = []
    try:
        with suppress(Exception):
            load()
    finally:
        _observed = None
    return seen


def _measure_files(named: list[tuple[str, ...]]) -> list[list[_Seen]]:
    """These files belong to other samples, so nothing about them is reported for this one."""
    context, current.context = current.context, None
    rows: list[list[_Seen]] = []
    try:
        for paths in dataset_depth.spread(named, len(named)):
            row = []
            for path in paths:
                with suppress(OSError):
                    if dataset_depth.is_deep(sniff.read_header(path)):
                        decoded = chain.decode(path, raw=True)
                        row.append(_measure(decoded.pixels, decoded.header, path))
            rows += [row] if row else []
            if len(rows) == MEASURED:
                break
    finally:
        current.context = context
    return rows
