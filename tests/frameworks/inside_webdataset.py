"""WebDataset over local shards."""

import io
import tarfile
from pathlib import Path

import pytest
import torch
import webdataset
from PIL import Image
from support.frameworks import CORRUPT, COUNT, Mapped, flat, numbers, to_sample
from support.loader import Trouble

from robustload import DataLoader, LoadError


def shards(paths, folder):
    names = [str(folder / f"shard-{number}.tar") for number in range(2)]
    for number, name in enumerate(names):
        with tarfile.open(name, "w") as shard:
            for path in paths[number::2]:
                shard.add(path, Path(path).name)
    return webdataset.WebDataset(names, shardshuffle=False)


def load(sample):
    return to_sample(Image.open(io.BytesIO(sample["png"])), segfault=None)


def dying_once(folder):
    trouble = Trouble("segv", (20,), times=1, folder=folder)

    def troubled(sample):
        trouble.sample(int(sample["__key__"]))
        return load(sample)

    return troubled


def test_a_worker_that_dies_costs_no_sample(clean, folder):
    loader = DataLoader(shards(clean.paths, folder).map(dying_once(folder)), 4, num_workers=2)
    stock = torch.utils.data.DataLoader(shards(clean.paths, folder).map(load), 4, num_workers=2)
    assert list(map(numbers, loader)) == list(map(numbers, stock))
    assert [(fault.kind, fault.action) for fault in loader.faults] == [("crash", "retried")]


def test_a_seeded_shuffle_is_restarted_where_it_was(clean, folder):
    data = shards(clean.paths, folder).shuffle(8, seed=0).map(dying_once(folder))
    assert sorted(flat(map(numbers, DataLoader(data, 4, num_workers=1)))) == list(range(COUNT))


def test_a_shuffle_that_cannot_be_repeated_stops_the_run_rather_than_lose_samples(clean, folder):
    data = shards(clean.paths, folder).shuffle(COUNT, initial=COUNT).map(load)
    unbroken, resumed = DataLoader(data, 4), DataLoader(data, 4)
    batches = iter(unbroken)
    for _ in range(3):
        next(batches)
    resumed.load_state_dict(unbroken.state_dict())
    with pytest.raises(LoadError, match="seed its shuffling"):
        list(resumed)


@pytest.mark.parametrize("with_epoch", [False, True])
def test_a_corrupt_image_stops_the_pipeline_loudly(paths, folder, with_epoch):
    data = shards(paths, folder).map(load)
    with pytest.raises(OSError, match="truncated"):
        list(DataLoader(data.with_epoch(COUNT) if with_epoch else data, 4))


def test_decoding_outside_the_pipeline_loses_only_the_corrupt_image(paths, folder):
    loader = DataLoader(Mapped(shards(paths, folder), load), 4, num_workers=2)
    assert sorted(flat(map(numbers, loader))) == sorted(set(range(COUNT)) - {CORRUPT})
    assert loader.fault_counts == {"skipped": 1}
