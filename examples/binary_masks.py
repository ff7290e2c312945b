"""Masks of 0 and 255, smaller than their images: "device-side assert triggered".

The loss takes 255 for a class id. `Mask(2)` says so before the GPU sees it, and
`SegmentationFolder` delivers 0 and 1, resized by nearest neighbour.
"""

import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import nn
from torchvision.transforms.functional import to_tensor

from robustload import DataLoader, LabelError, Mask, SegmentationFolder


def make_data(root):
    random = np.random.default_rng(0)
    for folder in ("images", "masks"):
        (root / folder).mkdir()
    for number in range(32):
        mask = Image.new("L", (96, 80))
        x, y = random.integers(40, size=2)
        ImageDraw.Draw(mask).ellipse([x, y, x + 45, y + 35], fill=255)
        pixels = np.array(mask)[..., None] // 2 + random.integers(100, size=(80, 96, 3))
        Image.fromarray(pixels.astype(np.uint8)).save(root / "images" / f"{number:02}.jpg")
        mask.convert("1").resize((48, 40)).save(root / "masks" / f"{number:02}.png")


class HandWritten(torch.utils.data.Dataset):
    def __init__(self, root):
        self.root = root

    def __len__(self):
        return 32

    def sample_path(self, index):
        return self.root / "masks" / f"{index:02}.png"

    def __getitem__(self, index):
        image = Image.open(self.root / "images" / f"{index:02}.jpg").resize((32, 32))
        mask = Image.open(self.sample_path(index)).resize((32, 32)).convert("L")
        return to_tensor(image), torch.tensor(np.array(mask)).long()


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU())
        self.bottom = nn.Sequential(
            nn.Conv2d(8, 16, 2, 2), nn.ReLU(), nn.ConvTranspose2d(16, 8, 2, 2)
        )
        self.head = nn.Conv2d(16, 2, 3, padding=1)

    def forward(self, images):
        skip = self.down(images)
        return self.head(torch.cat([skip, self.bottom(skip)], dim=1))


def train(loader, epochs=6):
    torch.manual_seed(0)
    model = UNet()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    losses = []
    for _ in range(epochs):
        for images, masks in loader:
            loss = nn.functional.cross_entropy(model(images), masks)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    print(f"trained: loss {losses[0]:.3f} -> {losses[-1]:.3f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        make_data(root)

        try:
            train(torch.utils.data.DataLoader(HandWritten(root), batch_size=8))
        except IndexError as error:  # On a GPU this is the device-side assert.
            print(f"torch's loader: {error}\n")

        try:
            train(DataLoader(HandWritten(root), batch_size=8, labels=Mask(2)))
        except LabelError as error:
            print(f"robustload: {error}\n")

        dataset = SegmentationFolder(root / "images", root / "masks", size=(32, 32))
        print(f"SegmentationFolder delivers the ids {dataset[0][1].unique().tolist()}")
        train(DataLoader(dataset, batch_size=8, shuffle=True))
