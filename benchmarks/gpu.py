"""Batches to the GPU: `device=` against torch with `pin_memory=True` and `non_blocking`."""

import argparse
import statistics
from functools import partial
from typing import Any

import torch
from _timing import alternate, speedup, table
from _workloads import Tensors

import robustload


def epoch(loader: Any, device: str) -> float:
    total = torch.zeros((), device=device)
    for images, labels in loader:
        images, labels = images.to(device, non_blocking=True), labels.to(device, non_blocking=True)
        total += images.mean() + labels.sum()
    return total.item()  # waits for the device


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--batches", type=int, default=200)
    arguments = parser.parse_args()
    device = arguments.device
    if device.startswith("cuda") and not torch.cuda.is_available():
        parser.exit(1, "This benchmark needs a CUDA device, and torch sees none.\n")
    rows = []
    for shape, size in (((3, 224, 224), 64), ((1, 28, 28), 32)):
        dataset = Tensors(shape, 128, size * arguments.batches, bad=False)
        common = {"batch_size": size, "num_workers": arguments.workers, "persistent_workers": True}
        loaders = {
            "torch, pin_memory": torch.utils.data.DataLoader(dataset, pin_memory=True, **common),
            "robustload, pin_memory": robustload.DataLoader(dataset, pin_memory=True, **common),
            "robustload, device": robustload.DataLoader(dataset, device=device, **common),
        }
        seconds = alternate({name: partial(epoch, one, device) for name, one in loaders.items()}, 5)
        for name, runs in seconds.items():
            rate = f"{len(dataset) / statistics.median(runs):,.0f}"
            rows.append(
                [f"{size} of {shape}", name, rate, speedup(runs, seconds["torch, pin_memory"])]
            )
    print(table(["batch", "loader", "samples/s", "against torch"], rows))


if __name__ == "__main__":
    main()
