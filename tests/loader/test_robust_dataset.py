import copy
import gc
import pickle

import pytest
from support import loader as support
from support.loader import Clean, Faulty, FaultyBatched, assert_same, ids, seed_all
from torch.utils import data

from robustload import RobustDataset

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("isolate", [False, True])
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", [Clean, support.CleanStream])
def test_clean_data_is_unchanged_under_torchs_loader(kind, workers, isolate):
    def batches(dataset):
        seed_all(0)
        return list(data.DataLoader(dataset, 4, num_workers=workers)), support.noise()

    assert_same(
        batches(RobustDataset(kind(18, "large"), isolate=isolate)), batches(kind(18, "large"))
    )


@pytest.mark.parametrize("kind", [Faulty, FaultyBatched])
@pytest.mark.parametrize(
    ("fault", "isolate"), [("exception", False), ("none", False), ("segv", True), ("hang", True)]
)
def test_a_bad_sample_is_replaced_inside_torchs_daemonic_workers(kind, fault, isolate):
    dataset = RobustDataset(kind(40, fault, (6,)), isolate=isolate, sample_timeout=1)
    delivered = ids(data.DataLoader(dataset, 2, sampler=range(0, 40, 2), num_workers=2))
    assert len(delivered) == 20
    assert set(delivered) == set(range(0, 40, 2)) - {6}


def test_a_bad_sample_is_replaced_by_one_that_was_asked_for_and_counted():
    seen = []
    dataset = RobustDataset(Faulty(20, "exception", (5,)), on_fault=seen.append)
    assert dataset[9][1] == dataset[5][1] == seen[0].substitute == 9
    assert (dataset.faults, dataset.fault_counts) == (seen, {"replaced": 1})
    assert len(list(dataset)) == 20


def test_the_other_loaders_workers_share_one_budget():
    dataset = RobustDataset(Faulty(40, "exception", (1, 5, 9, 13)), max_bad=3)
    batches = iter(data.DataLoader(dataset, 4, num_workers=2))
    with pytest.raises(ValueError, match="max_bad=3"):
        list(batches)
    list(batches)  # left to the garbage collector, torch's iterator waits ten seconds


def test_a_bug_in_every_sample_raises():
    with pytest.raises(ValueError, match="bad sample"):
        RobustDataset(Faulty(200, "exception", tuple(range(200))))[0]


def test_a_stream_passes_over_none():
    dataset = RobustDataset(support.FaultyStream(12, "none", (5,)))
    assert ids(data.DataLoader(dataset, 4)) == [index for index in range(12) if index != 5]
    assert dataset.fault_counts == {"skipped": 1}


@pytest.mark.parametrize("isolate", [False, True])
def test_attributes_are_the_wrapped_datasets_for_reading_and_writing(isolate):
    gc.collect()
    before = support.workers_alive()
    inner = Clean(8)
    dataset = RobustDataset(inner, isolate=isolate)
    assert isinstance(dataset[0], tuple)
    dataset.structure = "record"
    assert inner.structure == dataset.structure == "record"
    assert dataset[3]["id"] == 3
    for clone in (pickle.loads(pickle.dumps(dataset)), copy.deepcopy(dataset)):
        assert clone[4]["id"] == 4
    del dataset, clone
    assert support.workers_alive() == before
