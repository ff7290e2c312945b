"""examples/long_job.py, with a transform that hangs or crashes on marked pictures.

Each rank writes down the numbers of the pictures that it trains on, without the repeats. While the
file `pause` exists, the ranks wait in their sixth step for SIGTERM.
"""

import ctypes
import json
import sys
import time
from pathlib import Path

import torch.distributed as dist
from torchvision.transforms.functional import to_tensor

sys.path.append(str(Path(__file__).parents[2] / "examples"))
import long_job

HANGS, CRASHES = 1, 2


def transform(image):
    mark = image.getpixel((0, 0))[1]
    if mark == HANGS:
        time.sleep(999)
    if mark == CRASHES:
        ctypes.string_at(0)
    return to_tensor(image)


def step(model, optimizer, images, labels):
    long_job.step(model, optimizer, images, labels)
    numbers, batch = (images[:, 0, 0, 0] * 255).round().int().tolist(), loader.last_batch
    own = [number for number, repeat in zip(numbers, batch.repeats, strict=True) if not repeat]
    steps.append({"epoch": batch.epoch, "numbers": own})
    if len(steps) == 6 and Path("pause").exists():
        Path(f"paused-{dist.get_rank()}").touch()
        while not long_job.signals:
            time.sleep(0.01)


if __name__ == "__main__":
    args, steps = long_job.arguments(), []
    device = long_job.join_ranks(args)
    loader = long_job.make_loader(args, device, transform)
    long_job.train(args, device, loader, step)
    faults = [vars(fault) for fault in loader.faults]
    Path(f"rank-{dist.get_rank()}.json").write_text(json.dumps({"steps": steps, "faults": faults}))
    dist.destroy_process_group()
