"""What rescue's contexts cost: to enter, and on reads that succeed. Takes a folder of JPEGs."""

import argparse
import statistics
import tempfile
import time
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import cv2
import imageio.v3
import torchvision
from _timing import alternate, table
from PIL import Image

from robustload._faults import trace
from robustload._rescue import guarding, routing, watching


class Idle:
    """A context that bans nothing, so that only the wrappers are timed."""

    rescue, fallback = True, False

    def reading(self, path, decoder):
        pass

    def banned(self, path):
        return ()


READS = {
    "cv2.imread": lambda path: cv2.imread(path),
    "Pillow": lambda path: Image.open(path).convert("RGB"),
    "torchvision": torchvision.io.read_image,
    "imageio": imageio.v3.imread,
}


def enter(context, times):
    start = time.thread_time()
    for _ in range(times):
        with context():
            pass
    return 1e6 * (time.thread_time() - start) / times


def entries():
    for context in (watching, guarding, routing):
        yield f"`{context.__name__}`", f"{min(enter(context, 500) for _ in range(20)):.1f}"
    aliases = [cv2.imread]
    yield "`routing`, with a new alias of `cv2.imread`", f"{enter(routing, 1):.0f}"
    yield "`routing`, again", f"{min(enter(routing, 500) for _ in range(20)):.1f}"
    aliases.clear()


def read_all(context, read, paths):
    with context():
        for path in paths:
            read(path)


def overhead(context, read, paths, rounds):
    rivals = {one: partial(read_all, one, read, paths) for one in (context, nullcontext)}
    seconds = alternate(rivals, rounds)
    ratios = [own / plain for own, plain in zip(*seconds.values(), strict=True)]
    return f"{statistics.median(ratios) - 1:+.1%}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--rounds", type=int, default=100)
    arguments = parser.parse_args()
    print(table(["entering and leaving", "µs"], entries()), "\n")
    trace.current.context, rows = Idle(), []
    with tempfile.TemporaryDirectory() as folder:
        for side in (64, 224, 500):
            paths = []
            for photo in sorted(arguments.photos.iterdir())[:20]:
                paths.append(f"{folder}/{side}-{len(paths)}.jpg")
                Image.open(photo).convert("RGB").resize((side, side)).save(paths[-1], quality=90)
            for name, read in READS.items():
                costs = [
                    overhead(one, read, paths, arguments.rounds) for one in (watching, guarding)
                ]
                rows.append([f"{name}, {side}×{side}", *costs])
    print(table(["clean JPEG", "`watching`", "`guarding`"], rows))


if __name__ == "__main__":
    main()
