"""Loaders for `--check`. It prints all that a second load of a sample could disturb."""

import ctypes
import os
import random

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset


class Augmented:
    """Edits its data in place, draws from every generator, and keeps files open."""

    def __init__(self):
        self.boxes, self.own = np.ones((12, 4)), np.random.default_rng(0)
        self.loads = torch.zeros(()).share_memory_()
        self.table = open("table", "r+b", buffering=0)  # noqa: SIM115
        self.log = open("log", "a", buffering=1)  # noqa: SIM115

    def __len__(self):
        return 12

    def __getitem__(self, index):
        self.boxes[index] *= 2
        self.log.write("loaded\n")
        self.loads += 1
        draws = self.loads + random.random() + np.random.rand() + self.own.random()
        return torch.rand(2**17).sum() + draws, self.boxes[index].copy(), self.table.read(1)[0]


class InWorkers(list):
    def __getitem__(self, index):
        return {"image": torch.rand(2) + index + random.random()}


class Stream(IterableDataset):
    def __iter__(self):
        return iter(torch.rand(3))


class Peeked(InWorkers):
    pass


class Unseeded(list):
    def __getitem__(self, index):
        return np.random.default_rng().random()


class OneValueOff(list):
    def __getitem__(self, index):
        image = torch.zeros(2**18)
        image[1] = index == 5 and os.getpid() == self.maker
        return index, image


class Writes(list):
    def __getitem__(self, index):
        with open("log", "a") as log:
            return log.write("loaded\n")


class Crashes(list):
    def __getitem__(self, index):
        return index if os.getpid() == self.maker else ctypes.string_at(0)


if __name__ == "__main__":
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(0)
    torch.set_num_threads(2)
    torch.rand(2**17).sum()
    OneValueOff.maker = Crashes.maker = os.getpid()
    loaders = [
        DataLoader(Augmented(), 2, shuffle=True),
        DataLoader(InWorkers(range(12)), 2, shuffle=True, num_workers=2, persistent_workers=True),
        DataLoader(Stream(), 2, num_workers=1),
        DataLoader(Writes(range(12)), 2),
        DataLoader(Crashes(range(12)), 2),
    ]
    for loader in loaders * 2:
        for batch in loader:
            print(batch, torch.rand(()), random.random())
    print(next(iter(DataLoader(Peeked(range(12)), 2))))
    list(DataLoader(Unseeded(range(12)), 2))
    list(DataLoader(OneValueOff(range(12)), 2))
    print(os.path.getsize("log"))
