"""Photos from a dataset that leaks, and from one with a long Python list, under a real limit.

Each run is a program of its own in a new cgroup, which takes Linux and the right to make one. The
price of staying within the limit is the speed against a run with no limit and no replacement.
Both datasets grow fast enough to reach the limit in seconds. The price falls with that rate: each
new worker copies the list's pages again. The case "neither" gives the price of watching alone.

The page's figures are for 3,200 photos under a limit of 1,350 MB.
"""

import argparse
import json
import logging
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from _timing import speedup, table
from _workloads import photos

import robustload

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.workers import memory_limit

MB = 2**20
CASES = ("leak", "long list", "neither")


class Growing(torch.utils.data.Dataset):
    """A leak keeps every sample, of 0.6 MB. With the list, a sample reads 80 of its annotations."""

    def __init__(self, images, case, length):
        self.images, self.case, self.length = images, case, length
        self.kept = []
        count = 2_500_000 if case == "long list" else 0
        self.annotations = [f"{number:080}" for number in range(count)]

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        image, label = self.images[index % len(self.images)]
        if self.case == "leak":
            self.kept.append(image)
        elif self.case == "long list":
            label = sum(map(len, random.choices(self.annotations, k=80)))
        return image, label


def measure(kind, case, data, scratch, samples):
    logging.getLogger("robustload").addHandler(logging.NullHandler())
    make = torch.utils.data.DataLoader if kind == "torch" else robustload.DataLoader
    unwatched = {"max_worker_memory": None} if kind == "unwatched" else {}
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        dataset = Growing(photos(data, Path(folder), bad=False).stock, case, samples)
        loader = make(dataset, 32, True, num_workers=2, multiprocessing_context="fork", **unwatched)
        start, busy = time.perf_counter(), processor_seconds()
        assert sum(len(images) for images, _ in loader) == samples
        seconds, busy = time.perf_counter() - start, processor_seconds() - busy
    causes = [fault.cause for fault in getattr(loader, "faults", ())]
    assert set(causes) <= {"memory"}, causes
    return {"seconds": seconds, "busy": busy, "replaced": len(causes)}


def processor_seconds():
    return sum(
        sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    )


def apart(kind, case, limit):
    """`None` where the kernel killed the program or one of torch's workers."""
    with memory_limit(limit or 2**50) as prefix, tempfile.TemporaryDirectory() as scratch:
        if prefix is None:
            raise SystemExit("This process may not make a memory cgroup.")
        command = [sys.executable, *sys.argv, "--measure", kind, case, "--scratch", scratch]
        done = subprocess.run([*prefix, *command], capture_output=True, text=True)
    if done.returncode == -9 or "Killed" in done.stderr:
        return None
    if done.returncode:
        raise RuntimeError(done.stderr)
    return json.loads(done.stdout)


def row(case, limit, rounds):
    theirs = apart("torch", case, limit)
    runs = [(apart("auto", case, limit), apart("unwatched", case, None)) for _ in range(rounds)]
    if not all(own for own, _ in runs):
        return [case, "finishes" if theirs else "killed", "killed", "", ""]
    replaced = statistics.median(own["replaced"] for own, _ in runs)
    speeds = [
        speedup(*([run[side][clock] for run in runs] for side in (0, 1)))
        for clock in ("seconds", "busy")
    ]
    return [case, "finishes" if theirs else "killed", f"{replaced:g} replacements", *speeds]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path("../shared/data"))
    parser.add_argument("--limit", type=int, default=1350, help="in MB")
    parser.add_argument("--samples", type=int, default=3200)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--cases", nargs="+", default=CASES[:2], choices=CASES)
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    parser.add_argument("--scratch", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        print(
            json.dumps(
                measure(*arguments.measure, arguments.folder, arguments.scratch, arguments.samples)
            )
        )
        return
    rows = [row(case, arguments.limit * MB, arguments.rounds) for case in arguments.cases]
    print(table(["case", "torch", "robustload", "speed", "speed in processor time"], rows))


if __name__ == "__main__":
    main()
