"""The short way for plain PNGs, against the chain that it stands in for."""

import itertools
import zlib
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.images import chunk, exif, noise, photo, picture, png, png_from_stream, save

from robustload import DecodeError, open_image, read_image
from robustload._images import plain_png

TEXT = chunk(b"tEXt", b"Title\0plankton") + chunk(b"pHYs", bytes(9))
PLAIN = {
    "grey": png(noise(1), 8, 0),
    "RGB with text": png(noise(3), 8, 2, extra=TEXT),
    "deep grey": png(noise(1, "u2"), 16, 0),
    "deep RGB": png(noise(3, "u2"), 16, 2),
    "filtered": save(picture(photo()), "PNG"),
    "deep and filtered": save(picture(photo()[..., :1].astype("u2") * 201), "PNG"),
}
OTHERS = {
    "transparent": png(noise(1), 8, 0, extra=chunk(b"tRNS", b"\0\5")),
    "turned": png(noise(3), 8, 2, extra=chunk(b"eXIf", exif(6)[6:])),
    "interlaced": png(noise(1), 8, 0, interlaced=1),
    "unknown filter": png_from_stream(zlib.compress(b"\5\0\0"), 2, 1),
    "surplus": png_from_stream(zlib.compress(b"\0\1\2\3"), 2, 1),
}


def outcome(reader, data, **options):
    try:
        image = reader(data, **options)
    except DecodeError as error:
        return str(error)
    if isinstance(image, torch.Tensor):
        return image.dtype, image.shape, image.stride(), image.double().numpy().tobytes()
    return image.mode, image.size, image.info, image.tobytes()


def by_the_chain(reader, data, **options):
    with mock.patch.object(plain_png, "read", return_value=None):
        return outcome(reader, data, **options)


@pytest.mark.parametrize("name", PLAIN)
def test_a_plain_file_takes_the_short_way(name):
    assert plain_png.read(PLAIN[name], None, 0, None, None, None) is not None


@pytest.mark.slow
@pytest.mark.parametrize("name", PLAIN | OTHERS)
def test_every_request_gives_what_the_chain_gives(name):
    data = (PLAIN | OTHERS)[name]
    modes = ("UNCHANGED", "GRAY", "GRAY_ALPHA", "RGB", "RGBA")
    dtypes = (None, torch.uint8, torch.uint16, torch.float16, torch.float32, torch.float64)
    for mode, size, upright in itertools.product(modes, (None, 9, (20, 300)), (False, True)):
        options = {"mode": mode, "size": size, "apply_exif_orientation": upright}
        assert outcome(open_image, data, **options) == by_the_chain(open_image, data, **options)
        for dtype in dtypes:
            options["dtype"] = dtype
            assert outcome(read_image, data, **options) == by_the_chain(read_image, data, **options)


@pytest.mark.slow
@settings(max_examples=400)
@given(st.sampled_from(list(PLAIN)), st.integers(-30, 90), st.integers(0, 255), st.integers(0, 20))
def test_a_damaged_file_fares_as_it_does_in_the_chain(name, at, value, cut):
    data = bytearray(PLAIN[name])
    data[at] = value
    data = bytes(data[: len(data) - cut])
    assert outcome(read_image, data, dtype=None) == by_the_chain(read_image, data, dtype=None)


@pytest.mark.parametrize("limit", [{"max_pixels": 10}, {"size": 50_000}])
def test_the_limit_on_pixels_holds(limit):
    with pytest.raises(DecodeError, match=r"above (the limit|max_pixels)"):
        read_image(PLAIN["grey"], **limit)


def test_its_decoder_is_named_for_a_crash_and_is_not_used_once_banned(listener):
    sound = read_image(PLAIN["grey"])
    assert listener.reads[1:] == [(None, "imagecodecs"), (None, None)]
    listener.reads.clear()
    listener.bans.add("imagecodecs")
    assert read_image(PLAIN["grey"]).equal(sound)
    assert {decoder for _, decoder in listener.reads} == {None, "pillow"}
