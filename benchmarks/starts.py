"""Seconds to the first batch of an epoch under each start method, and what a crash costs.

Each figure comes from a program of its own, which imports only torch and its loader. The loop
sleeps through each epoch, as it would wait for a GPU, for twice the time of the first start.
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

WORKERS, BATCHES, EPOCHS = 2, 8, 3


class Samples(torch.utils.data.Dataset):
    crash_at = None

    def __len__(self):
        return 32 * BATCHES

    def __getitem__(self, index):
        if index == self.crash_at:
            os.abort()
        return torch.full((3, 32, 32), index), index


def epoch(loader, seconds=None):
    """The wait for the first batch, and the wait for all later ones."""
    start = time.perf_counter()
    batches = iter(loader)
    next(batches)
    first = time.perf_counter() - start
    pause, start, slept = (seconds or 2 * first) / BATCHES, time.perf_counter(), 0.0
    for _ in batches:
        before = time.perf_counter()
        time.sleep(pause)
        slept += time.perf_counter() - before
    return first, time.perf_counter() - start - slept


def measure(kind, method):
    multiprocessing.set_start_method(method)
    arguments = {"num_workers": 1 if kind == "torch, one worker" else WORKERS}
    make = torch.utils.data.DataLoader
    if not kind.startswith("torch"):
        from robustload import DataLoader as make

        logging.getLogger("robustload").addHandler(logging.NullHandler())
        arguments = {"isolate": True} if kind == "isolate" else arguments
    loader = make(Samples(), 32, **arguments)
    cold = epoch(loader)[0]
    later = [epoch(loader, 2 * cold) for _ in range(EPOCHS - 1)]
    figures = {"cold": cold, "later": statistics.mean(first for first, _ in later)}
    if not kind.startswith("torch"):
        usual = statistics.mean(map(sum, later))
        for name, index in (("late crash", 32 * BATCHES - 1), ("early crash", 0)):
            loader.dataset.crash_at = index
            figures[name] = max(sum(epoch(loader, 2 * cold)) - usual, 0)
            time.sleep(cold)
    return figures


def apart(kind, method):
    command = [sys.executable, __file__, "--measure", kind, method]
    done = subprocess.run(command, input="", capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return json.loads(done.stdout)


def row(method, ours, theirs, rounds):
    runs = [(apart(ours, method), apart(theirs, method)) for _ in range(rounds)]

    def seconds(side, name):
        return f"{statistics.median(run[side][name] for run in runs):.3g} s"

    shares = sorted(own["later"] / other["later"] for own, other in runs)
    return [
        method + (", `isolate`" if ours == "isolate" else ""),
        *(seconds(side, name) for name in ("cold", "later") for side in (1, 0)),
        f"{statistics.median(shares):.3f} ({shares[0]:.3f} to {shares[-1]:.3f})",
        seconds(0, "early crash"),
        seconds(0, "late crash"),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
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
