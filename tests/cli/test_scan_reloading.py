"""A dataset whose samples change when they are loaded is reported, and no other is."""

import random

import numpy as np
import pytest
import torch

import robustload

pytestmark = pytest.mark.slow

HIDDEN = np.random.default_rng(0)


class Scenes(torch.utils.data.Dataset):
    def __init__(self, how):
        self.how, self.dice, self.cache = how, random.Random(0), {}
        self.rows = [{"boxes": np.ones(4)} for _ in range(40)]

    def __len__(self):
        return 40

    def __getitem__(self, index):
        row, image = self.rows[index], torch.rand(2) + self.dice.random() + np.random.rand()
        boxes = row.pop("boxes") if self.how == "pops" else row["boxes"]
        if self.how in ("scales", "scales under noise") or (
            self.how == "flips" and random.random() < 0.5
        ):
            boxes *= 2
        if self.how in ("noise", "scales under noise"):
            image += np.random.default_rng().random()
        if self.how == "hidden generator":
            boxes = boxes * HIDDEN.integers(2)
        if self.how == "caches":
            boxes = self.cache.setdefault(index, boxes * random.random())
        return image, torch.tensor(boxes)


def changes(dataset):
    return [f.message for f in robustload.scan(dataset, workers=1).findings if f.cause == "changes"]


@pytest.mark.parametrize("how", ["scales", "flips", "scales under noise", "pops"])
def test_an_edit_in_place_is_reported_and_the_dataset_stays_as_it_was(how):
    (message,) = changes(dataset := Scenes(how))
    assert message.startswith("whether it loads" if how == "pops" else "sample[1] differs")
    assert all(row["boxes"].tolist() == [1] * 4 for row in dataset.rows)


@pytest.mark.parametrize("how", ["plain", "noise", "hidden generator", "caches"])
def test_chance_and_caches_are_not_taken_for_an_edit(how):
    assert changes(Scenes(how)) == []
