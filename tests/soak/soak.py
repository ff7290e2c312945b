"""Many epochs under random faults. Prints what it did as JSON, or fails an assertion.

Usage: soak.py FOLDER SAMPLES FAULTS SEED. Where FOLDER/quarantine is a small file system of its
own, some epochs run with it full.
"""

import gc
import json
import logging
import os
import random
import signal
import sys
import threading
import time
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path

import psutil
import torch
from support import loader as support

from robustload import DataLoader
from robustload._faults import policy

FILES = 2500
BAD = {101: "segv", 702: "exception", 1303: "hang", 1904: "none", 2405: "abort"}
PASSING = ["segv"] * 4 + ["eio"] * 4 + ["kill", "exit0", "bus", "hang", "exception"]
SCENES = ["plain", "persistent", "abandoned", "two loaders", "thread", "16 workers", "full disk"]


class Data(torch.utils.data.Dataset):
    """A planned fault strikes once for each of its tokens, which the first to come takes."""

    def __init__(self, folder):
        self.folder = folder

    def __len__(self):
        return FILES

    def sample_path(self, index):
        return f"{self.folder}/data/{index:03}.txt"

    def __getitem__(self, index):
        with open(self.sample_path(index)) as file:
            text = file.read()
        if text in support.FAULTS:
            return support.FAULTS[text]()
        with suppress(FileNotFoundError):
            for token in os.listdir(f"{self.folder}/plan/{index}"):
                os.rmdir(f"{self.folder}/plan/{index}/{token}")
                support.FAULTS[token.partition("-")[0]]()
        return torch.full((24, 24), float(text)), index, "x" * 900

    def plan(self, chance):
        fault, first = chance.choice(PASSING), chance.randrange(FILES - 3)
        burst = fault == "eio"
        for index in range(first, first + 1 + 2 * burst):
            tokens = Path(self.folder, "plan", str(index))
            if index not in BAD and not any(tokens.glob("*")):
                for number in range(1 + burst):
                    (tokens / f"{fault}-{number}").mkdir(parents=True)
        return fault


@contextmanager
def signals(chance, done, count):
    """Sends SIGKILL and SIGSTOP to this process's workers, at any moment."""
    over = threading.Event()
    plan = [(chance.expovariate(12), chance.random(), chance.random()) for _ in range(count)]

    def send():
        for pause, which, what in plan:
            if over.wait(pause):
                return
            number = signal.SIGSTOP if what < 0.2 else signal.SIGKILL
            with suppress(psutil.Error, IndexError):
                workers = psutil.Process().children()
                workers[int(which * len(workers))].send_signal(number)
                done[number.name] += 1

    sender = threading.Thread(target=send)
    sender.start()
    try:
        yield
    finally:
        over.set()
        sender.join()


@contextmanager
def full(directory):
    ballast = directory / "ballast"
    with suppress(OSError), open(ballast, "wb", buffering=0) as file:
        while os.path.ismount(directory):
            file.write(bytes(4096))
    yield
    ballast.unlink(missing_ok=True)


def check(batches, faults, whole):
    delivered = Counter()
    for images, indices, _ in batches:
        assert (images == indices.view(-1, 1, 1)).all(), "a batch was overwritten"
        delivered.update(indices.tolist())
    lost = [fault for fault in faults if fault.action not in ("retried", "rescued")]
    assert not (good := [fault for fault in lost if fault.index not in BAD]), good[:3]
    own_turns = delivered.copy()
    own_turns.subtract(fault.substitute for fault in lost)
    assert set(own_turns.values()) <= {0, 1}, "a sample came twice"
    if whole:
        assert (+own_turns).keys() == set(range(FILES)) - BAD.keys(), "a good sample is missing"
        assert sorted(fault.index for fault in lost) == sorted(BAD)
    return delivered.total()


def play(scene, dataset, directory, chance):
    """One scene. Returns the number of samples that were delivered."""

    def make(workers=2, **more):
        faults = []
        arguments = {"quarantine_dir": directory, "sample_timeout": 1, "on_fault": faults.append}
        size = chance.choice([8, 32, 50])
        return DataLoader(dataset, size, True, num_workers=workers, **arguments, **more), faults

    if scene == "two loaders":
        (one, its), (other, others) = make(), make(in_order=False)
        first, second = iter(one), iter(other)
        pairs = [(next(first, None), next(second, None)) for _ in range(FILES // 8 + 2)]
        batches = [[batch for batch in column if batch] for column in zip(*pairs, strict=True)]
        return check(batches[0], its, True) + check(batches[1], others, True)
    persistent = scene == "persistent" or (scene == "abandoned" and chance.random() < 0.5)
    loader, faults = make(16 if scene == "16 workers" else 2, persistent_workers=persistent)
    total = 0
    if scene in ("abandoned", "persistent"):
        steps = chance.randrange(1, len(loader)) if scene == "abandoned" else None
        total = check(islice(loader, steps), faults, steps is None)
        faults.clear()
    if scene == "thread":
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(check, loader, faults, True).result()
    if scene == "full disk":
        with full(directory):
            return check(loader, faults, True)
    return total + check(loader, faults, True)


def main(folder, samples, faults, seed):
    warnings.simplefilter("ignore")
    logging.getLogger("robustload").addHandler(logging.NullHandler())
    torch.set_num_threads(1)
    torch.multiprocessing.set_start_method("fork")  # so that every child is a worker
    # A worker that is stopped between batches would else get a timeout for each sample.
    policy.batch_timeout = lambda timeout, samples: 2 * timeout
    chance, dataset, directory = random.Random(seed), Data(folder), folder / "quarantine"
    paths = support.write_files(folder / "data", FILES, BAD)
    delivered = play("plain", dataset, directory, chance)
    gc.collect()
    before, memory = support.footprint(), psutil.Process().memory_info().rss
    done, scenes, began = Counter(), Counter(), time.monotonic()
    while delivered < samples or done.total() < faults or len(scenes) < len(SCENES):
        scene = SCENES[scenes.total() % len(SCENES)]
        scenes[scene] += 1
        done.update(dataset.plan(chance) for _ in range(2))
        with signals(chance, done, 3):
            delivered += play(scene, dataset, directory, chance)
        blamed = {entry["path"] for entry in support.records(directory, "entries")}
        assert blamed == {str(paths[index]) for index in BAD}, blamed
        for report in (directory / "crashes").iterdir():
            report.unlink()
    gc.collect()
    assert support.footprint() == before, (support.footprint(), before)
    grown = psutil.Process().memory_info().rss - memory
    assert grown < 40 * 2**20, f"memory grew by {grown} bytes"
    summary = {"samples": delivered, "faults": done, "scenes": scenes, "memory growth": grown}
    summary |= {"real full disk": os.path.ismount(directory)}
    print(json.dumps(summary | {"seconds": round(time.monotonic() - began)}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
