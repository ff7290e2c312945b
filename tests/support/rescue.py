"""Damaged files, datasets that read them in the usual ways, and a listener that only records."""

import io
from contextlib import contextmanager

import numpy as np
from PIL import Image

from robustload._faults import trace
from robustload._readers import READERS as READERS
from robustload._readers import patch


class Recorder(trace.Context):
    def __init__(self, *, fallback=True, rescue=True, ban=frozenset()):
        self.fallback, self.rescue, self.ban = fallback, rescue, frozenset(ban)
        self.reads, self.notes, self.warnings = [], [], []
        self.failures, self.errors, self.causes, self.damaged, self.memo = [], [], [], [], {}

    def reading(self, path, decoder):
        self.reads.append((path, decoder))

    def failed(self, path, error):
        self.failures.append(path)
        self.errors.append(error)

    def tolerated(self, path, message, cause):
        self.damaged.append((path, cause))

    def banned(self, path):
        return self.ban

    def note(self, action, kind, message, path, cause):
        self.notes.append((action, kind, path))
        self.causes.append(cause)

    def warn(self, topic, message):
        self.warnings.append(message)


@contextmanager
def listening(**settings):
    """Run as if inside a load, by default a sample's second try, with a `Recorder` as context."""
    patch()
    outer, trace.current.context = trace.current.context, Recorder(**settings)
    try:
        yield trace.current.context
    finally:
        trace.current.context = outer


def noise(*shape, dtype=np.uint8, seed=0):
    return np.random.default_rng(seed).integers(0, np.iinfo(dtype).max, shape, dtype, True)


def png_bytes(pixels):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG")
    return buffer.getvalue()


def with_bad_checksum(png, chunk):
    """All the pixels are there. Every reader refuses this in IHDR; torchvision dies of IDAT."""
    start = png.index(chunk)
    at = start + 4 + int.from_bytes(png[start - 4 : start])
    return png[:at] + bytes([png[at] ^ 1]) + png[at + 1 :]


def read_with_pillow(path):
    return np.array(Image.open(path).convert("RGB"))


def read_with_torchvision(path):
    from torchvision.io import read_image

    return read_image(path).permute(1, 2, 0).numpy()


def read_with_torchcodec(path):
    from torchcodec.decoders import decode_image

    return decode_image(path).permute(1, 2, 0).numpy()


def read_with_opencv(path):
    import cv2

    return cv2.cvtColor(cv2.imread(path), cv2.COLOR_BGR2RGB)


def read_with_imageio(path):
    from imageio.v3 import imread

    return imread(path)


READS = (
    *(read_with_pillow, read_with_torchvision, read_with_torchcodec),
    *(read_with_opencv, read_with_imageio),
)


class Files:
    """A user's own dataset, of which the loader cannot know the files in advance."""

    def __init__(self, paths, read):
        self.paths, self.read = [str(path) for path in paths], read

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.read(self.paths[index]), index
