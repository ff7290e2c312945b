"""The demo's dataset: an ordinary one, which reads its files with torchvision.

As a script, this runs one epoch over the images beside it, through torch's own loader.
"""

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


if __name__ == "__main__":
    dataset, seen = Shapes(Path(__file__).with_name("images")), 0
    for _, labels in torch.utils.data.DataLoader(dataset, batch_size=32, num_workers=2):
        seen += len(labels)
        print(f"{seen} of {len(dataset)} samples", flush=True)
