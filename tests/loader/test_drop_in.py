"""Programs that work under torch's loader work under ours, and each batch knows its samples."""

import collections
import dataclasses
import gc
import pickle
import time
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from support import loader as support
from support.loader import Clean, Faulty, FaultyBatched, FaultyStream, assert_same, ids, seed_all
from torch.utils import data

from robustload import Classes, DataLoader

UNWANTED = tuple(range(1, 60, 5))


def without_none(samples):
    return data.default_collate([sample for sample in samples if sample is not None])


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Faulty, FaultyBatched, FaultyStream])
@pytest.mark.parametrize("how", [{}, {"num_workers": 2}])
def test_a_collate_fn_that_filters_none_gives_torchs_batches_and_spends_no_budget(kind, how):
    def epoch(make, **options):
        seed_all(0)
        loader = make(kind(60, "none", UNWANTED), 4, collate_fn=without_none, **how, **options)
        return list(loader), loader

    ours, loader = epoch(DataLoader, max_bad=0)
    assert_same(ours, epoch(data.DataLoader)[0])
    assert loader.fault_counts == {"skipped": 12}
    assert [len(info.indices) for info in loader.recent_batches] == [len(b[1]) for b in ours]


@pytest.mark.slow
@pytest.mark.parametrize("nones", [(0, 1, 2, 3), (4, 5, 6, 7)])
def test_a_batch_of_nothing_but_none_is_skipped_or_is_what_the_filter_makes_of_it(nones):
    def guarded(samples):
        return without_none(samples) if any(samples) else None

    dataset = Faulty(12, "none", nones)
    assert len(list(DataLoader(dataset, 4, collate_fn=without_none, max_bad=0))) == 2
    batches = list(DataLoader(dataset, 4, collate_fn=guarded, max_bad=0))
    assert [batch is None for batch in batches] == [nones[0] == 0, nones[0] == 4, False]


@dataclasses.dataclass
class Wrapped:
    samples: list


@pytest.mark.parametrize(
    ("size", "collate"),
    [(4, list), (4, Wrapped), (4, lambda b: data.default_collate(b)), (1, lambda b: b[0])],
)
def test_a_collate_fn_that_passes_none_on_or_raises_gets_a_substitute(size, collate):
    loader = DataLoader(Faulty(16, "none", (0, 9)), size, collate_fn=collate, on_error="replace")
    assert "None" not in repr(list(loader))
    assert loader.fault_counts == {"replaced": 2}


@pytest.mark.parametrize("how", [{}, {"num_workers": 2, "in_order": False}])
@pytest.mark.parametrize("on_error", ["skip", "replace"])
def test_outputs_line_up_by_the_last_batchs_indices(how, on_error, tmp_path):
    paths = support.write_files(tmp_path, 30, {3: "exception", 17: "none"})
    loader = DataLoader(support.NamedFiles(paths), 4, True, on_error=on_error, **how)
    out = torch.full((30,), -1)
    assert loader.last_batch is None
    for number, (_, numbers) in enumerate(loader):
        info = loader.last_batch
        out[list(info.indices)] = numbers
        assert (info.epoch, info.number) == (0, number)
        assert info.paths == tuple(str(paths[index]) for index in numbers)
    assert out.tolist() == [-1 if index in (3, 17) else index for index in range(30)]
    assert [fault for info in loader.recent_batches for fault in info.faults] == loader.faults
    assert pickle.loads(pickle.dumps(info)).paths == info.paths
    with pytest.raises(dataclasses.FrozenInstanceError):
        info.indices = ()


@pytest.mark.slow
def test_a_streams_batches_know_their_positions_and_a_thousand_are_kept():
    loader = DataLoader(FaultyStream(2011, "none", (2008,)), 2)
    list(loader)
    assert len(loader.recent_batches) == 1000
    assert (loader.last_batch.indices, loader.last_batch.paths) == ((2009, 2010), (None, None))


@pytest.mark.slow
@pytest.mark.parametrize("side", [4, 80])
def test_an_array_view_stays_as_it_was_when_its_tensor_moves_to_shared_memory(side):
    dataset = [torch.full((side, side), float(index)) for index in range(60)]
    views = []
    for batch in DataLoader(dataset, 2, num_workers=1):
        views.append(batch.numpy())
        batch.share_memory_()
    assert [view[:, 0, 0].tolist() for view in views] == [[n, n + 1] for n in range(0, 60, 2)]


def from_a_worker(make):
    (batch,) = DataLoader([0], num_workers=1, collate_fn=lambda _: make())
    return batch


@pytest.mark.parametrize("size", [8, 100_000])
def test_an_array_arrives_writable(size):
    assert from_a_worker(lambda: np.frombuffer(bytes(size), np.uint8)).flags.writeable


def test_an_expanded_tensor_stays_small():
    arrived = from_a_worker(lambda: torch.arange(3.0).view(3, 1).expand(1000, 3, 1000))
    assert_same(arrived, torch.arange(3.0).view(3, 1).expand(1000, 3, 1000))
    assert arrived.untyped_storage().nbytes() == 12


class Handle:
    def __reduce__(self):
        raise TypeError("only multiprocessing may pickle a Handle")


ForkingPickler.register(Handle, lambda handle: (str, ("by its reducer",)))


def test_a_reducer_of_the_forking_pickler_applies():
    assert from_a_worker(lambda: [Handle()]) == ["by its reducer"]


def test_a_mapping_that_is_no_dict_is_neither_read_nor_rebuilt():
    class Lazy(collections.abc.Mapping):
        __getitem__ = __iter__ = __len__ = lambda *_: pytest.fail("it was read")

    batch = Lazy()
    assert all(one is batch for one in DataLoader(range(3), collate_fn=lambda _: batch))


@pytest.mark.parametrize("early", [False, True])
def test_a_subclass_keeps_its_own_stats_cache_device_and_labels(early):
    own = {"stats": {}, "cache": "warm", "device": "meta", "labels": ["cat", "dog"]}

    class Own(DataLoader):
        def __init__(self, dataset):
            for name in own if early else ():
                setattr(self, name, own[name])
            super().__init__(dataset, 4)
            for name in () if early else own:
                setattr(self, name, own[name])

    loader = Own(Clean(8))
    assert ids(loader) == list(range(8))
    assert {name: getattr(loader, name) for name in own} == own


def test_a_subclass_that_has_no_such_attributes_takes_the_options():
    class Plain(DataLoader):
        def __init__(self, dataset, **options):
            super().__init__(dataset, 2, **options)

    loader = Plain([(0, "b"), (0, "a")], labels=Classes(["a", "b"]))
    assert ids(loader) == [1, 0]
    loader.device = "meta"
    assert next(iter(loader))[1].is_meta


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
def test_stats_name_the_slowest_sample_and_say_who_waits(workers, tmp_path):
    class OneHuge(support.NamedFiles):
        def __getitem__(self, index):
            time.sleep(2.0 * (index == 9))
            return super().__getitem__(index)

    paths = support.write_files(tmp_path, 16, {})
    loader = DataLoader(OneHuge(paths), 4, num_workers=workers)
    assert loader.stats is None
    list(loader)
    stats = loader.stats
    assert (stats.slowest.index, stats.slowest.path, stats.samples) == (9, str(paths[9]), 16)
    assert stats.samples_per_second == pytest.approx(16 / stats.seconds)
    assert [size > 2**20 for size in stats.worker_memory] == [True] * workers
    assert "009.txt" in str(stats)


@pytest.mark.slow
def test_stats_clear_a_loader_that_keeps_up():
    loader = DataLoader(range(4))
    for _ in loader:
        time.sleep(0.25)
    assert "not the bottleneck" in str(loader.stats)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("state", [{"plain": 1}, {"cannot be sent": lambda: 1}])
def test_a_clean_run_never_loads_a_datasets_state(state, workers):
    class Stub(Clean):
        def state_dict(self):
            return state

        def load_state_dict(self, _):
            raise NotImplementedError

    loader = DataLoader(Stub(8), 4, num_workers=workers)
    assert ids(loader) == ids(loader) == list(range(8))


def test_a_stream_in_batches_of_one_may_filter_none():
    def collate(samples):
        return without_none(samples) if any(samples) else None

    loader = DataLoader(FaultyStream(60, "none", UNWANTED), collate_fn=collate, max_bad=0)
    assert sum(batch is None for batch in loader) == loader.fault_counts["skipped"] == 12


def test_under_isolate_a_loop_that_seeds_before_each_batch_gets_torchs_numbers():
    def steps(loader):
        batches = iter(loader)
        return [(seed_all(0), next(batches), support.noise()) for _ in range(3)]

    assert_same(steps(DataLoader(Clean(6), 2, isolate=True)), steps(data.DataLoader(Clean(6), 2)))


@pytest.mark.slow
def test_persistent_workers_end_with_an_owner_whose_method_is_the_collate_fn():
    class Module:
        def __init__(self):
            self.loader = DataLoader(
                Clean(4), 2, num_workers=1, persistent_workers=True, collate_fn=self.collate
            )

        def collate(self, samples):
            return len(samples)

    gc.collect()
    before = support.workers_alive()
    assert list(Module().loader) == [2, 2]
    gc.collect()
    assert support.workers_alive() == before


@pytest.mark.slow
def test_crops_of_decoded_images_give_torchs_batches():
    images = torch.randint(0, 256, (9, 300, 400, 3), dtype=torch.uint8).permute(0, 3, 1, 2)
    crops = [image[:, n : n + 291, 2 * n : 2 * n + 333] for n, image in enumerate(images)]
    (ours,), (theirs,) = (kind(crops, 9, num_workers=1) for kind in (DataLoader, data.DataLoader))
    assert torch.equal(ours, theirs) and ours.stride() == theirs.stride()


def test_a_large_batch_knows_its_indices_too():
    loader = DataLoader(range(5000), 2500)
    list(loader)
    assert loader.last_batch == loader.recent_batches[1]
    assert loader.last_batch.indices == tuple(range(2500, 5000))
