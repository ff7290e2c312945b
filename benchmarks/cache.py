"""Whole epochs with `cache=`, start included, beside torch, MONAI and litdata.

Each loader lives in a process of its own, and they take turns, an epoch at a time. Takes the data
folder that has `photos`, and some six minutes on two cores. The row `mount` needs cc, pkg-config,
fuse3 and libfuse3-dev.

An epoch has 640 to 5,120 files and two workers; a peer runs without workers where that is faster.
`jpeg` and `png` are the user's Pillow dataset with `RandomResizedCrop`. `sized` is our
`ImageFolder` with `size=256` and uint8 crops, where copying strided bytes with numpy gains 1.1×.
`small` has 16-bit files through `torchvision.io.read_image`. `mount` reads 768 JPEGs.
"""

import argparse
import logging
import multiprocessing
import os
import shutil
import statistics
import sys
import tempfile
import time
import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import _cache_work as works
import psutil
import torch
from _measure import touch
from _slow_mount import CannotMount, slow_mount
from _timing import speedup, table

from robustload import DataLoader

WORKERS = 2
WARM = {
    "jpeg": (works.jpegs, "2×"),
    "png": (works.pngs, "3.5×"),
    "sized": (works.sized, "10×"),
    "small": (works.small, "2×"),
}
ROWS = (*WARM, "mount", "fill")
Prepare = Callable[[Path], Callable[..., Any]]
"""From an empty folder: does what must come before the first epoch, and gives a function that
takes `num_workers` and makes a loader."""


class Took(NamedTuple):
    seconds: float
    cpu: float
    """Of the process and its workers."""


def timed(work: Callable[[], object]) -> Took:
    start, cpu = time.perf_counter(), sum(os.times()[:4])
    work()
    return Took(time.perf_counter() - start, sum(os.times()[:4]) - cpu)


def resident() -> int:
    """The proportional set size of this process and its workers."""
    total, own = 0, psutil.Process()
    for process in (own, *own.children(recursive=True)):
        with suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total


class Loading:
    """What a rival's process does."""

    def __init__(self, prepare: Prepare, folder: Path) -> None:
        self._prepare, self._folder, self._at_start = prepare, folder, resident()

    def prepare(self) -> Took:
        self._loader = None
        shutil.rmtree(self._folder, ignore_errors=True)
        return timed(self._set_up)

    def _set_up(self) -> None:
        self._make = self._prepare(self._folder)
        self._loader = self._make(num_workers=WORKERS)

    def epoch(self) -> Took:
        torch.manual_seed(0)
        return timed(lambda: sum(map(touch, self._loader)))

    def drop_workers_if_faster(self) -> bool:
        with_workers, before = self._loader, self.epoch()
        self._loader = self._make(num_workers=0)
        if self.epoch().seconds > before.seconds:
            self._loader = with_workers
        return self._loader is not with_workers

    def survey(self) -> tuple[int, int, int]:
        """From an epoch's first batches: their checksum, and the bytes in memory and on disk."""
        torch.manual_seed(0)
        checksum = memory = 0
        for _, batch in zip(range(4), self._loader, strict=False):
            checksum = zlib.crc32(batch[0].contiguous().numpy(), checksum)
            memory = max(memory, resident() - self._at_start)
        cache = getattr(getattr(self._loader, "_robustload", None), "cache", None)
        if cache is not None and cache.store.directory is None:  # no process has it mapped
            memory += cache.store.size()
        return checksum, memory, sum(file.stat().st_size for file in self._folder.rglob("*"))


class Rival:
    """A `Loading` in a forked process. Its methods are called by name."""

    def __init__(self, prepare: Prepare, folder: Path) -> None:
        context = multiprocessing.get_context("fork")
        self._pipe, far_end = context.Pipe()
        self._process = context.Process(target=self._serve, args=(far_end, prepare, folder))
        self._process.start()
        far_end.close()

    @staticmethod
    def _serve(pipe: Any, prepare: Prepare, folder: Path) -> None:
        loading = Loading(prepare, folder)
        while method := pipe.recv():
            pipe.send(getattr(loading, method)())

    def __call__(self, method: str) -> Any:
        os.sync()  # the last rival's writes must not be flushed on this one's time
        self._pipe.send(method)
        return self._pipe.recv()

    def close(self) -> None:
        with suppress(OSError):
            self._pipe.send(None)
        self._process.join(10)
        self._process.kill()


def stock(dataset: Any, batch_size: int) -> Prepare:
    return lambda folder: partial(torch.utils.data.DataLoader, dataset, batch_size, shuffle=True)


def ours(dataset: Any, batch_size: int, on_disk: bool = False) -> Prepare:
    return lambda folder: partial(
        DataLoader, dataset, batch_size, shuffle=True, cache=folder if on_disk else True
    )


def peers(dataset: Any, batch_size: int, helpers: int) -> dict[str, Prepare]:
    from _cache_peers import PEERS

    return {
        name: partial(make, dataset, batch_size, helpers=helpers) for name, make in PEERS.items()
    }


def start(stack: ExitStack, ways: dict[str, Prepare], scratch: Path) -> dict[str, Rival]:
    rivals = {}
    for name, prepare in ways.items():
        rivals[name] = Rival(prepare, Path(tempfile.mkdtemp(dir=scratch), "cache"))
        stack.callback(rivals[name].close)
    return rivals


def in_turns(rivals: dict[str, Rival], rounds: int, afresh: bool) -> dict[str, list[Took]]:
    """Every other round runs backwards. With `afresh`, each epoch begins with an empty cache."""
    took: dict[str, list[Took]] = {name: [] for name in rivals}
    for turn in range(rounds):
        for name in reversed(rivals) if turn % 2 else rivals:
            if afresh:
                rivals[name]("prepare")
            took[name].append(rivals[name]("epoch"))
    return took


def ratios(own: list[Took], other: list[Took]) -> list[str]:
    """By the clock, and by CPU time."""
    cpu = statistics.median(b.cpu / a.cpu for a, b in zip(own, other, strict=True))
    return [speedup([a.seconds for a in own], [b.seconds for b in other]), f"{cpu:.2f}×"]


def seconds(took: list[Took]) -> float:
    return statistics.median(one.seconds for one in took)


def warm_row(name: str, options: Any, scratch: Path) -> Iterator[list[str]]:
    make, goal = WARM[name]
    work = make(options.data, scratch / "files", options.scale)
    (_, dataset), *variants = work.ours.items()
    ways = {
        "torch": stock(work.stock, work.batch_size),
        "`cache=True`": ours(dataset, work.batch_size),
        "`cache=DIR`": ours(dataset, work.batch_size, on_disk=True),
        **{f"`cache=True`, {remark}": ours(other, work.batch_size) for remark, other in variants},
    }
    others = peers(work.stock, work.batch_size, WORKERS) if options.peers else {}
    with ExitStack() as stack:
        rivals = start(stack, ways | others, scratch)
        first = {way: (rival("prepare"), rival("epoch")) for way, rival in rivals.items()}
        alone = {way for way in others if work.is_light and rivals[way]("drop_workers_if_faster")}
        took = in_turns(rivals, options.rounds, afresh=False)
        surveys = {way: rival("survey") for way, rival in rivals.items()}
    if dataset is work.stock and len({surveys[way][0] for way in list(ways)[:3]}) > 1:
        raise AssertionError(f"{name}: the batches differ from torch's")
    lines = [
        [
            way + ", no workers" * (way in alone),
            f"{len(dataset) / seconds(took[way]):,.0f}",
            *(ratios(took[way], took["torch"]) if way != "torch" else ["", ""]),
            *(f"{one.seconds:.1f}" for one in first[way]),
            *(f"{size / 1e6:,.0f}" for size in surveys[way][1:]),
        ]
        for way in rivals
    ]
    header = ["loader", "samples/s", "to torch", "by CPU time", "preparing, s", "first epoch, s"]
    print(f"### {work.title}: {len(dataset):,} files, warm\n")
    print(table([*header, "memory, MB", "disk, MB"], lines), "\n", flush=True)
    own = took["`cache=True`"]
    best = min(others, key=lambda way: seconds(took[way]), default=None)
    to_best = f"{ratios(own, took[best])[0]}, {best}" if best else ""
    yield [f"{work.title}, warm", goal, *ratios(own, took["torch"]), to_best]


def mount_row(name: str, options: Any, scratch: Path) -> Iterator[list[str]]:
    title = "The first epoch on a FUSE mount that adds 20 ms to each open"
    folder = works.write_jpegs(options.data, scratch / "files", int(768 * options.scale))
    local = works.photo_dataset(folder)
    with ExitStack() as stack:
        try:
            far = works.photo_dataset(stack.enter_context(slow_mount(folder, 20)))
        except CannotMount as reason:
            yield [title, "0.8×", f"not run: {reason}", "", ""]
            return
        ways = {"`cache=True`, local": ours(local, 32), "`cache=True`": ours(far, 32)}
        rivals = start(stack, ways, scratch)
        took = in_turns(rivals, options.rounds + 1, afresh=True)
        warm = {way: rival("epoch").seconds for way, rival in rivals.items()}
        lines = [[way, "0.0", f"{seconds(took[way]):.1f}", f"{warm[way]:.1f}"] for way in ways]
        once = {"torch, local": stock(local, 32), "torch": stock(far, 32)}
        once |= peers(far, 32, helpers=16) if options.peers else {}
        for way, rival in start(stack, once, scratch).items():
            steps = ["prepare", "epoch", *["epoch"] * (not way.startswith("torch"))]
            lines.append([way, *(f"{rival(step).seconds:.1f}" for step in steps), ""][:4])
    print(f"### {title}: {len(local):,} JPEGs\n")
    header = ["loader", "preparing, s", "first epoch, s", "second epoch, s"]
    print(table(header, lines), "\n", flush=True)
    far_took, local_took = took["`cache=True`"], took["`cache=True`, local"]
    yield [f"{title}, to the local rate", "0.8×", *ratios(far_took, local_took), ""]


def fill_row(name: str, options: Any, scratch: Path) -> Iterator[list[str]]:
    dataset = works.jpegs(options.data, scratch / "files", options.scale * 0.75).stock
    ways = {
        "torch": stock(dataset, 32),
        "`cache=True`": ours(dataset, 32),
        "`cache=DIR`": ours(dataset, 32, on_disk=True),
    }
    with ExitStack() as stack:
        took = in_turns(start(stack, ways, scratch), options.rounds + 2, afresh=True)
    for way in list(ways)[1:]:
        title = f"The first epoch on a local disk, filling {way}"
        yield [title, "0.95×", *ratios(took[way], took["torch"]), ""]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", choices=ROWS, default=ROWS)
    parser.add_argument("--no-peers", dest="peers", action="store_false")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--scale", type=float, default=1.0, help="of the numbers of files")
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.getLogger("robustload").addHandler(logging.NullHandler())
    summary = []
    for name in options.only:
        row = {"mount": mount_row, "fill": fill_row}.get(name, warm_row)
        began = time.perf_counter()
        with tempfile.TemporaryDirectory() as scratch:
            summary += row(name, options, Path(scratch))
        print(f"{name}: {time.perf_counter() - began:.0f} s", file=sys.stderr)
    print("### Goals\n")
    print(table(["work", "goal", "measured", "by CPU time", "to the fastest other cache"], summary))


if __name__ == "__main__":
    main()
