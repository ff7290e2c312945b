"""Run robustload beside every peer that is installed, in turns, on speed and on faults.

With --write, the tables in docs/benchmarks.md and the chart beside it are replaced.
"""

import argparse
import os
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import _peers
import torch
from _faults import fault_table
from _measure import Run, apart, timed
from _timing import speedup, table
from _workloads import WORKLOADS, Tolerant, Workload

ROOT = Path(__file__).resolve().parents[1]
OURS, OUR_DATASETS = "robustload", "robustload, its datasets"


def run(make: _peers.Make, dataset: Any, size: int, seconds: float) -> Run:
    result = apart(partial(timed, partial(make, dataset, size), seconds))
    if not isinstance(result, Run):
        raise RuntimeError(f"{make} {result}")
    return result


def floor(dataset: Any, seconds: float) -> float:
    """Samples a second if all cores did nothing but the dataset's own work."""

    def work() -> float:
        order, start = torch.randperm(len(dataset)).tolist(), time.perf_counter()
        for count, index in enumerate(order, 1):
            dataset[index]
            if count % 64 == 0 and time.perf_counter() - start > seconds:
                break
        return count / (time.perf_counter() - start)

    return min(_peers.WORKERS, os.cpu_count() or 1) * apart(work)


def best_settings(workload: Workload, seconds: float) -> dict[str, tuple[str, _peers.Make]]:
    chosen = {}
    for name, settings in _peers.installed().items():
        rates = {
            title: run(make, workload.stock, workload.batch_size, seconds).rate
            for title, make in settings.items()
            if len(settings) > 1
        }
        title = max(settings, key=lambda title: rates.get(title, 0))
        chosen[name] = title, settings[title]
    return chosen


def race(
    clean: Workload, bad: Workload, rounds: int, seconds: float
) -> tuple[dict[str, Any], list[float]]:
    """For each loader, its setting and its runs on the clean and on the bad data; and the floor."""
    rivals = {OURS: ("2 workers", _peers.ours, clean.stock, bad.stock)}
    if clean.ours is not None:
        rivals[OUR_DATASETS] = ("2 workers", _peers.ours, clean.ours, bad.ours)
    for name, (title, make) in best_settings(clean, seconds).items():
        rivals[name] = (title, make, clean.stock, Tolerant(bad.stock))
        if name == "torch, no workers":
            rivals["robustload, no workers"] = (
                "",
                partial(_peers.ours, workers=0),
                clean.stock,
                bad.stock,
            )
    results: dict[str, Any] = {name: (rival[0], [], []) for name, rival in rivals.items()}
    floors, names = [], list(rivals)
    for turn in range(rounds):
        floors.append(floor(clean.stock, seconds))
        for name in names[turn:] + names[:turn]:
            _, make, *datasets = rivals[name]
            for runs, dataset in zip(results[name][1:], datasets, strict=True):
                runs.append(run(make, dataset, clean.batch_size, seconds))
    return results, floors


def median(runs: list[Run], figure: Callable[[Run], float]) -> float:
    return statistics.median(map(figure, runs))


def spread(rates: list[float]) -> str:
    middle = statistics.median(rates)
    return f"{middle:,.0f} ±{(max(rates) - min(rates)) / 2 / middle:.0%}"


def speed_table(results: dict[str, Any], floors: list[float]) -> str:
    rows = []
    torch_runs = results["torch"][1]
    for name, (setting, runs, bad_runs) in results.items():
        rows.append(
            [
                f"{name} ({setting})" if setting else name,
                spread([one.rate for one in runs]),
                speedup([1 / one.rate for one in runs], [1 / one.rate for one in torch_runs]),
                spread([one.rate for one in bad_runs]),
                f"{median(runs, lambda one: one.first_batch * 1e3):,.0f}",
                f"{median(runs, lambda one: one.main_cpu * 1e6):,.0f}",
                f"{median(runs, lambda one: one.memory / 2**20):,.0f}",
            ]
        )
    rows.append(["the floor", spread(floors), "", "", "", "", ""])
    header = [
        "loader",
        "samples/s",
        "against torch",
        "with 1% bad",
        "first batch, ms",
        "main CPU, µs a batch",
        "PSS, MB",
    ]
    return table(header, rows)


def write_section(name: str, text: str) -> None:
    page = ROOT / "docs" / "benchmarks.md"
    between = re.compile(f"(?<=<!-- {name} -->\n).*?(?=<!-- end -->)", re.DOTALL)
    page.write_text(between.sub(lambda _: f"{text}\n", page.read_text(), count=1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", nargs="+", choices=[*WORKLOADS, "faults"], default=[*WORKLOADS, "faults"]
    )
    parser.add_argument(
        "--data", type=Path, default=ROOT.parent / "shared" / "data", help="holds photos/"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1.0, help="of each run")
    parser.add_argument("--write", action="store_true")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    rates = {}
    for name in arguments.only:
        if name == "faults":
            text = table(*fault_table())
        elif name in ("photos", "segmentation") and not (arguments.data / "photos").is_dir():
            print(f"{name}: left out, since {arguments.data / 'photos'} is absent")
            continue
        else:
            with tempfile.TemporaryDirectory() as one, tempfile.TemporaryDirectory() as other:
                clean = WORKLOADS[name](arguments.data, Path(one), False)
                bad = WORKLOADS[name](arguments.data, Path(other), True)
                results, floors = race(clean, bad, arguments.rounds, arguments.seconds)
            rates[name] = {
                loader: median(runs, lambda one: one.rate)
                for loader, (_, runs, _) in results.items()
            }
            text = speed_table(results, floors)
        print(f"\n{name}\n\n{text}\n", flush=True)
        if arguments.write:
            write_section(name, text)
    if arguments.write and rates.keys() == WORKLOADS.keys():
        from _chart import draw

        draw(rates, ROOT / "docs" / "speed.png")


if __name__ == "__main__":
    main()
