"""Random pipelines on random images give what the ordinary `Compose` gives."""

import os
import random
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image
from support.fuse import MEAN, STD, assert_same, noise
from torchvision import transforms, tv_tensors
from torchvision.transforms import InterpolationMode, v2

from robustload._fuse import tables

CASES = int(os.environ.get("ROBUSTLOAD_FUSE_CASES", 120))
FILTERS = ["BILINEAR"] * 4 + ["BICUBIC"] * 4 + ["NEAREST", "NEAREST_EXACT", "LANCZOS"]
DTYPES = [torch.float32] * 5 + [
    torch.float16,
    torch.bfloat16,
    torch.float64,
    torch.int64,
    torch.uint8,
]


def side(chance):
    return chance.choice([1, 2, 7, 8, 31, 32, 33, *chance.choices(range(1, 130), k=12)])


def image_size(chance):
    tall, wide = (
        (chance.choice([1, 8, 9]), chance.randrange(700, 1100)),
        (1500, chance.choice([1, 5])),
    )
    return chance.choice([(1, 1), tall, wide, *[(side(chance) + 20, side(chance) + 20)] * 9])


def geometry(chance, t):
    size = chance.choice([side(chance), (side(chance), side(chance))])
    how = {"interpolation": InterpolationMode[chance.choice(FILTERS)]}
    how["antialias"] = chance.random() > 0.05
    padding = {
        "padding": chance.choice([4, 4, 40, 0, -1, (1, 3), [2]]),
        "fill": chance.choice([0, 0, 128, (1, 2, 3)]),
        "padding_mode": chance.choice(["constant"] * 3 + ["reflect"]),
        "pad_if_needed": chance.random() < 0.3,
    }
    small = chance.randrange(1, 40), chance.randrange(1, 40)
    return chance.choice(
        [
            partial(t.Resize, (side(chance), side(chance)), **how),
            partial(t.Resize, side(chance), max_size=chance.choice([100, 200, 300]), **how),
            partial(t.RandomResizedCrop, size, **how),
            partial(t.RandomResizedCrop, size, scale=(0.001, 0.1), **how),
            partial(t.CenterCrop, chance.choice([size, small])),
            partial(t.RandomCrop, small),
            partial(t.RandomCrop, small, **padding),
            partial(t.RandomHorizontalFlip, 0.7),
            partial(t.RandomVerticalFlip, 0.7),
            partial(t.RandomRotation, 20),
        ]
    )()


def by_value(chance, t, channels):
    mean = chance.choice([MEAN[:channels]] * 3 + [[0.5], torch.tensor(MEAN[:channels]), MEAN])
    normalize = t.Normalize(mean, STD[: len(mean)], inplace=chance.random() < 0.3)
    dtype = chance.choice(DTYPES)
    if t is transforms:
        start = chance.choice([[t.ToTensor()], [t.PILToTensor(), t.ConvertImageDtype(dtype)]])
        more = [normalize, normalize, t.ConvertImageDtype(chance.choice(DTYPES))]
    else:
        start = [
            chance.choice([t.ToImage, t.PILToTensor])(),
            t.ToDtype(dtype, chance.random() < 0.8),
        ]
        more = [normalize, normalize, t.ToPureTensor(), t.ToDtype(chance.choice(DTYPES))]
    steps = start + chance.sample(more, chance.randrange(3))
    if chance.random() < 0.2:
        steps.insert(1, geometry(chance, t))
    return steps[: chance.choice([0, 1, 9, 9, 9, 9])]


def case(seed):
    chance = random.Random(seed)
    t = chance.choice([transforms, v2])
    mode = chance.choice(["RGB"] * 6 + ["L"] * 4 + ["P", "P", "RGBA", "I;16"])
    image = partial(noise, *image_size(chance), mode, seed)
    steps = [geometry(chance, t) for _ in range(chance.choice([1, 1, 2, 2, 3, 4]))]
    ending = by_value(chance, t, 3 if mode == "RGB" else 1)
    form = chance.random()
    if form < 0.05 and ending:
        return t.Compose(ending), lambda: np.array(image())[::2]
    if form < 0.15 and t is v2:
        mask = partial(tv_tensors.Mask, np.array(image().convert("L")))
        return t.Compose(steps + ending), lambda: (image(), mask(), image(), 7)
    return t.Compose(steps + ending), image


@pytest.mark.slow
def test_random_pipelines_give_the_same_results_draws_warnings_and_exceptions(fused):
    for seed in range(CASES):
        compose, make_inputs = case(seed)
        try:
            assert_same(compose, make_inputs)
            assert not fused.is_off
        except AssertionError:
            pytest.fail(f"case({seed}): {compose} on {make_inputs()}", pytrace=False)
        tables._plans.clear()
    kinds = fused._uses
    assert "padding" in kinds
    assert sum(isinstance(kind, int) for kind in kinds) > 10  # tables
    resizes = {(mode, resample) for mode in ("L", "RGB") for resample in (2, 3)}
    assert resizes <= kinds.keys() or fused.kernel is None


@pytest.mark.parametrize("fused", ["kernel"], indirect=True)
def test_an_image_whose_rows_are_not_in_one_block_is_read_right(fused):
    compose = transforms.Compose([transforms.Resize((40, 40)), transforms.ToTensor()])
    upside_down = partial(Image.frombuffer, "L", (70, 50), noise().tobytes(), "raw", "L", 80, -1)
    assert_same(compose, upside_down)
    before = Image.core.get_block_size()
    Image.core.set_block_size(4096)
    try:
        assert_same(compose, noise)
    finally:
        Image.core.set_block_size(before)
    assert not fused.is_off
