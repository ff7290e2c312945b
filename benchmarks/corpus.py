"""How many files of a real corpus each library reads right, reads wrong in silence, or refuses.

Each library is called as its manual suggests for getting the stored pixels, upright. Every file is
read in a child process, because some decoders crash.

The result is compared with reference pixels. The libvips row needs `pyvips`.

Usage: python benchmarks/corpus.py [DATA] [--list]
"""

import argparse
import json
import os
import warnings
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import cv2
import imagecodecs
import imageio.v3
import numpy as np
import simplejpeg
import tifffile
import torch
import torchvision
from _timing import table
from PIL import Image, ImageOps

from robustload import read_image

OUTCOMES = ("right", "wrong in silence", "refused", "crashed")


def ours(path):
    return read_image(path, apply_exif_orientation=True, dtype=None).permute(1, 2, 0).numpy()


def pillow(path):
    image = ImageOps.exif_transpose(Image.open(path))
    mode = {"1": "L", "P": "RGB", "CMYK": "RGB"}.get(image.mode, image.mode)
    if "transparency" in image.info and mode in ("L", "RGB"):
        mode += "A"
    return np.asarray(image if mode == image.mode else image.convert(mode))


def opencv(path):
    pixels = cv2.imread(path, cv2.IMREAD_UNCHANGED)
    if pixels.ndim == 2 or pixels.shape[2] == 3:  # only these flags apply the orientation
        pixels = cv2.imread(path, cv2.IMREAD_ANYDEPTH | cv2.IMREAD_ANYCOLOR)
    return pixels if pixels.ndim == 2 else pixels[..., [2, 1, 0, 3][: pixels.shape[2]]]


def with_torchvision(path):
    image = torchvision.io.decode_image(path, apply_exif_orientation=True)
    return (image[0] if image.ndim == 4 else image).permute(1, 2, 0).numpy()


def with_simplejpeg(path):
    data = Path(path).read_bytes()
    gray = simplejpeg.decode_jpeg_header(data)[2] == "Gray"
    return simplejpeg.decode_jpeg(data, "GRAY" if gray else "RGB")


def libvips(path):
    import pyvips

    return pyvips.Image.new_from_file(path, fail_on="error").autorot().numpy()


READERS = {
    "robustload": ours,
    **({"libvips": libvips} if find_spec("pyvips") else {}),
    "Pillow": pillow,
    "OpenCV": opencv,
    "imagecodecs": imagecodecs.imread,
    "imageio": lambda path: imageio.v3.imread(path, index=0),
    "torchvision": with_torchvision,
    "simplejpeg (JPEG only)": with_simplejpeg,
    "tifffile (TIFF only)": lambda path: tifffile.imread(path, key=0),
}


def as_rgba(pixels):
    """Repeated grey and an opaque alpha are the same picture, so neither counts as wrong."""
    pixels = np.atleast_3d(pixels * np.uint8(255) if pixels.dtype == bool else pixels)
    if pixels.shape[2] % 2:
        white = np.iinfo(pixels.dtype).max if pixels.dtype.kind == "u" else 1
        pixels = np.dstack([pixels, np.full_like(pixels[..., :1], white)])
    return pixels[..., [0, 0, 0, 1]] if pixels.shape[2] == 2 else pixels


def judge(read, entry, data):
    try:
        pixels = read(str(data / "images" / entry["file"]))
    except Exception:
        return "refused" if entry["expect"] == "pixels" else "right"
    if entry["expect"] == "refuse" or pixels.ndim > 3:
        return "wrong in silence"
    reference = np.load(data / "references" / entry["reference"])["pixels"]
    if pixels.size != reference.size:
        pixels, reference = as_rgba(pixels), as_rgba(reference)
    pixels = np.atleast_3d(pixels * np.uint8(255) if pixels.dtype == bool else pixels)
    if pixels.shape != reference.shape:
        return "wrong in silence"
    close = np.abs(pixels.astype(float) - reference).mean() <= entry["tolerance"]
    return "right" if close else "wrong in silence"


def outcomes(read, entries, data):
    """Each file's outcome. A child works through the files, and a new one follows a crash."""
    found = []
    while len(found) < len(entries):
        out, into = os.pipe()
        if (child := os.fork()) == 0:
            try:
                os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
                for entry in entries[len(found) :]:
                    os.write(into, bytes([OUTCOMES.index(judge(read, entry, data))]))
            finally:
                os._exit(0)
        os.close(into)
        with open(out, "rb") as pipe:
            found += [OUTCOMES[code] for code in pipe.read()]
        if os.WIFSIGNALED(os.waitpid(child, 0)[1]):
            found.append("crashed")
        elif len(found) < len(entries):
            raise RuntimeError(f"could not judge {entries[len(found)]['file']}")
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    default = Path(__file__).resolve().parents[2] / "shared" / "data"
    parser.add_argument("data", nargs="?", type=Path, default=default)
    parser.add_argument("--list", action="store_true", help="name the files that are not right")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    lines = (args.data / "images" / "manifest.jsonl").read_text().splitlines()
    rows = []
    for name, read in READERS.items():
        only = {"JPEG": (".jpg", ".mpo"), "TIFF": (".tif", ".tiff")}
        suffixes = next((ends for format, ends in only.items() if format in name), "")
        entries = [entry for entry in map(json.loads, lines) if entry["file"].endswith(suffixes)]
        found = outcomes(read, entries, args.data)
        counts = Counter(found)
        rows.append((name, len(entries), *(counts[outcome] for outcome in OUTCOMES)))
        for entry, outcome in zip(entries, found, strict=True):
            if args.list and outcome != "right":
                print(f"{name}: {outcome}: {entry['file']}")
    print(table(["reader", "files", *OUTCOMES], rows))


if __name__ == "__main__":
    main()
