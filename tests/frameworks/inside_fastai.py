"""`RobustDataset` under fastai's own loader."""

import pytest
from fastai.data.core import DataLoaders
from fastai.learner import Learner
from fastai.losses import CrossEntropyLossFlat
from support.frameworks import BAD, COUNT, GOOD, Pictures, flat, numbers, on_record, tiny_model

import robustload
from robustload import RobustDataset


class Pairs(Pictures):
    def __getitem__(self, index):
        return tuple(super().__getitem__(index).values())


@pytest.mark.parametrize("workers", [0, 2])
def test_a_learner_fits_over_a_segfault_and_a_corrupt_file(paths, folder, workers):
    data = RobustDataset(Pairs(paths), isolate=True, quarantine_dir=folder / "quarantine")
    loaders = DataLoaders.from_dsets(data, data, bs=4, num_workers=workers)
    learner = Learner(loaders, tiny_model(), loss_func=CrossEntropyLossFlat())
    learner.fit(1)
    assert len(learner.recorder.losses) == COUNT // 4
    seen = flat(numbers({"pixel_values": images}) for images, _ in loaders.train)
    assert (len(seen), set(seen)) == (COUNT, GOOD)
    assert {entry["index"] for entry in on_record(folder / "quarantine")} == BAD


def test_install_says_that_it_leaves_fastais_loader_alone(clean, caplog):
    with robustload.install():
        data = Pairs(clean.paths, segfault=None)
        assert len(list(DataLoaders.from_dsets(data, data, bs=4).train)) == COUNT // 4
    assert caplog.text.count("has an iterator or workers of its own") == 1
