"""A JPEG that OpenCV fills with grey is lost, as under Pillow."""

import io

import cv2
import numpy as np
import pytest
from PIL import Image
from support.aliases import imdecode_imported, imread_imported
from support.rescue import Files, listening, noise, read_with_opencv

import robustload
from robustload._images import chain

PHOTO = np.asarray(Image.fromarray(noise(12, 16, 3)).resize((131, 100)))
LETTERBOXED = np.pad(PHOTO, ((32, 32), (0, 0), (0, 0)), constant_values=128)
DAMAGE = {
    "cut": lambda data: data[: len(data) // 2],
    "cut and closed": lambda data: data[: len(data) // 2] + b"\xff\xd9",
    "zeros for the rest": lambda data: data[: len(data) // 2] + bytes(10),
    "a stretch lost": lambda data: data[: len(data) // 2] + data[-len(data) // 4 :],
}


def _jpeg(pixels=PHOTO, mode="RGB", orientation=1, **options):
    file, exif = io.BytesIO(), Image.Exif()
    exif[274] = orientation
    Image.fromarray(pixels).convert(mode).save(file, "JPEG", exif=exif, **options)
    return file.getvalue()


def _verdict(path, data, flags=cv2.IMREAD_COLOR):
    """The cause for which the read fails, or `None` if it gives OpenCV's own pixels."""
    path.write_bytes(data)
    expected = cv2.imread(str(path), flags)
    assert expected is not None
    with listening(fallback=False) as heard:
        try:
            np.testing.assert_array_equal(cv2.imread(str(path), flags), expected, strict=True)
        except robustload.DecodeError as error:
            assert (error.path, heard.failures, heard.errors) == (str(path), [str(path)], [error])
            return error._cause
    assert heard.failures == heard.notes == []
    return None


@pytest.mark.parametrize("name", ["a.jpg", "a.png"])
@pytest.mark.parametrize("flags", [-1, 0, 1, cv2.IMREAD_REDUCED_COLOR_4])
@pytest.mark.parametrize("mode", ["L", "RGB", "CMYK"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_filled_jpeg_fails_and_is_named(damage, mode, flags, name, tmp_path):
    cause = _verdict(tmp_path / name, DAMAGE[damage](_jpeg(mode=mode)), flags)
    assert cause in (["truncated"] if damage == "cut" else ["truncated", "damaged"])


@pytest.mark.parametrize("orientation", range(1, 9))
def test_the_grey_is_found_however_the_image_is_turned(orientation, tmp_path):
    assert _verdict(tmp_path / "a.jpg", DAMAGE["cut and closed"](_jpeg(orientation=orientation)))


def test_a_letterboxed_jpeg_that_is_cut_fails(tmp_path):
    assert _verdict(tmp_path / "a.jpg", DAMAGE["cut"](_jpeg(LETTERBOXED)))


def test_a_progressive_jpeg_that_is_cut_fails_though_nothing_is_grey(tmp_path):
    assert _verdict(tmp_path / "a.jpg", DAMAGE["cut"](_jpeg(progressive=True))) == "truncated"


@pytest.mark.parametrize("orientation", [1, 6])
def test_a_grey_stretch_between_restart_markers_is_found(orientation, tmp_path):
    data = _jpeg(orientation=orientation, restart_marker_rows=1)
    start, end = data.index(b"\xff\xd2"), data.index(b"\xff\xd3")
    assert _verdict(tmp_path / "a.jpg", data[: start + 20] + data[end:])


@pytest.mark.parametrize("name", ["a.jpg", "a.png"])
@pytest.mark.parametrize(
    "data",
    [
        _jpeg(LETTERBOXED[32:]),
        _jpeg(LETTERBOXED[32:])[:-2],
        _jpeg(LETTERBOXED) + b"a camera's trailer",
        _jpeg(np.full_like(PHOTO, 128), restart_marker_rows=1),
        cv2.imencode(".png", LETTERBOXED)[1].tobytes(),
    ],
    ids=["grey floor", "no end marker", "trailer", "all grey", "PNG"],
)
def test_an_image_that_is_really_grey_arrives(data, name, tmp_path):
    assert _verdict(tmp_path / name, data) is None


@pytest.mark.parametrize(
    "data",
    [_jpeg(), _jpeg(LETTERBOXED), _jpeg() + b"a trailer", _jpeg(restart_marker_rows=1)],
    ids=["plain", "letterboxed", "trailer", "restarts"],
)
def test_a_sound_jpeg_is_decoded_only_once(data, tmp_path, monkeypatch):
    monkeypatch.setattr(chain, "run", lambda *_, **__: pytest.fail("decoded again"))
    assert _verdict(tmp_path / "a.jpg", data) is None


def test_a_fill_is_found_under_the_programs_own_imread(tmp_path, monkeypatch):
    def imread(filename, flags):
        return cv2.imdecode(np.fromfile(filename, np.uint8), flags)

    monkeypatch.setattr(cv2, "imread", imread)
    assert _verdict(tmp_path / "a.jpg", DAMAGE["cut and closed"](_jpeg()))


def _four_files(folder):
    paths = [folder / f"{number}.jpg" for number in range(4)]
    for path in paths:
        path.write_bytes(DAMAGE["cut and closed"](_jpeg()) if path is paths[2] else _jpeg())
    return paths


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("read", [read_with_opencv, imread_imported, imdecode_imported])
def test_the_loader_loses_the_sample_and_names_the_file(read, workers, tmp_path):
    paths = _four_files(tmp_path)
    loader = robustload.DataLoader(Files(paths, read), 4, num_workers=workers, on_error="skip")
    ((_, indices),) = loader
    assert indices.tolist() == [0, 1, 3]
    assert [(fault.action, fault.path) for fault in loader.faults] == [("skipped", str(paths[2]))]


def test_without_rescue_the_pixels_are_opencvs_and_a_cache_does_not_pass_them_on(tmp_path):
    paths = _four_files(tmp_path)
    dataset, options = Files(paths, read_with_opencv), {"cache": tmp_path / "c", "on_error": "skip"}
    loader = robustload.DataLoader(dataset, 4, rescue=False, **options)
    ((images, _),) = loader
    assert np.array_equal(images, [read_with_opencv(str(path)) for path in paths])
    assert not loader.faults
    ((_, indices),) = robustload.DataLoader(dataset, 4, **options)
    assert indices.tolist() == [0, 1, 3]
