"""Time and memory to open a large table, COCO file and YOLO folder, and a tenth of each.

Each figure comes from a forked process of its own, so that one run's heap never serves another.
The peers are the csv module, which only splits the table into rows, pycocotools, and a loop that
splits each label file into numbers. Linux only.
"""

import argparse
import contextlib
import csv
import ctypes
import gc
import io
import json
import multiprocessing
import os
import random
import resource
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import psutil
from _timing import speedup, table
from PIL import Image
from pycocotools.coco import COCO

from robustload import CsvDataset, DetectionDataset

LINKS_PER_FILE = 50_000


def make_images(folder, count):
    """Hard links, of which a file can have only so many."""
    folder.mkdir()
    for start in range(0, count, LINKS_PER_FILE):
        first = f"{folder}/{start:08}.png"
        Image.new("RGB", (64, 48)).save(first)
        for index in range(start + 1, min(start + LINKS_PER_FILE, count)):
            os.link(first, f"{folder}/{index:08}.png")


def make_table(path, count, extension):
    with open(path, "w") as file:
        file.write("image,label\n")
        file.writelines(f"{n:08}{extension},class {n * 7 % 1000}\n" for n in range(count))


def make_coco(path, count):
    """Four objects to an image, each with an outline of eight points."""
    rng = random.Random(0)
    shapes = [[round(rng.uniform(1, 24), 2) for _ in range(16)] for _ in range(1000)]
    images = [
        {"id": n, "file_name": f"{n:08}.png", "height": 48, "width": 64} for n in range(count)
    ]
    annotations = [
        {
            "id": n,
            "image_id": rng.randrange(count),
            "category_id": n % 80 + 1,
            "bbox": shapes[n % 1000][:4],
            "segmentation": [shapes[n % 1000]],
            "area": 100.5,
            "iscrowd": 0,
        }
        for n in range(4 * count)
    ]
    categories = [{"id": n + 1, "name": f"class {n}"} for n in range(80)]
    document = {"images": images, "annotations": annotations, "categories": categories}
    path.write_text(json.dumps(document))


def make_yolo(root, count):
    """Four boxes to an image."""
    root.mkdir()
    make_images(root / "images", count)
    (root / "labels").mkdir()
    for n in range(count):
        lines = (f"{(n + k) % 80} 0.3{k} 0.5{n % 97} 0.25 0.125\n" for k in range(4))
        (root / "labels" / f"{n:08}.txt").write_text("".join(lines))


def yolo_numbers(folder):
    return [list(map(float, path.read_text().split())) for path in folder.iterdir()]


def csv_rows(path):
    with open(path, newline="") as file:
        return list(csv.reader(file))


def measure(load):
    """Seconds, megabytes at the peak, and megabytes that stay."""
    process = psutil.Process()
    before, start = process.memory_info().rss, time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        loaded = load()
    seconds = time.perf_counter() - start
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    held = process.memory_info().rss
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    del loaded
    return seconds, (peak - before) / 1e6, (held - before) / 1e6


def apart(function, *arguments):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(function, arguments)


def row(name, ours, peer, theirs, rounds):
    runs = [(apart(measure, ours), apart(measure, theirs)) for _ in range(rounds)]
    own, other = (list(zip(*side, strict=True)) for side in zip(*runs, strict=True))
    figures = [
        f"{statistics.median(seconds):.2f} s, {max(peak):.0f} MB peak, {max(held):.0f} MB held"
        for seconds, peak, held in (own, other)
    ]
    return [name, figures[0], f"{peer}: {figures[1]}", speedup(own[0], other[0])]


def rows(root, scale, rounds):
    count = int(1_000_000 * scale)
    images, path = root / "images", root / "labels.csv"
    make_images(images, count)
    for extension, note in ((".png", ""), ("", ", names without extension")):
        make_table(path, count, extension)
        ours, theirs = partial(CsvDataset, path, images), partial(csv_rows, path)
        yield row(f"CSV, {count:,} rows{note}", ours, "csv module", theirs, rounds)
    path = root / "coco.json"
    apart(make_coco, path, count // 10)
    ours, theirs = partial(DetectionDataset, images, path), partial(COCO, str(path))
    yield row(f"COCO, {count // 10:,} images", ours, "pycocotools", theirs, rounds)
    make_yolo(root := root / "yolo", count // 20)
    ours = partial(DetectionDataset, root / "images", root / "labels")
    theirs = partial(yolo_numbers, root / "labels")
    yield row(f"YOLO, {count // 20:,} images", ours, "a loop", theirs, rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1, help="1 is a million rows")
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    results = []
    for scale in (arguments.scale / 10, arguments.scale):
        with tempfile.TemporaryDirectory() as root:
            results.append(list(rows(Path(root), scale, arguments.rounds)))
    lines = [line for pair in zip(*results, strict=True) for line in pair]
    print(table(["input", "robustload", "peer", "speed against the peer"], lines))


if __name__ == "__main__":
    main()
