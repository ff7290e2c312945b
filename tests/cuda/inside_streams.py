"""The device runs far behind the host here, so any missing wait or early reuse gives wrong data."""

import gc
import multiprocessing.util

import pytest
import torch
from support.cuda import Moves, count, counting, until
from support.loader import Faulty

from robustload import DataLoader

ROWS = [torch.full((5000,), float(index)) for index in range(24)]
WORKERS = pytest.mark.parametrize("workers", [0, 2])
COLLATES = {
    "tensor": (torch.stack, lambda batch: batch),
    "jagged": (
        lambda rows: torch.nested.nested_tensor(rows, layout=torch.jagged),
        lambda batch: batch.values().view(2, -1),
    ),
    "object": (lambda rows: Moves(torch.stack(rows)), lambda batch: batch.x),
}


class Tag:
    pass


@pytest.fixture(autouse=True)
def _no_cached_memory():
    """A block from an earlier test could hold the right numbers by chance."""
    torch.cuda.synchronize()
    torch.cuda.empty_cache()


def queue_reads(kind, **options):
    """Queue a read of every batch, as a training step would, and let go of that batch."""
    collate, find = COLLATES[kind]
    results = torch.empty(12, 2, 5000, device="cuda")
    with counting() as happened:
        for number, batch in enumerate(DataLoader(ROWS, 2, collate_fn=collate, **options)):
            results[number].copy_(find(batch), non_blocking=True)
    assert "host waits" not in happened and "pageable copies" not in happened
    return results


@WORKERS
@pytest.mark.parametrize("kind", COLLATES)
def test_no_batch_is_read_before_its_copy(kind, workers):
    results = queue_reads(kind, num_workers=workers, device="cuda")
    assert torch.equal(results.cpu().view(24, -1), torch.stack(ROWS))  # runs one stream only


@WORKERS
@pytest.mark.parametrize("kind", COLLATES)
@pytest.mark.parametrize("how", [{"device": "cuda"}, {"pin_memory": True}], ids=str)
def test_no_batch_is_overwritten_before_it_has_been_read(how, kind, workers):
    results = queue_reads(kind, num_workers=workers, **how)
    torch.cuda.synchronize()  # runs every copy before the first read
    assert torch.equal(results.cpu().view(24, -1), torch.stack(ROWS))


def test_the_stream_that_waits_is_the_one_that_the_user_has_selected():
    with torch.cuda.stream(torch.cuda.Stream()):
        results = queue_reads("tensor", num_workers=2, device="cuda")
        assert torch.equal(results.cpu().view(24, -1), torch.stack(ROWS))


@pytest.mark.parametrize("in_order", [True, False])
def test_the_copy_is_one_batch_ahead_and_no_more(in_order, monkeypatch):
    pinned = []

    def collate(rows):
        return torch.stack(rows), Tag()

    monkeypatch.setattr(Tag, "pin_memory", lambda _: pinned.append(1), raising=False)
    before = count("side copies")
    options = {"num_workers": 2, "collate_fn": collate, "in_order": in_order, "device": "cuda"}
    batches = iter(DataLoader(ROWS, **options))
    for delivered in range(4):
        until(lambda n=delivered: len(pinned) == n + 4 and count("side copies") > before + n)
        assert count("side copies") == before + delivered + 1
        next(batches)


def test_a_worker_is_replaced_after_cuda_has_started():
    loader = DataLoader(Faulty(40, "segv", (21,)), 4, num_workers=2, device="cuda")
    seen = [index for _, indices in loader for index in indices.cpu().tolist()]
    assert seen == [index for index in range(40) if index != 21]


def test_a_new_worker_does_not_collect_a_batch_that_was_left_in_a_cycle():
    """Freeing the batch is a call to CUDA, which would abort the child."""

    def allocate_enough_to_collect(_):
        return [[] for _ in range(50 * gc.get_threshold()[0])]

    def collect(_):
        gc.collect()

    key = Tag()
    multiprocessing.util.register_after_fork(key, allocate_enough_to_collect)
    options = {"device": "cuda", "on_error": "raise", "retries": 0}
    loader = DataLoader(range(4), 4, num_workers=1, worker_init_fn=collect, **options)
    for _ in range(2):
        cycle = list(loader)
        cycle.append(cycle)
        gc.collect(0)  # now only a collection of the next generation can find it
        del cycle
    assert not loader.faults
