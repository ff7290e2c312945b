"""Datasets and loaders that are slow for one known reason each, for `robustload profile`."""

import os
import sys
import time
from pathlib import Path

import numpy as np
import threadpoolctl
import torch
from PIL import Image
from torch.utils import data
from torchvision.transforms import v2

import robustload
from support.system import segfault


class Sleeping:
    def __init__(self, seconds=0.005, length=64):
        self.seconds, self.length = seconds, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        time.sleep(self.seconds)
        return index


def few_workers():
    return data.DataLoader(Sleeping(0.01, 4000), 4, num_workers=1)


def _wait_for_far_files(event, arguments):
    if event == "open" and str(arguments[0]).startswith("far" + os.sep):
        time.sleep(0.03)


class Photos:
    def __init__(self, folder, transform=None):
        self.paths, self.transform = sorted(map(str, Path(folder).iterdir())), transform

    def __len__(self):
        return len(self.paths)

    def sample_path(self, index):
        return self.paths[index]

    def __getitem__(self, index):
        image = Image.open(self.paths[index])
        image = image.resize((8, 8)) if self.transform is None else self.transform(image)
        return np.array(image)


class Decoded(Photos):
    read = None
    """Set by the test."""

    def __init__(self):
        super().__init__("near")

    def __getitem__(self, index):
        return len(type(self).read(self.paths[index]))


def slow_storage():
    def mount(_worker):
        sys.addaudithook(_wait_for_far_files)

    order = [0, 1, 2, 3] * 500
    return data.DataLoader(Photos("far"), 2, sampler=order, num_workers=1, worker_init_fn=mount)


def shrink(image):
    time.sleep(image.width * image.height / 4e6)
    return image.resize((8, 8))


def huge_file():
    return data.DataLoader(Photos("near", shrink), 4, num_workers=1)


class Swirl(torch.nn.Module):
    def forward(self, image):
        time.sleep(0.02)
        return image


def ripple(image):
    time.sleep(0.005)
    return image


def slow_transform():
    steps = v2.Compose([v2.Resize((8, 8)), v2.RandomApply([Swirl()], p=1), ripple])
    return data.DataLoader(data.Subset(Photos("near", steps), range(8)), 2, num_workers=1)


def pad(samples):
    time.sleep(0.04)
    return {"rows": samples}


def slow_collation():
    sampler = data.SubsetRandomSampler(range(12))
    return data.DataLoader(range(64), 4, sampler=sampler, num_workers=1, collate_fn=pad)


class Threaded(Sleeping):
    """Its threads are real. What they would cost on a machine with many cores is a sleep."""

    def __getitem__(self, index):
        threads = BLAS.info()[0]["num_threads"]
        if threads > 1:
            end = time.process_time() - time.thread_time() + 0.01
            while time.process_time() - time.thread_time() < end:
                np.ones((300, 300)) @ np.ones((300, 300))
        time.sleep(0.03 if threads > 1 else 0.002)
        return threads


BLAS = threadpoolctl.ThreadpoolController().select(user_api="blas")


def many_threads():
    def start(_worker):
        BLAS.limit(limits=2)

    return data.DataLoader(Threaded(length=4000), 2, num_workers=1, worker_init_fn=start)


def slow_start():
    def connect(_worker):
        time.sleep(0.6)

    return data.DataLoader(Sleeping(0.001, 8), 4, num_workers=1, worker_init_fn=connect)


def quick_enough():
    return robustload.DataLoader(
        Sleeping(0.002), 4, num_workers=1, cache="kept", quarantine_dir=Path("records"), retries=1
    )


class Troubled(Sleeping):
    def __getitem__(self, index):
        print("loading")
        if index == 5:
            raise KeyError("no such row")
        if index == 21:
            segfault()
        return index


class Stream(data.IterableDataset):
    def __iter__(self):
        for number in range(40):
            yield ripple(number)


class Stuck(Sleeping):
    def __getitem__(self, index):
        time.sleep(600)


class Misspelt(Sleeping):
    def __getitem__(self, index):
        return indx  # noqa: F821


def empty():
    return []


def pair():
    return few_workers(), few_workers()
