"""Write the demo's images, and the code of a dataset for them that knows nothing of robustload."""

import os
import sys
from importlib import import_module, invalidate_caches, resources
from pathlib import Path
from types import ModuleType

import numpy as np
from numpy.typing import NDArray
from PIL import Image

CLASSES = ("bar", "disc", "ring")
PER_CLASS = 160
BAD_CHECKSUM = Path("disc", "007.png")
TRUNCATED = Path("ring", "042.png")


def write_images(root: Path) -> None:
    """16-bit grey PNGs of many sizes, two of them damaged."""
    random = np.random.default_rng(0)
    for name in CLASSES:
        (root / name).mkdir(parents=True)
        for number in range(PER_CLASS):
            Image.fromarray(_shape(name, random)).save(root / name / f"{number:03}.png")
    data = bytearray((root / BAD_CHECKSUM).read_bytes())
    data[-13] ^= 1  # The last byte before the end chunk is the pixel data's checksum.
    (root / BAD_CHECKSUM).write_bytes(data)
    os.truncate(root / TRUNCATED, (root / TRUNCATED).stat().st_size // 2)


def write_dataset_code(folder: Path) -> ModuleType:
    """Copy the dataset's module to `folder` and import that copy.

    A report shows the line of the user's own code, and code inside robustload is not that.
    """
    name = "robustload_demo"
    (folder / f"{name}.py").write_bytes((resources.files(__package__) / f"{name}.py").read_bytes())
    sys.path.insert(0, str(folder))
    sys.modules.pop(name, None)
    invalidate_caches()
    return import_module(name)


def _shape(name: str, random: np.random.Generator) -> NDArray[np.uint16]:
    height, width = random.integers(40, 80, 2)
    y = np.linspace(-1, 1, height)[:, None] + random.uniform(-0.2, 0.2)
    x = np.linspace(-1, 1, width)[None, :] + random.uniform(-0.2, 0.2)
    radius, angle = random.uniform(0.4, 0.7), random.uniform(0, np.pi)
    inside = np.hypot(x, y) < radius
    if name == "ring":
        inside &= np.hypot(x, y) > 0.6 * radius
    elif name == "bar":
        inside &= abs(x * np.cos(angle) + y * np.sin(angle)) < 0.12
    pixels = 8000 + 45000 * inside + random.normal(0, 3000, inside.shape)
    return np.asarray(pixels.clip(0, 65535), np.uint16)
