"""A job on several ranks that saves on SIGTERM and resumes. docs/long-jobs.md explains it.

    torchrun --nproc-per-node 2 examples/long_job.py DATA --out run

DATA has a folder of images for each class, or WebDataset shards (*.tar) with an image and a `cls`.
"""

import argparse
import os
import signal
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DistributedSampler
from torchvision import datasets, transforms

from robustload import DataLoader

SIZE = 32
TRANSFORM = transforms.Compose([transforms.RandomResizedCrop(SIZE), transforms.ToTensor()])
signals = []


def arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, default=Path("run"))
    parser.add_argument("--classes", type=int, default=1000)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--save-every", type=int, default=1000, help="steps")
    parser.add_argument("--sample-timeout", type=float, default=120, help="seconds")
    parser.add_argument("--collective-timeout", type=float, default=600, help="seconds")
    return parser.parse_args()


def join_ranks(args):
    """Returns this rank's device."""
    signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))
    timeout = timedelta(seconds=args.collective_timeout)
    if not torch.cuda.is_available():
        dist.init_process_group("gloo", timeout=timeout)
        return torch.device("cpu")
    torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group("nccl", timeout=timeout)
    return device


def make_loader(args, device, transform=TRANSFORM):
    options = {
        "num_workers": args.workers,
        "sample_timeout": args.sample_timeout,
        "quarantine_dir": args.out / "quarantine",
        "device": device,
    }
    if shards := sorted(map(str, args.data.glob("*.tar"))):
        import webdataset

        stream = webdataset.WebDataset(
            shards, nodesplitter=webdataset.split_by_node, shardshuffle=False
        )
        stream = stream.decode("pil").to_tuple("jpg;png", "cls").map_tuple(transform, int)
        return DataLoader(stream, args.batch_size, equal_steps="pad", **options)
    images = datasets.ImageFolder(args.data, transform)
    return DataLoader(images, args.batch_size, sampler=DistributedSampler(images), **options)


def step(model, optimizer, images, labels):
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(model(images), labels).backward()
    optimizer.step()


def save(file, epoch, model, optimizer, loader):
    """Every rank calls this after the same step."""
    states = [None] * dist.get_world_size()
    dist.all_gather_object(states, loader.state_dict())
    if dist.get_rank() == 0:
        parts = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        file.parent.mkdir(parents=True, exist_ok=True)
        torch.save({"epoch": epoch, "loaders": states, **parts}, file.with_suffix(".part"))
        file.with_suffix(".part").replace(file)
    dist.barrier()


def resume(file, model, optimizer, loader):
    """Returns the epoch to go on with."""
    saved = torch.load(file, map_location="cpu", weights_only=True)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    loader.load_state_dict(saved["loaders"][dist.get_rank() % len(saved["loaders"])])
    return saved["epoch"]


def train(args, device, loader, step=step):
    net = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * SIZE**2, args.classes))
    model = torch.nn.parallel.DistributedDataParallel(net.to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    file, parts = args.out / "checkpoint.pt", (model, optimizer, loader)
    for epoch in range(resume(file, *parts) if file.exists() else 0, args.epochs):
        if isinstance(loader.sampler, DistributedSampler):
            loader.sampler.set_epoch(epoch)
        for count, batch in enumerate(loader, 1):
            step(model, optimizer, *batch)
            # The signal reaches the ranks at different moments, and they must stop together.
            dist.all_reduce(stop := torch.tensor(len(signals), device=device))
            if stop or count % args.save_every == 0:
                save(file, epoch, *parts)
            if stop:
                return
        save(file, epoch + 1, *parts)
        print(f"rank {dist.get_rank()}: {loader.stats.as_dict()}", flush=True)


if __name__ == "__main__":
    args = arguments()
    device = join_ranks(args)
    train(args, device, make_loader(args, device))
    dist.destroy_process_group()
