"""How fast `read_image` is against each library, on one core, from the file to the pixels.

JPEG and TIFF are slower than the bare codec, by the cost of sniffing, checking and making a tensor.
With `size=`, the rival is Pillow with `Resize`, and the difference is from a full decode.

Usage: python benchmarks/images.py [DATA] [--rounds N] [--photos N] [--only TEXT]
"""

import argparse
import statistics
import tempfile
from functools import partial
from pathlib import Path

import cv2
import imagecodecs
import numpy as np
import simplejpeg
import tifffile
import torch
import torchvision
from _timing import alternate, speedup, table
from PIL import Image
from torchvision.transforms import v2

from robustload import open_image, read_image


def from_bytes(decode):
    def read(path):
        with open(path, "rb", buffering=0) as file:
            return decode(file.read())

    return read


def gray_tensor(path):
    return torch.from_numpy(PNG["imagecodecs"](path)).unsqueeze(0)


def gray_resized(size):
    resize = v2.Resize(size)
    return lambda path: resize(gray_tensor(path))


def pillow_resized(size):
    resize = v2.Resize(size)
    return lambda path: v2.functional.pil_to_tensor(resize(Image.open(path).convert("RGB")))


GENERAL = {
    "Pillow": lambda path: Image.open(path).load(),
    "OpenCV": partial(cv2.imread, flags=cv2.IMREAD_UNCHANGED),
}
TORCHVISION = {"torchvision": torchvision.io.decode_image}
PNG = {**GENERAL, **TORCHVISION, "imagecodecs": from_bytes(imagecodecs.png_decode)}
PNG8 = {**PNG, "imagecodecs (spng)": from_bytes(imagecodecs.spng_decode)}
JPEG = {
    **GENERAL,
    **TORCHVISION,
    "imagecodecs": from_bytes(imagecodecs.jpeg8_decode),
    "simplejpeg": from_bytes(simplejpeg.decode_jpeg),
}
TIFF = {
    **GENERAL,
    "imagecodecs": from_bytes(imagecodecs.tiff_decode),
    "tifffile": partial(tifffile.imread, maxworkers=1),
}


def deepen(photo):
    """The photo as 16-bit grey, with a sensor's noise in the low byte."""
    gray = np.asarray(photo.convert("L"), np.uint16)
    return Image.fromarray(gray << 8 | np.random.default_rng(0).integers(0, 256, gray.shape, "u2"))


def cases(data, folder, count):
    """Each case's name, a function that gives its files, our reader and the rivals."""
    jpegs = sorted(str(path) for path in (data / "photos").glob("*.[jJ][pP]*[gG]"))
    large = [str(path) for path in (data / "photos-large").glob("*.jpg")]

    def saved(name, change=lambda photo: photo, repeat=1, **options):
        def save():
            paths = [str(folder / f"{number}-{name}") for number in range(len(jpegs[:count]))]
            for source, path in zip(jpegs, paths, strict=False):
                pixels = np.asarray(Image.open(source).convert("RGB"))  # leaves the profile behind
                change(Image.fromarray(pixels)).save(path, **options)
            return paths * repeat

        return save

    stored = partial(read_image, dtype=None)
    small = saved("small.png", lambda photo: deepen(photo.resize((80, 50))), repeat=20)
    to_224 = partial(read_image, mode="RGB", size=224)
    stock = {"Pillow, Resize": pillow_resized(224)}
    return [
        ("8-bit RGB PNG", saved("rgb.png"), read_image, PNG8),
        ("8-bit grey PNG", saved("gray.png", lambda photo: photo.convert("L")), read_image, PNG8),
        ("16-bit grey PNG", saved("deep.png", deepen), stored, PNG),
        ("16-bit grey PNG, 80×50", small, stored, PNG),
        (
            "16-bit grey PNG, 80×50, as a tensor",
            small,
            stored,
            {**TORCHVISION, "imagecodecs, from_numpy": gray_tensor},
        ),
        (
            "16-bit grey PNG, 80×50, to 28×28",
            small,
            partial(read_image, size=(28, 28)),
            {"imagecodecs, Resize": gray_resized((28, 28))},
        ),
        ("JPEG", lambda: jpegs[: 3 * count], read_image, JPEG),
        ("LZW TIFF", saved("lzw.tif", compression="tiff_lzw"), read_image, TIFF),
        ("Deflate TIFF", saved("zip.tif", compression="tiff_adobe_deflate"), read_image, TIFF),
        ("Uncompressed TIFF", saved("raw.tif", repeat=4), read_image, TIFF),
        (
            "JPEG, `open_image`",
            lambda: jpegs[: 3 * count],
            open_image,
            {"Pillow, convert": lambda path: Image.open(path).convert("RGB")},
        ),
        ("JPEG to 224", lambda: jpegs, to_224, stock),
        ("12-megapixel JPEG to 224", lambda: large, to_224, stock),
    ]


def read_all(read, paths):
    for path in paths:
        read(path)


def race(name, paths, ours, rivals, rounds):
    readers = {"robustload": ours, **rivals}
    seconds = alternate({key: partial(read_all, f, paths) for key, f in readers.items()}, rounds)
    micros = {key: statistics.median(times) / len(paths) * 1e6 for key, times in seconds.items()}
    fastest, *others = sorted(rivals, key=micros.get)
    return (
        name,
        f"{micros['robustload']:.0f}",
        f"{fastest} {micros[fastest]:.0f}",
        speedup(seconds["robustload"], seconds[fastest]),
        ", ".join(f"{key} {micros[key]:.0f}" for key in others),
    )


def resize_error(name, paths):
    """How far `size=224` is from a full decode that is then resized, in levels of 255."""
    full = pillow_resized(224)
    errors = [(read_image(p, "RGB", size=224).float() - full(p)).abs().mean().item() for p in paths]
    return name, f"{statistics.mean(errors):.2f}", f"{max(errors):.2f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    default = Path(__file__).resolve().parents[2] / "shared" / "data"
    parser.add_argument("data", nargs="?", type=Path, default=default)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--photos", type=int, default=16, help="photos saved in each format")
    parser.add_argument("--only", default="", help="run the cases whose name holds this")
    args = parser.parse_args()
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    rows, errors = [], []
    with tempfile.TemporaryDirectory() as folder:
        for name, files, ours, rivals in cases(args.data, Path(folder), args.photos):
            if args.only in name:
                paths = files()
                rows.append(race(name, paths, ours, rivals, args.rounds))
                if name.endswith("to 224"):
                    errors.append(resize_error(name, paths))
    print(table(["file", "robustload, µs", "fastest rival, µs", "speed-up", "others, µs"], rows))
    if errors:
        print()
        print(table(["difference from a full decode", "mean, of 255", "worst file's mean"], errors))


if __name__ == "__main__":
    main()
