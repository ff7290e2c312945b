"""`RobustDataset` under timm's own loader."""

import pytest
import timm.data
import torch
from support.frameworks import BAD, COUNT, GOOD, Pictures
from support.loader import records
from torchvision.transforms.functional import to_pil_image

from robustload import RobustDataset


class Numbered(Pictures):
    """Gives an image and its number, through the transform that timm sets on it."""

    def __getitem__(self, index):
        return self.transform(to_pil_image(super().__getitem__(index)["pixel_values"])), index


@pytest.mark.parametrize(("workers", "prefetcher"), [(0, False), (2, True)])
def test_timms_loader_gives_whole_batches_with_its_own_transform(
    paths, folder, workers, prefetcher
):
    quarantine = folder / "quarantine"
    loader = timm.data.create_loader(
        RobustDataset(Numbered(paths), isolate=True, quarantine_dir=quarantine),
        input_size=8,
        batch_size=4,
        is_training=True,
        num_workers=workers,
        use_prefetcher=prefetcher,
        device=torch.device("cpu"),
    )
    images, targets = map(torch.cat, zip(*loader, strict=True))
    assert images.shape == (COUNT, 3, 8, 8)
    assert set(targets.tolist()) == GOOD
    assert {entry["index"] for entry in records(quarantine, "entries")} == BAD
