"""No output is filed under another sample, no score is off, and validation goes on."""

import random
from pathlib import Path

import pytest
import torch
from support.ranks import on_ranks
from torch.utils import data

import robustload
from robustload import DataLoader, RobustDataset
from robustload._loader import session, setting

EXTRAS = {
    "nothing": lambda x, i: x,
    "a dummy class": lambda x, i: (x, 0),
    "a tokeniser's mask": lambda x, i: {"input_ids": x, "attention_mask": torch.tensor(i % 2)},
    "a size": lambda x, i: (x, (400 + i % 7, 300)),
    "a size in a dict": lambda x, i: {"image": x, "target_size": 400 + i % 7},
    "a text and a dummy class": lambda x, i: {"x": x, "text": f"review {i}", "label": -1},
    "a class": lambda x, i: (x, i % 3),
    "a random class": lambda x, i: (x, random.randrange(4)),
    "a rare class": lambda x, i: (x, int(i == 77)),
    "a class in words": lambda x, i: (x, ["cat", "dog"][i % 2]),
    "a mask": lambda x, i: {"image": x, "mask": torch.full((2, 2), i % 2)},
    "a class and a path": lambda x, i: (x, i % 3, f"my photos/{i}.jpg"),
    "a path": lambda x, i: (x, f"my photos/{i}.jpg"),
    "a path in a dict": lambda x, i: {"input": x, "name": f"{i}.jpg"},
    "its index": lambda x, i: (x, i),
    "an id": lambda x, i: {"image": x, "image_id": 1000 + i},
    "a dummy class and a path": lambda x, i: (x, -1, f"{i}.jpg"),
}
PLAIN, LABELLED, NAMED = (list(EXTRAS)[part] for part in (slice(6), slice(6, 12), slice(12, None)))
FIXED = {
    "sequential": lambda n: {"batch_size": 8},
    "a list": lambda n: {"batch_size": 8, "sampler": list(range(n))},
    "distributed": lambda n: {
        "batch_size": 8,
        "sampler": data.DistributedSampler(range(n), 1, 0, False),
    },
    "batches": lambda n: {"batch_sampler": data.BatchSampler(range(n), 8, False)},
    "a sampler of the user's": lambda n: {"batch_size": 8, "sampler": InOrder(n)},
    "one that could shuffle": lambda n: {"batch_size": 8, "sampler": MayShuffle(n)},
    "one at a time": lambda n: {},
}


class InOrder:
    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __iter__(self):
        return iter(range(self.length))


class MayShuffle(InOrder):
    training = False

    def __iter__(self):
        return iter(self.order())

    def order(self):
        return torch.randperm(self.length).tolist() if self.training else range(self.length)


class Numbers:
    """Sample i has the input i."""

    def __init__(self, extra="nothing", bad=(4,), length=100):
        self.extra, self.bad, self.length = extra, bad, length

    def __len__(self):
        return self.length

    def sample_path(self, index):
        return f"{index}.jpg"

    def __getitem__(self, index):
        if index in self.bad:
            raise OSError("a damaged record")
        return EXTRAS[self.extra](torch.tensor([float(index)]), index)


class Stream(data.IterableDataset):
    def __init__(self, extra):
        self.numbers = Numbers(extra)

    def __iter__(self):
        return map(self.numbers.__getitem__, range(100))


def first(batch):
    return (
        next(iter(batch.values()))
        if isinstance(batch, dict)
        else batch[0]
        if isinstance(batch, list)
        else batch
    )


def inputs(loader):
    return torch.cat(list(map(first, loader))).flatten().int().tolist()


def train():
    list(DataLoader(range(4), shuffle=True))


def assert_in_place(got):
    assert len(got) == 100
    assert [position for position, number in enumerate(got) if number != position] == [4]


@pytest.fixture(autouse=True)
def _a_process_that_has_not_trained(monkeypatch):
    monkeypatch.setattr(setting, "has_shuffled", False)
    session._has_shuffled.zero_()


@pytest.mark.slow
@pytest.mark.parametrize("order", FIXED)
@pytest.mark.parametrize("extra", PLAIN)
def test_a_prediction_without_names_stops_and_shows_the_way(extra, order):
    train()
    with pytest.raises(OSError, match=r'(?s)4\.jpg.*on_error="skip".*gather'):
        list(DataLoader(Numbers(extra), **FIXED[order](100)))


@pytest.mark.slow
@pytest.mark.parametrize("extra", LABELLED)
def test_a_final_score_stops_and_validation_goes_on_in_place(extra, caplog):
    loader = DataLoader(Numbers(extra), 8)
    with torch.no_grad(), pytest.raises(OSError, match="on_error"):
        list(loader)
    train()
    with torch.no_grad():
        assert_in_place(inputs(loader))
    assert "used 99 of 100 samples, without sample 4 ('4.jpg')" in caplog.messages[-1]


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("order", FIXED)
def test_validation_keeps_its_length_in_any_fixed_order(order, workers):
    loader = DataLoader(Numbers("a class"), num_workers=workers, **FIXED[order](100))
    assert_in_place(inputs(loader))


@pytest.mark.parametrize("extra", NAMED)
def test_a_sample_that_carries_its_name_is_skipped(extra):
    with torch.no_grad():
        assert inputs(DataLoader(Numbers(extra), 8)) == [n for n in range(100) if n != 4]


def test_a_sampler_of_the_users_that_shuffles_is_no_fixed_order():
    class Shuffling(InOrder):
        def __iter__(self):
            return iter(random.sample(range(self.length), self.length))

    assert len(inputs(DataLoader(Numbers(), 8, sampler=Shuffling(100)))) == 100


def test_a_validation_of_one_damaged_sample_does_not_end_the_training():
    train()
    with torch.no_grad():
        loader = DataLoader(data.Subset(Numbers("a class"), [4]), 8, num_workers=1)
        assert (list(loader), loader.fault_counts) == ([], {"skipped": 1})


def test_a_stream_is_shuffled_while_gradients_are_on_and_else_follows_the_table():
    assert len(inputs(DataLoader(Stream("nothing"), 8))) == 99
    with torch.no_grad():
        assert_in_place(inputs(DataLoader(Stream("a class"), 8)))
        assert len(inputs(DataLoader(Stream("a path"), 8))) == 99
        with pytest.raises(OSError, match="on_error"):
            list(DataLoader(Stream("nothing"), 8))


def test_an_installed_loader_follows_the_table_and_gathers():
    with robustload.install(), pytest.raises(OSError, match=r"install\(on_error"):
        list(data.DataLoader(Numbers(), 8))
    with robustload.install(on_error="skip"):
        loader = data.DataLoader(Numbers(), 8)
        assert loader.gather(list(loader)).ok.sum() == loader.stats.samples == 99


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
def test_a_robust_dataset_stops_a_prediction_and_goes_on_in_training(workers):
    def under_torch(extra, **options):
        return inputs(
            data.DataLoader(RobustDataset(Numbers(extra)), 8, num_workers=workers, **options)
        )

    with pytest.raises(OSError, match="fixed order"):
        under_torch("nothing")
    torch.manual_seed(0)
    assert len(under_torch("nothing", shuffle=True)) == 100
    with torch.no_grad():
        assert_in_place(under_torch("a class"))


@pytest.mark.slow
def test_a_robust_dataset_takes_no_substitute_from_another_split():
    whole = RobustDataset(Numbers("a class", bad=(10, 20)))
    with pytest.raises(OSError, match="No good sample"):
        whole[10]
    with torch.no_grad():
        list(data.DataLoader(data.Subset(whole, range(50, 100))))
    assert set(inputs(data.DataLoader(data.Subset(whole, [1, 10, 2, 20])))) == {1, 2}


@pytest.mark.parametrize(
    "options", [{"on_error": "skip"}, {"on_error": "replace"}, {"shuffle": True}]
)
@pytest.mark.parametrize("size", [1, 8])
def test_gather_gives_one_row_for_each_sample(size, options):
    loader = DataLoader(Numbers(bad=(4, 99)), size, **options)
    rows = loader.gather({"twice": 2 * x, "ids": (x[:, 0].long(),)} for x in loader)
    assert rows.ok.logical_not().nonzero().flatten().tolist() == [4, 99]
    assert rows.values["ids"][0].tolist() == [0 if n in (4, 99) else n for n in range(100)]
    assert rows.values["twice"][rows.ok, 0].tolist() == [2 * n for n in range(99) if n != 4]
    assert rows.values["twice"][4].isnan()
    assert Path(rows.paths[4]).name == "4.jpg"


def test_gather_says_what_is_wrong_with_the_outputs():
    loader = DataLoader(range(20), 8)
    outputs = list(loader)
    with pytest.raises(ValueError, match="3 batches were delivered, and there are 2"):
        loader.gather(outputs[1:])
    with pytest.raises(ValueError, match="one row for each sample"):
        loader.gather([output.sum() for output in outputs])
    stream = DataLoader(Stream("a path"), 8)
    with pytest.raises(TypeError, match="stream"):
        stream.gather(list(stream))


@pytest.mark.needs("fork")
@pytest.mark.slow
def test_a_distributed_score_is_the_single_process_one():
    def score(rank):
        dataset = Numbers(bad=(4, 7), length=50)  # both of one rank's batch
        sampler = data.DistributedSampler(dataset, shuffle=False)
        loader = DataLoader(dataset, 1, sampler=sampler, on_error="skip")
        outputs = list(loader)
        rows = loader.gather(outputs)
        return len(outputs), rows.values[rows.ok].flatten().tolist()

    assert on_ranks(3, score) == [(17, [n for n in range(50) if n not in (4, 7)])] * 3


@pytest.mark.needs("fork")
@pytest.mark.slow
def test_a_rank_whose_only_validation_sample_is_damaged_takes_its_step():
    def validate(rank):
        dataset = Numbers("a class", bad=(1,), length=2)
        train()
        with torch.no_grad():
            return len(
                list(
                    DataLoader(dataset, 4, sampler=data.DistributedSampler(dataset, shuffle=False))
                )
            )

    assert on_ranks(2, validate) == [1, 1]


class Rare(Numbers):
    classes = ("common", "usual", "rare")
    targets = tuple(2 if index % 250 == 0 else index % 2 for index in range(2000))

    def __init__(self, lost):
        super().__init__("a class", range(0, 250 * lost, 250), 2000)


@pytest.mark.slow
def test_losing_most_of_a_class_stops_the_run_and_names_it():
    assert len(inputs(DataLoader(Rare(4), 32, shuffle=True))) == 2000
    with pytest.raises(OSError, match="5 of the 8 samples of class 'rare'"):
        list(DataLoader(Rare(8), 32, shuffle=True))
    with pytest.raises(OSError, match="3 of the 4 samples of class 'rare'"):
        list(DataLoader(data.Subset(Rare(8), range(1000)), 32, shuffle=True))
    assert len(inputs(DataLoader(Rare(8), 32, shuffle=True, max_bad=None))) == 2000


@pytest.mark.needs("fork")
@pytest.mark.slow
def test_the_ranks_count_a_classs_losses_together():
    def epoch(rank):
        try:
            list(DataLoader(Rare(8), 32, sampler=data.DistributedSampler(range(2000), seed=3)))
        except OSError as error:
            return "class 'rare'" in str(error)

    assert any(on_ranks(4, epoch))


def test_a_sampler_that_shuffles_in_a_method_of_its_own_is_training():
    sampler = MayShuffle(100)
    sampler.training = True
    with torch.no_grad():
        assert len(inputs(DataLoader(Numbers(), 8, sampler=sampler))) == 100


class Made(Numbers):
    def __init__(self, make, bad=(4,)):
        super().__init__(bad=bad)
        self.make = make

    def __getitem__(self, index):
        return self.make(super().__getitem__(index), index)


@pytest.mark.slow
def test_a_pass_that_has_all_that_training_had_is_its_validation():
    def pair(x, index):
        return {"noisy": x, "meta": x + 1, "clean": -x}

    list(DataLoader(Made(pair, bad=()), 8, shuffle=True))
    with torch.no_grad():
        assert_in_place(inputs(DataLoader(Made(pair), 8)))
        with pytest.raises(OSError, match="gather"):
            list(DataLoader(Made(lambda x, _: {"noisy": x, "meta": x + 1}), 8))


AIDS = {
    "padding": lambda x, i: (torch.arange(8) + i, (torch.arange(8) < 3 + i % 5).long()),
    "a length": lambda x, i: ((torch.arange(8) < 3 + i % 5) * (x + 1), 3 + i % 5),
    "a flip": lambda x, i: (torch.arange(8.0) + x, (torch.arange(8.0) + x).flip(0)),
    "no label in this part": lambda x, i: (x, -1 if i < 50 else i % 3),
}


@pytest.mark.parametrize("aid", AIDS)
def test_what_only_describes_the_input_is_no_label(aid):
    with pytest.raises(OSError, match="gather"):
        list(DataLoader(Made(AIDS[aid]), 8, sampler=range(50)))


@pytest.mark.slow
def test_a_bad_first_key_is_not_taken_for_a_dataset_that_never_loads():
    table = {f"k{number}": (torch.zeros(1), number % 3) for number in range(1, 40)}
    loader = DataLoader(table, sampler=[f"k{number}" for number in range(40)])
    assert (len(list(loader)), loader.fault_counts) == (40, {"replaced": 1})
