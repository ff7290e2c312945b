"""Run robustload beside every peer that is installed: whole epochs in turns, and faults.

With --write, the tables in docs/benchmarks.md and the chart beside it are replaced.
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
        apart(lambda: len(list(DataLoader(bad.stock, 2, **options))))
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


def tables(results: dict[str, Result]) -> dict[str, str]:
    def times(result: Result, name: str) -> str:
        return f"{result.ratio(name):.1f}×" if name in result.rates else ""

    glance = [
        [
            one.title,
            *(times(one, name) for name in (OURS, CACHED, DATASETS_CACHED)),
            f"{times(one, one.best_peer())} {one.best_peer()}",
        ]
        for one in results.values()
    ]
    ways = ["import swapped", "with `cache=True`", "and our dataset", "best other loader"]

    def cell(one: Result, name: str) -> str:
        return ", ".join(filter(None, [one.spread(name), one.settings.get(name)]))

    names = [OURS, CACHED, DATASETS, DATASETS_CACHED, *_peers.installed(), FLOOR]
    rows = [[name, *(cell(one, name) for one in results.values())] for name in names]
    rates = (statistics.median(one.rates["torch"]) for one in results.values())
    rows.append(["torch, samples/s", *(f"{rate:,.0f}" for rate in rates)])
    for name in ("torch", OURS):
        rows.append([f"{name}, MB", *(f"{one.memory[name] >> 20:,}" for one in results.values())])
    bad = [
        [key, one.spread(BAD, OURS), one.spread(BAD_AGAIN, OURS)] for key, one in results.items()
    ]
    return {
        "glance": table(["one epoch of", *ways], glance),
        "loaders": table(["", *results], rows),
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
    for name, text in tables(results).items() if results else ():
        publish(name, text, complete)
    if arguments.write and complete:
        chart(results)
    if "faults" in arguments.only:
        publish("faults", table(*fault_table()), complete=True)


if __name__ == "__main__":
    main()
