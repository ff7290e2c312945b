"""Whole epochs of the usual torchvision recipes, start included, beside torch and its peers.

Every loader gets the user's own Pillow dataset and two cores, and all give the same samples. Takes
the data folder that has `photos`, and some five minutes on two cores.

Training is `RandomResizedCrop`, a flip, `ToTensor` and `Normalize` on 1,280 photos. Validation
begins with `Resize` and `CenterCrop`. The 12,800 arrays of 32×32 get a padded crop.

Where the goals are missed, `cProfile` in a worker shows this:

- Without the cache, opening and decoding take most of a photo's 4 ms. The kernel takes 0.5 ms.
- Warm training takes 2 ms: the kernel, torchvision's own random draws, Pillow's reading of the
  header, and one copy each out of the cache and into the batch.
- Warm validation takes 1.1 ms, of which the table takes 0.14 and stacking 0.1. The rest is spread
  over the header, the cache's look-ups and new shared buffers. Starting the workers is a seventh of
  the epoch. MONAI's `CacheDataset` is ahead because it keeps the finished floats in the main
  process, and runs none of the user's code.
- The arrays spend their time in Python: `Image.fromarray`, the draws, and each step's route.
"""

import argparse
import tempfile
from collections.abc import Callable, Iterable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import _peers
import numpy as np
from _cache_work import Files, in_pillow, write_jpegs
from _measure import apart
from _race import race
from _timing import speedup, table
from PIL import Image
from torchvision import transforms

from robustload import _fuse

Loaders = dict[str, Callable[[], Iterable[Any]]]
OURS, WARM, MONAI = "robustload", "robustload, warm cache", "MONAI `CacheDataset`, warm"
COLUMNS = (OURS, "SPDL", "Grain", WARM, MONAI)
FLOATS = [transforms.ToTensor(), transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))]
FLIP = transforms.RandomHorizontalFlip()
RECIPES = {
    "training": [transforms.RandomResizedCrop(224), FLIP, *FLOATS],
    "validation": [transforms.Resize(256), transforms.CenterCrop(224), *FLOATS],
    "small": [transforms.RandomCrop(32, padding=4), FLIP, *FLOATS],
}


class Arrays:
    """As torchvision's CIFAR10."""

    def __init__(self, count: int, transform: Any) -> None:
        self.data = np.random.default_rng(0).integers(256, size=(count, 32, 32, 3), dtype=np.uint8)
        self.transform = transform

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: int) -> Any:
        return self.transform(Image.fromarray(self.data[index])), index % 10


class Work(NamedTuple):
    title: str
    batch_size: int
    dataset: Any
    for_monai: Files | None = None
    """The same, with all that is the same in every epoch moved into `prepare`."""


def make_work(name: str, folder: Path, scale: float) -> Work:
    recipe = transforms.Compose(RECIPES[name])
    if name == "small":
        count = int(12_800 * scale)
        return Work(f"{count:,} 32×32 arrays, padded crop", 128, Arrays(count, recipe))
    for_monai = dataset = Files(folder, in_pillow, recipe)
    if name == "validation":
        for_monai = Files(folder, lambda path: recipe(in_pillow(path)), lambda tensor: tensor)
    return Work(f"{len(dataset):,} photos, {name}", 32, dataset, for_monai)


def warm(work: Work) -> Iterable[Any]:
    loader = _peers.ours(work.dataset, work.batch_size, cache=True)
    for _ in loader:
        pass
    return loader


def monai(work: Work, workers: int) -> Iterable[Any]:
    from _cache_peers import cache_dataset

    return cache_dataset(work.for_monai, work.batch_size, Path(), 2)(num_workers=workers)


def peers(work: Work) -> dict[str, Loaders]:
    """Each peer that is installed, in each of its settings."""
    found = {
        name: {key: partial(make, work.dataset, work.batch_size) for key, make in settings.items()}
        for name, settings in _peers.installed().items()
        if name in COLUMNS
    }
    if work.for_monai and find_spec("monai"):
        found[MONAI] = {f"{count} workers": partial(monai, work, count) for count in (0, 2)}
    return found


def measure(work: Work, rounds: int, with_peers: bool) -> list[str]:
    loaders: Loaders = {
        "torch": partial(_peers.stock, work.dataset, work.batch_size),
        OURS: partial(_peers.ours, work.dataset, work.batch_size),
    }
    if work.for_monai:
        loaders[WARM] = partial(warm, work)
    settings = {}
    for name, trials in (peers(work) if with_peers else {}).items():
        rates = race(trials, winner_only=True)
        settings[name] = best = max(rates, key=rates.get)
        loaders[name] = trials[best]
    runs = [race(loaders) for _ in range(rounds)]
    rates = {name: [run[name] for run in runs] for name in loaders}
    cells = {name: speedup(rates["torch"], rates[name]) for name in loaders}
    cells |= {name: f"{cells[name]}, {setting}" for name, setting in settings.items()}
    torchs = f"{np.median(rates['torch']):,.0f}"
    return [work.title, torchs, *(cells.get(name, "") for name in COLUMNS)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--rows", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of samples")
    parser.add_argument("--no-peers", action="store_true")
    args = parser.parse_args()
    print(apart(_fuse.describe), end="\n\n")  # compiled beforehand, but loaded within the epoch
    with tempfile.TemporaryDirectory() as scratch:
        folder = write_jpegs(args.data, Path(scratch), int(1280 * args.scale))
        works = (make_work(name, folder, args.scale) for name in args.rows)
        rows = [measure(work, args.rounds, not args.no_peers) for work in works]
    print(table(["work", "torch, samples/s", *COLUMNS], rows))


if __name__ == "__main__":
    main()
