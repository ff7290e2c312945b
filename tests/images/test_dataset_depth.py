"""The one decision for a dataset's deep images, from real files."""

import io

import numpy as np
import pytest
import tifffile
from PIL import Image, PngImagePlugin

from robustload._images import chain
from robustload._images.dataset_depth import decide, is_deep, measure, spread


def ramp(top, low=0, dtype=np.uint16):
    return np.linspace(low, top, 64).reshape(8, 8).astype(dtype)


def png(pixels, bits=None):
    info, file = PngImagePlugin.PngInfo(), io.BytesIO()
    if bits:
        info.add(b"sBIT", bytes([bits]))
    Image.fromarray(pixels).save(file, "PNG", pnginfo=info)
    return file.getvalue()


def tiff(pixels, stated=None):
    file = io.BytesIO()
    tifffile.imwrite(file, pixels, extratags=[(281, "H", 1, stated)] if stated else [])
    return file.getvalue()


def hot(pixels):
    pixels[0, 0] = 65535
    return pixels


def decision(files):
    decoded = [chain.decode(file, raw=True) for file in files]
    assert all(is_deep(one.header) for one in decoded)
    return decide([measure(one.pixels, one.header, f"{n}.png") for n, one in enumerate(decoded)])


CASES = {
    "8-bit values": ([png(ramp(250))] * 19 + [png(ramp(260))], "keep", (0, 255)),
    "8-bit values and a hot pixel": ([png(hot(ramp(250)))] * 4, "keep", (0, 255)),
    "8-bit values, signed": ([tiff(ramp(250, dtype=np.int32))], "keep", (0, 255)),
    "full range": ([png(ramp(40000))], "scale", None),
    "full range, half of it dark": ([png(ramp(200)), png(ramp(65535))], "scale", None),
    "sBIT": ([png(ramp(4095), 12), png(ramp(200), 12)], "scale", (0, 4095)),
    "sBIT, scaled up": ([png(ramp(65535), 12), png(ramp(4000), 12)], "scale", None),
    "MaxSampleValue": ([tiff(ramp(900), 1023)], "scale", (0, 1023)),
    "MaxSampleValue of each image": ([tiff(ramp(900), 900)], "stop", (0, 1023)),
    "MaxSampleValue of the format": ([tiff(ramp(900), 65535)], "stop", (0, 1023)),
    "maxval": ([b"P5 1 1 4095 \x01\x00"], "scale", None),
    "10 bits": ([png(ramp(1000))], "stop", (0, 1023)),
    "12 bits": ([png(ramp(1500))], "stop", (0, 4095)),
    "14 bits": ([png(ramp(16383))], "stop", (0, 16383)),
    "12 bits and a hot pixel": ([png(hot(ramp(4095)))], "stop", (0, 4095)),
    "12 bits and one full image": ([png(ramp(4095))] * 20 + [png(ramp(65535))], "stop", (0, 4095)),
    "unit floats": ([tiff(ramp(1, dtype=np.float32))], "scale", None),
    "other floats": ([tiff(ramp(99.5, dtype=np.float32))], "stop", (0, 100)),
    "signed": ([tiff(ramp(3000, -1024, np.int16))], "stop", (-1024, 3000)),
}


@pytest.mark.parametrize("case", CASES)
def test_a_dataset_is_kept_scaled_or_stopped_whatever_its_order(case):
    files, action, value_range = CASES[case]
    for order in (files, files[::-1]):
        found = decision(order)
        assert found[:2] == (action, value_range)
        assert (f"value_range={value_range}" in found.problem) == (action == "stop")


def test_every_beginning_of_a_spread_sample_covers_the_dataset():
    assert spread(range(1000), 64)[:4] == [0, 500, 250, 750]
    assert sorted(spread(range(5), 64)) == list(range(5))
