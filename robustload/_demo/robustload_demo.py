"""The demo's dataset: an ordinary one, which reads its files with torchvision."""

from pathlib import Path

import torch
from torchvision.io import read_image

SIDE = 28


class Shapes(torch.utils.data.Dataset[tuple[torch.Tensor, int]]):
    def __init__(self, root: Path) -> None:
        self.files = sorted(root.glob("*/*.png"))
        self.classes = sorted({file.parent.name for file in self.files})
        self.targets = [self.classes.index(file.parent.name) for file in self.files]

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        image = read_image(str(self.files[index])).float() / 65535
        image = torch.nn.functional.interpolate(image[None], (SIDE, SIDE), mode="area")[0]
        return image, self.targets[index]
