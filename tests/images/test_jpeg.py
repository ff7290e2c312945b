import re

import numpy as np
import pytest
from support.images import photo, pillow, read, save, specimens

from robustload import DecodeError
from robustload._images import chain

RESTARTS, PIXELS = specimens()["JPEG-restarts"]
PROGRESSIVE = specimens()["JPEG-progressive"][0]
TABLES = [found.start() for found in re.finditer(b"\xff\xc4", PROGRESSIVE)]
FIRST, SECOND = RESTARTS.index(b"\xff\xd1"), RESTARTS.index(b"\xff\xd2")
ARITHMETIC = save(photo((32, 16))[..., :1], "JPEG", quality=40).partition(b"\xff\xc0")[0]
ARITHMETIC += bytes.fromhex(  # its coder left out zeros at the end
    "ffc9000b080020001001011100ffcc000600101005ffda0008010100003f00d25551f8c9c6ad92778bee0d8043"
    "0cc9763a6c61295e4c8dfd5679dff92c5462a444040fcf01a26654af8ffacd7293ccb80992dbdd1a744fadef58"
    "fec0e7ffd9"
)
QUIRKS = {
    "none": (b"", b""),
    "an unknown JFIF version": (b"JFIF\0\1", b"JFIF\0\5"),
    "a scan that states no coefficients": (b"\x11\0\x3f\0", b"\x11\0\0\0"),
    "padding before a restart": (b"\xff\xd0", b"pad" * 9 + b"\xff\xd0"),
    "fill before a restart": (b"\xff\xd0", b"\xff\xff\xff\xd0"),
    "a restart after the last interval": (b"\xff\xd9", b"pad" * 9 + b"\xff\xd0\xff\xd9"),
}


@pytest.mark.parametrize("decoder", chain.decoders_for(RESTARTS))
@pytest.mark.parametrize("quirk", QUIRKS)
def test_a_harmless_quirk_neither_fails_a_jpeg_nor_hides_a_hole(quirk, decoder):
    def decode(data):
        assert QUIRKS[quirk][0] in data
        return chain.decode(data.replace(*QUIRKS[quirk], 1), decoder=decoder).pixels

    np.testing.assert_array_equal(decode(RESTARTS), PIXELS)
    for start, end in [(FIRST + 40, FIRST + 140), (FIRST, SECOND)]:
        with pytest.raises(DecodeError, match="damaged"):
            decode(RESTARTS[:start] + RESTARTS[end:])


@pytest.mark.parametrize("decoder", chain.decoders_for(PROGRESSIVE))
def test_a_hole_in_an_early_scan_is_refused_by_every_decoder(decoder):
    with pytest.raises(DecodeError, match="damaged"):
        chain.decode(PROGRESSIVE[: TABLES[3] - 60] + PROGRESSIVE[TABLES[3] :], decoder=decoder)


def test_a_progressive_jpeg_that_lost_an_early_scan_is_refused():
    with pytest.raises(DecodeError, match="damaged"):
        read(PROGRESSIVE[: TABLES[2]] + PROGRESSIVE[TABLES[3] :])


def test_an_error_after_a_warning_never_gives_unwritten_memory():
    data = bytearray(PROGRESSIVE[:-50])
    data[TABLES[-1] + 5 : TABLES[-1] + 13] = b"\xff" * 8
    data[TABLES[3] : TABLES[3]] = b"pad" * 9
    with pytest.raises(DecodeError, match="Huffman table"):
        read(data, allow_truncated=True)


def test_a_cut_in_the_last_scan_is_filled_in_at_any_size(listener):
    with pytest.raises(DecodeError, match="allow_truncated"):
        read(PROGRESSIVE[:-50], size=12)
    assert read(PROGRESSIVE[:-50], size=12, allow_truncated=True).shape == (12, 16, 3)


@pytest.mark.parametrize("decoder", chain.decoders_for(ARITHMETIC))
def test_an_arithmetic_jpeg_is_read_whole_and_refused_cut(decoder):
    pixels = chain.decode(ARITHMETIC, decoder=decoder).pixels
    np.testing.assert_array_equal(pixels, pillow(ARITHMETIC))
    with pytest.raises(DecodeError, match="truncated"):
        chain.decode(ARITHMETIC[:-30], decoder=decoder)


LAYOUTS = [
    {"progressive": progressive, "subsampling": subsampling, "restart_marker_blocks": interval}
    for progressive in (False, True)
    for subsampling in (0, 1, 2)
    for interval in (0, 5)
]


@pytest.mark.parametrize("decoder", chain.decoders_for(RESTARTS))
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_a_stray_restart_marker_after_the_last_block_is_harmless(layout, decoder):
    data = save(photo((41, 71)), "JPEG", **layout)
    for code in range(0xD0, 0xD8):
        padded = data[:-2] + b"pad" * 9 + bytes([0xFF, code]) + b"pad" + data[-2:]
        np.testing.assert_array_equal(chain.decode(padded, decoder=decoder).pixels, pillow(data))


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_a_restart_marker_that_costs_pixels_is_refused(layout):
    data = save(photo((41, 71), grain=30), "JPEG", **layout)
    damaged = [data[:-150] + b"\xff\xd3" + data[-150:]]
    if layout["restart_marker_blocks"]:
        *_, before, last = (found.start() for found in re.finditer(b"\xff[\xd0-\xd7]", data))
        damaged.append(data[:before] + data[last:])
    for file in damaged:
        with pytest.raises(DecodeError, match=r"damaged|truncated"):
            read(file)
