"""Seconds to the first batch of an epoch under each start method, and what a crash costs.

Each figure comes from a program of its own, which imports only torch and its loader. The loop
sleeps through each epoch, as it would wait for a GPU, for 1.5 times the first start. torch's loop
does not, since torch prepares nothing meanwhile. A crash's figure is the wait that the loop sees,
with the retry of the sample that crashes: the first of an epoch, or the last.
"""

import argparse
import json
import logging
import multiprocessing
import os
import statistics
import subprocess
import sys
import time

import torch
from _timing import table

WORKERS, BATCHES, LENGTH = 2, 8, 1.5


class Samples(torch.utils.data.Dataset):
    crash_at = None

    def __len__(self):
        return 32 * BATCHES

    def __getitem__(self, index):
        if index == self.crash_at:
            os.abort()
        return torch.full((3, 32, 32), index), index


def first_batch(loader):
    """The wait for it, and the rest of the epoch."""
    start = time.perf_counter()
    batches = iter(loader)
    next(batches)
    return time.perf_counter() - start, batches


def train(batches, seconds):
    """Sleep through the rest of an epoch. Returns the wait for its batches."""
    waited, start = 0.0, time.perf_counter()
    for _ in batches:
        waited += time.perf_counter() - start
        time.sleep(seconds / (BATCHES - 1))
        start = time.perf_counter()
    return waited


def measure(kind, method):
    multiprocessing.set_start_method(method)
    arguments = {"num_workers": 1 if kind == "torch, one worker" else WORKERS}
    make, ours = torch.utils.data.DataLoader, not kind.startswith("torch")
    if ours:
        from robustload import DataLoader as make

        logging.getLogger("robustload").addHandler(logging.NullHandler())
        arguments = {"isolate": True} if kind == "isolate" else arguments
    loader = make(Samples(), 32, **arguments)
    cold, batches = first_batch(loader)
    seconds = LENGTH * cold * ours
    train(batches, seconds)
    figures = {"cold": [cold], "later": []}
    for crash_at in (None, 32 * BATCHES - 1 if ours else None):
        loader.dataset.crash_at = crash_at
        wait, batches = first_batch(loader)
        figures["later"].append(wait)
        figures["late crash"] = [train(batches, seconds)]
    if ours:
        time.sleep(seconds)
        loader.dataset.crash_at = 0
        figures["early crash"] = [first_batch(loader)[0]]
    return figures


def apart(kind, method):
    command = [sys.executable, __file__, "--measure", kind, method]
    done = subprocess.run(command, input="", capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return json.loads(done.stdout)


def row(method, ours, theirs, rounds):
    runs = [(apart(ours, method), apart(theirs, method)) for _ in range(rounds)]

    def figures(side, name):
        return [figure for run in runs for figure in run[side][name]]

    def seconds(side, name):
        return f"{statistics.median(figures(side, name)):.3g} s"

    pairs = zip(figures(0, "later"), figures(1, "later"), strict=True)
    shares = sorted(own / other for own, other in pairs)
    return [
        method + (", `isolate`" if ours == "isolate" else ""),
        *(seconds(side, name) for name in ("cold", "later") for side in (1, 0)),
        f"{statistics.median(shares):.3f} ({shares[0]:.3f} to {shares[-1]:.3f})",
        seconds(0, "early crash"),
        seconds(0, "late crash"),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--methods", nargs="+", default=multiprocessing.get_all_start_methods())
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        print(json.dumps(measure(*arguments.measure)))
        return
    rows = [row(method, "robustload", "torch", arguments.rounds) for method in arguments.methods]
    if "spawn" in arguments.methods:
        rows.append(row("spawn", "isolate", "torch, one worker", arguments.rounds))
    header = ["start method", "first epoch: torch", "robustload", "later: torch", "robustload"]
    print(table([*header, "share of torch's", "crash at the start", "crash at the end"], rows))


if __name__ == "__main__":
    main()
