"""What a program has chosen holds: its limits, its tolerance, its own handling of errors. The
loader still hears of each bad file."""

import io
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
from PIL import Image, ImageFile, PngImagePlugin
from support.aliases import ALIASED
from support.cache import settle
from support.rescue import (
    READERS,
    READS,
    Files,
    listening,
    noise,
    png_bytes,
    read_with_imageio,
    read_with_pillow,
    with_bad_checksum,
)

from robustload import DataLoader, DecodeError, _readers, read_image
from robustload._cache import deferred
from robustload._cache.opening import open_cache
from robustload._cache.reads import CachedReads
from robustload._readers.adapters.pillow import shaping

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

PIXELS = noise(64, 48, 3)


def encoded(format, **options):
    Image.fromarray(PIXELS).save(file := io.BytesIO(), format, **options)
    return file.getvalue()


@pytest.mark.parametrize("read", [*READS, *ALIASED])
def test_a_failure_that_the_program_catches_is_heard_of(read, tmp_path):
    (path := tmp_path / "cut.png").write_bytes(png_bytes(PIXELS)[:3000])
    with listening(fallback=False) as heard, suppress(Exception):
        read(str(path))
    assert (heard.failures, heard.notes) == ([str(path)], [])
    assert _readers.diagnose(str(path))._cause == "truncated"


def test_a_failure_on_bytes_is_heard_of_with_the_readers_error():
    with listening(fallback=False) as heard, pytest.raises(OSError) as caught:
        Image.open(io.BytesIO(png_bytes(PIXELS)[:3000])).load()
    assert (heard.failures, heard.errors) == ([None], [caught.value])


def test_a_file_that_our_decoders_read_or_that_is_missing_has_no_diagnosis(tmp_path):
    (path := tmp_path / "a.png").write_bytes(with_bad_checksum(png_bytes(PIXELS), b"IHDR"))
    assert _readers.diagnose(str(path)) is _readers.diagnose(str(tmp_path / "b.png")) is None


def test_our_own_decoders_are_no_readers_of_the_users(tmp_path):
    with listening(fallback=False) as heard:
        read_image(encoded("GIF"))
        with pytest.raises(DecodeError):
            read_image(encoded("GIF")[:2000])
    assert heard.failures == [] and not READERS & {decoder for _, decoder in heard.reads}


@pytest.fixture
def tolerant(monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)


@pytest.mark.parametrize("read", [read_with_pillow, lambda path: read_with_imageio(path)])
@pytest.mark.parametrize("format", ["JPEG", "PNG", "GIF", "BMP"])
def test_a_cut_file_that_pillow_is_told_to_accept_keeps_its_pixels(
    format, read, tolerant, tmp_path
):
    data = encoded(format)
    (path := tmp_path / "cut").write_bytes(data[: len(data) * 3 // 4])
    (whole := tmp_path / "whole").write_bytes(data)
    with listening(fallback=False) as heard:
        found = read(str(path)), read(str(whole))
    assert np.array_equal(found, [read(str(path)), read(str(whole))])
    assert (heard.damaged, heard.failures) == ([(str(path), "truncated")], [])


def test_a_jpeg_that_lacks_only_its_end_marker_is_not_blamed(tolerant):
    with listening(fallback=False) as heard:
        Image.open(io.BytesIO(encoded("JPEG")[:-2])).load()
        assert heard.damaged == []
        Image.open(io.BytesIO(encoded("JPEG")[:-500])).load()
    assert heard.damaged == [(None, "truncated")]


@pytest.mark.parametrize("cache", [None, True])
def test_the_loader_names_a_tolerated_file_also_when_it_comes_from_the_cache(
    cache, tolerant, tmp_path
):
    (path := tmp_path / "cut.jpg").write_bytes(encoded("JPEG")[:-500])
    settle()
    for hits in (0, 1):
        loader = DataLoader(Files([path], read_with_pillow), cache=cache and tmp_path / "cache")
        ((images, _),) = loader
        assert np.array_equal(images[0], read_with_pillow(path))
        assert [(fault.path, fault.cause) for fault in loader.faults] == [(str(path), "truncated")]
        assert loader.stats.cache_hits == hits * bool(cache)


@pytest.mark.parametrize("read", [read_with_pillow, read_with_imageio])
@pytest.mark.parametrize("damage", [bytes, lambda png: with_bad_checksum(png, b"IHDR")])
def test_a_pixel_limit_that_the_program_set_holds(damage, read, tmp_path, monkeypatch):
    (large := tmp_path / "large.png").write_bytes(damage(png_bytes(PIXELS)))
    (small := tmp_path / "small.png").write_bytes(png_bytes(PIXELS[:4, :4]))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    loader = DataLoader(Files([small, large], read), on_error="skip")
    assert [index.item() for _, index in loader] == [0]
    ((fault),) = loader.faults
    assert fault.path == str(large) and "exceeds limit of 200 pixels" in fault.message


def test_an_image_past_pillows_own_limit_is_rescued_and_its_file_closed(tmp_path, monkeypatch):
    (path := tmp_path / "a.png").write_bytes(png_bytes(PIXELS))
    assert shaping._PILLOWS_OWN_LIMIT == Image.MAX_IMAGE_PIXELS
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    monkeypatch.setattr(shaping, "_PILLOWS_OWN_LIMIT", 10)
    loader = DataLoader(Files([path], read_with_pillow))
    assert np.array_equal(next(iter(loader))[0][0], PIXELS)
    assert str(path) not in [file.path for file in psutil.Process().open_files()]


def _metadata(source):
    with Image.open(source) as image:
        image.load()
        exif = {
            tag: image.copy().getexif().get(tag) or image.getexif().get(tag) for tag in (271, 274)
        }
        return exif, image.info.get("dpi"), image.info.get("prompt"), getattr(image, "text", None)


def _with_metadata(format):
    exif, text = Image.Exif(), PngImagePlugin.PngInfo()
    exif.update({271: "a camera", 274: 6})
    text.add_text("prompt", "a teal square", zip=True)
    text.add_itxt("note", "état")
    return encoded(format, exif=exif, dpi=(300, 150), pnginfo=text)


@pytest.mark.slow
def test_text_exif_and_dpi_survive_the_rescue_of_a_png(tmp_path):
    png = _with_metadata("PNG")
    (path := tmp_path / "a.png").write_bytes(with_bad_checksum(png, b"IHDR"))
    loader = DataLoader(Files([path], _metadata), collate_fn=list)
    assert [found for ((found, _),) in loader] == [_metadata(io.BytesIO(png))]
    assert loader.fault_counts == {"rescued": 1}


def test_a_text_chunk_that_is_damaged_is_not_passed_on():
    png = with_bad_checksum(_with_metadata("PNG"), b"zTXt")
    with listening():
        assert Image.open(io.BytesIO(png)).text == {"note": "état"}


@pytest.mark.parametrize("format", ["JPEG", "TIFF", "WEBP", "BMP"])
def test_metadata_survives_a_rescue_in_other_formats(format, tmp_path):
    Path(path := tmp_path / "a").write_bytes(_with_metadata(format))
    with listening(ban=READERS) as heard:
        found = _metadata(path)
    assert heard.notes and found == _metadata(path)


def test_a_sound_image_whose_pixels_the_cache_holds_back_is_no_failure(tmp_path):
    (path := tmp_path / "a.png").write_bytes(png_bytes(PIXELS))
    deferred.switch_on()
    with listening(fallback=False) as heard:
        heard.cache = CachedReads(open_cache(True, None, None), print, print)
        assert np.array_equal(read_with_pillow(path), PIXELS)
    assert heard.failures == []
