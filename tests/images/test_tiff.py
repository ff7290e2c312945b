import io
import logging

import numpy as np
import pytest
import tifffile
from support.images import photo, picture, pillow, read, save, tiff

from robustload import DecodeError
from robustload._images import chain

LAYOUTS = {  # twelve pieces each, of which the first five hold 32 rows or more
    "strips": ({"rowsperstrip": 8}, 273, 279),
    "LZW strips": ({"rowsperstrip": 8, "compression": "lzw"}, 273, 279),
    "tiles": ({"tile": (32, 32), "compression": "zlib"}, 324, 325),
}


def edited(data, tags, change):
    file = io.BytesIO(data)
    with tifffile.TiffFile(file) as opened:
        for tag in [opened.pages.first.tags[code] for code in tags]:
            tag.overwrite(change(tag.value))
    return file.getvalue()


def zeroed(values):
    return values[:5] + (0,) * 7


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strips_and_tiles_that_are_not_listed_are_never_left_blank_in_silence(layout, listener):
    options, offsets, lengths = LAYOUTS[layout]
    whole = tiff(photo(), **options)
    for data in (
        edited(whole, [offsets, lengths], lambda values: values[:5]),
        edited(whole, [offsets], zeroed),
        edited(whole, [lengths], zeroed),
    ):
        with pytest.raises(DecodeError, match="truncated, cut off at about 42%"):
            read(data)
        pixels = read(data, allow_truncated=True)
        np.testing.assert_array_equal(pixels[:32], photo()[:32])
        assert not pixels[64:].any()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_sparse_tiff_is_blank_where_it_says_so(layout):
    options, *tags = LAYOUTS[layout]
    pixels = read(edited(tiff(photo(), **options), tags, zeroed))
    np.testing.assert_array_equal(pixels[:32], photo()[:32])
    assert not pixels[64:].any()


def test_an_unfinished_copy_of_a_jpeg_tiff_is_refused():
    data = tiff(photo(), compression="jpeg")
    with pytest.raises(DecodeError, match="truncated"):
        read(data[: len(data) // 2].ljust(len(data), b"\0"))


@pytest.mark.parametrize("compression", ["raw", "tiff_lzw"])
def test_luma_and_chroma_give_rgb(compression):
    data = save(picture(photo()).convert("YCbCr"), "TIFF", compression=compression)
    assert np.abs(read(data).astype(int) - photo()).max() <= 4


def test_a_tiff_that_does_not_say_what_is_white_follows_the_custom_of_its_kind():
    def unsaid(data):
        return data.replace(b"\6\1\3\0\1\0\0\0", b"\7\1\3\0\1\0\0\0")

    gray = photo()[..., :1]
    fax = unsaid(save(picture(gray).convert("1"), "TIFF", compression="group4"))
    for data, expected in [(unsaid(save(gray, "TIFF")), gray), (fax, pillow(fax, "L"))]:
        for decoder in (None, "pillow"):
            np.testing.assert_array_equal(chain.decode(data, decoder=decoder).pixels, expected)


@pytest.mark.parametrize("pages", [1, 2])
@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize("kept", ["1001", "1010", "1100", "1110"])
def test_empty_tiles_may_have_the_offset_that_their_data_would_have_had(kept, compression, pages):
    tile = photo((32, 32))
    tiles = [tile if flag == "1" else None for flag in kept]
    options = {"tile": (32, 32), "compression": compression, "photometric": "rgb"}
    data = tiff(iter(tiles * pages), shape=(pages, 64, 64, 3), dtype="u1", **options)
    page = tifffile.TiffFile(io.BytesIO(data)).pages.first
    offsets = np.cumsum([min(filter(None, page.dataoffsets)), *page.databytecounts[:-1]])
    pixels = read(edited(data, [324], lambda _: tuple(offsets.tolist())), page=0)
    for flag, (y, x) in zip(kept, [(0, 0), (0, 32), (32, 0), (32, 32)], strict=True):
        np.testing.assert_array_equal(pixels[y : y + 32, x : x + 32], tile * int(flag))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_lost_last_length_is_not_taken_for_an_empty_piece(layout):
    options, _, lengths = LAYOUTS[layout]
    with pytest.raises(DecodeError, match="truncated"):
        read(edited(tiff(photo(), **options), [lengths], lambda values: (*values[:-1], 0)))


@pytest.mark.parametrize("compression", ["zstd", "lzma", "webp"])
def test_a_codec_that_pillow_lacks_is_not_available_and_the_file_not_damaged(compression):
    data = tiff(photo(), compression=compression)
    try:
        outcome = chain.decode(data, decoder="pillow").pixels
    except DecodeError as error:
        outcome = str(error)
    if isinstance(outcome, str):
        assert "not available" in outcome
        assert "damaged" not in outcome
    else:
        np.testing.assert_array_equal(outcome, read(data))


@pytest.mark.parametrize("compression", ["lzw", "zlib", "packbits", "zstd", "jpeg"])
def test_a_lone_strip_whose_length_is_zero_is_read_unless_it_is_cut(compression, monkeypatch):
    monkeypatch.setattr(logging.getLogger("tifffile"), "disabled", True)
    whole = tiff(photo(), compression=compression, rowsperstrip=999)
    data = edited(whole, [279], lambda _: 0)
    np.testing.assert_array_equal(read(data), read(whole))
    with pytest.raises(DecodeError, match=r"truncated|damaged"):
        read(data[: len(data) // 2])


def test_a_fax_whose_length_is_zero_is_read():
    whole = save(picture(photo()).convert("1"), "TIFF", compression="group4")
    np.testing.assert_array_equal(read(edited(whole, [279], lambda _: 0)), read(whole))


@pytest.mark.parametrize("compression", [None, "lzw", "zstd"])
def test_samples_of_64_bits_are_read(compression):
    pixels = photo()[..., :2].astype("u8")
    data = tiff(pixels, compression=compression, planarconfig="contig")
    np.testing.assert_array_equal(read(data, dtype=None), pixels)
