import pickle
import re
import struct
import tracemalloc
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageFile
from support.images import chunk, exif, noise, photo, png_from_stream, read, save, specimens, tiff

from robustload import DecodeError
from robustload._images import chain, sniff

PNG, JPEG = save(photo(), "PNG"), save(photo(), "JPEG")
PROGRESSIVE = specimens()["JPEG-progressive"][0]
RESTARTS = specimens()["JPEG-restarts"][0]
WEBP = save(photo(), "WEBP", exif=exif(1))
END = b"\xff\xd9"


def insert(data, at, extra):
    return data[:at] + extra + data[at:]


def flip(data, at):
    return data[:at] + bytes([data[at] ^ 4]) + data[at:][1:]


def by_each_decoder(data):
    return [
        lambda n=name: chain.decode(data, decoder=n).pixels for name in chain.decoders_for(data)
    ]


WHOLE = {
    "JPEG without its end": (JPEG[:-2], JPEG),
    "JPEG with half its end": (JPEG[:-1], JPEG),
    "progressive JPEG without its end": (PROGRESSIVE[:-2], PROGRESSIVE),
    "JPEG with zeros for its end": (JPEG[:-2] + bytes(900), JPEG),
    "JPEG padded before its end": (insert(JPEG, -2, b"pad" * 300), JPEG),
    "JPEG with junk between segments": (insert(JPEG, 20, b"junk\xff\0"), JPEG),
    "JPEG with junk after its start": (insert(JPEG, 2, b"junk"), JPEG),
    "JPEG with junk after": (JPEG + noise().tobytes(), JPEG),
    "JPEG with junk before": (b"HTTP/1.1 200 OK\r\n\r\n" + JPEG, JPEG),
    "JPEG with broken EXIF": (save(photo(), "JPEG", exif=b"Exif\0\0MM\0*\xff\xff\xff"), JPEG),
    "JPEG with a huge profile": (save(photo(), "JPEG", icc_profile=bytes(3 << 20)), JPEG),
    "an unknown JFIF version": (flip(JPEG, 11), JPEG),
    "PNG without its end": (PNG[:-12], PNG),
    "PNG without its last checksums": (PNG[:-20], PNG),
    "PNG with a wrong pixel checksum": (flip(PNG, -14), PNG),
    "PNG with a wrong text checksum": (insert(PNG, 33, flip(chunk(b"tEXt", b"a\0b"), -1)), PNG),
    "PNG with a huge profile": (save(photo(), "PNG", icc_profile=bytes(5 << 20)), PNG),
    "PNG with huge text": (
        insert(PNG, 33, chunk(b"zTXt", b"a\0\0" + zlib.compress(bytes(5 << 20)))),
        PNG,
    ),
    "PNG with broken EXIF": (insert(PNG, 33, chunk(b"eXIf", b"II*\0\x08")), PNG),
    "PNG with junk around": (b"\xef\xbb\xbf\n" + PNG + b"junk" * 9, PNG),
    "WebP cut in its EXIF": (WEBP[:-9], WEBP),
    **{
        f"{name} without its end": (specimens()[name][0][:-cut], specimens()[name][0])
        for name, cut in {"GIF-palette": 1, "BMP-3": 1, "JPEG2000-3": 2}.items()
    },
}


@pytest.mark.parametrize("name", WHOLE)
def test_a_file_whose_pixels_are_all_there_decodes_quietly(name, listener, capfd):
    data, sound = WHOLE[name]
    expected = read(sound)
    np.testing.assert_array_equal(read(data), expected)
    if name.startswith(("PNG", "JPEG ")):
        for decode in by_each_decoder(data):
            np.testing.assert_array_equal(decode(), expected)
    assert not listener.notes
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("name", [name for name in specimens() if "animated" not in name])
def test_no_decoder_makes_up_the_rest_of_a_cut_file(name, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    data, _ = specimens()[name]
    cut = data[: len(data) // (8 if name in ("TIFF-pages", "JPEG-mpo") else 2)]
    with pytest.raises(DecodeError, match="truncated") as refused:
        read(cut, dtype=None)
    assert (refused.value._damaged, refused.value._cause) == (True, "truncated")
    for decoder in chain.decoders_for(data):
        with pytest.raises(DecodeError):
            chain.decode(cut, decoder=decoder)


@pytest.mark.parametrize("tail", [b"", END, bytes(5000)], ids=["bare", "end marker", "zeros"])
@pytest.mark.parametrize("data", [JPEG, PROGRESSIVE, RESTARTS], ids=["plain", "scans", "restarts"])
def test_a_jpeg_cut_anywhere_is_refused_by_every_decoder(data, tail):
    first_scan = data.index(b"\xff\xda") + 20
    markers = [found.start() for found in re.finditer(rb"\xff[\xc4\xd0-\xd7\xda]", data)]
    for at in {*range(first_scan, len(data) - 40, 97), *(m for m in markers if m > first_scan)}:
        for decode in by_each_decoder(data[:at] + tail):
            with pytest.raises(DecodeError, match=r"truncated|damaged"):
                decode()


@pytest.mark.parametrize(
    "data",
    [
        JPEG[:1200] + JPEG[1700:],
        JPEG[:1000] + bytes(900) + JPEG[1900:],
        RESTARTS[: RESTARTS.index(b"\xff\xd1")] + RESTARTS[RESTARTS.index(b"\xff\xd2") :],
    ],
    ids=["bytes lost", "bytes blanked", "interval lost"],
)
def test_a_jpeg_with_a_hole_is_refused(data):
    with pytest.raises(DecodeError, match=r"truncated|damaged"):
        read(data)


@pytest.mark.parametrize("data", [PNG, JPEG], ids=["PNG", "JPEG"])
def test_a_refusal_says_where_the_file_stops_and_what_each_decoder_said(data, tmp_path):
    path = tmp_path / "cut.img"
    path.write_bytes(data[: len(data) * 6 // 10])
    with pytest.raises(DecodeError, match=r"cut\.img.*at about [3-6]\d%.*allow_trunc") as refused:
        read(path)
    error = pickle.loads(pickle.dumps(refused.value))
    assert (error.path, error._damaged) == (str(path), True)
    assert re.findall(r"\n  (\S+): ", str(error)) == chain.decoders_for(data)


@pytest.mark.parametrize(
    "name",
    [
        *("PNG-3x1-0", "PNG-1x2-0", "JPEG-444", "GIF-palette", "PPM-3", "PPM-text"),
        *("TIFF-3uint8-raw", "TIFF-3uint16-tiled", "BMP-3", "BMP-palette"),
    ],
)
def test_allow_truncated_keeps_what_is_there_and_counts_a_repair(name, listener):
    data, expected = specimens()[name]
    read(data, allow_truncated=True)
    assert not listener.notes
    pixels = read(data[: len(data) * 7 // 10], allow_truncated=True, dtype=None)
    kept = slice(-8, None) if name.startswith("BMP") else slice(8)  # BMP starts at the bottom
    assert pixels.shape == expected.shape
    np.testing.assert_array_equal(pixels[kept], expected[kept])
    assert [note[:2] for note in listener.notes] == [("repaired", "error")]


def test_a_flipped_bit_in_a_png_never_changes_the_pixels():
    data, expected = specimens()["PNG-palette"]
    refusals = 0
    for at in range(len(data)):
        try:
            np.testing.assert_array_equal(read(flip(data, at)), expected, f"byte {at}")
        except DecodeError:
            refusals += 1
    assert refusals > len(data) * 0.9


def test_a_thumbnail_is_not_taken_for_a_jpeg_whose_start_is_lost():
    thumbnail = save(photo((8, 8)), "JPEG")
    data = save(photo(), "JPEG", exif=exif(1) + thumbnail)
    for lost in (2, 40):
        with pytest.raises(DecodeError):
            read(bytes(lost) + data[lost:])


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "empty"),
        (bytes(9000), "zero bytes"),
        (b"\n<!DOCTYPE HTML><title>404</title>", "HTML page"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
        (b'{"error": "denied"}', "JSON"),
        (b"BMW parts list", "text"),
        (b"\0\5\x16\7" + bytes(80) + PNG, "AppleDouble"),
        (b"%PDF-1.4\n" + JPEG, "PDF"),
        (PNG.replace(b"\r\n", b"\n"), "copy as text"),
        (bytes(range(256)), "no known image format"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_image_is_called_what_it_is(content, words, tmp_path):
    path = tmp_path / "photo.jpg"
    path.write_bytes(content)
    with pytest.raises(DecodeError, match=f"photo.jpg.*{words}") as refused:
        read(path)
    assert (refused.value._damaged, refused.value._cause) == (True, "not-an-image")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (PNG[:20], "truncated"),
        (PNG[:33], "truncated"),
        (PNG[:900], "truncated"),
        (flip(PNG, 900), "damaged"),
        (b"<html>", "not-an-image"),
        (tiff(noise(1).astype("f4")), "unsupported"),
        (tiff(noise(1).astype("c8")), "unsupported"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_carries_its_cause_and_its_problem_through_pickle(content, cause, tmp_path):
    path = tmp_path / "this PNG is damaged.png"
    path.write_bytes(content)
    with pytest.raises(DecodeError) as refused:
        read(path)
    error = pickle.loads(pickle.dumps(refused.value))
    assert error._cause == cause
    assert str(error) == f"cannot read {str(path)!r}: {error._problem}"


def lab():
    return save(Image.new("LAB", (8, 8)), "TIFF")


def planar_ycbcr():
    data = tiff(photo().transpose(2, 0, 1), photometric="ycbcr", planarconfig="separate")
    return data.replace(b"\x12\2\3\0\2\0\0\0\1\0\1\0", b"\x12\2\3\0\2\0\0\0\2\0\2\0")


FRAME = JPEG.index(b"\xff\xc0")
SOUND_BUT_UNREAD = {
    "Radiance HDR": b"#?RADIANCE\nFORMAT=32-bit_rle_rgbe\n\n-Y 1 +X 1\n\x80\x80\x80\x80",
    "PAM": b"P7\nWIDTH 1\nHEIGHT 1\nDEPTH 1\nMAXVAL 255\nENDHDR\n\0",
    "PFM": save(noise(1).astype("f4"), "PPM"),
    "DICOM": bytes(128) + b"DICM" + JPEG,
    "Lab": lab(),
    "YCbCr in separate planes": planar_ycbcr(),
    "inks that are signed": tiff(noise(4).view("i1"), photometric="separated"),
    "DNL": JPEG[: FRAME + 5] + bytes(2) + JPEG[FRAME + 7 :],
    **{name: save(noise(), name) for name in ("TGA", "PCX", "QOI", "SGI", "DDS", "DIB")},
}


@pytest.mark.parametrize("name", SOUND_BUT_UNREAD)
def test_a_sound_file_that_cannot_be_read_is_unsupported_by_name(name):
    with pytest.raises(DecodeError, match=f"{name}.*not supported") as refused:
        read(SOUND_BUT_UNREAD[name], dtype=None)
    assert (refused.value._cause, refused.value._damaged) == ("unsupported", False)


def test_a_tiny_frame_on_a_vast_canvas_is_refused_before_any_decoder_runs(listener):
    gif = save(noise(size=(16, 16)), "GIF")
    webp = specimens()["WEBP-animated"][0]
    for data in (
        gif[:6] + struct.pack("<HH", 30000, 30000) + gif[10:],
        webp[:24] + (29999).to_bytes(3, "little") * 2 + webp[30:],
    ):
        with pytest.raises(DecodeError, match=r"30000×30000.*bytes can fill.*max_pixels=None"):
            read(data)
    assert {decoder for _, decoder in listener.reads} == {None}


def test_a_jpeg2000_whose_two_sizes_differ_is_refused_before_any_decoder_runs(listener):
    data = specimens()["JPEG2000-3"][0]
    at = data.index(b"ihdr") + 4
    with pytest.raises(DecodeError, match="two different sizes"):
        read(data[:at] + b"\x7f" + data[at + 1 :])
    assert {decoder for _, decoder in listener.reads} == {None}


def claims(side):
    """Tiny files that claim to be `side` pixels square."""
    at = JPEG.index(b"\xff\xc0") + 5
    yield JPEG[:at] + struct.pack(">HH", side, side) + JPEG[at + 4 :]
    yield png_from_stream(zlib.compress(bytes(99)), side, side)
    yield b"P5 %d %d 255 " % (side, side)
    for name, at, layout in [("BMP-3", 18, "<II"), ("JPEG2000-2uint8", 8, ">II")]:
        data = specimens()[name][0]
        yield data[:at] + struct.pack(layout, side, side) + data[at + 8 :]
    size = struct.pack("<I", side)
    yield re.sub(b"([\0\1]\1\4\0\1\0\0\0)....", lambda m: m[1] + size, tiff(noise()), count=2)


def test_a_header_that_claims_too_much_is_refused_before_any_decoder_runs(listener):
    for data in [*claims(60000), b"GIF89a\x60\xea\x60\xea" + specimens()["GIF-palette"][0][10:]]:
        with pytest.raises(DecodeError, match=r"60000×60000.*1,073,741,824.*max_pixels=") as error:
            read(data)
        assert not error.value._damaged
    assert {decoder for _, decoder in listener.reads} == {None}


def test_a_tiny_file_under_the_limit_is_refused_without_the_allocation():
    tracemalloc.start()
    try:
        for data in claims(30000):
            if sniff.identify(data) != "JPEG2000":  # a blank one really can be that small
                with pytest.raises(DecodeError, match="truncated"):
                    read(data)
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()


@pytest.mark.slow
def test_a_real_image_of_200_megapixels_decodes():
    side = 14200
    rows = (b"\0" + b"\x07" * side) * side
    image = read(png_from_stream(zlib.compress(rows, 1), side, side))
    assert (image.shape, image[-1, -1, 0]) == ((side, side, 1), 7)


@pytest.mark.filterwarnings("error")
def test_pillows_switches_are_neither_obeyed_nor_changed(monkeypatch):
    files = [specimens()[name] for name in ("PNG-3x1-0", "JPEG-grey", "TIFF-fax", "GIF-trns")]
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    monkeypatch.setattr(Image, "open", None)
    for data, expected in files:
        np.testing.assert_array_equal(chain.decode(data, decoder="pillow").pixels, expected)
    read(JPEG[:-500], allow_truncated=True)
    assert (Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES) == (10, False)


@pytest.mark.slow
@pytest.mark.parametrize("format", sorted({name.split("-")[0] for name in specimens()}))
@settings(max_examples=100)
@given(st.data())
def test_a_mangled_header_is_parsed_or_refused(format, data):
    names = [name for name in specimens() if name.startswith(f"{format}-")]
    file = bytearray(specimens()[data.draw(st.sampled_from(names))][0])
    edits = st.tuples(
        st.integers(0, 400), st.sampled_from([b"\0", b"\xff"]) | st.binary(max_size=4)
    )
    for at, new in data.draw(st.lists(edits, min_size=1, max_size=6)):
        file[at : at + len(new)] = new
    try:
        header = sniff.read_header(file[: data.draw(st.none() | st.integers(0, 400))])
    except DecodeError:
        return
    assert min(header.width, header.height, header.depth, header.channels) > 0
    assert 1 <= header.orientation <= 8
