"""Four ways in which programs hide a bad file. Each has a folder with workers, and one without."""

import glob
import json
import random

import numpy as np
import torch
from PIL import Image, ImageFile
from torch.utils.data import DataLoader, default_collate


class Tolerant:
    def __init__(self, folder):
        self.files = sorted(glob.glob(f"{folder}/*"))

    def __len__(self):
        return len(self.files)

    def read(self, index):
        ImageFile.LOAD_TRUNCATED_IMAGES = type(self) is Tolerant
        return torch.tensor(np.array(Image.open(self.files[index]).convert("RGB"))) + torch.rand(())

    __getitem__ = read


class Neighbour(Tolerant):
    """As timm's `ImageDataset`."""

    def __getitem__(self, index):
        try:
            return self.read(index)
        except OSError:
            return self[(index + 1) % len(self)]


class OrNone(Tolerant):
    """As PyTorch-YOLOv3's `ListDataset`."""

    def __getitem__(self, index):
        try:
            return self.read(index)
        except Exception:
            return None


class AnotherPartner(Tolerant):
    """As forks of CycleGAN's `UnalignedDataset`."""

    def __getitem__(self, index):
        while True:
            try:
                return self.read(0) - self.read(index)
            except Exception:
                index = random.randrange(len(self))


def without_nones(samples):
    return default_collate([sample for sample in samples if sample is not None])


if __name__ == "__main__":
    results = {}
    for way in (Neighbour, OrNone, AnotherPartner, Tolerant):
        for workers in (0, 1):
            torch.manual_seed(0)
            random.seed(0)
            name, collate = f"{way.__name__}{workers}", without_nones if way is OrNone else None
            loader = DataLoader(way(name), 4, num_workers=workers, collate_fn=collate)
            try:
                results[name] = [one.sum((1, 2, 3)).tolist() for _ in range(2) for one in loader]
            except Exception as error:
                results[name] = str(error)
    with open("results.json", "w") as file:
        json.dump(results, file)
