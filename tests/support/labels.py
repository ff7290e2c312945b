"""Masks, samples and helpers that the label tests share."""

import io
import re
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pytest
from PIL import Image, ImageDraw

import robustload
from robustload import LabelError
from robustload._faults import trace


class Pair(NamedTuple):
    image: Any
    label: Any


@dataclass(frozen=True)
class Record:
    image: Any
    label: Any


class Listed:
    """A dataset of (index, label) pairs."""

    def __init__(self, raw, **attributes):
        self.raw = raw
        vars(self).update(attributes)

    def __len__(self):
        return len(self.raw)

    def __getitem__(self, index):
        return index, self.raw[index]


def blobs(levels, seed=0, side=64):
    """A uint8 mask of `levels[0]`, with an ellipse of each other level."""
    random = np.random.default_rng(seed)
    image = Image.new("L", (side, side), levels[0])
    width = side // len(levels)
    for place, level in enumerate(levels[1:]):
        top = int(random.integers(side // 3))
        box = [place * width + 1, top, (place + 1) * width, top + side // 2]
        ImageDraw.Draw(image).ellipse(box, fill=level)
    return np.array(image)


def stripes(levels):
    """A mask with a solid stripe of each level."""
    return np.tile(np.repeat(np.array(levels), 4), (8, 1))


def through_jpeg(mask, quality=75):
    file = io.BytesIO()
    Image.fromarray(mask).save(file, "JPEG", quality=quality)
    return np.array(Image.open(file))


def resized(mask, method=Image.Resampling.BILINEAR, side=45):
    return np.array(Image.fromarray(mask).resize((side, side), method))


def refusal(call, *arguments):
    with pytest.raises(LabelError) as caught:
        call(*arguments)
    return caught.value


def paste(code):
    """The spec that this code makes in a user's program."""
    import torch

    names = ("Classes", "Mask", "Binary", "Values", "Boxes")
    return eval(code, {"torch": torch, **{name: getattr(robustload, name) for name in names}})


def offered(error):
    """The first spec that the error's message offers."""
    return paste(re.search(r"labels=(\w+\(.*?\))[. ]", str(error)).group(1))


@contextmanager
def repairs():
    """The messages of the repairs that are counted inside the block."""
    messages = []

    class Listener(trace.Context):
        def note(self, action, kind, message, path, cause):
            assert (action, kind) == ("repaired", "label")
            messages.append(message)

    trace.current.context = Listener()
    try:
        yield messages
    finally:
        trace.current.context = None
