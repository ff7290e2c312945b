"""A table of 16-bit PNGs, read with `convert("RGB")`, which under torch makes them white."""

import csv
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image


class Plankton(torch.utils.data.Dataset):
    def __init__(self, folder):
        self.folder = folder
        self.rows = list(csv.reader((folder / "train.csv").read_text().splitlines()))

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        name, label = self.rows[index]
        return np.array(Image.open(self.folder / name).convert("RGB")), int(label)


if __name__ == "__main__":
    for folder in map(Path, sys.argv[1:]):
        model, seen = torch.nn.Linear(8 * 8 * 3, 2), []
        for images, labels in torch.utils.data.DataLoader(Plankton(folder), 4, True, num_workers=1):
            torch.nn.functional.cross_entropy(model(images.flatten(1) / 255), labels).backward()
            seen.append(images)
        np.save(folder / "seen.npy", torch.cat(seen))
