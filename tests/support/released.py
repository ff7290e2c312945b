"""The loaders whose states, as each release saved them, are in `fixtures/`."""

import numpy as np
import torch

from support.loader import Clean, CleanStream, Faulty, noise
from support.shards import write_tars


class Jitter:
    def __init__(self):
        self.rng = np.random.default_rng(0)


class Transformed(Clean):
    def __init__(self):
        super().__init__(20)
        self.alias = self.transform = Jitter()

    def __getitem__(self, index):
        return self.transform.rng.random(), index


class EveryDraw(torch.utils.data.Sampler):
    def __iter__(self):
        return (torch.randint(20, ()).item() for _ in range(20))


class WithNones(Clean):
    """Each sample draws, also one that is then `None`."""

    def __getitem__(self, index):
        value = noise()
        return None if index in (9, 12, 13, 14, 15) else (torch.full((2,), value), index)


class BatchedWithNones(WithNones):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


class StreamWithNones(torch.utils.data.IterableDataset):
    def __iter__(self):
        return map(WithNones(20).__getitem__, range(20))


SETUPS = {
    "no workers": lambda: {"dataset": Clean(20), "shuffle": True},
    "a stream": lambda: {"dataset": CleanStream(20), "num_workers": 1},
    "a generator": lambda: {"dataset": Transformed(), "num_workers": 1},
    "a lazy sampler": lambda: {"dataset": Clean(20), "sampler": EveryDraw()},
    "substitutes": lambda: {"dataset": Faulty(20, "exception", (3, 8, 15)), "shuffle": True},
    "a list of indices": lambda: {"dataset": WithNones(20), "sampler": list(range(20))},
    "__getitems__": lambda: {"dataset": BatchedWithNones(20)},
    "a stream on two ranks": lambda: {"dataset": StreamWithNones(), "num_workers": 1},
}


def steps(loader):
    return ((batch, noise()) for batch in loader)


def unless_unlucky(row):
    if row["id"] % 10 == 3:
        raise ValueError("unlucky")
    return row


def webdataset_stream(folder):
    import webdataset

    source = webdataset.WebDataset(write_tars(folder, [10] * 4), shardshuffle=False).decode()
    return source.map(lambda sample: unless_unlucky(sample["json"])).shuffle(8, seed=0)


def hugging_face_stream():
    import datasets

    rows = datasets.Dataset.from_dict({"id": range(40)}).to_iterable_dataset(num_shards=4)
    return rows.map(unless_unlucky).shuffle(seed=0, buffer_size=8)
