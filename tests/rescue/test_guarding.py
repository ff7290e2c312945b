"""Reads are announced and failures reported."""

import io
from contextlib import suppress

import cv2
import imageio.v2
import imageio.v3
import numpy as np
import pytest
from PIL import Image
from PIL.Image import open as imported_open
from support.aliases import ALIASED
from support.rescue import READERS, READS, listening, noise, png_bytes, with_bad_checksum

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

PIXELS = noise(64, 48, 3)
GUARDED = [*READS, *ALIASED]


@pytest.fixture
def good(tmp_path):
    (path := tmp_path / "good.png").write_bytes(png_bytes(PIXELS))
    return str(path)


@pytest.fixture
def odd(tmp_path):
    (path := tmp_path / "odd.png").write_bytes(with_bad_checksum(png_bytes(PIXELS), b"IHDR"))
    return str(path)


@pytest.mark.parametrize("read", GUARDED)
def test_a_read_is_announced_with_its_file(read, good):
    with listening(fallback=False) as heard:
        assert np.array_equal(read(good), PIXELS)
    (announced,) = {read for read in heard.reads if read[1]}
    assert (announced[0], announced[1] in READERS) == (good, True)
    assert (heard.reads[-1], heard.notes, heard.failures) == ((good, None), [], [])


@pytest.mark.parametrize("read", GUARDED)
def test_a_quarantined_file_is_kept_out_and_the_next_read_is_still_guarded(read, good):
    class KeptOut(BaseException):
        pass

    def refuse(path, decoder):
        raise KeptOut

    with listening(rescue=False) as heard:
        heard.reading = refuse
        for _ in range(2):
            with pytest.raises(KeptOut):
                read(good)
    assert heard.failures == []


@pytest.mark.parametrize("read", GUARDED)
def test_a_banned_reader_is_answered_for(read, good):
    with listening(fallback=False, ban=READERS) as heard:
        assert np.array_equal(read(good), PIXELS)
    assert (heard.notes, heard.causes) == ([("rescued", "error", good)], ["crash"])
    assert not READERS & {decoder for _, decoder in heard.reads}


@pytest.mark.parametrize("read", GUARDED)
def test_a_first_try_gets_no_fallback(read, odd):
    with (
        listening(fallback=False) as heard,
        pytest.raises((OSError, RuntimeError, SyntaxError, cv2.error)),
    ):
        read(odd)
    assert (heard.notes, set(heard.failures)) == ([], {odd})


@pytest.mark.parametrize("rescue", [False, True])
@pytest.mark.parametrize("read", [*READS, *ALIASED])
def test_a_failure_that_no_rescue_mends_is_reported_with_its_file(read, rescue, tmp_path):
    (path := tmp_path / "cut.png").write_bytes(png_bytes(PIXELS)[:3000])
    with (
        listening(rescue=rescue, fallback=rescue) as heard,
        pytest.raises((OSError, RuntimeError, ValueError, cv2.error)),
    ):
        read(str(path))
    assert set(heard.failures) == {str(path)}


@pytest.mark.parametrize("read", [*READS, *ALIASED])
def test_a_rescued_read_is_no_failure(read, odd):
    with listening() as heard:
        read(odd)
    assert heard.failures == []
    assert heard.causes in (["exception"], ["none"])


@pytest.mark.parametrize(
    ("name", "options"),
    [("a.jpg", {}), ("a.tif", {"compression": "tiff_deflate"}), ("a.webp", {}), ("a.avif", {})],
)
def test_pillows_failure_after_it_opened_the_file_is_reported(name, options, tmp_path):
    Image.fromarray(PIXELS).save(path := tmp_path / name, **options)
    data = path.read_bytes()
    start = {"a.tif": 8, "a.webp": 30, "a.avif": data.find(b"mdat") + 4}.get(name)
    path.write_bytes(
        data[:900] if start is None else data[:start] + b"\xff" * 200 + data[start + 200 :]
    )
    with listening(rescue=False, fallback=False) as heard, Image.open(path) as image:
        assert heard.failures == []
        with pytest.raises((OSError, RuntimeError)):
            image.convert("L")
    assert set(heard.failures) == {str(path)}


@pytest.mark.parametrize(
    "read",
    [
        lambda path: cv2.imread(path, cv2.IMREAD_LOAD_GDAL),
        lambda path: imageio.v3.imread(path, index=1),
    ],
)
def test_a_call_that_is_not_imitated_is_announced_and_its_failure_reported(read, odd):
    with listening() as heard, suppress(OSError, SyntaxError):
        read(odd)
    assert (heard.reads[0][0], heard.failures, heard.notes) == (odd, [odd], [])


@pytest.mark.parametrize(
    "read", [lambda p: Image.open(p, colour=1), lambda p: imageio.v3.imread(p, colour=1)]
)
def test_a_wrong_keyword_is_not_held_against_the_file(read, good):
    with listening() as heard, pytest.raises(TypeError):
        read(good)
    assert heard.failures == []


def test_an_alias_of_open_gives_pillows_own_lazy_image(good):
    with listening(), imported_open(good) as image, open(good, "rb") as file:
        assert (type(image).__name__, image.filename, bool(image.tile)) == (
            "PngImageFile",
            good,
            True,
        )
        assert np.array_equal(imported_open(file), PIXELS)
        assert not file.closed
        assert Image.open(good.encode()).filename == good.encode()
        own = image.fp
    assert own.closed


def test_imageios_other_functions_work_as_ever(good, tmp_path):
    def calls():
        with imageio.v2.get_reader(good, mode="i") as reader:
            yield type(reader), reader.get_data(0).tobytes()
        with imageio.v2.get_reader(good, "PNG-PIL", "i") as reader:
            yield type(reader), reader.get_data(0).tobytes()
        with imageio.v3.imopen(good, "r") as file:
            yield type(file), file.read().tobytes()
        yield imageio.v3.improps(good), imageio.v3.immeta(good)
        yield [frame.tobytes() for frame in imageio.v3.imiter(good)]
        yield imageio.v3.imwrite("<bytes>", PIXELS, extension=".png")
        yield imageio.v3.imread(io.BytesIO(png_bytes(PIXELS))).tobytes()

    with listening():
        guarded = list(calls())
        with pytest.raises(FileNotFoundError):
            imageio.v2.get_reader(tmp_path / "missing.png", mode="i")
    assert guarded == list(calls())
