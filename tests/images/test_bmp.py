import struct
import tracemalloc

import numpy as np
import pytest
import torch
from PIL import BmpImagePlugin
from support.images import PALETTE, noise, pack, read, save

from robustload import DecodeError, read_mask


def bmp(body, width, height, bits, palette=PALETTE, compression=0):
    table = b"".join(bytes([*color[::-1], 0]) for color in palette)
    start = 54 + len(table)
    sizes = struct.pack("<I4xIIii", start + len(body), start, 40, width, height)
    coding = struct.pack("<HHII8xI4x", 1, bits, compression, len(body), len(palette))
    return b"BM" + sizes + coding + table + body


def runs(text, bits, height=2):
    return bmp(bytes.fromhex(text), 4, height, bits, compression=8 // bits)


@pytest.mark.parametrize(
    ("bits", "levels"), [(8, [0, 255]), (4, [0, 255]), (4, range(16)), (8, range(5)), (1, [0])]
)
def test_a_short_grey_palette_does_not_change_the_depth(bits, levels):
    indices = noise(1, top=len(levels) - 1, size=(5, 32))
    body = b"".join(pack(row, bits) for row in indices[::-1])
    data = bmp(body, 32, 5, bits, [[level] * 3 for level in levels])
    np.testing.assert_array_equal(read_mask(data), indices[..., 0])
    np.testing.assert_array_equal(read(data, "L"), np.array(levels)[indices])


@pytest.mark.parametrize(
    ("text", "bits", "rows"),
    [
        ("0003 01020300 0104 0000 0405 0000 0001", 8, [[1, 2, 3, 4], [5, 5, 5, 5]]),
        ("0003 1230 0144 0000 0356 0177", 4, [[1, 2, 3, 4], [5, 6, 5, 7]]),
        ("0101 0002 0101 0202 0001", 8, [[1, 0, 0, 0], [0, 0, 2, 2]]),
        ("0401 0001", 8, [[1, 1, 1, 1], [0, 0, 0, 0]]),
        ("0601 0000 0402", 8, [[1, 1, 1, 1], [2, 2, 2, 2]]),
        ("0401 0102 0003 03040500 0001", 8, [[1, 1, 1, 1], [2, 3, 4, 5]]),
        ("0412 0434 0001", 4, [[1, 2, 1, 2], [3, 4, 3, 4]]),
        ("0411 0400 0000 0422 0400 0000 0001", 4, [[1, 1, 1, 1], [2, 2, 2, 2]]),
    ],
    ids=[
        *("8 bits", "odd nibbles", "a move", "an early end", "a long run"),
        *("no row marks", "nibbles with no row marks", "padded rows"),
    ],
)
def test_run_lengths_give_their_indices(text, bits, rows):
    assert read_mask(runs(text, bits)).tolist() == rows[::-1]
    assert read_mask(runs(text, bits, height=-2)).tolist() == rows


@pytest.mark.parametrize("tail", ["", "02", "0004 01", "0002 01", "0000" * 9])
def test_run_lengths_that_stop_early_are_truncated(tail, listener):
    data = runs("0401 0000" + tail, 8)
    with pytest.raises(DecodeError, match="truncated"):
        read(data)
    assert (read(data, allow_truncated=True)[-1] == PALETTE[1]).all()


def test_run_lengths_past_the_last_row_are_damaged():
    with pytest.raises(DecodeError, match="damaged"):
        read(runs("0000 0000 0401 0001", 8))


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("text", ["0401 0001 0402 0000 0001", "0401 0000 0102 0001 0302 0001"])
def test_an_end_mark_among_the_runs_never_leaves_pixels_blank(text, bits):
    with pytest.raises(DecodeError, match="after its end mark"):
        read(runs(text, bits), allow_truncated=True)


def test_padding_and_junk_after_an_early_end_mark_are_harmless():
    assert read_mask(runs("0401 0001 0000 0001", 8) + b"junk").tolist() == [[0] * 4, [1] * 4]


@pytest.mark.parametrize("text", ["0401 0402 0000 0403 0001", "0401 0402 0001", "0002 0500 0101"])
def test_runs_that_start_past_the_end_of_a_row_are_never_dropped(text):
    with pytest.raises(DecodeError, match="past the end of a row"):
        read(runs(text, 8, height=3))


@pytest.mark.parametrize("text", ["0001", "0000 0002 0505 0001", "0000 0000"])
def test_run_lengths_that_paint_nothing_are_refused_before_the_image_is_made(text):
    data = bmp(bytes.fromhex(text), 12000, 12000, 8, compression=1)
    tracemalloc.start()
    try:
        with pytest.raises(DecodeError, match=r"holds no pixel|truncated"):
            read(data, allow_truncated=True)
        assert tracemalloc.get_traced_memory()[1] < 1.5 * 12000**2  # one canvas, never touched
    finally:
        tracemalloc.stop()


def test_the_spare_byte_is_no_alpha_whatever_pillow_was_told(monkeypatch):
    monkeypatch.setattr(BmpImagePlugin, "USE_RAW_ALPHA", True)
    np.testing.assert_array_equal(read(save(noise(4), "BMP")), noise(4)[..., :3])


@pytest.mark.parametrize(
    ("bits", "masks", "compression"),
    [
        (16, (0xF00, 0xF0, 0xF), 3),
        (16, (0xF, 0xF000, 0xF0, 0xF00), 6),
        (32, (0xFF000000, 0xFF0, 0xFF0000), 3),
        (32, (0xFFE00000, 0x1FFC00, 0x3FF), 3),
    ],
)
@pytest.mark.parametrize("height", [5, -5])
def test_colours_may_lie_at_any_bits(bits, masks, compression, height):
    words = noise(1, f"u{bits // 8}", size=(5, 7))
    rows = b"".join(row.tobytes().ljust(-(-7 * bits // 32) * 4, b"\0") for row in words)
    data = bytearray(bmp(rows, 7, height, bits, PALETTE[: len(masks)], compression))
    data[46:50], data[54 : 54 + 4 * len(masks)] = bytes(4), struct.pack(f"<{len(masks)}I", *masks)
    shares = np.dstack([(words & mask) / mask for mask in masks])[:: -np.sign(height)]
    np.testing.assert_allclose(read(data, dtype=torch.float64), shares, atol=1e-5)
    with pytest.raises(DecodeError, match="truncated"):
        read(data[:-9])


def test_the_short_header_of_os2_is_read():
    usual = save(noise(), "BMP")
    data = usual[:10] + struct.pack("<II", 30, 16) + usual[18:30] + usual[54:]
    np.testing.assert_array_equal(read(data), noise())


@pytest.mark.parametrize(("format", "compression"), [("JPEG", 4), ("PNG", 5)])
def test_a_wrapped_jpeg_or_png_is_read(format, compression):
    inner = save(noise(), format)
    np.testing.assert_array_equal(read(bmp(inner, 53, 37, 0, [], compression)), read(inner))
