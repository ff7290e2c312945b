"""Compare a fused `Compose` with the ordinary one, in all that a program can observe."""

import warnings

import numpy as np
import torch
from PIL import Image
from torchvision.transforms import v2

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def noise(width=60, height=50, mode="RGB", seed=0):
    data = np.random.default_rng(seed).bytes(width * height * 4)
    image = Image.frombytes(mode, (width, height), data)
    if mode == "P":
        image.putpalette(bytes(range(256))[::-1] * 3)
    image.info["comment"] = b"noise"
    return image


def ordinary(compose):
    """The call of a `Compose` as torchvision wrote it."""
    method = type(compose).forward if isinstance(compose, v2.Compose) else type(compose).__call__
    return method.__wrapped__.__get__(compose)


def contents(value):
    if isinstance(value, torch.Tensor):
        flat = torch.empty(value.shape, dtype=value.dtype).copy_(value).view(-1)
        bits = flat.view(torch.uint8).numpy().tobytes()
        return type(value), value.dtype, value.shape, value.stride(), bits
    if isinstance(value, Image.Image):
        pixels = value.tobytes("raw", "RGBX" if value.mode == "RGB" else value.mode)
        return type(value), value.mode, value.size, value.info, value.getpalette(), pixels
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.strides, value.tobytes()
    if isinstance(value, tuple | list):
        return type(value), *map(contents, value)
    return value


def outcome(call, make_inputs, seed=0):
    """The result or the exception, the warnings, the next random number, and the inputs after."""
    torch.default_generator.manual_seed(seed)
    inputs = make_inputs()
    inputs = inputs if isinstance(inputs, tuple) else (inputs,)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            value = call(*inputs)
        except Exception as error:
            return type(error), str(error), torch.rand(1).item()
    said = [(one.category, str(one.message), one.filename) for one in caught]
    return contents(value), value is inputs[0], said, torch.rand(1).item(), contents(inputs)


def assert_same(compose, make_inputs, seeds=(0, 0, 0, 1)):
    """A shape's first sample is learnt from and its second is checked, so a seed comes thrice."""
    for seed in seeds:
        assert outcome(compose, make_inputs, seed) == outcome(ordinary(compose), make_inputs, seed)
