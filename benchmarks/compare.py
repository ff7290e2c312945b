"""Run robustload beside every peer that is installed: whole epochs in turns, and faults.

With --write, the tables in docs/benchmarks.md and the chart beside it are replaced. The page gets
the medians; the ranges and each peer's settings are only printed. Takes a quarter of an hour.

The work is 1,280 JPEG photos, resized and cropped; 800 photos with masks; 12,800 small 16-bit PNGs;
3,200 computed 3×224×224 floats ("large"); 60,000 tensors of 1×28×28 ("tiny"); and 25,000 records of
nine fields. Each loader runs its first epoch, start included, in a new process and in turns of 50
ms. The loop reads every page of each batch. "Its datasets" give the same samples with `size=`, so
the cache keeps them resized. Memory includes the benchmark's own process.

Each peer has the fastest of its ordinary settings. The page has torchdata 0.11, SPDL 0.8 and Grain
0.2.19. "The floor" is the dataset's own `__getitem__` on one core, times two. Only fusing, the
cache and `size=` can pass it, since they do less work.

With 1% of bad samples, each hundredth file is cut in half, or its sample raises. The first run
records the files, and the next starts with their entries. A fault costs about a millisecond, which
halves the rate of samples that take microseconds.

In the table of faults, each loader has two worker processes and the dataset as it is, and
robustload has `sample_timeout=2`. "Hung" means no end within 20 s.

These short cuts stay because a row is slower without them, in paired runs past an epoch's start:

- comparing the memory of random generators: 1.4× on tiny samples and records;
- polling before a wait, and packing a flat batch: 1.2× and 1.1× on the same;
- keeping formatted stacks: 1.15× on tiny samples with 1% bad;
- the fast path for plain PNGs: 1.15× on small PNGs.
"""

import argparse
import math
import re
import statistics
import tempfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import _peers
import numpy as np
import torch
from _faults import fault_table
from _measure import apart, peak_memory
from _race import race
from _timing import speedup, table
from _workloads import WORKLOADS, Workload, is_bad

from robustload import DataLoader

ROOT = Path(__file__).resolve().parents[1]
OURS, CACHED = "robustload", "robustload, warm cache"
DATASETS, DATASETS_CACHED = "its datasets", "its datasets, warm cache"
BAD, BAD_AGAIN, FLOOR = "first run", "next run", "the floor"
Loaders = dict[str, Callable[[], Iterable[Any]]]


class Result(NamedTuple):
    title: str
    rates: dict[str, list[float]]
    """By rival, the samples a second of each round."""
    settings: dict[str, str]
    """By peer, its fastest."""
    memory: dict[str, int]

    def ratio(self, name: str, other: str = "torch") -> float:
        return statistics.median(own / theirs for own, theirs in self._pairs(name, other))

    def spread(self, name: str, other: str = "torch") -> str:
        pairs = self._pairs(other, name) if name in self.rates else []
        return speedup(*zip(*pairs, strict=True)) if pairs else ""

    def _pairs(self, name: str, other: str) -> list[tuple[float, float]]:
        """Of the rounds that both finished."""
        pairs = zip(self.rates[name], self.rates[other], strict=True)
        return [pair for pair in pairs if not math.isnan(sum(pair))]

    def best_peer(self) -> str:
        return max(filter(self.spread, self.settings), key=self.ratio)


def _own_work(work: Workload) -> Iterator[list[Any]]:
    """No loader at all: one worker's share of the samples is loaded and dropped."""
    for index in range(0, len(work.stock), _peers.WORKERS):
        work.stock[index]
    yield [np.empty(len(work.stock))]


def _warm(dataset: Any, size: int) -> Iterable[Any]:
    loader = _peers.ours(dataset, size, cache=True)
    for _ in loader:
        pass
    return loader


def _quarantining(bad: Workload, scratch: Path, *, met_before: bool) -> Iterable[Any]:
    """With `met_before`, the directory has what a whole epoch would have left."""
    folder = tempfile.mkdtemp(dir=scratch)
    if met_before:
        pairs = [i + step for i in filter(is_bad, range(len(bad.stock))) for step in (-1, 0)]
        options = {"sampler": pairs, "quarantine_dir": folder, "max_bad": None}
        apart(lambda: len(list(DataLoader(bad.stock, 2, on_error="skip", **options))))
    return _peers.ours(bad.stock, bad.batch_size, quarantine_dir=folder)


def fastest_settings(work: Workload) -> dict[str, str]:
    found = {}
    for name, settings in _peers.installed().items():
        trials = {key: partial(make, work.stock, work.batch_size) for key, make in settings.items()}
        rates = race(trials, winner_only=True)
        found[name] = max(rates, key=rates.get)
    return found


def measure(clean: Workload, bad: Workload, scratch: Path, rounds: int) -> Result:
    size, settings, peers = clean.batch_size, fastest_settings(clean), _peers.installed()
    loaders: Loaders = {
        "torch": partial(_peers.stock, clean.stock, size),
        OURS: partial(_peers.ours, clean.stock, size),
    }
    memory = {name: apart(partial(peak_memory, make)) for name, make in loaders.items()}
    loaders |= {
        name: partial(peers[name][one], clean.stock, size) for name, one in settings.items()
    }
    loaders[BAD] = partial(_quarantining, bad, scratch, met_before=False)
    if clean.ours is not None:
        loaders[BAD_AGAIN] = partial(_quarantining, bad, scratch, met_before=True)
        loaders[CACHED] = partial(_warm, clean.stock, size)
        loaders[DATASETS] = partial(_peers.ours, clean.ours, size)
        loaders[DATASETS_CACHED] = partial(_warm, clean.ours, size)
        loaders[FLOOR] = partial(_own_work, clean)
    runs = []
    for number in range(rounds):
        torch.manual_seed(number)  # torch's samplers give all rivals the same order
        runs.append(race(loaders))
    rates = {name: [run[name] for run in runs] for name in loaders}
    return Result(clean.title, rates, settings, memory)


def summary(results: dict[str, Result]) -> str:
    """The page's table, which has only the medians."""

    def times(one: Result, name: str, other: str = "torch") -> str:
        return f"{one.ratio(name, other):.2f}×" if one.spread(name, other) else ""

    names = [OURS, CACHED, DATASETS, DATASETS_CACHED, *_peers.installed()]
    rows = [[name, *(times(one, name) for one in results.values())] for name in names]
    for name in ("torch", OURS):
        rows.append([f"{name}, MB", *(f"{one.memory[name] >> 20:,}" for one in results.values())])
    rows.append(["with 1% bad", *(times(one, BAD, OURS) for one in results.values())])
    return table(["", *results], rows)


def details(results: dict[str, Result]) -> dict[str, str]:
    def cell(one: Result, name: str) -> str:
        return ", ".join(filter(None, [one.spread(name), one.settings.get(name)]))

    names = [OURS, CACHED, DATASETS, DATASETS_CACHED, *_peers.installed(), FLOOR]
    rows = [[name, *(cell(one, name) for one in results.values())] for name in names]
    rates = (statistics.median(one.rates["torch"]) for one in results.values())
    rows.append(["torch, samples/s", *(f"{rate:,.0f}" for rate in rates)])
    bad = [
        [key, one.spread(BAD, OURS), one.spread(BAD_AGAIN, OURS)] for key, one in results.items()
    ]
    return {
        "ranges": table(["", *results], rows),
        "bad samples": table(["work", BAD, BAD_AGAIN], bad),
    }


def chart(results: dict[str, Result]) -> None:
    from _chart import draw

    bars = {
        one.title: {
            "robustload, import swapped": one.ratio(OURS),
            **({"with cache=True": one.ratio(CACHED)} if CACHED in one.rates else {}),
            **({"and our dataset": one.ratio(DATASETS_CACHED)} if CACHED in one.rates else {}),
            f"best other: {one.best_peer()}": one.ratio(one.best_peer()),
            "torch": 1.0,
        }
        for one in results.values()
    }
    draw(bars, ROOT / "docs" / "speed.png")


def write_section(name: str, text: str) -> None:
    page = ROOT / "docs" / "benchmarks.md"
    between = re.compile(f"(?<=<!-- {name} -->\n).*?(?=<!-- end -->)", re.DOTALL)
    written, found = between.subn(lambda _: f"{text}\n", page.read_text(), count=1)
    if not found:
        raise SystemExit(f"{page} has no table between <!-- {name} --> and <!-- end -->")
    page.write_text(written)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = [*WORKLOADS, "faults"]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument(
        "--data", type=Path, default=ROOT.parent / "shared" / "data", help="holds photos/"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--write", action="store_true", help="speed needs all the workloads")
    arguments = parser.parse_args()
    torch.set_num_threads(1)

    def publish(name: str, text: str, complete: bool) -> None:
        print(f"\n{name}\n\n{text}\n", flush=True)
        if arguments.write and complete:
            write_section(name, text)

    results = {}
    for name in (name for name in arguments.only if name in WORKLOADS):
        if name in ("photos", "segmentation") and not (arguments.data / "photos").is_dir():
            print(f"{name}: left out, since {arguments.data / 'photos'} is absent")
            continue
        with tempfile.TemporaryDirectory() as scratch:
            make = partial(WORKLOADS[name], arguments.data)
            clean, bad = make(Path(scratch, "clean"), False), make(Path(scratch, "bad"), True)
            results[name] = one = measure(clean, bad, Path(scratch), arguments.rounds)
        print(f"{name}: {one.spread(OURS)}", flush=True)
    complete = results.keys() == WORKLOADS.keys()
    if results:
        for name, text in details(results).items():
            publish(name, text, complete=False)
        publish("loaders", summary(results), complete)
    if arguments.write and complete:
        chart(results)
    if "faults" in arguments.only:
        publish("faults", table(*fault_table()), complete=True)


if __name__ == "__main__":
    main()
