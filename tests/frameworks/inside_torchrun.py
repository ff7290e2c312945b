"""Two ranks with gloo. Unshuffled, rank 0 has the corrupt file and rank 1 the segfault."""

import socket
from itertools import islice

import pytest
import torch
from support.frameworks import (
    BAD,
    BOTH_LOST,
    CORRUPT,
    RANK,
    RANKS,
    SEGFAULT,
    Pictures,
    Stream,
    flat,
    from_all_ranks,
    lost_on_any_rank,
    tiny_model,
    train,
    with_noise,
)
from support.loader import records
from torch.utils.data import DistributedSampler

from robustload import DataLoader

pytestmark = pytest.mark.skipif(RANKS == 1, reason="needs torchrun")


@pytest.fixture
def model(process_group):
    return torch.nn.parallel.DistributedDataParallel(tiny_model())


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 4, "num_workers": 1},
        {"batch_size": 4, "num_workers": 2, "persistent_workers": True},
        {"batch_size": 1, "isolate": True, "on_error": "skip"},
    ],
)
def test_every_rank_takes_every_step_within_its_own_shard(faulty, model, options):
    sampler = DistributedSampler(faulty)
    loader = DataLoader(faulty, sampler=sampler, **options)
    for epoch in range(2):
        sampler.set_epoch(epoch)
        seen = train(loader, model)
        assert from_all_ranks(len(seen)) == [len(loader)] * RANKS
        assert len(flat(seen)) == len(sampler)
        assert set(flat(seen)) == set(sampler) - BAD
    assert lost_on_any_rank(loader.faults) == BOTH_LOST


@pytest.mark.parametrize("batch_size", [1, 4])
def test_a_rank_whose_stream_loses_a_sample_takes_every_step(paths, model, batch_size):
    shard = paths[RANK::RANKS]
    loader = DataLoader(Stream(Pictures(shard, segfault=None)), batch_size, drop_last=True)
    assert from_all_ranks(len(train(loader, model))) == [len(shard) // batch_size] * RANKS
    assert from_all_ranks(loader.fault_counts) == [{"replaced": 1}, {}]


def test_ranks_share_a_quarantine_whose_records_name_host_and_rank(faulty, model, folder):
    quarantine, host = folder / "quarantine", socket.gethostname()
    faulty.sample_path = faulty.paths.__getitem__

    def run_with(sampler):
        loader = DataLoader(faulty, 4, sampler=sampler, num_workers=1, quarantine_dir=quarantine)
        train(loader, model)
        assert all(fault.rank == RANK for fault in loader.faults)
        assert lost_on_any_rank(loader.faults) == BOTH_LOST
        return records(quarantine, "crashes")

    crashes = run_with(DistributedSampler(faulty, shuffle=False))
    entries = records(quarantine, "entries")
    where = {(entry["index"], entry["host"], entry["rank"]) for entry in entries}
    assert where == {(index, host, index % RANKS) for index in (SEGFAULT, CORRUPT)}
    where = {(one["index"], one["signal"], one["host"], one["rank"]) for one in crashes}
    assert where == {(SEGFAULT, "SIGSEGV", host, SEGFAULT % RANKS)}

    torch.distributed.barrier()
    neighbours_shard = DistributedSampler(faulty, RANKS, (RANK + 1) % RANKS, shuffle=False)
    assert run_with(neighbours_shard) == crashes


@pytest.mark.parametrize("saved_by", ["each rank", "rank 0"])
def test_every_rank_resumes_its_own_shard(clean, saved_by):
    def start():
        torch.manual_seed(0)
        return DataLoader(clean, 2, sampler=DistributedSampler(clean), num_workers=1)

    unbroken, rest = start(), []
    unbroken.sampler.set_epoch(3)
    for step, batch in enumerate(unbroken):
        rest.append(with_noise(batch))
        if step == 1:
            state, rest = unbroken.state_dict(), []
    resumed = start()
    resumed.load_state_dict(from_all_ranks(state)[RANK if saved_by == "each rank" else 0])
    again = [with_noise(batch) for batch in resumed]
    assert again == rest


class Counting(torch.utils.data.IterableDataset):
    def __init__(self, first, *share):
        self.first, self.share = first, share

    def __iter__(self):
        return islice(range(self.first, self.first + 40), *self.share or [None])


def test_a_stream_that_every_rank_repeats_gets_one_warning(process_group, caplog):
    loader = DataLoader(Counting(100), 4)
    for _ in range(3):
        list(loader)
        torch.distributed.barrier()
    assert caplog.text.count("all 2 ranks read the same samples from Counting") == 1


def test_ranks_with_a_share_each_or_one_rank_alone_get_no_warning(process_group, caplog):
    for _ in range(2):
        list(DataLoader(Counting(200, RANK, None, RANKS), 4))
        if RANK == 0:
            list(DataLoader(Counting(300), 4))
        torch.distributed.barrier()
    assert caplog.text == ""


@pytest.mark.parametrize("shape", ["samples", "batches", "a fixed number of batches"])
@pytest.mark.parametrize("bad", [0, 9])
def test_a_rank_whose_pipeline_loses_a_sample_takes_every_step(process_group, shape, bad):
    webdataset = pytest.importorskip("webdataset")

    def check(number):
        if number == bad:
            raise ValueError("bad")
        return (number,)

    own = range(100 * RANK, 100 * RANK + 17)
    data = webdataset.DataPipeline(own.__iter__, webdataset.map(check))
    data = data if shape == "samples" else data.compose(webdataset.batched(4))
    loader = DataLoader(data.with_epoch(5) if "fixed" in shape else data, None)
    seen = [torch.as_tensor(batch[0]).reshape(-1).tolist() for batch in loader]
    assert from_all_ranks(len(seen)) == [17 if shape == "samples" else 5] * RANKS
    assert (len(flat(seen)), set(flat(seen))) == (len(own), set(own) - {bad})
    assert from_all_ranks(loader.fault_counts) == [{"replaced": 1}, {}]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_dry_rank_pads_its_steps_from_the_start_and_after_a_resume(process_group, workers):
    def make(length):
        stream = Counting(100 * RANK, 40 if RANK else length)
        return DataLoader(stream, 4, num_workers=workers, equal_steps="pad")

    def steps(loader, count=None):
        return [(one.tolist(), all(loader.last_batch.repeats)) for one in islice(loader, count)]

    first, resumed = make(8), make(8)
    before = steps(first, 5)
    resumed.load_state_dict(first.state_dict())
    for seen, length in ((before + steps(resumed), 8), (steps(make(0)), 0)):
        assert len(seen) == 10
        own = flat(batch for batch, repeated in seen if not repeated)
        assert own == list(range(100, 140) if RANK else range(length))
