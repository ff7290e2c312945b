"""The datasets that the loaders are compared on, each clean and with 1% of bad samples."""

import io as streams
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, PngImagePlugin
from torch.utils.data import Dataset
from torchvision import datasets, io, transforms
from torchvision.transforms import functional

import robustload


def is_bad(index: int) -> bool:
    return index % 100 == 37


class InMemory(Dataset[Any]):
    def __init__(self, length: int, bad: bool) -> None:
        self.length, self.bad = length, bad

    def __len__(self) -> int:
        return self.length


class Tensors(InMemory):
    def __init__(self, shape: tuple[int, ...], stored: int, length: int, bad: bool) -> None:
        super().__init__(length, bad)
        self.stored = stored
        self.images = torch.from_numpy(
            np.random.default_rng(0).random((stored, *shape), np.float32)
        )

    def __getitem__(self, index: int) -> Any:
        if self.bad and is_bad(index):
            raise ValueError("a damaged sample")
        return self.images[index % self.stored], index % 10


class Computed(InMemory):
    def __getitem__(self, index: int) -> Any:
        if self.bad and is_bad(index):
            raise ValueError("a damaged sample")
        return torch.full((3, 224, 224), float(index)), index % 10


class Records(InMemory):
    def __init__(self, length: int, bad: bool) -> None:
        super().__init__(length, bad)
        self.tokens = torch.arange(16000).view(1000, 16)
        self.features = np.ones((1000, 8), np.float32)

    def __getitem__(self, index: int) -> Any:
        if self.bad and is_bad(index):
            raise ValueError("a damaged sample")
        return {
            "tokens": self.tokens[index % 1000],
            "features": self.features[index % 1000],
            "id": index,
            "user": index % 997,
            "item": index % 89,
            "label": index % 10,
            "weight": index / 7,
            "time": index * 0.5,
            "clicked": index % 2 == 0,
        }


class Plankton(Dataset[Any]):
    def __init__(self, files: list[Path]) -> None:
        self.files = [str(file) for file in files]

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> Any:
        image = io.read_image(self.files[index]).float() / 65535
        return functional.resize(image, [28, 28]), index % 10


class Pairs(Dataset[Any]):
    def __init__(self, images: list[Path], masks: list[Path]) -> None:
        self.images, self.masks = list(map(str, images)), list(map(str, masks))

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> Any:
        image = Image.open(self.images[index]).convert("RGB").resize((256, 256), Image.BILINEAR)
        mask = Image.open(self.masks[index]).resize((256, 256), Image.NEAREST)
        return functional.to_tensor(image), torch.from_numpy(np.array(mask, np.int64))


@dataclass(frozen=True)
class Workload:
    title: str
    batch_size: int
    stock: Any
    """The user's own dataset."""
    ours: Any = None
    """The same samples from one of robustload's datasets, with `size=`."""


def numbered(original: bytes, number: int) -> bytes:
    """A JPEG or a PNG with a number in a comment, which makes it another image to a cache."""
    text = b"%08d" % number
    if original.startswith(b"\xff\xd8"):
        return original[:2] + b"\xff\xfe\0\x0a" + text + original[2:]
    chunk = streams.BytesIO()
    PngImagePlugin.putchunk(chunk, b"tEXt", b"Comment\0" + text)
    return original[:33] + chunk.getvalue() + original[33:]


def _spread(originals: list[bytes], folder: Path, suffix: str, count: int, bad: bool) -> list[Path]:
    """`count` files, as copies of a few. A bad one is cut off halfway."""
    folder.mkdir(parents=True)
    files = [folder / f"{number:06}{suffix}" for number in range(count)]
    for number, file in enumerate(files):
        data = numbered(originals[number % len(originals)], number)
        file.write_bytes(data[: len(data) // 2] if bad and is_bad(number) else data)
    return files


def _png(pixels: Any) -> bytes:
    Image.fromarray(pixels).save(buffer := streams.BytesIO(), "PNG")
    return buffer.getvalue()


def read_jpegs(data: Path) -> list[bytes]:
    files = sorted(
        file for file in (data / "photos").iterdir() if file.suffix.lower() in (".jpg", ".jpeg")
    )
    return [file.read_bytes() for file in files]


def photos(data: Path, folder: Path, bad: bool, count: int = 1280) -> Workload:
    _spread(read_jpegs(data), folder / "class", ".jpg", count, bad)
    augment = [transforms.RandomCrop(224), transforms.RandomHorizontalFlip()]
    stock = transforms.Compose([transforms.Resize(256), *augment, transforms.ToTensor()])
    ours = transforms.Compose([*augment, transforms.ConvertImageDtype(torch.float32)])
    reader = partial(robustload.read_image, mode="RGB")
    return Workload(
        f"{count:,} JPEG photos, resized and cropped",
        32,
        datasets.ImageFolder(folder, stock),
        robustload.ImageFolder(folder, ours, loader=reader, size=256),
    )


def small_pngs(data: Path, folder: Path, bad: bool) -> Workload:
    chance = np.random.default_rng(0)
    shapes = [(50, 80), (66, 96)] * 50
    pixels = [
        (chance.normal(30000, 300, shape) + 90 * np.arange(shape[1])).astype(np.uint16)
        for shape in shapes
    ]
    files = _spread([_png(one) for one in pixels], folder / "images", ".png", 12800, bad)
    table = folder / "labels.csv"
    table.write_text(
        "img_name,class\n" + "".join(f"{f.name},{n % 10}\n" for n, f in enumerate(files))
    )
    reader = partial(robustload.read_image, dtype=torch.float32)
    ours = robustload.CsvDataset(
        table, folder / "images", mode="GRAY", size=(28, 28), reader=reader
    )
    return Workload("12,800 small 16-bit PNGs", 64, Plankton(files), ours)


def segmentation(data: Path, folder: Path, bad: bool) -> Workload:
    originals = read_jpegs(data)
    images = _spread(originals, folder / "images", ".jpg", 800, bad)
    masks = []
    for file in images[: len(originals)]:
        width, height = Image.open(file).size
        rows, columns = np.indices((height, width))
        masks.append(_png(((rows // 90 + columns // 120) % 5).astype(np.uint8)))
    stock = Pairs(images, _spread(masks, folder / "masks", ".png", len(images), False))
    ours = robustload.SegmentationFolder(
        folder / "images", folder / "masks", labels=robustload.Mask(5), size=(256, 256)
    )
    return Workload("800 photos with their masks", 16, stock, ours)


def large(data: Path, folder: Path, bad: bool) -> Workload:
    return Workload("3,200 computed 3×224×224 floats", 64, Computed(3200, bad))


def tiny(data: Path, folder: Path, bad: bool) -> Workload:
    return Workload("60,000 tensors of 1×28×28", 32, Tensors((1, 28, 28), 1000, 60_000, bad))


def records(data: Path, folder: Path, bad: bool) -> Workload:
    return Workload("25,000 records of nine fields", 32, Records(25_000, bad))


WORKLOADS: dict[str, Callable[[Path, Path, bool], Workload]] = {
    "photos": photos,
    "segmentation": segmentation,
    "small PNGs": small_pngs,
    "large": large,
    "tiny": tiny,
    "records": records,
}
