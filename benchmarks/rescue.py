"""What the patched readers add to a read that succeeds. Takes a folder of JPEGs.

OpenCV pays the most on small images, since its JPEGs are checked for made-up pixels.
"""

import argparse
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import cv2
import imageio.v3
import torchvision
from _timing import alternate, table
from PIL import Image
from torchcodec import decoders

from robustload import _readers
from robustload._faults import trace

READS = {
    "OpenCV": lambda path: cv2.imread(path),
    "Pillow": lambda path: Image.open(path).convert("RGB"),
    "torchvision": torchvision.io.read_image,
    "torchcodec": decoders.decode_image,
    "imageio": imageio.v3.imread,
}


def microseconds(work):
    start = time.thread_time()
    work()
    return 1e6 * (time.thread_time() - start)


def read_all(context, read, paths):
    trace.current.context = context
    for path in paths:
        read(path)
    trace.current.context = None


def overhead(read, paths, rounds):
    """Inside a load whose context does nothing, against outside one."""
    inside = trace.Context()
    inside.rescue = True
    rivals = {one: partial(read_all, one, read, paths) for one in (inside, None)}
    ratios = [own / plain for own, plain in zip(*alternate(rivals, rounds).values(), strict=True)]
    return f"{statistics.median(ratios) - 1:+.1%}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--rounds", type=int, default=100)
    arguments = parser.parse_args()
    alias = cv2.imread
    calls = [("first, with an alias of `cv2.imread`", microseconds(_readers.patch))]
    calls.append(("later", min(microseconds(_readers.patch) for _ in range(100))))
    assert alias == cv2.imread
    print(table(["`patch()`", "µs"], [(name, f"{took:.0f}") for name, took in calls]), "\n")
    sides, rows = (64, 224, 500), {name: [name] for name in READS}
    with tempfile.TemporaryDirectory() as folder:
        for side in sides:
            paths = []
            for photo in sorted(arguments.photos.iterdir())[:20]:
                paths.append(f"{folder}/{side}-{len(paths)}.jpg")
                Image.open(photo).convert("RGB").resize((side, side)).save(paths[-1], quality=90)
            for name, read in READS.items():
                rows[name].append(overhead(read, paths, arguments.rounds))
    print(table(["clean JPEG", *(f"{side}×{side}" for side in sides)], rows.values()))


if __name__ == "__main__":
    main()
