"""Readers that were bound before any patch, in the ways that programs bind them. All give RGB."""

from functools import partial

import cv2
import imageio.v2
import numpy as np
from cv2 import imdecode
from cv2 import imread as opencv_imread
from imageio.v3 import imread
from PIL import Image
from PIL.Image import open as open_image
from torchvision.datasets.folder import pil_loader
from torchvision.io import decode_image, decode_png, read_file, read_image


def pillow_imported(path):
    return np.array(open_image(path).convert("RGB"))


def pillow_as_a_default(path, read=Image.open):
    with open(path, "rb") as file:
        return np.array(read(file))


def pillow_in_torchvisions_loader(path):
    return np.array(pil_loader(path))


def torchvision_imported(path):
    return read_image(path).permute(1, 2, 0).numpy()


def torchvision_in_a_partial(path, read=partial(decode_image, mode="RGB")):  # noqa: B008
    return read(path).permute(1, 2, 0).numpy()


def torchvision_in_two_steps(path):
    return decode_png(read_file(path)).permute(1, 2, 0).numpy()


def imageio_imported(path):
    return imread(path)


def imageio_v2_as_a_default(path, read=imageio.v2.imread):
    return read(path)


def imread_imported(path):
    return cv2.cvtColor(opencv_imread(path), cv2.COLOR_BGR2RGB)


def imdecode_imported(path):
    return cv2.cvtColor(imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_COLOR), cv2.COLOR_BGR2RGB)


ALIASED = (
    pillow_imported,
    pillow_as_a_default,
    pillow_in_torchvisions_loader,
    torchvision_imported,
    torchvision_in_a_partial,
    torchvision_in_two_steps,
    imageio_imported,
    imageio_v2_as_a_default,
    imdecode_imported,
    imread_imported,
)
