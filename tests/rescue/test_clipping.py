"""16-bit images under Pillow's `convert`: mended in torchvision's loader, else warned about."""

import numpy as np
import pytest
import tifffile
from PIL import Image
from support.rescue import listening, noise
from torch.utils.data import ConcatDataset, Subset
from torchvision.datasets import ImageFolder
from torchvision.datasets.folder import default_loader, pil_loader

from robustload._rescue import watching

pytestmark = pytest.mark.filterwarnings("ignore:.*nearly black")

DEEP = noise(6, 5, dtype=np.uint16)
DARK = noise(6, 5).astype(np.uint16)


def _folder(root, **images):
    (root / "class").mkdir()
    for name, pixels in images.items():
        Image.fromarray(pixels).save(root / "class" / name.replace("_", "."))
    return ImageFolder(root)


def _gray(image):
    assert image.mode == "RGB"
    return np.asarray(image)[..., 0]


@pytest.mark.parametrize("name", ["a_png", "a_tif", "a_pgm"])
def test_the_default_loader_is_mended_through_any_wrapper(name, tmp_path):
    folder = _folder(tmp_path, **{name: DEEP})
    dataset = ConcatDataset([Subset(folder, [0])])
    with listening(watching()) as heard:
        assert np.array_equal(_gray(dataset[0][0]), np.rint(DEEP / 257))
    assert (heard.notes, heard.warnings) == ([("repaired", "error", folder.samples[0][0])], [])
    assert np.array_equal(_gray(folder[0][0]), DEEP.clip(0, 255))


@pytest.mark.parametrize("load", [lambda f: f[0][0], lambda f: default_loader(f.samples[0][0])])
def test_a_dark_image_is_scaled_like_the_rest_of_its_dataset(load, tmp_path):
    folder = _folder(tmp_path, a_png=DARK, b_png=DEEP)
    with listening(watching()):
        assert np.array_equal(_gray(load(folder)), np.rint(DARK / 257))


@pytest.mark.parametrize("name", ["a.tif", "a.png"])
def test_a_mended_image_lies_as_the_default_loader_lays_it(name, tmp_path):
    exif = Image.Exif()
    exif[274] = 6
    Image.fromarray(DEEP).save(path := tmp_path / name, exif=exif)
    with listening(watching()) as heard:
        mended = default_loader(path)
    assert heard.notes
    assert mended.size == default_loader(path).size


def test_a_dataset_in_which_nothing_clips_is_left_alone(tmp_path):
    folder = _folder(tmp_path, a_png=DARK, b_png=DARK, c_jpg=noise(6, 5, 3))
    expected = list(folder)
    with listening(watching()) as heard:
        assert list(folder) == expected
    assert heard.notes == heard.warnings == []


def test_a_loader_without_rescue_is_left_alone_while_another_watches(tmp_path):
    folder = _folder(tmp_path, a_png=DEEP)
    with listening(watching(), rescue=False) as heard:
        assert np.array_equal(_gray(folder[0][0]), DEEP.clip(0, 255))
    assert heard.notes == heard.warnings == []


@pytest.mark.parametrize("loader", [default_loader, pil_loader])
def test_a_dark_class_is_scaled_like_the_other_classes_in_a_subclass_too(loader, tmp_path):
    class WithoutTargets(ImageFolder):
        def __getitem__(self, index):
            return self.loader(self.samples[index][0])

    for name, pixels in {"dark": DARK, "light": DEEP}.items():
        (tmp_path / name).mkdir()
        Image.fromarray(pixels).save(tmp_path / name / "a.png")
    with listening(watching()) as heard:
        folder = WithoutTargets(tmp_path, loader=loader)
        assert np.array_equal(_gray(folder[0]), np.rint(DARK / 257))
        assert folder.loader is loader
    assert heard.causes == ["clipped"]


def test_data_without_a_range_to_scale_by_gets_a_warning(tmp_path):
    (tmp_path / "class").mkdir()
    tifffile.imwrite(tmp_path / "class" / "a.tif", DEEP.astype(np.int16))
    with listening(watching()) as heard:
        ImageFolder(tmp_path)[0]
    assert heard.notes == []
    assert "value_range" in heard.warnings[0]
    assert "loader=robustload.open_image" in heard.warnings[0]


@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_the_users_own_convert_is_unaltered_and_warned_about(mode, tmp_path):
    Image.fromarray(DEEP).save(path := tmp_path / "deep.png")
    with listening(watching()) as heard:
        image = Image.open(path).convert(mode)
    assert image == Image.open(path).convert(mode)
    (warning,) = heard.warnings
    assert "deep.png" in warning
    assert f"robustload.open_image(path, {mode!r})" in warning


@pytest.mark.parametrize(("pixels", "mode"), [(DARK, "L"), (DEEP, "I"), (DEEP, "F"), (DEEP, None)])
def test_a_convert_that_loses_nothing_is_silent(pixels, mode):
    with listening(watching()) as heard:
        assert np.array_equal(Image.fromarray(pixels).convert(mode=mode), pixels)
    assert heard.warnings == []
