"""Other libraries' caches, each set up for its best speed.

Each keeps all that is the same in every epoch, resizing included, as raw pixels. MONAI's datasets
run under torch's loader, which collates faster than MONAI's.
"""

import os
import sys
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from _cache_work import Files
from PIL import Image

os.environ.update(LITDATA_DISABLE_VERSION_CHECK="1", LITDATA_CHECK_UPDATES="0")
os.environ.pop("LIGHTNING_APP_EXTERNAL_URL", None)

import litdata
import monai


class _Kept(monai.transforms.Transform):
    """MONAI keeps the result of the leading transforms that are of its own class."""

    def __init__(self, step: Any) -> None:
        self._step = step

    def __call__(self, item: Any) -> Any:
        return self._step(item)


def _chain(prepare: Any, augment: Any) -> Any:
    steps = [_Kept(prepare), lambda image: (augment(image), 0)]
    return monai.transforms.Compose(steps, map_items=False)


def cache_dataset(files: Files, batch_size: int, folder: Path, helpers: int) -> Any:
    """It holds Pillow's own images, and hands them out without a copy."""
    dataset = monai.data.CacheDataset(
        files.paths,
        _chain(files.prepare, files.augment),
        num_workers=helpers,
        progress=False,
        copy_cache=False,
    )
    return partial(torch.utils.data.DataLoader, dataset, batch_size, shuffle=True)


def persistent_dataset(files: Files, batch_size: int, folder: Path, helpers: int) -> Any:
    """It fills during the first epoch, and saves only tensors."""
    from_pillow = isinstance(files.prepare(files.paths[0]), Image.Image)

    def prepare(path: str) -> torch.Tensor:
        image = files.prepare(path)
        return torch.from_numpy(np.array(image)) if from_pillow else image

    def augment(image: torch.Tensor) -> Any:
        return files.augment(Image.fromarray(image.numpy()) if from_pillow else image)

    dataset = monai.data.PersistentDataset(
        files.paths, _chain(prepare, augment), folder, reset_ops_id=False, weights_only=False
    )
    return partial(torch.utils.data.DataLoader, dataset, batch_size, shuffle=True)


def _record(prepare: Any, path: str) -> dict[str, Any]:
    return {"image": prepare(path), "label": 0}


def _sample(augment: Any, record: dict[str, Any]) -> Any:
    return augment(record["image"]), record["label"]


def streaming_dataset(files: Files, batch_size: int, folder: Path, helpers: int) -> Any:
    """Uncompressed chunks. litdata shuffles within a few chunks, not over the whole dataset."""
    for name in ("DATA_OPTIMIZER_CACHE_FOLDER", "DATA_OPTIMIZER_DATA_CACHE_FOLDER"):
        os.environ[name] = f"{folder}-{name}"
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # its workers print
    litdata.optimize(
        partial(_record, files.prepare),
        files.paths,
        str(folder),
        chunk_bytes="64MB",
        num_workers=helpers,
        start_method="fork",
        verbose=False,
    )
    dataset = litdata.StreamingDataset(
        str(folder), shuffle=True, transform=partial(_sample, files.augment)
    )
    return partial(litdata.StreamingDataLoader, dataset, batch_size=batch_size)


PEERS = {
    "MONAI `CacheDataset`": cache_dataset,
    "MONAI `PersistentDataset`": persistent_dataset,
    "litdata": streaming_dataset,
}
"""Each takes the user's dataset, the batch size, an empty folder and how many threads or processes
may prepare. It gives a function that takes `num_workers` and makes a loader."""
