"""Plankton: a table of 16-bit grey PNGs that torchvision's reader mishandles.

Old versions of torchvision refuse every 16-bit PNG or crash on it. Newer ones return uint16, so
code that divides by 255 trains on numbers up to 257 and says nothing. Some crash outright on a
wrong checksum, as one file here has. Swapping the loader's import survives the crash, and
`CsvDataset` also gets the range right.
"""

import csv
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn
from torchvision.io import read_image
from torchvision.transforms import v2

import robustload

CLASSES, IMAGES = 90, 180
SIZES = [(170, 800), (66, 96), (50, 80)]


def make_data(folder):
    folder.mkdir()
    rng = np.random.default_rng(0)
    rows = [("img_name", "class")]
    for index in range(IMAGES):
        label, (height, width) = index % CLASSES, SIZES[index % len(SIZES)]
        y, x = np.ogrid[0 : 1 : height * 1j, 0 : 1 : width * 1j]
        body = np.exp(-60 * ((y - (label // 10 + 1) / 10) ** 2 + (x - (label % 10 + 1) / 11) ** 2))
        pixels = body * rng.uniform(60_000, 65_535)
        Image.fromarray(pixels.astype(np.uint16)).save(folder / f"{index}.png", compress_level=1)
        rows.append((f"{index}.png", label))
    damaged = bytearray((folder / "7.png").read_bytes())
    damaged[-13] ^= 1  # the checksum that follows the pixel data; the pixels are whole
    (folder / "7.png").write_bytes(damaged)
    with open(folder / "train.csv", "w", newline="") as file:
        csv.writer(file).writerows(rows)


class Plankton(torch.utils.data.Dataset):
    """As people write it."""

    def __init__(self, folder):
        with open(folder / "train.csv", newline="") as file:
            self.rows = [(folder / r["img_name"], int(r["class"])) for r in csv.DictReader(file)]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        path, label = self.rows[index]
        return v2.functional.resize(read_image(str(path)) / 255, [28, 28]), label


def epoch(loader):
    images = torch.cat([images for images, _ in loader])
    return f"{len(images)} images, with values up to {images.max():.0f}"


def train(loader):
    model = nn.Sequential(
        *(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(8 * 13 * 13, CLASSES)),
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for number in range(1, 5):
        losses = []
        for images, labels in loader:
            loss = nn.functional.cross_entropy(model(images / 255), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        print(f"epoch {number}: loss {np.mean(losses):.2f}")


def main(folder):
    torch.manual_seed(0)
    make_data(folder)
    try:
        print("torch:", epoch(torch.utils.data.DataLoader(Plankton(folder), 30, num_workers=1)))
    except RuntimeError as error:
        print("torch fails:", str(error).strip().splitlines()[-1])

    print("import swapped:", epoch(robustload.DataLoader(Plankton(folder), 30, num_workers=1)))

    dataset = robustload.CsvDataset(folder / "train.csv", mode="GRAY", size=(28, 28))
    print(f"CsvDataset: {len(dataset.classes)} classes, {dataset[0][0].dtype}")
    train(robustload.DataLoader(dataset, 30, shuffle=True, labels=dataset.labels))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch) / "plankton data")
