"""timm's own loader, over a `RobustDataset` and under `install`."""

import pytest
import timm.data
import torch
from support.frameworks import BAD, COUNT, GOOD, Pictures, on_record
from torchvision.transforms.functional import to_pil_image

import robustload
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
    assert {entry["index"] for entry in on_record(quarantine)} == BAD


@pytest.mark.parametrize("endless", [False, True])
@pytest.mark.parametrize("prefetcher", [False, True])
def test_under_install_last_batch_is_never_another_than_the_one_in_hand(paths, prefetcher, endless):
    with robustload.install() as installed:
        loader = timm.data.create_loader(
            Numbered(paths),
            input_size=8,
            batch_size=4,
            is_training=True,
            num_workers=1,
            use_prefetcher=prefetcher,
            use_multi_epochs_loader=endless,
            device=torch.device("cpu"),
        )
        inner, unknown = loader.loader if prefetcher else loader, 0
        for _ in range(2):
            for _, targets in loader:
                unknown += (info := inner.last_batch) is None
                assert info is None or list(info.indices) == targets.tolist()
    assert unknown == (4 if prefetcher and endless else 0)
    assert {fault.index for fault in installed.faults if fault.action == "replaced"} == BAD
