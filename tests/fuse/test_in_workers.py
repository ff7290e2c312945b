"""Workers that fuse give torch's batches."""

import pytest
import torch
from support.fuse import MEAN, STD, contents, noise
from torchvision import datasets, transforms

import robustload
from robustload import _fuse

pytestmark = pytest.mark.slow

FLOATS = [transforms.ToTensor(), transforms.Normalize(MEAN, STD)]
TRAINING = [transforms.RandomResizedCrop(40), transforms.RandomHorizontalFlip(), *FLOATS]
VALIDATION = [transforms.Resize(44), transforms.CenterCrop(40), *FLOATS]


def activate(worker):
    _fuse.activate()


def with_status(samples):
    return torch.utils.data.default_collate(samples), _fuse.status()


@pytest.mark.parametrize("steps", [TRAINING, VALIDATION], ids=["training", "validation"])
def test_two_epochs_with_a_cache_are_torchs(steps, tmp_path):
    (tmp_path / "class").mkdir()
    for seed in range(12):
        noise(90 + seed, 70, "L" if seed % 4 else "RGB", seed).save(tmp_path / f"class/{seed}.jpg")
    dataset = datasets.ImageFolder(tmp_path, transforms.Compose(steps))
    route = _fuse.prepare(dataset)
    options = {"batch_size": 3, "shuffle": True, "num_workers": 2, "collate_fn": with_status}
    ours = robustload.DataLoader(dataset, cache=True, worker_init_fn=activate, **options)
    epochs = []
    for loader in (ours, torch.utils.data.DataLoader(dataset, **options)):
        torch.manual_seed(0)
        epochs.append(list(zip(*loader, *loader, strict=True)))
    (fused, statuses), (ordinary, untouched) = epochs
    assert contents(fused) == contents(ordinary)
    assert (set(statuses), set(untouched)) == ({route}, {None})
    assert ours.stats.cache_hits == 12
