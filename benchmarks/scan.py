"""How fast `robustload scan` is, what its leak check costs, what a rescan saves, and its memory.

The times leave out imports, which add about 4 s to a first scan. The check for leaks is timed
inside scans of two splits.

Usage: python benchmarks/scan.py [DATA] [--rounds N] [--files N]
"""

import argparse
import contextlib
import io
import itertools
import multiprocessing
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
from _timing import alternate, speedup, table
from PIL import Image

from robustload._cli import main as command
from robustload._scan.files import probe
from robustload._scan.files.copies import Copies

WORKERS = 2
# The kernel's peak for a child starts from its parent's, so the child reports its own.
MEASURED = """
import re, resource, sys
from robustload._cli import main
main(sys.argv[1:])
own = int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1])
print(own * 1024, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)
"""


def decode(path):
    with Image.open(path) as image:
        image.load()


def with_pillow(root):
    paths = [os.path.join(folder, name) for folder, _, names in os.walk(root) for name in names]
    with multiprocessing.get_context("fork").Pool(WORKERS) as pool:
        pool.map(decode, paths, chunksize=32)


def scan(root, *options):
    with contextlib.redirect_stdout(io.StringIO()):
        command(["scan", str(root), "--workers", str(WORKERS), *map(str, options)])


def fill(root, originals, count, link=False):
    for number, original in zip(range(count), itertools.cycle(originals)):
        file = root / f"class{number % 10}" / f"{number:06}{original.suffix}"
        file.parent.mkdir(parents=True, exist_ok=True)
        (os.link if link else shutil.copyfile)(original, file)
    return root


def speed(photos, scratch, files, rounds):
    sets = {"JPEG photos": (photos, files), "8-bit PNG": ([], files // 2)}
    sets["16-bit grey PNG"] = ([], files // 2)
    for number, photo in enumerate(photos[:12]):
        image = Image.open(photo).convert("RGB")
        grain = np.random.default_rng(number).integers(0, 256, image.size[::-1], np.uint16)
        deep = Image.fromarray(np.asarray(image.convert("L")) * np.uint16(256) + grain)
        for name, picture in {"8-bit PNG": image, "16-bit grey PNG": deep}.items():
            sets[name][0].append(scratch / f"{name} {number}.png")
            picture.save(sets[name][0][-1])
    for name, (originals, count) in sets.items():
        root = fill(scratch / name, originals, count)
        seconds = alternate(
            {"ours": partial(scan, root), "theirs": partial(with_pillow, root)}, rounds
        )
        rates = [f"{count / statistics.median(times):,.0f}" for times in seconds.values()]
        yield f"{count:,} {name}", *rates, speedup(seconds["ours"], seconds["theirs"])


def leak_check(photos, scratch, files):
    """The share of a scan's CPU time that goes into fingerprints and their comparison."""
    spent = multiprocessing.Value("d")

    def counted(function):
        def call(*arguments):
            start = time.process_time()
            result = function(*arguments)
            with spent.get_lock():
                spent.value += time.process_time() - start
            return result

        return call

    def deep(image):
        grain = np.random.default_rng(0).integers(0, 256, image.size[::-1], np.uint16)
        return Image.fromarray(np.asarray(image.convert("L")) * np.uint16(256) + grain)

    kinds = {
        "JPEG photos": ("jpg", lambda image: image, files),
        "8-bit PNG": ("png", lambda image: image, files // 4),
        "16-bit grey PNG": ("png", deep, files // 4),
        "32×32 PNG": ("png", lambda image: image.resize((32, 32)), files),
    }
    random = np.random.default_rng(0)
    for name, (suffix, change, count) in kinds.items():
        root = scratch / f"splits of {name}"
        for number, photo in zip(range(count), itertools.cycle(photos)):
            file = root / ("val" if number % 5 == 0 else "train") / str(number % 7)
            file.mkdir(parents=True, exist_ok=True)
            image = Image.open(photo).convert("RGB")
            corner = (random.random(2) * image.size * 0.2).tolist()  # so that all files differ
            image = image.resize(image.size, box=(*corner, *image.size))
            change(image).save(file / f"{number}.{suffix}", quality=90, compress_level=1)
        scan(root)
        with (
            mock.patch.object(probe, "fingerprint", counted(probe.fingerprint)),
            mock.patch.object(Copies, "add", counted(Copies.add)),
            mock.patch.object(Copies, "findings", counted(Copies.findings)),
        ):
            spent.value, start = 0, sum(os.times()[:4])
            for _ in range(3):
                scan(root)
            share = spent.value / (sum(os.times()[:4]) - start)
        yield f"{count:,} {name}", f"{share:.1%}", f"{spent.value / (3 * count) * 1e6:.0f} µs"


def timed(*arguments):
    start = time.perf_counter()
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode > 1 or "Traceback" in done.stderr:
        raise SystemExit(done.stderr)
    return time.perf_counter() - start, done.stdout


def whole_commands(scratch):
    """As typed in a shell, so with the time that Python and the imports take."""
    originals = sorted((scratch / "JPEG photos").glob("*/*"))
    root, quarantine = fill(scratch / "linked", originals, 10_000, link=True), scratch / "q"
    words = ["-m", "robustload", "scan", root, "--workers", WORKERS, "--quarantine-dir", quarantine]
    first = timed(*words)[0]
    again = statistics.median(timed(*words)[0] for _ in range(3))
    yield "first scan of 10,000 photos", f"{first:.2f} s"
    yield "rescan", f"{again:.2f} s ({first / again:.1f}× faster)"
    for words in (["--help"], ["report", quarantine]):
        seconds = statistics.median(timed("-m", "robustload", *words)[0] for _ in range(3))
        yield f"`robustload {words[0]}`", f"{seconds:.2f} s"


def memory(scratch):
    """Every file differs, and has only 16×16 pixels so that the run is short."""
    root, peaks, written = scratch / "many", [], 0
    random = np.random.default_rng(0)
    for count in (10_000, 100_000):
        for number in range(written, count):
            folder = root / f"class{number % 100}"
            if number < 100:
                folder.mkdir(parents=True)
            (folder / f"image_{number:08}.pgm").write_bytes(b"P5 16 16 255\n" + random.bytes(256))
        written = count
        words = ["scan", root, "--workers", WORKERS, "--quarantine-dir", scratch / f"q{count}"]
        peaks.append(timed("-c", MEASURED, *words)[1].splitlines()[-1].split())
    for name, small, large in zip(("main process", "a worker"), *peaks, strict=True):
        growth = (int(large) - int(small)) / 90_000
        yield f"memory from 10,000 to 100,000 files, {name}", f"{growth:.0f} bytes a file"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    default = Path(__file__).resolve().parents[2] / "shared" / "data"
    parser.add_argument("data", nargs="?", type=Path, default=default)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--files", type=int, default=1600)
    args = parser.parse_args()
    photos = sorted(p for p in (args.data / "photos").iterdir() if p.suffix.lower()[:3] == ".jp")
    if not photos:
        parser.error(f"there are no JPEG files in {args.data / 'photos'}")
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        header = ["files", "scan, files/s", "Pillow pool, files/s", "speed-up"]
        print(f"{WORKERS} processes each, after the imports:\n")
        print(
            table(header, speed(photos, scratch, args.files, args.rounds)), end="\n\n", flush=True
        )
        header = ["files", "leak check, share of CPU time", "for each file"]
        print(table(header, leak_check(photos, scratch, args.files)), end="\n\n", flush=True)
        print(table(["whole command", "result"], [*whole_commands(scratch), *memory(scratch)]))


if __name__ == "__main__":
    main()
