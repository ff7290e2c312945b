"""Datasets, readers and slow storage for the cache's tests. Importable by spawned workers."""

import errno
import io
import os
import sys
import threading
import time
from functools import partial
from pathlib import Path

import cv2
import imageio.v2
import imageio.v3
import numpy as np
import torch
import torchvision
from cv2 import imread as opencv_alias
from PIL import Image, ImageOps
from PIL.Image import open as pillow_alias
from torchvision.datasets.folder import pil_loader
from torchvision.io import decode_png, read_file
from torchvision.io import read_image as torchvision_alias

import robustload
from support.rescue import noise

LATENCY = 0.02


def _slow_opens(event, arguments):
    """Each open below a folder named `far` waits, and is logged beside that folder. In a thread
    that reads ahead, a file named `*hang*` never opens, and one named `*fail*` gives an error."""
    if event != "open" or not isinstance(path := arguments[0], str) or arguments[2] & 3:
        return
    top, far, name = path.partition(f"{os.sep}far{os.sep}")
    if not far:
        return
    ahead = threading.current_thread().name == "robustload-ahead"
    log = Path(top, f"opens-{os.getpid()}-{threading.get_ident()}")
    with log.open("a") as file:
        file.write(f"{'ahead' if ahead else 'sample'} {name}\n")
    time.sleep(600 if ahead and "hang" in name else LATENCY)
    if ahead and "fail" in name:
        raise OSError(errno.EIO, "Input/output error")


_is_slow = []


def slow_down_opens():
    """An audit hook lasts for the process, so it is added only once a test needs it."""
    if not _is_slow:
        _is_slow.append(sys.addaudithook(_slow_opens))


def take_opens(top):
    """Since the last call: the names that samples opened themselves, and those read ahead."""
    found = {"sample": [], "ahead": []}
    for log in top.glob("opens-*"):
        for line in log.read_text().splitlines():
            found[line.split()[0]].append(line.split()[1])
        log.unlink()
    return found["sample"], found["ahead"]


def settle():
    """Wait until files that were just written can be told by their times from a later change."""
    time.sleep(0.06)


def write_images(folder, count, suffix=".png", shape=(24, 32, 3)):
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"{number:03}{suffix}" for number in range(count)]
    for number, path in enumerate(paths):
        Image.fromarray(noise(*shape, seed=number)).save(path)
    settle()
    return paths


def facts(value):
    """All that a program can tell about a read's result, in a form that `==` compares."""
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, value.stride(), value.contiguous().numpy().tobytes()
    if isinstance(value, np.ndarray):
        flags = value.flags.writeable, value.flags.c_contiguous
        return type(value), value.dtype, value.shape, value.strides, flags, value.tobytes()
    if not isinstance(value, Image.Image):
        return value
    pixels = value.tobytes()
    names = ("format", "filename", "text", "n_frames", "readonly", "quantization", "tile")
    return (
        *(type(value), value.mode, value.size, pixels, repr(value.info), value.getpalette()),
        *(repr(getattr(value, name, None)) for name in names),
        getattr(value, "fp", None) is None,
        repr({int(tag): one for tag, one in value.getexif().items()}),
        value.convert("RGBA").tobytes() if value.mode in ("P", "L", "RGB") else None,
    )


def _pillow(path):
    return Image.open(path)


def _draft(path):
    image = Image.open(path)
    image.draft("L", (8, 8))
    return image


def _upright(path):
    with Image.open(path) as image:
        return ImageOps.exif_transpose(image)


def _last_frame(path):
    image = Image.open(path)
    image.load()
    image.seek(getattr(image, "n_frames", 1) - 1)
    return image


def _pillow_bytes(path):
    return Image.open(io.BytesIO(Path(path).read_bytes()))


def _torchvision(path, *args, **kwargs):
    return torchvision.io.read_image(path, *args, **kwargs)


def _torchcodec(source, **options):
    from torchcodec.decoders import decode_image

    return decode_image(source, **options)


def _opencv(path, *flags):
    return cv2.imread(path, *flags)


def _imdecode(path):
    return cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED)


def _imageio(path, **options):
    return imageio.v3.imread(path, **options)


def _imageio_v2(path):
    return imageio.v2.imread(path)


def _in_two_steps(path):
    return decode_png(read_file(path))


def _ours_from_bytes(path):
    return robustload.read_image(Path(path).read_bytes(), dtype=None)


def _opencv_unchanged(path):
    return _opencv(path, cv2.IMREAD_UNCHANGED)


READERS = {
    "pillow": _pillow,
    "pillow alias": lambda path: pillow_alias(path),
    "pillow draft": _draft,
    "pillow upright": _upright,
    "pillow last frame": _last_frame,
    "pillow bytes": _pillow_bytes,
    "pil_loader": pil_loader,
    "torchvision": _torchvision,
    "torchvision gray": partial(_torchvision, mode="GRAY", apply_exif_orientation=True),
    "torchvision alias": lambda path: torchvision_alias(path),
    "torchvision in two steps": _in_two_steps,
    "torchcodec": _torchcodec,
    "torchcodec bytes": lambda path: _torchcodec(Path(path).read_bytes(), mode="GRAY"),
    "opencv": _opencv,
    "opencv unchanged": _opencv_unchanged,
    "opencv bytes": _imdecode,
    "imageio": _imageio,
    "imageio gray": partial(_imageio, mode="L", rotate=True),
    "imageio v2": _imageio_v2,
    "read_image": robustload.read_image,
    "read_image sized": partial(robustload.read_image, mode="RGB", dtype=torch.float32, size=12),
    "read_image bytes": _ours_from_bytes,
    "open_image": robustload.open_image,
    "open_image sized": partial(robustload.open_image, mode="UNCHANGED", size=(9, 11)),
    "read_mask": robustload.read_mask,
}
ONE_OF_EACH = (
    "pillow",
    "torchvision",
    "torchcodec",
    "opencv",
    "imageio",
    "read_image",
    "open_image",
)


def with_opencvs_alias(path):
    return opencv_alias(path)


def unreachable(path):
    return cv2.imreadmulti(path)[1][0]


class Unnamed:
    """A user's dataset that does not name its files. A sample is the `facts` of one read."""

    def __init__(self, paths, read="pillow"):
        self.paths, self.read = [str(path) for path in paths], read

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        if f"{os.sep}far{os.sep}" in self.paths[index]:
            slow_down_opens()
        return facts(READERS.get(self.read, self.read)(self.paths[index]))


class Named(Unnamed):
    def sample_path(self, index):
        return self.paths[index]


class Augmented(Named):
    def __getitem__(self, index):
        crop = torchvision.transforms.RandomResizedCrop(8)
        return torch.from_numpy(np.array(crop(pil_loader(self.paths[index])))), index


def epoch(loader):
    """The samples of a loader whose `collate_fn` is `list`."""
    return [sample for batch in loader for sample in batch]


def cached(dataset, cache=True, **options):
    return robustload.DataLoader(dataset, 4, collate_fn=list, cache=cache, **options)


def uncached(dataset):
    return [dataset[index] for index in range(len(dataset))]


def counts(loader):
    return loader.stats.cache_hits, loader.stats.cache_misses
