"""The cache keeps what fixed steps make of an image, and `convert` shares pixels, unnoticed.

The loaders have no workers, since the `fused` fixture makes this process fuse as a worker does.
"""

import copy
import io
import os
import pickle
import time
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw, ImageFile, ImageOps, PngImagePlugin
from support.fuse import MEAN, STD, contents, noise, ordinary
from torchvision import transforms
from torchvision.datasets.folder import pil_loader

import robustload
from robustload import _platform
from robustload._cache.deferred import Deferred

FLOATS = [transforms.ToTensor(), transforms.Normalize(MEAN, STD)]
VALIDATION = transforms.Compose([transforms.Resize(40), transforms.CenterCrop(36), *FLOATS])
WHOLE = 400 * 300
"""The bytes of one image, if it is grey."""


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    kinds = [(mode, suffix) for mode in ("RGB", "L") for suffix in ("jpg", "png")]
    turned = Image.Exif()
    turned[274] = 6
    for seed, (mode, suffix) in enumerate(kinds):
        noise(400, 300, mode, seed).save(folder / f"{seed}.{suffix}", exif=turned)
    return sorted(map(str, folder.iterdir()))


class Files:
    def __init__(self, paths, *steps):
        self.paths, self.steps = paths, steps

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        value = self.paths[index]
        for step in self.steps:
            value = step(value)
        return [contents(value)]


def epoch(dataset, on_error="raise", **options):
    """The samples, and the cache's hits and misses."""
    loader = robustload.DataLoader(dataset, collate_fn=list, on_error=on_error, **options)
    torch.manual_seed(0)
    samples = [batch[0] for batch in loader]
    return samples, (loader.stats.cache_hits, loader.stats.cache_misses)


def expected(dataset):
    steps = [ordinary(one) if type(one) is transforms.Compose else one for one in dataset.steps]
    torch.manual_seed(0)
    torch.empty((), dtype=torch.int64).random_()  # a loader draws its workers' seed
    return list(Files(dataset.paths, *steps))


def size_of(folder):
    return sum(file.stat().st_size for file in folder.glob("*.data*"))


def from_bytes(path):
    with open(path, "rb") as file:
        return Image.open(io.BytesIO(file.read())).convert("RGB")


def drafted(path):
    (image := Image.open(path)).draft(None, (200, 150))
    return image.convert("RGB")


READERS = [pil_loader, from_bytes, drafted, partial(robustload.open_image, mode="RGB")]
RGB = transforms.Lambda(lambda image: image.convert("RGB"))
PIPELINES = [
    *((read, VALIDATION) for read in READERS),
    (pil_loader, transforms.Compose([transforms.Resize(40), transforms.RandomCrop(30), *FLOATS])),
    (pil_loader, transforms.Compose([transforms.CenterCrop(20)])),
    (Image.open, transforms.Compose([transforms.Resize(40), RGB, *FLOATS])),
    (Image.open, transforms.Compose([RGB, transforms.Resize(40), *FLOATS])),
]


@pytest.mark.slow
@pytest.mark.parametrize("steps", PIPELINES)
def test_the_cache_keeps_the_result_of_fixed_steps_and_not_the_image(fused, paths, steps, tmp_path):
    dataset = Files(paths, *steps)
    assert epoch(dataset, cache=tmp_path) == (expected(dataset), (0, 4))
    for _ in range(2):
        assert epoch(dataset, cache=tmp_path) == (expected(dataset), (4, 0))
    assert size_of(tmp_path) < WHOLE / 3
    assert not fused.is_off


@pytest.mark.slow
@pytest.mark.parametrize("read", READERS)
@pytest.mark.parametrize(
    "other",
    [
        transforms.Compose([transforms.Resize(41), transforms.CenterCrop(36), *FLOATS]),
        transforms.Compose([transforms.RandomResizedCrop(36), *FLOATS]),
        ImageOps.exif_transpose,
    ],
)
def test_other_steps_on_the_same_cache_decode_once_more(fused, paths, read, other, tmp_path):
    epoch(Files(paths, read, VALIDATION), cache=tmp_path)
    dataset = Files(paths, read, other)
    assert epoch(dataset, cache=tmp_path) == (expected(dataset), (0, 4))
    assert epoch(dataset, cache=tmp_path) == (expected(dataset), (4, 0))


@pytest.mark.parametrize("first", [transforms.RandomVerticalFlip(), transforms.Resize(400)])
def test_the_whole_is_kept_after_a_random_step_or_an_enlargement(fused, paths, first, tmp_path):
    steps = [first, transforms.RandomCrop(250), transforms.Resize(9)]
    dataset = Files(paths[:2], pil_loader, transforms.Compose(steps))
    assert epoch(dataset, cache=tmp_path) == (expected(dataset), (0, 2))
    assert 8 * WHOLE < size_of(tmp_path) < 9 * WHOLE


def drawn_on(image):
    ImageDraw.Draw(image).rectangle((0, 0, 200, 200), "white")
    return image


def poked(image):
    image.load()[200, 150] = image.load()[0, 0]
    return image


def thumbnail(image):
    image.thumbnail((90, 90))
    return image


USES = [
    drawn_on,
    poked,
    thumbnail,
    copy.copy,
    np.array,
    lambda one: pickle.loads(pickle.dumps(one)),
]


@pytest.mark.slow
@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("cached", [False, True])
def test_an_image_and_its_conversion_do_not_affect_each_other(fused, paths, use, cached, tmp_path):
    def both_ways(path):
        first, second = Image.open(path), Image.open(path)
        of_first, of_second = first.convert("RGB"), second.convert("RGB")
        used = use(first), use(of_second)
        return *used, VALIDATION(of_first), VALIDATION(of_second), second, first.fp

    cache = tmp_path if cached else False
    epoch(Files(paths, pil_loader, VALIDATION), cache=cache)
    dataset = Files(paths, both_ways)
    for _ in range(2):
        assert epoch(dataset, cache=cache)[0] == expected(dataset)


def test_a_fused_compose_reads_a_converted_image_without_a_copy(fused, paths):
    def is_copied(image):
        VALIDATION(image)
        return type(image._im) is not Deferred

    assert epoch(Files(paths, pil_loader, is_copied))[0] == [[False]] * 4


def test_text_after_a_pngs_pixels_is_there_without_decoding(fused, tmp_path):
    noise(400, 300).save(file := io.BytesIO(), "PNG")
    PngImagePlugin.putchunk(late := io.BytesIO(), b"tEXt", b"Title\0late")
    data = file.getvalue()
    (path := tmp_path / "late.png").write_bytes(data[:-12] + late.getvalue() + data[-12:])
    dataset = Files([path], pil_loader, transforms.Compose([transforms.Resize(20)]))
    epoch(dataset, cache=tmp_path / "cache")
    samples, counts = epoch(dataset, cache=tmp_path / "cache")
    assert (samples, counts) == (expected(dataset), (1, 0)) and "late" in str(samples)


def test_damage_is_raised_by_convert_or_reported_in_every_epoch(fused, tmp_path, monkeypatch):
    noise(400, 300).save(path := tmp_path / "cut.jpg")
    os.truncate(path, 30_000)

    def careful(path):
        try:
            return pil_loader(path)
        except OSError:
            return noise()

    dataset = Files([path], careful, VALIDATION)
    for _ in range(2):
        assert epoch(dataset, "auto", cache=tmp_path / "cache")[0] == expected(dataset)
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    for _ in range(2):
        loader = robustload.DataLoader(dataset, collate_fn=list, cache=tmp_path / "cache")
        assert len(list(loader)) == 1
        assert [fault.path for fault in loader.faults] == [str(path)]


@pytest.mark.slow
def test_a_changed_file_never_gives_the_old_or_another_files_pixels(fused, tmp_path):
    path, cache = tmp_path / "one.png", tmp_path / "cache"
    dataset = Files([path], pil_loader, VALIDATION)
    for seed in range(2):
        noise(400, 300, seed=seed).save(path)
        time.sleep(0.06)  # until the file system's clock would show a further change
        assert epoch(dataset, cache=cache) == (expected(dataset), (0, 1))

    def replace_the_file(image):
        noise(400, 300, seed=2).save(path)
        return image

    dataset = Files([path], pil_loader, replace_the_file)
    loader = robustload.DataLoader(dataset, collate_fn=list, cache=cache)
    if _platform.STATS_SHOW_EDITS:  # elsewhere the image holds the file's bytes
        assert list(loader) == [[[contents(pil_loader(path))]]]
        (retry,) = loader.faults
        assert "changed or removed after it was opened" in retry.message


def test_a_full_cache_costs_only_speed(fused, paths, tmp_path):
    dataset = Files(paths, pil_loader, VALIDATION)
    for _ in range(2):
        samples, counts = epoch(dataset, cache=tmp_path, cache_bytes=0)
        assert (samples, counts) == (expected(dataset), (0, 4))
