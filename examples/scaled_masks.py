"""Label maps of 16 classes, stored in CSV grids as floats from 0 to 1.

Cast with `.long()`, 15 of the classes become 0, and a model learns from that in silence.
`Mask(16)` stops and finds the scale; `SegmentationFolder` finds it by itself.
"""

import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn
from torchvision.transforms.functional import to_tensor

from robustload import DataLoader, LabelError, Mask, SegmentationFolder


def make_data(root):
    random = np.random.default_rng(0)
    colours = random.integers(256, size=(16, 3), dtype=np.uint8)
    for folder in ("images", "masks"):
        (root / folder).mkdir()
    for number in range(8):
        ids = random.integers(16, size=(8, 8)).repeat(32, axis=0).repeat(32, axis=1)
        Image.fromarray(colours[ids]).save(root / "images" / f"{number}.png")
        np.savetxt(root / "masks" / f"{number}.csv", ids / 15, fmt="%.6f", delimiter=",")


def load_by_hand(root):
    return [
        (
            to_tensor(Image.open(root / "images" / f"{number}.png")),
            np.loadtxt(root / "masks" / f"{number}.csv", delimiter=","),
        )
        for number in range(8)
    ]


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.top = nn.Conv2d(3, 8, 1)
        self.lower = nn.Sequential(
            nn.Conv2d(8, 32, 4, 4), nn.ReLU(), nn.ConvTranspose2d(32, 8, 4, 4)
        )
        self.classify = nn.Conv2d(16, 16, 1)

    def forward(self, images):
        top = self.top(2 * images - 1)
        return self.classify(torch.cat([top, self.lower(top)], dim=1))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        make_data(root)
        samples = load_by_hand(root)

        _, masks = next(iter(torch.utils.data.DataLoader(samples, batch_size=4)))
        print(f"torch's loader: of 16 classes, .long() leaves {masks.long().unique().tolist()}\n")

        try:
            next(iter(DataLoader(samples, batch_size=4, labels=Mask(16))))
        except LabelError as error:
            print(f"robustload: {error}\n")

        dataset = SegmentationFolder(root / "images", root / "masks")
        print(f"SegmentationFolder infers {dataset.labels}")
        torch.manual_seed(0)
        model = UNet()
        optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
        losses = []
        for _ in range(6):
            for images, masks in DataLoader(dataset, batch_size=4, shuffle=True):
                optimizer.zero_grad()
                losses.append(nn.functional.cross_entropy(model(images), masks))
                losses[-1].backward()
                optimizer.step()
        print(f"trained: loss {losses[0].item():.3f} -> {losses[-1].item():.3f}")
