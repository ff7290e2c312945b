import io
import os

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from support.images import exif, noise, paletted, photo, picture, read, save, specimens, tiff
from torchvision.io import ImageReadMode
from torchvision.transforms.v2 import Resize

from robustload import DecodeError, open_image, read_image

EVERY_LEVEL = np.arange(65536, dtype="u2").reshape(256, 256, 1)


def eight_bit_files():
    for name, (data, pixels) in specimens().items():
        pillow_reads = name.startswith(("PNG-", "JPEG-")) and "lossless" not in name
        if pillow_reads and pixels.dtype == np.uint8:
            yield pytest.param(data, id=name)
    yield pytest.param(save(noise(1), "PNG", transparency=7), id="grey key")
    yield pytest.param(save(noise(top=1), "PNG", transparency=(0, 1, 0)), id="colour key")
    yield pytest.param(save(paletted(), "PNG", transparency=bytes([0, 9, 200])), id="part alpha")
    inks = Image.frombytes("CMYK", (200, 200), noise(4, size=(200, 200)).tobytes())
    yield pytest.param(save(inks, "JPEG"), id="black ink")


@pytest.mark.filterwarnings("ignore:Palette images")
@pytest.mark.parametrize("data", list(eight_bit_files()))
def test_open_image_equals_pillow_bit_for_bit(data):
    for mode in ("RGB", "RGBA", "L", "LA"):
        ours, theirs = open_image(data, mode), Image.open(io.BytesIO(data)).convert(mode)
        assert (ours.mode, ours.size) == (mode, theirs.size)
        assert ours.tobytes() == theirs.tobytes(), mode
        assert not ours.readonly


def test_open_image_leaves_the_orientation_for_pillow_to_apply_once():
    data = save(photo(), "JPEG", exif=exif(6))
    upright = open_image(data, apply_exif_orientation=True)
    assert upright.size == (96, 128)
    assert ImageOps.exif_transpose(open_image(data)).tobytes() == upright.tobytes()
    assert ImageOps.exif_transpose(upright).tobytes() == upright.tobytes()


def test_every_kind_of_source_is_read_and_left_unchanged(tmp_path):
    data, path = save(noise(), "PNG"), tmp_path / os.fsdecode(b"caf\xe9.png")
    path.write_bytes(data)
    tensor = torch.tensor(list(data), dtype=torch.uint8)
    out, into = os.pipe()
    os.write(into, data)
    os.close(into)
    with path.open("rb") as file, open(out, "rb"):
        for source in (
            path,
            str(path),
            data,
            bytearray(data),
            tensor,
            file,
            file,
            f"/dev/fd/{out}",
        ):
            np.testing.assert_array_equal(read(source), noise())
    assert path.read_bytes() == data


@pytest.mark.parametrize("source", [None, 3, torch.zeros(3, 2, 2), io.StringIO("x")])
def test_other_sources_are_a_type_error(source):
    with pytest.raises(TypeError, match="image"):
        read_image(source)


def test_torchvision_modes_are_understood():
    data = save(noise(), "PNG")
    names = ("UNCHANGED", "GRAY", "GRAY_ALPHA", "RGB", "RGB_ALPHA")
    assert [len(read_image(data, ImageReadMode[name])) for name in names] == [3, 1, 2, 3, 4]


def test_sixteen_bits_are_scaled_by_their_full_range_and_rounded():
    data = save(EVERY_LEVEL, "PNG")
    np.testing.assert_array_equal(read(data), np.rint(EVERY_LEVEL / 257).astype("u1"), strict=True)
    np.testing.assert_array_equal(open_image(data), read(data).repeat(3, axis=2))
    np.testing.assert_array_equal(read(data, dtype=torch.uint16), EVERY_LEVEL, strict=True)
    np.testing.assert_array_equal(np.rint(read(data, dtype=torch.float32) * 65535), EVERY_LEVEL)


@pytest.mark.parametrize("mode", ["UNCHANGED", "GRAY", "GRAY_ALPHA", "RGB", "RGBA"])
@pytest.mark.parametrize("stored", ["u1", "u2"])
def test_every_dtype_shows_the_same_picture(mode, stored):
    data = tiff(noise(3, stored), photometric="rgb")
    expected = read_image(data, mode, size=20) / 255
    whites = {torch.uint16: 65535, torch.half: 1, torch.bfloat16: 1, torch.double: 1}
    for dtype, white in whites.items():
        image = read_image(data, mode, dtype=dtype, size=20)
        assert image.dtype == dtype
        torch.testing.assert_close(image.float() / white, expected, atol=2 / 255, rtol=0)


def test_a_stated_largest_value_is_white():
    data = b"P5 2 1 1023\n" + np.array([1023, 341], ">u2").tobytes()
    assert read(data).ravel().tolist() == [255, 85]
    assert read(data, "GRAY_ALPHA", dtype=None).ravel().tolist() == [1023, 1023, 341, 1023]
    assert read(b"P5 2 1 3\n\3\1").ravel().tolist() == [255, 85]


def test_twelve_bits_in_sixteen_warn_and_value_range_mends_them(listener):
    pixels = noise(1, "u2", 4095)
    data = save(pixels, "PNG")
    windowed = read(data, value_range=(0, 4095))
    np.testing.assert_array_equal(windowed, np.rint(pixels / 4095 * 255))
    read(data, dtype=torch.float32)
    read(save(EVERY_LEVEL, "PNG"))
    assert not listener.warnings
    assert read(data).max() == 16
    assert "value_range=(0, 4095)" in listener.warnings[0]


@pytest.mark.parametrize("stored", ["f4", "i2"])
def test_values_outside_zero_to_one_need_a_range(stored):
    data = tiff(np.array([[-1000, 0, 500, 3000]], stored))
    for dtype in (torch.uint8, torch.float32):
        with pytest.raises(DecodeError, match=r"-1000 to 3000.*value_range.*dtype=None") as refused:
            read(data, dtype=dtype)
        assert not refused.value._damaged
    windowed = read(data, dtype=torch.float32, value_range=(-1000, 1000))
    assert windowed.ravel().tolist() == [0, 0.5, 0.75, 1]


def test_floats_from_zero_to_one_are_not_stretched_and_nan_is_never_cast():
    assert read(tiff(np.array([[0.2, 0.4]], "f4"))).ravel().tolist() == [51, 102]
    data = tiff(np.array([[0.2, np.nan]], "f4"))
    for window in (None, (0, 1)):
        with pytest.raises(DecodeError, match="NaN"):
            read(data, value_range=window)


def test_value_range_leaves_alpha_alone():
    pixels = read(tiff(noise(4, "u2"), photometric="rgb"), value_range=(0, 4095))
    np.testing.assert_array_equal(pixels[..., 3], np.rint(noise(4, "u2")[..., 3] / 257))


@pytest.mark.parametrize("channels", [2, 4])
@pytest.mark.parametrize("background", ["white", (255, 0, 30), 0])
def test_background_blends_as_pillow_pastes(channels, background):
    image = picture(noise(channels)).convert("RGBA")
    expected = Image.new("RGB", image.size, background)
    expected.paste(image, mask=image)
    assert open_image(save(noise(channels), "PNG"), background=background) == expected


def test_bands_are_kept_and_never_guessed_to_be_colours():
    data, _ = specimens()["TIFF-bands"]
    assert read_image(data, size=(5, 7)).shape == (6, 5, 7)
    for call in (lambda: read_image(data, "RGB"), lambda: open_image(data, "UNCHANGED")):
        with pytest.raises(DecodeError, match="6 bands"):
            call()
    infrared = tiff(noise(4), photometric="rgb", extrasamples=[0])
    np.testing.assert_array_equal(read(infrared, "RGB", background=0), noise(4)[..., :3])
    np.testing.assert_array_equal(read(infrared, "RGBA")[..., 3], 255)


@pytest.mark.parametrize("size", [20, [20], (11, 64), 200, np.int64(37)])
@pytest.mark.parametrize("rotate", [False, True])
def test_size_is_torchvisions_resize(size, rotate):
    data = save(noise(), "PNG", exif=exif(6))
    resize = Resize(size if isinstance(size, (list, tuple)) else int(size))
    expected = resize(read_image(data, "RGB", rotate))
    torch.testing.assert_close(read_image(data, "RGB", rotate, size=size), expected, atol=1, rtol=0)


@pytest.mark.parametrize("size", [24, 50, 100, (30, 200)])
def test_a_jpeg_scaled_while_decoding_is_close_to_the_full_decode(size, listener):
    data = save(photo((243, 325)), "JPEG", quality=90, exif=exif(8))
    expected = Resize(size)(read_image(data, "RGB", True))
    for banned in ("", "simplejpeg", "pillow"):
        listener.bans.add(banned)
        image = read_image(data, "RGB", True, size=size)
        assert image.shape == expected.shape
        assert (image.float() - expected).abs().mean() < 2.5


def test_colours_under_transparent_pixels_do_not_bleed_into_a_resize():
    pixels = np.array([[[200, 0, 0, 255], [0, 255, 0, 0]]], "u1")
    assert read(save(pixels, "PNG"), size=(1, 1)).ravel().tolist() == [200, 0, 0, 128]


@pytest.mark.parametrize(
    "arguments",
    [
        {"mode": "HSV"},
        {"dtype": torch.int32},
        {"size": 0},
        {"size": 2.5},
        {"size": (1, 2, 3)},
        {"value_range": (5, 5)},
        {"value_range": 255},
        {"value_range": (0, 1), "dtype": None},
        {"background": (0, 0, 256)},
        {"background": "wite"},
        {"background": 0, "mode": "RGBA"},
    ],
)
def test_a_bad_argument_is_named_before_the_file_is_opened(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        read_image("absent.png", **arguments)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_resized_white_does_not_pass_one(channels, dtype):
    data = tiff(np.full((50, 80, channels), 65535, "u2"))
    for size in range(5, 60, 3):
        image = read_image(data, dtype=dtype, size=size)
        assert 1 - 1e-6 < image.min() <= image.max() <= 1


@pytest.mark.parametrize("size", [(28, 28), (1, 1), (50, 7), (50, 80), (120, 33), (300, 300)])
def test_deep_grey_is_resized_as_torchvision_does_it_at_every_size(size):
    data = tiff(np.random.default_rng(0).integers(65536, size=(50, 80, 1), dtype="u2"))
    expected = Resize(size)(read_image(data, dtype=torch.float32))
    image = read_image(data, dtype=torch.float32, size=np.array(size))
    torch.testing.assert_close(image, expected, atol=1e-6, rtol=0)


def test_one_nan_spoils_only_its_neighbours_in_a_resize():
    pixels = np.full((40, 40, 1), 7, "f4")
    pixels[0, 0] = np.nan
    assert read_image(tiff(pixels), dtype=None, size=10)[0, 2:].allclose(torch.tensor(7.0))
