"""Run robustload beside every peer that is installed, in turns, on speed and on faults.

With --write, the tables in docs/benchmarks.md and the chart beside it are replaced.
"""

import argparse
import os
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
from _race import Run, race
from _timing import speedup, table
from _workloads import WORKLOADS, Tolerant, Workload, is_bad
from torch.utils.data import BatchSampler, RandomSampler

import robustload

ROOT = Path(__file__).resolve().parents[1]
OURS, OUR_DATASETS = "robustload", "robustload, its datasets"
FLOOR = "the floor"
FILES = ("photos", "small PNGs", "segmentation")


class Rival(NamedTuple):
    setting: str
    make: _peers.Make
    clean: Any
    bad: Any


def _own_work(dataset: Any, size: int) -> Iterator[list[Any]]:
    """No loader at all: the samples are loaded and dropped."""
    for indices in BatchSampler(RandomSampler(dataset), size, drop_last=False):
        for index in indices:
            dataset[index]
        yield [np.empty(len(indices))]


def rivals_for(clean: Workload, bad: Workload, seconds: float) -> dict[str, Rival]:
    """Each loader in the fastest of its settings."""
    rivals = {OURS: Rival("2 workers", _peers.ours, clean.stock, bad.stock)}
    if clean.ours is not None:
        rivals[OUR_DATASETS] = Rival("2 workers", _peers.ours, clean.ours, bad.ours)
    for name, settings in _peers.installed().items():
        best = next(iter(settings))
        if len(settings) > 1:
            trials = {
                title: partial(make, clean.stock, clean.batch_size)
                for title, make in settings.items()
            }
            runs = race(trials, seconds / 2, batches=10)
            best = max(runs, key=lambda title: runs[title].rate)
        dataset = bad.stock if name.startswith(OURS) else Tolerant(bad.stock)
        rivals[name] = Rival(best, settings[best], clean.stock, dataset)
    return rivals


def rounds_of(
    loaders: dict[Any, Callable[[], Any]], rounds: int, seconds: float
) -> dict[Any, list[Run]]:
    results = []
    for number in range(rounds):
        torch.manual_seed(number)  # torch's samplers give all rivals the same order
        results.append(race(loaders, seconds))
    return {name: [result[name] for result in results] for name in loaders}


def median(runs: list[Run], figure: str) -> float:
    return statistics.median(getattr(run, figure) for run in runs)


def spread(rates: list[float]) -> str:
    middle = statistics.median(rates)
    return f"{middle:,.0f} ±{(max(rates) - min(rates)) / 2 / middle:.0%}"


def ratio(runs: list[Run], others: list[Run]) -> str:
    return speedup([1 / run.rate for run in runs], [1 / run.rate for run in others])


def speed_table(
    clean: Workload, bad: Workload, rounds: int, seconds: float
) -> tuple[str, dict[str, float]]:
    """The table, and each loader's median ratio to torch."""
    rivals, size = rivals_for(clean, bad, seconds), clean.batch_size
    loaders: dict[Any, Any] = {FLOOR: partial(_own_work, clean.stock, size)}
    for name, rival in rivals.items():
        loaders[name] = partial(rival.make, rival.clean, size)
        loaders[name, "bad"] = partial(rival.make, rival.bad, size)
    runs = rounds_of(loaders, rounds, seconds)
    rows = [
        [
            f"{name} ({rival.setting})",
            spread([run.rate for run in runs[name]]),
            ratio(runs[name], runs["torch"]),
            spread([run.rate for run in runs[name, "bad"]]),
            f"{median(runs[name], 'first_batch') * 1e3:,.0f}",
            f"{median(runs[name], 'main_cpu') * 1e6:,.0f}",
            f"{apart(partial(peak_memory, loaders[name])) / 2**20:,.0f}",
        ]
        for name, rival in rivals.items()
    ]
    cores = min(_peers.WORKERS, os.cpu_count() or 1)
    floor = [run._replace(rate=cores * run.rate) for run in runs[FLOOR]]
    rows.append(
        [FLOOR, spread([run.rate for run in floor]), ratio(floor, runs["torch"]), *[""] * 4]
    )
    header = ["loader", "samples/s", "against torch", "with 1% bad", "first batch, ms"]
    ratios = {
        name: statistics.median(
            run.rate / theirs.rate for run, theirs in zip(runs[name], runs["torch"], strict=True)
        )
        for name in rivals
    }
    return table([*header, "main CPU, µs a batch", "PSS, MB"], rows), ratios


def bad_file_rows(
    name: str, clean: Workload, bad: Workload, rounds: int, seconds: float
) -> list[Any]:
    """What 1% of corrupt files costs: when they are first met, and in the next run."""
    rows = []
    for title, kind in (("the import swapped", "stock"), ("its datasets", "ours")):
        results: dict[str, list[Run]] = {"clean": [], "first": [], "next": []}
        for number in range(rounds):
            with tempfile.TemporaryDirectory() as empty, tempfile.TemporaryDirectory() as filled:
                make = partial(_peers.ours, getattr(bad, kind), bad.batch_size)
                _quarantine_all(getattr(bad, kind), filled)
                loaders = {
                    "clean": partial(_peers.ours, getattr(clean, kind), clean.batch_size),
                    "first": partial(make, quarantine_dir=empty),
                    "next": partial(make, quarantine_dir=filled),
                }
                torch.manual_seed(number)
                for key, run in race(loaders, seconds).items():
                    results[key].append(run)
        rows.append(
            [name, title, *(ratio(results[key], results["clean"]) for key in ("first", "next"))]
        )
    return rows


def _quarantine_all(dataset: Any, folder: str) -> None:
    """Leave what a whole epoch would, by loading only the bad samples and their neighbours."""
    indices = [index + step for index in filter(is_bad, range(len(dataset))) for step in (-1, 0)]
    loader = robustload.DataLoader(dataset, 2, sampler=indices, quarantine_dir=folder, max_bad=None)
    if apart(lambda: sum(1 for _ in loader)) != len(loader):
        raise RuntimeError("the bad files could not be quarantined")


def write_section(name: str, text: str) -> None:
    page = ROOT / "docs" / "benchmarks.md"
    between = re.compile(f"(?<=<!-- {name} -->\n).*?(?=<!-- end -->)", re.DOTALL)
    written, found = between.subn(lambda _: f"{text}\n", page.read_text(), count=1)
    if not found:
        raise SystemExit(f"{page} has no table between <!-- {name} --> and <!-- end -->")
    page.write_text(written)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = [*WORKLOADS, "bad files", "faults"]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument(
        "--data", type=Path, default=ROOT.parent / "shared" / "data", help="holds photos/"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=2.0, help="of each run")
    parser.add_argument("--write", action="store_true")
    arguments = parser.parse_args()
    rounds, seconds = arguments.rounds, arguments.seconds
    torch.set_num_threads(1)

    def publish(name: str, text: str) -> None:
        print(f"\n{name}\n\n{text}\n", flush=True)
        if arguments.write:
            write_section(name, text)

    def workloads(names: Iterable[str]) -> Iterator[tuple[str, Workload, Workload]]:
        for name in names:
            if name in ("photos", "segmentation") and not (arguments.data / "photos").is_dir():
                print(f"{name}: left out, since {arguments.data / 'photos'} is absent")
                continue
            with tempfile.TemporaryDirectory() as one, tempfile.TemporaryDirectory() as other:
                make = partial(WORKLOADS[name], arguments.data)
                yield name, make(Path(one), False), make(Path(other), True)

    ratios = {}
    for name, clean, bad in workloads(name for name in arguments.only if name in WORKLOADS):
        text, ratios[name] = speed_table(clean, bad, rounds, seconds)
        publish(name, text)
    if "bad files" in arguments.only:
        rows = [row for one in workloads(FILES) for row in bad_file_rows(*one, rounds, 3 * seconds)]
        publish("bad files", table(["workload", "robustload with", "first run", "next run"], rows))
    if "faults" in arguments.only:
        publish("faults", table(*fault_table()))
    if arguments.write and ratios.keys() == WORKLOADS.keys():
        from _chart import draw

        draw(ratios, ROOT / "docs" / "speed.png")


if __name__ == "__main__":
    main()
