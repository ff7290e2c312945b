"""When a read is routed, and when it is left to fail."""

import io
import zipfile
from pathlib import Path

import cv2
import imageio.v2
import imageio.v3
import numpy as np
import pytest
import torchvision
from PIL import Image
from support import rescue as rescue_support
from support.aliases import ALIASED
from support.rescue import READERS, READS, listening, noise, png_bytes, with_bad_checksum
from torchvision.io import (
    decode_gif,
    decode_image,
    decode_jpeg,
    decode_png,
    decode_webp,
    read_file,
    read_image,
)

import robustload

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

PIXELS = noise(9, 7, 3)


def _file(folder, name, data):
    (folder / name).write_bytes(data)
    return str(folder / name)


@pytest.fixture
def good(tmp_path):
    return _file(tmp_path, "good.png", png_bytes(PIXELS))


@pytest.fixture
def odd(tmp_path):
    return _file(tmp_path, "odd.png", with_bad_checksum(png_bytes(PIXELS), b"IHDR"))


@pytest.mark.parametrize("read", [*READS, *ALIASED])
def test_a_failed_read_is_rescued_and_counted_once(read, odd):
    with listening() as heard:
        assert np.array_equal(read(odd), PIXELS)
    assert heard.notes == [("rescued", "error", odd)]


@pytest.mark.parametrize("fallback", [False, True])
@pytest.mark.parametrize("read", READS)
def test_a_good_read_is_attributed_and_not_counted(read, fallback, good):
    with listening(fallback=fallback) as heard:
        assert np.array_equal(read(good), PIXELS)
    (first_path, reader), *_, last = heard.reads
    assert (first_path, last, heard.notes) == (good, (good, None), [])
    assert reader in READERS


@pytest.mark.parametrize("read", [*READS, *ALIASED])
def test_without_rescue_the_reader_fails_as_it_always_did(read, odd):
    with pytest.raises((OSError, RuntimeError, SyntaxError, cv2.error)) as plain:
        read(odd)
    with listening(fallback=False, rescue=False, ban=READERS), pytest.raises(plain.type):
        read(odd)


@pytest.mark.slow
@pytest.mark.parametrize("read", [*READS, *ALIASED])
@pytest.mark.parametrize(
    "data", [b"", b"<html>Not found</html>", png_bytes(noise(64, 64, 3))[:-2000]]
)
def test_what_no_decoder_reads_is_a_decode_error_on_that_file(read, data, tmp_path):
    path = _file(tmp_path, "bad.png", data)
    with listening() as heard, pytest.raises(robustload.DecodeError) as caught:
        read(path)
    assert (caught.value.path, caught.value._damaged, heard.notes) == (path, True, [])
    assert "bad.png" in str(caught.value)


@pytest.mark.parametrize("read", READS)
def test_a_missing_file_is_no_decode_error(read, tmp_path):
    kind = RuntimeError if read is rescue_support.read_with_torchvision else FileNotFoundError
    with listening(), pytest.raises(kind, match="No such file"):
        read(str(tmp_path / "missing.png"))


def test_a_storage_error_is_not_hidden_by_a_second_read():
    class Flaky(io.BytesIO):
        def read(self, size=-1):
            self.read = super().read
            raise OSError(5, "Input/output error")

    with listening(), pytest.raises(OSError, match="Input/output"):
        Image.open(Flaky(png_bytes(PIXELS)))


@pytest.mark.parametrize(
    "misuse",
    [
        lambda path: Image.open(path, "w"),
        lambda path: Image.open(path, formats="PNG"),
        lambda path: Image.open(path, colour=True),
        lambda path: read_image(path, "PURPLE"),
        lambda path: read_image(path, 3),
        lambda path: decode_png(path),
        lambda path: decode_image(read_file(path).float()),
        lambda path: decode_gif(read_file(path), "RGB"),
        lambda path: decode_webp(read_file(path), apply_exif_orientation=True),
        lambda path: cv2.imread(path, "colour"),
        lambda path: imageio.v2.imread(path, plugin="pillow"),
        lambda path: imageio.v3.imread(path, index=4),
        lambda path: imageio.v3.imread(path, mode="PURPLE"),
        lambda path: imageio.v2.imread(path, format="purple"),
        lambda path: imageio.v2.imread(path, as_gray=True),
    ],
)
def test_a_mistake_in_the_call_is_not_rescued(misuse, good):
    with pytest.raises(Exception) as plain:
        misuse(good)
    with listening(), pytest.raises(plain.type):
        misuse(good)


def test_asking_opencv_for_both_channel_orders_is_not_rescued(good):
    both = cv2.IMREAD_COLOR_BGR | cv2.IMREAD_COLOR_RGB
    try:
        cv2.imread(good, both)
    except cv2.error:
        with listening(), pytest.raises(cv2.error):
            cv2.imread(good, both)
    else:
        pytest.skip("this OpenCV accepts both channel orders at once")


def test_a_plugin_that_is_not_imitated_is_not_answered_for(good):
    with listening(ban=READERS) as heard:
        imageio.v2.imread(good, "opencv")
    assert heard.notes == []


def test_a_format_that_the_user_ruled_out_stays_out(good):
    with listening(), pytest.raises(robustload.DecodeError, match="formats="):
        Image.open(good, formats=["JPEG"])


def test_pillow_stays_lazy_for_draft_and_verify(tmp_path, good):
    Image.new("RGB", (64, 64)).save(tmp_path / "a.jpg")
    with listening(), Image.open(tmp_path / "a.jpg") as photo:
        Image.open(good).verify()
        photo.draft("RGB", (16, 16))
        assert photo.size == (16, 16)


def test_the_path_is_found_from_files_and_tensors_but_not_from_archives(odd, tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.write(odd, "odd.png")
    with open(odd, "rb") as file, zipfile.ZipFile(tmp_path / "a.zip") as archive:
        with listening() as heard:
            Image.open(file)
            Image.open(Path(odd))
            decode_image(read_file(odd))
            decode_jpeg(read_file(odd))
            Image.open(archive.open("odd.png"))
            imageio.v3.imread(Path(odd).read_bytes(), plugin="pillow")  # PyAV could read it
        assert [path for *_, path in heard.notes] == [odd] * 4 + [None] * 2


def test_each_jpeg_of_a_list_is_rescued(good, odd):
    with listening() as heard:
        images = torchvision.io.decode_jpeg([read_file(good), read_file(odd)])
    assert all(np.array_equal(image.permute(1, 2, 0), PIXELS) for image in images)
    assert [path for *_, path in heard.notes] == [good, odd]


def test_a_reader_that_the_program_replaced_is_wrapped_too(monkeypatch, good):
    message = "Internal error."

    def old_read_image(path, mode=None):
        raise RuntimeError(message)

    monkeypatch.setattr(torchvision.io, "read_image", old_read_image)
    with listening():
        assert torchvision.io.read_image(good).shape == (3, 9, 7)
