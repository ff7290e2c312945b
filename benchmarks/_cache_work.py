"""The work on which caches are compared. No two files have the same bytes."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchvision
from _workloads import numbered, read_jpegs
from PIL import Image
from torchvision import transforms
from torchvision.io import read_image
from torchvision.transforms import functional

import robustload


class Files(torch.utils.data.Dataset[Any]):
    """The user's own dataset. `prepare` is the same in every epoch, and `augment` is random."""

    def __init__(self, folder: Path, prepare: Callable[[str], Any], augment: Any) -> None:
        self.paths = sorted(map(str, (folder / "class").iterdir()))
        self.prepare, self.augment = prepare, augment

    def __len__(self) -> int:
        return len(self.paths)

    def sample_path(self, index: int) -> str:
        return self.paths[index]

    def __getitem__(self, index: int) -> Any:
        return self.augment(self.prepare(self.paths[index])), 0


@dataclass(frozen=True)
class Work:
    title: str
    batch_size: int
    stock: Files
    ours: dict[str, Any]
    """By a remark, the datasets that robustload loads. The first is the one with the goal."""
    is_light: bool = False
    """Once it is cached, a loader without workers may be the fastest."""


def _write(folder: Path, originals: list[bytes], suffix: str, count: int) -> Path:
    (folder / "class").mkdir(parents=True)
    for number in range(count):
        data = numbered(originals[number % len(originals)], number)
        (folder / "class" / f"{number:06}{suffix}").write_bytes(data)
    return folder


def _png(image: Image.Image) -> bytes:
    image.save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def in_pillow(path: str) -> Image.Image:
    return Image.open(path).convert("RGB")


def _at_256(path: str) -> torch.Tensor:
    return functional.pil_to_tensor(functional.resize(in_pillow(path), 256))


def _at_28(path: str, read: Any = None) -> torch.Tensor:
    image = (read or torchvision.io.read_image)(path)
    return functional.resize(image.float() / 65535, [28, 28])


def photo_dataset(folder: Path) -> Files:
    steps = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip()]
    return Files(folder, in_pillow, transforms.Compose([*steps, transforms.ToTensor()]))


def write_jpegs(data: Path, folder: Path, count: int) -> Path:
    return _write(folder, read_jpegs(data), ".jpg", count)


def jpegs(data: Path, folder: Path, scale: float) -> Work:
    dataset = photo_dataset(write_jpegs(data, folder, int(1024 * scale)))
    return Work("Pillow, JPEGs, `RandomResizedCrop`", 32, dataset, {"": dataset})


def pngs(data: Path, folder: Path, scale: float) -> Work:
    originals = [_png(in_pillow(io.BytesIO(photo))) for photo in read_jpegs(data)[::3]]
    dataset = photo_dataset(_write(folder, originals, ".png", int(640 * scale)))
    return Work("The same on PNGs", 32, dataset, {"": dataset})


def sized(data: Path, folder: Path, scale: float) -> Work:
    write_jpegs(data, folder, int(2048 * scale))
    augment = transforms.Compose([transforms.RandomCrop(224), transforms.RandomHorizontalFlip()])
    on_pillow = transforms.Compose([augment, transforms.PILToTensor()])
    tensors = partial(robustload.read_image, mode="RGB")
    ours = {
        "": robustload.ImageFolder(folder, augment, loader=tensors, size=256),
        "Pillow images": robustload.ImageFolder(folder, on_pillow, size=256),
    }
    return Work("`size=256`, uint8, crop and flip", 32, Files(folder, _at_256, augment), ours, True)


def small(data: Path, folder: Path, scale: float) -> Work:
    chance = np.random.default_rng(0)
    originals = [
        _png(Image.fromarray((chance.normal(3e4, 300, (h, w)) + 90 * np.arange(w)).astype("u2")))
        for h, w in [(50, 80), (66, 96)] * 50
    ]
    _write(folder, originals, ".png", int(5120 * scale))
    dataset, nothing = Files(folder, _at_28, transforms.Compose([])), transforms.Compose([])
    ours = {
        "": dataset,
        "`from torchvision.io import read_image`": Files(
            folder, partial(_at_28, read=read_image), nothing
        ),
        "`robustload.read_image(size=)`": Files(
            folder, partial(robustload.read_image, dtype=torch.float32, size=(28, 28)), nothing
        ),
    }
    return Work("Small 16-bit PNGs, `torchvision.io.read_image`", 64, dataset, ours, True)
