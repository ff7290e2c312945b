"""The loader without workers, huge pages, slow samples, a large quarantine, crashes and memory.

Without workers the ratios leave out the start. Tiny samples there pay about 40 µs a batch for the
snapshot of the random state, the watch on the readers, `stats` and `last_batch`.

Huge pages save most of the time of making and freeing shared buffers. That does not show in a first
epoch on a virtual machine whose host must first back each page that has lain idle.

Slow samples are one in a hundred that waits 50 times the usual 2 ms, under four or eight workers.
Idle workers then go further ahead, but each batch still goes to the worker that torch gives it to.
A large batch evens out the slow samples by itself.
"""

import ctypes
import logging
import statistics
import tempfile
import time
import timeit
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any
from unittest import mock

import _peers
import torch
from _measure import apart, pss, touch
from _timing import alternate, speedup, table
from _workloads import Computed, Records, Tensors

from robustload._faults.quarantine import Entry, Quarantine


class Crashing(Tensors):
    def __init__(self, times: int, folder: str) -> None:
        super().__init__((1, 28, 28), 100, 2000, bad=False)
        self.times, self.tally = times, Path(folder, "tries")

    def __getitem__(self, index: int) -> Any:
        if index == 1000:
            with self.tally.open("ab") as tally:
                tally.write(b".")
            if self.tally.stat().st_size <= self.times:
                ctypes.string_at(0)
        return super().__getitem__(index)


def epoch_with_crashes(times: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        list(_peers.ours(Crashing(times, folder), 32, quarantine_dir=folder))


def peak_memory(make: _peers.Make, dataset: Tensors, size: int) -> int:
    peak, every = 0, len(dataset) // size // 10
    for step, batch in enumerate(make(dataset, size)):
        touch(batch)
        if step % every == every // 2:
            peak = max(peak, pss())
    return peak


def without_workers() -> str:
    """Short turns in one process, since the difference is smaller than a busy machine's noise."""
    rows = []
    for name, dataset, size, turn in (
        ("tiny", Tensors((1, 28, 28), 1000, 400_000, bad=False), 32, 100),
        ("large", Tensors((3, 224, 224), 128, 7000, bad=False), 64, 1),
        ("records", Records(400_000, bad=False), 32, 100),
    ):
        loaders = {"ours": _peers.ours(dataset, size, 0), "torch": _peers.stock(dataset, size, 0)}
        turns = {key: partial(_take, iter(loader), turn) for key, loader in loaders.items()}
        seconds = alternate(turns, 100)
        rows.append([name, speedup(seconds["ours"], seconds["torch"])])
    return table(["`num_workers=0`", "against torch"], rows)


def epochs_in_a_row() -> str:
    """Each turn is four whole epochs of large batches, of which the first is not counted."""

    def turn(make: _peers.Make) -> list[float]:
        loader = make(Computed(3200, bad=False), 64)
        return timeit.repeat(lambda: _take(loader, len(loader) + 1), number=1, repeat=4)[1:]

    huge, small, theirs = [], [], []
    for _ in range(3):
        huge += turn(_peers.ours)
        with mock.patch("robustload._platform.posix.memory._wants_huge_pages", return_value=False):
            small += turn(_peers.ours)
        theirs += turn(_peers.stock)
    rows = [["as shipped", speedup(huge, theirs)], ["without huge pages", speedup(small, theirs)]]
    return table(["3,200 computed floats, later epochs", "against torch"], rows)


class Uneven(Tensors):
    """Samples wait, as on remote storage, and one in a hundred takes 50 times as long."""

    def __getitem__(self, index: int) -> Any:
        time.sleep(0.1 if index % 100 == 37 else 0.002)
        return super().__getitem__(index)


def stragglers() -> str:
    dataset, rows = Uneven((1, 28, 28), 100, 3200, bad=False), []
    for workers, size in ((4, 8), (8, 8), (4, 32)):
        makers = {"ours": _peers.ours, "torch": _peers.stock}
        loaders = {key: make(dataset, size, workers) for key, make in makers.items()}
        seconds = alternate({key: partial(list, loader) for key, loader in loaders.items()}, 5)
        rows.append([workers, size, speedup(seconds["ours"], seconds["torch"])])
    return table(["workers", "batch size", "against torch"], rows)


def first_batch_with_entries(count: int) -> str:
    with tempfile.TemporaryDirectory() as folder:
        for number in range(count):
            entry = Entry(f"{folder}/{number}.jpg", 1, 1, "crash", "skipped", "died", True)
            Quarantine(folder).add(entry)

        def first_batch() -> None:
            next(iter(_peers.ours(Computed(64, bad=False), 4, quarantine_dir=folder)))

        seconds = statistics.median(alternate({"": first_batch}, 5)[""])
    return f"With {count:,} entries in quarantine, the first batch comes after {seconds:.2f} s."


def _take(batches: Any, count: int) -> None:
    for batch in islice(batches, count):
        touch(batch)


def main() -> None:
    torch.set_num_threads(1)
    print(without_workers(), "\n")
    print(epochs_in_a_row(), "\n")
    print(stragglers(), "\n")
    print(first_batch_with_entries(50_000), "\n")
    logging.getLogger("robustload").addHandler(logging.NullHandler())
    rows = []
    for name, shape, size, batches in (
        ("tiny", (1, 28, 28), 32, 300),
        ("large", (3, 224, 224), 64, 30),
    ):
        for loader, make in (("robustload", _peers.ours), ("torch", _peers.stock)):
            datasets = (Tensors(shape, 128, size * batches * times, bad=False) for times in (1, 10))
            peaks = [apart(partial(peak_memory, make, dataset, size)) for dataset in datasets]
            rows.append([f"{name}, {batches} batches", loader, *(peak >> 20 for peak in peaks)])
    print(table(["epoch", "loader", "peak PSS, MB", "at ten times the length"], rows), "\n")

    cases = {"none": 0, "once": 1, "every time": 1000}
    seconds = alternate(
        {name: partial(epoch_with_crashes, times) for name, times in cases.items()}, 7
    )
    medians = {name: statistics.median(runs) for name, runs in seconds.items()}
    rows = [[name, f"{medians[name] - medians['none']:.2f}"] for name in ("once", "every time")]
    print(table(["a sample segfaults", "seconds added to the epoch"], rows))


if __name__ == "__main__":
    main()
