"""A JPEG that OpenCV fills with grey keeps OpenCV's pixels, and is counted and named."""

import io

import cv2
import numpy as np
import pytest
from PIL import Image
from support.rescue import Files, listening, noise, read_with_opencv

import robustload
from robustload._images import chain
from robustload._rescue import routing, watching

PHOTO = np.asarray(Image.fromarray(noise(12, 16, 3)).resize((131, 100)))
LETTERBOXED = np.pad(PHOTO, ((32, 32), (0, 0), (0, 0)), constant_values=128)
DAMAGE = {
    "cut": lambda data: data[: len(data) // 2],
    "cut and closed": lambda data: data[: len(data) // 2] + b"\xff\xd9",
    "zeros for the rest": lambda data: data[: len(data) // 2] + bytes(10),
    "a stretch lost": lambda data: data[: len(data) // 2] + data[-len(data) // 4 :],
}


def _jpeg(pixels=PHOTO, mode="RGB", orientation=1):
    file, exif = io.BytesIO(), Image.Exif()
    exif[274] = orientation
    Image.fromarray(pixels).convert(mode).save(file, "JPEG", exif=exif)
    return file.getvalue()


def _read(path, data, flags=cv2.IMREAD_COLOR):
    path.write_bytes(data)
    with listening(watching(), fallback=False) as heard:
        image = cv2.imread(str(path), flags)
    assert np.array_equal(image, cv2.imread(str(path), flags))
    return heard


@pytest.mark.parametrize("flags", [-1, 0, 1, cv2.IMREAD_REDUCED_COLOR_4])
@pytest.mark.parametrize("mode", ["L", "RGB", "CMYK"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_filled_jpeg_is_counted_and_named(damage, mode, flags, tmp_path):
    heard = _read(tmp_path / "a.png", DAMAGE[damage](_jpeg(mode=mode)), flags)
    assert heard.notes == [("repaired", "error", str(tmp_path / "a.png"))]
    assert heard.causes[0] in (["truncated"] if damage == "cut" else ["truncated", "damaged"])


@pytest.mark.parametrize("orientation", range(1, 9))
def test_the_grey_is_found_however_the_image_is_turned(orientation, tmp_path):
    assert _read(tmp_path / "a.jpg", DAMAGE["cut"](_jpeg(orientation=orientation))).notes


def test_a_letterboxed_jpeg_that_is_cut_is_counted(tmp_path):
    assert _read(tmp_path / "a.jpg", DAMAGE["cut"](_jpeg(LETTERBOXED))).notes


@pytest.mark.parametrize(
    "data",
    [
        _jpeg(LETTERBOXED[32:]),
        _jpeg(LETTERBOXED[32:])[:-2],
        _jpeg(LETTERBOXED) + b"a camera's trailer",
        _jpeg(np.full_like(PHOTO, 128)),
        cv2.imencode(".png", LETTERBOXED)[1].tobytes(),
    ],
    ids=["grey floor", "no end marker", "trailer", "all grey", "PNG"],
)
def test_an_image_that_is_really_grey_is_not_counted(data, tmp_path):
    assert _read(tmp_path / "a.jpg", data).notes == []


@pytest.mark.parametrize("pixels", [PHOTO, LETTERBOXED])
def test_a_sound_jpeg_is_decoded_only_once(pixels, tmp_path, monkeypatch):
    monkeypatch.setattr(chain, "run", lambda *_, **__: pytest.fail("decoded again"))
    assert _read(tmp_path / "a.jpg", _jpeg(pixels)).notes == []


def test_a_fill_by_imdecode_is_counted():
    data = np.frombuffer(DAMAGE["cut and closed"](_jpeg()), np.uint8)
    with listening(watching()) as heard:
        cv2.imdecode(data, cv2.IMREAD_COLOR)
    assert heard.notes == [("repaired", "error", None)]


def test_a_fill_is_counted_once_under_the_programs_own_imread(tmp_path, monkeypatch):
    def imread(filename, flags):
        return cv2.imdecode(np.fromfile(filename, np.uint8), flags)

    monkeypatch.setattr(cv2, "imread", imread)
    data = DAMAGE["cut and closed"](_jpeg())
    assert len(_read(tmp_path / "a.jpg", data).notes) == 1
    with routing():
        assert len(_read(tmp_path / "a.jpg", data).notes) == 1


@pytest.mark.parametrize(("workers", "rescue"), [(0, True), (1, True), (0, False)])
def test_the_loader_delivers_opencvs_pixels_and_names_the_file(workers, rescue, tmp_path):
    paths = [tmp_path / f"{number}.jpg" for number in range(4)]
    for path in paths:
        path.write_bytes(DAMAGE["cut"](_jpeg()) if path is paths[2] else _jpeg())
    dataset = Files(paths, read_with_opencv)
    loader = robustload.DataLoader(dataset, 4, num_workers=workers, rescue=rescue)
    ((images, _),) = loader
    assert np.array_equal(images, [read_with_opencv(str(path)) for path in paths])
    faults = [(fault.index, fault.action, fault.path) for fault in loader.faults]
    assert faults == [(2, "repaired", str(paths[2]))] * rescue
