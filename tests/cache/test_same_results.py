"""A read from the cache cannot be told from the reader's own."""

import copy
import io
import pickle
import re

import cv2
import numpy as np
import pytest
import torch
import torchvision
from PIL import Image, ImageFile, PngImagePlugin
from support.cache import (
    ONE_OF_EACH,
    READERS,
    Named,
    cached,
    counts,
    epoch,
    facts,
    settle,
    uncached,
    with_opencvs_alias,
    write_images,
)
from support.datasets import exif
from support.rescue import noise

import robustload
from robustload._readers import patch
from robustload._readers.adapters import opencv

pytestmark = pytest.mark.filterwarnings("ignore")


class Outcomes(Named):
    """A read that fails is a result too."""

    def __getitem__(self, index):
        try:
            return [super().__getitem__(index)]
        except Exception as error:
            return [type(error)]


@pytest.fixture(scope="module")
def kinds(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kinds")

    def image(mode, seed):
        return Image.fromarray(noise(20, 28, 3, seed=seed)).convert(mode)

    text = PngImagePlugin.PngInfo()
    text.add_text("early", "yes")
    text.add(b"prVt", b"after the pixels", after_idat=True)
    files = {
        "rgb.jpg": ("RGB", {}),
        "turned.jpg": ("RGB", {"exif": exif(6), "progressive": True}),
        "grey.jpg": ("L", {}),
        "cmyk.jpg": ("CMYK", {}),
        "two.mpo": ("RGB", {"save_all": True, "append_images": [image("RGB", 90)]}),
        "rgba.png": ("RGBA", {"pnginfo": text}),
        "turned.png": ("RGB", {"exif": exif(8)}),
        "palette.png": ("P", {"transparency": 3}),
        "one-bit.png": ("1", {}),
        "grey-alpha.png": ("LA", {}),
        "moving.png": ("RGB", {"save_all": True, "append_images": [image("RGB", 91)]}),
        "lzw.tif": ("RGB", {"compression": "tiff_lzw"}),
        "palette.tif": ("P", {"compression": "tiff_lzw"}),
        "float.tif": ("F", {"compression": "tiff_adobe_deflate"}),
        "turned.tif": ("RGB", {"compression": "tiff_lzw", "exif": exif(6)}),
        "raw.tif": ("L", {}),
        "still.webp": ("RGBA", {}),
        "moving.webp": ("RGB", {"save_all": True, "append_images": [image("RGB", 92)]}),
        "still.avif": ("RGB", {}),
        "still.jp2": ("RGB", {}),
        "still.gif": ("P", {}),
        "still.bmp": ("RGB", {}),
    }
    for seed, (name, (mode, options)) in enumerate(files.items()):
        image(mode, seed).save(folder / name, **options)
    Image.fromarray(noise(20, 28, dtype=np.uint16)).save(folder / "deep.png")
    png = (folder / "turned.png").read_bytes()
    late = io.BytesIO()
    PngImagePlugin.putchunk(late, b"tEXt", b"late\0after the pixels")
    (folder / "late-text.png").write_bytes(png[:-12] + late.getvalue() + png[-12:])
    (folder / "no-end.png").write_bytes(png[:-18])
    (folder / "cut.jpg").write_bytes((folder / "rgb.jpg").read_bytes()[:-150])
    (folder / "empty.png").touch()
    settle()
    return [*sorted(folder.iterdir()), folder / "missing.png", folder]


def assert_hits_are_the_readers_own(dataset, cache):
    loader, expected = cached(dataset, cache, rescue=False), uncached(dataset)
    for _ in range(2):
        found = epoch(loader)
        assert [p for p, a, b in zip(dataset.paths, found, expected, strict=True) if a != b] == []
    return loader.stats.cache_hits


def small_files(shared_data):
    """OpenCV leaves some pixels of a planar 16-bit TIFF unset."""
    paths = sorted(shared_data.glob("images/*/*"))
    return [p for p in paths if p.stat().st_size < 50_000 and "planar_16bit" not in p.name]


@pytest.mark.slow
@pytest.mark.parametrize("read", READERS)
def test_a_hit_is_what_the_reader_gives(kinds, read):
    assert assert_hits_are_the_readers_own(Outcomes(kinds, read), True) >= 7


@pytest.mark.slow
@pytest.mark.parametrize("read", [*ONE_OF_EACH, "opencv unchanged", "read_mask"])
def test_so_it_is_for_odd_files_that_others_wrote(shared_data, read, tmp_path):
    paths = small_files(shared_data)
    if read.startswith(
        "torch"
    ):  # these die of some damaged files, and leave pixels of others unset
        paths = [p for p in paths if re.fullmatch(r"[^x].{5}(08|16)\.png", p.name)]
    if read == "imageio":  # it is slow to give up
        paths = [p for p in paths if p.parent.name == "pngsuite" and p.name[0] != "x"][::2]
    assert assert_hits_are_the_readers_own(Outcomes(paths, read), tmp_path) > 50


@pytest.mark.slow
def test_opencv_reads_from_memory_what_it_reads_from_the_file(shared_data, kinds):
    compared = 0
    patch()
    for path in [*small_files(shared_data), *kinds[:-2]]:
        if path.stat().st_size:
            for flags in (cv2.IMREAD_COLOR, cv2.IMREAD_UNCHANGED, cv2.IMREAD_REDUCED_COLOR_2):
                image = opencv._from_memory(path.read_bytes(), flags)
                if image is not None:
                    assert facts(image) == facts(cv2.imread(str(path), flags)), path
                    compared += 1
    assert compared > 400


@pytest.mark.parametrize("name", ["lzw.tif", "still.webp", "still.avif", "still.jp2", "two.mpo"])
def test_pillows_other_decoders_are_spared_too(kinds, name):
    loader = cached(Named([kinds[-1] / name]))
    assert epoch(loader) == epoch(loader)
    assert counts(loader) == (1, 0)


def test_a_stack_of_pages_is_kept_with_its_strides(tmp_path):
    first, *others = (Image.fromarray(noise(20, 28, seed=seed)) for seed in range(3))
    first.save(path := tmp_path / "stack.tif", save_all=True, append_images=others)
    dataset = Named([path], lambda path: robustload.read_image(path, page="all"))
    assert assert_hits_are_the_readers_own(dataset, True) == 1


def test_a_file_object_that_changes_the_bytes_is_not_taken_for_its_file(tmp_path):
    plain, other = write_images(tmp_path, 2, ".jpg")

    class Substituting(io.BufferedReader):
        def __init__(self, path):
            super().__init__(io.FileIO(path))
            given = io.BytesIO(other.read_bytes())
            self.read, self.seek, self.tell = given.read, given.seek, given.tell

    for read in ("pillow", lambda path: Image.open(Substituting(path))):
        assert_hits_are_the_readers_own(Named([plain], read), tmp_path / "cache")


@pytest.mark.slow
def test_each_way_to_read_one_file_has_its_own_entry(kinds, tmp_path):
    path = [kinds[-1] / "turned.jpg"]
    for _ in range(2):
        for read in READERS:
            dataset = Outcomes(path, read)
            assert epoch(cached(dataset, tmp_path)) == uncached(dataset), read


def test_a_cut_file_loads_only_while_pillow_is_told_to_allow_that(kinds, monkeypatch):
    dataset = Outcomes([kinds[-1] / "cut.jpg"])
    loader = cached(dataset)
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    assert epoch(loader) == epoch(loader) == uncached(dataset)
    assert counts(loader) == (1, 0)
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", False)
    assert epoch(loader) == [[OSError]]


@pytest.mark.parametrize("read", ONE_OF_EACH)
def test_drawing_on_a_result_does_not_reach_the_cache(read, tmp_path):
    def read_and_draw(path):
        image = READERS[read](path)
        before = facts(image)
        if isinstance(image, Image.Image):
            image.load()[0, 0] = (1, 2, 3)
            image.paste("red", (2, 2, 9, 9))
        else:
            image[...] = 7
        return before, facts(image)

    dataset = Named(write_images(tmp_path, 3), read_and_draw)
    loader = cached(dataset)
    assert epoch(loader) == epoch(loader) == epoch(loader) == uncached(dataset)
    assert counts(loader) == (3, 0)


def test_a_hit_can_be_resized_in_place_copied_and_exported(tmp_path):
    def use(path):
        array, tensor, image = cv2.imread(path), torchvision.io.read_image(path), Image.open(path)
        array.resize((40, 40, 3), refcheck=False)
        tensor.resize_(4, 40, 40)
        image.load()
        copies = pickle.loads(pickle.dumps(image)), copy.deepcopy(image)
        exported = Image.fromarrow(image, "RGB", image.size)
        return facts(array), tensor.shape, [one.tobytes() for one in (*copies, exported)]

    dataset = Named(write_images(tmp_path, 1), use)
    loader = cached(dataset)
    assert epoch(loader) == epoch(loader) == uncached(dataset)
    assert counts(loader) == (3, 0)


def test_an_alias_of_opencvs_reader_is_cached_too(tmp_path):
    dataset = Named(write_images(tmp_path, 3), with_opencvs_alias)
    loader = cached(dataset)
    assert epoch(loader) == epoch(loader) == uncached(dataset)
    assert counts(loader) == (3, 0)


@pytest.mark.parametrize(
    ("holder", "name", "read"),
    [(cv2, "imread", "opencv"), (torchvision.io, "read_image", "torchvision")],
)
def test_a_function_in_a_readers_place_runs_each_time(holder, name, read, tmp_path, monkeypatch):
    real, calls = getattr(holder, name), []

    def brighter_each_time(path):
        calls.append(path)
        return real(path) + len(calls)

    monkeypatch.setattr(holder, name, brighter_each_time)
    loader = cached(Named(write_images(tmp_path, 1), read))
    assert epoch(loader) != epoch(loader)
    assert len(calls) == 2


def test_a_function_in_the_place_of_pillows_load_acts_once_on_each_image(tmp_path, monkeypatch):
    real = ImageFile.ImageFile.load

    def inverting(image):
        is_first, pixels = bool(image.tile), real(image)
        if is_first:
            image.paste(image.point(lambda value: 255 - value))
        return pixels

    monkeypatch.setattr(ImageFile.ImageFile, "load", inverting)
    assert_hits_are_the_readers_own(Named(write_images(tmp_path, 1)), True)


@pytest.mark.slow
def test_our_datasets_keep_the_image_at_its_size(tmp_path):
    images = write_images(tmp_path / "all" / "one", 6, ".jpg", (200, 300, 3))
    (masks := tmp_path / "masks").mkdir()
    (boxes := tmp_path / "boxes").mkdir()
    for number, path in enumerate(images):
        Image.fromarray(noise(200, 300, seed=number) % 3).save(masks / f"{path.stem}.png")
        (boxes / f"{path.stem}.txt").write_text("0 0.5 0.5 0.2 0.2\n")
    (tmp_path / "a.csv").write_text("file,label\n" + "".join(f"{p.name},x\n" for p in images))
    folder, to_tensor = images[0].parent, torchvision.transforms.PILToTensor()
    datasets = {
        robustload.ImageFolder(folder.parent, to_tensor, size=16): 0,
        robustload.CsvDataset(tmp_path / "a.csv", folder, size=16): 0,
        robustload.DetectionDataset(folder, boxes, format="yolo", classes=["x"], size=16): 0,
        robustload.SegmentationFolder(folder, masks, size=16): 200 * 300,
    }
    for number, (dataset, mask_bytes) in enumerate(datasets.items()):
        loader = cached(dataset, cache := tmp_path / f"cache{number}")
        for _ in range(2):
            torch.testing.assert_close(epoch(loader), uncached(dataset), rtol=0, atol=0)
        assert counts(loader)[0] >= 6 and counts(loader)[1] == 0
        used = sum(file.stat().st_size for file in cache.iterdir())
        assert used < 6 * (16 * 24 * 4 + mask_bytes + 10_000)  # the last is for the index
