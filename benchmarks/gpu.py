"""Batches to the GPU: `device=` against torch with `pin_memory=True` and `non_blocking`.

`rate` times whole epochs on persistent workers. `wait` times what a step that accumulates gradients
spends in fetching its batches, where the workers keep up. It runs no kernel, so it also works on
the CUDA stand-in.
"""

import argparse
import statistics
import time
from functools import partial
from typing import Any

import torch
from _timing import alternate, speedup, table
from _workloads import Tensors

import robustload

TORCH = "torch, pin_memory"
STEPS = 12


def rivals(dataset: Any, device: str, **common: Any) -> dict[str, Any]:
    return {
        TORCH: torch.utils.data.DataLoader(dataset, pin_memory=True, **common),
        "robustload, pin_memory": robustload.DataLoader(dataset, pin_memory=True, **common),
        "robustload, device": robustload.DataLoader(dataset, device=device, **common),
    }


def on_device(batch: Any, device: str) -> list[torch.Tensor]:
    return [tensor.to(device, non_blocking=True) for tensor in batch]


def epoch(loader: Any, device: str) -> float:
    total = torch.zeros((), device=device)
    for batch in loader:
        images, labels = on_device(batch, device)
        total += images.mean() + labels.sum()
    return total.item()  # waits for the device


def rate(device: str, workers: int, batches: int) -> str:
    rows = []
    for shape, size in (((3, 224, 224), 64), ((1, 28, 28), 32)):
        dataset = Tensors(shape, 128, size * batches, bad=False)
        loaders = rivals(
            dataset, device, batch_size=size, num_workers=workers, persistent_workers=True
        )
        seconds = alternate({name: partial(epoch, one, device) for name, one in loaders.items()}, 5)
        for name, runs in seconds.items():
            per_second = f"{len(dataset) / statistics.median(runs):,.0f}"
            rows.append([f"{size} of {shape}", name, per_second, speedup(runs, seconds[TORCH])])
    return table(["batch", "loader", "samples/s", "against torch"], rows)


def median_wait(loader: Any, device: str, accumulate: int) -> float:
    batches, waits = iter(loader), []
    for _ in range(STEPS):
        time.sleep(0.1 * accumulate)  # the step
        start = time.perf_counter()
        held = [on_device(next(batches), device) for _ in range(accumulate)]
        waits.append(time.perf_counter() - start)
        torch.cuda.synchronize(device)
        del held
    return statistics.median(waits)


def wait(device: str, workers: int) -> str:
    counts = (1, 4, 8)
    dataset = Tensors((3, 224, 224), 128, 32 * (STEPS + 1) * max(counts), bad=False)
    ahead = -(-max(counts) // workers)
    loaders = rivals(dataset, device, batch_size=32, num_workers=workers, prefetch_factor=ahead)
    rows = [
        [count, *(f"{1000 * median_wait(one, device, count):.1f} ms" for one in loaders.values())]
        for count in counts
    ]
    return table(["batches a step", *loaders], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", nargs="?", choices=["rate", "wait"], default="rate")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--batches", type=int, default=200)
    arguments = parser.parse_args()
    device, waits = arguments.device, arguments.what == "wait"
    if (waits or device.startswith("cuda")) and not torch.cuda.is_available():
        parser.exit(1, "This benchmark needs a CUDA device, and torch sees none.\n")
    workers = arguments.workers
    print(wait(device, workers) if waits else rate(device, workers, arguments.batches))


if __name__ == "__main__":
    main()
