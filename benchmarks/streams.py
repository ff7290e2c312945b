"""Hugging Face and WebDataset streams: a resume late in an epoch, and the cost of a clean epoch.

The resume is from 90% of an epoch of 100 shards of JPEG files, beside torchdata's
StatefulDataLoader. Its figure is the CPU time from `load_state_dict` to the first batch. "Exact"
says whether the rest of the epoch is that of the unbroken run. There are no workers, so all the
work is in this process, and the rivals take turns.

A shard has 500 files, and a shuffle's buffer holds 1,000. torchdata is quicker on Hugging Face's
shuffle because it drops that buffer. A clean epoch, of 400×400 JPEGs or of bare numbers, pays for
running each stage on one sample at a time, with a copy of its input.
"""

import argparse
import io
import itertools
import logging
import os
import statistics
import tempfile
import time
from pathlib import Path

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")

import datasets
import numpy as np
import torch
import webdataset
from _timing import table
from PIL import Image
from torchdata.stateful_dataloader import StatefulDataLoader
from torchvision import transforms

import robustload

BATCH = 32
AUGMENT = transforms.Compose([transforms.RandomResizedCrop(64), transforms.ToTensor()])
decoded = []


def jpeg(number, side):
    pixels = np.random.default_rng(number).integers(0, 256, (side // 8, side // 8, 3), np.uint8)
    Image.fromarray(pixels).resize((side, side)).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def write(folder, shards, size, side):
    folder.mkdir()
    pictures = [jpeg(number, side) for number in range(64)]
    features = datasets.Features(image=datasets.Image(), id=datasets.Value("int64"))
    for shard in range(shards):
        numbers = range(shard * size, (shard + 1) * size)
        with webdataset.TarWriter(str(folder / f"{shard:03}.tar")) as tar:
            for number in numbers:
                tar.write({"__key__": str(number), "jpg": pictures[number % 64], "cls": number})
        rows = {"image": [{"bytes": pictures[number % 64]} for number in numbers], "id": numbers}
        rows = datasets.Dataset.from_dict(rows, features)
        rows.to_parquet(folder / f"{shard:03}.parquet", batch_size=100)
    return folder


def augment(image):
    decoded.append(None)
    return AUGMENT(image)


def from_tars(folder, buffer, images=True):
    names = sorted(map(str, folder.glob("*.tar")))
    data = webdataset.WebDataset(names, shardshuffle=100, seed=0).shuffle(buffer, seed=0)
    if not images:
        return data.to_tuple("cls").map_tuple(int)
    return data.decode("pil").to_tuple("cls", "jpg").map_tuple(None, augment)


def from_parquet(folder, buffer, images=True):
    names = sorted(map(str, folder.glob("*.parquet")))
    rows = datasets.load_dataset(
        "parquet", data_files=names, split="train", streaming=True, cache_dir=folder / "cache"
    )
    rows = rows.shuffle(seed=0, buffer_size=buffer) if buffer else rows
    if not images:
        return rows.select_columns("id").map(lambda row: {"id": row["id"] + 1})
    return rows.map(lambda row: {"image": augment(row["image"])})


def ids(batches):
    return [(batch["id"] if isinstance(batch, dict) else batch[0]).tolist() for batch in batches]


def resume_rows(name, build, batches, rounds):
    kinds = {"robustload": robustload.DataLoader, "torchdata": StatefulDataLoader}
    saved, figures = {}, {rival: [] for rival in kinds}
    for rival, kind in kinds.items():
        running = iter(loader := kind(build(), BATCH))
        ids(itertools.islice(running, batches))
        saved[rival] = loader.state_dict(), ids(running)
    for _, (rival, kind) in itertools.product(range(rounds), kinds.items()):
        loader, (state, rest) = kind(build(), BATCH), saved[rival]
        decoded.clear()
        start = time.process_time()
        loader.load_state_dict(state)
        first = next(running := iter(loader))
        seconds, count = time.process_time() - start, len(decoded)
        later = ids([first, *running])
        lost = len(set(itertools.chain(*rest)) - set(itertools.chain(*later)))
        figures[rival].append((seconds, count, "yes" if later == rest else f"no, {lost} lost"))
    for rival, runs in figures.items():
        yield name, rival, f"{statistics.median(run[0] for run in runs):.2f} s", *runs[0][1:]


def clean_row(name, build, rounds):
    kinds, seconds = (robustload.DataLoader, torch.utils.data.DataLoader), []
    for _ in range(rounds + 1):
        pair = []
        for kind in kinds:
            loader, start = kind(build(), BATCH), time.process_time()
            count = sum(map(len, ids(loader)))
            pair.append((time.process_time() - start) / count * 1e6)
        seconds.append(pair)
    ours, theirs = zip(*seconds[1:], strict=True)
    ratio = statistics.median(one / other for one, other in seconds[1:])
    return name, *(f"{statistics.median(one):.0f} µs" for one in (theirs, ours)), f"{ratio:.2f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shard-size", type=int, default=500)
    parser.add_argument("--buffer", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=["resume", "clean"])
    arguments = parser.parse_args()
    size, buffer, rounds = arguments.shard_size, arguments.buffer, arguments.rounds
    logging.disable(logging.WARNING)
    datasets.disable_progress_bars()
    datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as top:
        if arguments.only != "clean":
            folder = write(Path(top, "resume"), 100, size, 64)
            streams = {
                "WebDataset, shuffled": lambda: from_tars(folder, buffer),
                "Hugging Face": lambda: from_parquet(folder, 0),
                "Hugging Face, shuffled": lambda: from_parquet(folder, buffer),
            }
            rows = (resume_rows(*one, 90 * size // BATCH, rounds) for one in streams.items())
            header = ["stream", "loader", "to the first batch", "images decoded", "exact"]
            print(table(header, itertools.chain(*rows)), end="\n\n")
        if arguments.only != "resume":
            photos, tiny = (
                write(Path(top, "photos"), 4, 100, 400),
                write(Path(top, "tiny"), 10, 500, 8),
            )
            streams = {
                "WebDataset, 400 × 400 JPEG": lambda: from_tars(photos, 100),
                "Hugging Face, 400 × 400 JPEG": lambda: from_parquet(photos, 100),
                "WebDataset, a number": lambda: from_tars(tiny, buffer, images=False),
                "Hugging Face, a number": lambda: from_parquet(tiny, buffer, images=False),
            }
            rows = [clean_row(*one, rounds) for one in streams.items()]
            print(table(["clean epoch, CPU a sample", "torch", "robustload", "ratio"], rows))


if __name__ == "__main__":
    main()
