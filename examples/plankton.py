"""Plankton: a table of 16-bit grey PNGs, which the usual readers mishandle.

Pillow's `convert("RGB")` makes every value above 255 white, and says nothing. Old versions of
torchvision refuse such files or crash on them, and newer ones return uint16. Some crash on a wrong
checksum, as one file here has. With the loader's import swapped, the program trains on the true
pictures, and survives the crash. `CsvDataset` needs no dataset class at all.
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
        pixels = 2_000 + body * rng.uniform(58_000, 63_000)
        Image.fromarray(pixels.astype(np.uint16)).save(folder / f"{index}.png", compress_level=1)
        rows.append((f"{index}.png", label))
    damaged = bytearray((folder / "7.png").read_bytes())
    damaged[-13] ^= 1  # the checksum that follows the pixel data; the pixels are whole
    (folder / "7.png").write_bytes(damaged)
    with open(folder / "train.csv", "w", newline="") as file:
        csv.writer(file).writerows(rows)


class Plankton(torch.utils.data.Dataset):
    """As people write it."""

    def __init__(self, folder, read):
        self.read = read
        with open(folder / "train.csv", newline="") as file:
            self.rows = [(folder / r["img_name"], int(r["class"])) for r in csv.DictReader(file)]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        path, label = self.rows[index]
        return v2.functional.resize(self.read(str(path)), [28, 28]), label


def with_pillow(path):
    return v2.functional.pil_to_tensor(Image.open(path).convert("RGB"))


def with_torchvision(path):
    return read_image(path) / 257


def epoch(loader):
    images = torch.cat([images for images, _ in loader])
    return f"{len(images)} images, with values from {images.min():.0f} to {images.max():.0f}"


def train(loader):
    model = nn.Sequential(
        *(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.MaxPool2d(2)),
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
    for read in (with_pillow, with_torchvision):
        dataset = Plankton(folder, read)
        try:
            found = epoch(torch.utils.data.DataLoader(dataset, 30, num_workers=1))
        except RuntimeError as error:
            found = str(error).strip().splitlines()[-1]
        print(f"{read.__name__}, torch: {found}")
        found = epoch(robustload.DataLoader(dataset, 30, num_workers=1))
        print(f"{read.__name__}, import swapped: {found}")

    train(robustload.DataLoader(Plankton(folder, with_pillow), 30, shuffle=True))

    dataset = robustload.CsvDataset(folder / "train.csv", mode="GRAY", size=(28, 28))
    print(f"CsvDataset: {len(dataset.classes)} classes, {dataset[0][0].dtype}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch) / "plankton data")
