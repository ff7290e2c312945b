import inspect
import pickle
import random
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import loader as support
from support.loader import Clean, CleanStream, Faulty, FaultyBatched, assert_same, seed_all
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils import data
from torchvision import tv_tensors

from robustload import DataLoader
from robustload._user import rng
from robustload._user.generators import state_of

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

ORDERS = {
    "sequential": lambda dataset, size, drop: {"batch_size": size, "drop_last": drop},
    "shuffled": lambda dataset, size, drop: {
        "batch_size": size,
        "drop_last": drop,
        "shuffle": True,
    },
    "unbatched": lambda dataset, size, drop: {"batch_size": None, "shuffle": True},
    "weighted": lambda dataset, size, drop: {
        "batch_size": size,
        "sampler": data.WeightedRandomSampler([1.0] * len(dataset), 11),
    },
    "distributed": lambda dataset, size, drop: {
        "batch_size": size,
        "sampler": data.DistributedSampler(dataset, num_replicas=2, rank=1),
    },
    "batch_sampler": lambda dataset, size, drop: {"batch_sampler": [[1, 0], [0], [1, 1, 0]]},
}


def run(kind, dataset, arguments, *, own_generator=False, abandon=False, epochs=3, **extra):
    """Every batch of several epochs, and what the global generators give afterwards."""
    seed_all(7)
    generator = torch.Generator().manual_seed(3) if own_generator else None
    loader = kind(dataset, generator=generator, **arguments, **extra)
    seen = []
    for epoch in range(epochs):
        batches = []
        for batch in loader:
            batches.append((batch, support.noise()))
            if abandon and epoch == 0:
                break
        seen.append(batches)
    return seen, support.noise()


@pytest.mark.slow
@settings(max_examples=60)
@given(
    length=st.integers(2, 21),
    structure=st.sampled_from(sorted(support.STRUCTURES)),
    order=st.sampled_from([*ORDERS, "stream"]),
    size=st.integers(1, 6),
    drop_last=st.booleans(),
    workers=st.sampled_from([0, "isolate", 1, 2, 3]),
    persistent=st.booleans(),
    prefetch=st.integers(1, 3),
    own_generator=st.booleans(),
    collate=st.sampled_from([None, None, support.noisy_collate, support.list_collate]),
    abandon=st.booleans(),
)
def test_clean_data_gives_torchs_batches_and_leaves_its_random_state(
    length,
    structure,
    order,
    size,
    drop_last,
    workers,
    persistent,
    prefetch,
    own_generator,
    collate,
    abandon,
):
    dataset = (CleanStream if order == "stream" else Clean)(length, structure)
    arguments = ORDERS.get(order, ORDERS["sequential"])(dataset, size, drop_last)
    if order != "unbatched":
        arguments["collate_fn"] = collate
    if workers not in (0, "isolate"):
        arguments |= {
            "num_workers": workers,
            "persistent_workers": persistent,
            "prefetch_factor": prefetch,
        }
    options = {"own_generator": own_generator, "abandon": abandon}
    ours = run(DataLoader, dataset, arguments, isolate=workers == "isolate", **options)
    assert_same(ours, run(data.DataLoader, dataset, arguments, **options))


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_other_start_methods_give_torchs_batches_through_a_crash(method, tmp_path):
    arguments = {"batch_size": 4, "shuffle": True, "num_workers": 2, "persistent_workers": True}
    dataset = Faulty(20, "segv", (9,), times=1, folder=tmp_path)
    ours = run(DataLoader, dataset, arguments, multiprocessing_context=method)
    assert dataset.trouble.tries(9) > 1
    assert_same(ours, run(data.DataLoader, Clean(20), arguments))


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 3])
def test_out_of_order_delivery_gives_torchs_set_of_batches(workers):
    def batches(kind):
        seed_all(0)
        loader = kind(Clean(50), 4, shuffle=True, num_workers=workers, in_order=False)
        return sorted(batch[1].tolist() for batch in loader)

    assert batches(DataLoader) == batches(data.DataLoader)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Faulty, FaultyBatched, support.FaultyStream])
@pytest.mark.parametrize(("fault", "times"), [("segv", 1), ("kill", 1), ("eio", 2), ("enoent", 1)])
@pytest.mark.parametrize("how", [{"num_workers": 2}, {"isolate": True}])
def test_a_fault_that_passes_leaves_the_batches_identical(kind, fault, times, how, tmp_path):
    def batches(loader):
        seed_all(1)
        return [list(loader), list(loader)]

    dataset = kind(30, fault, (0, 21), times=times, folder=tmp_path)
    loader = DataLoader(dataset, 4, quarantine_dir=tmp_path / "q", **how)
    clean = data.DataLoader(kind(30, fault), 4, num_workers=how.get("num_workers", 0))
    assert_same(batches(loader), batches(clean))
    assert set(loader.fault_counts) == {"retried"}
    assert support.records(tmp_path / "q", "entries") == []


class Identity(data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        info = data.get_worker_info()
        return info.id, info.num_workers, info.seed, info.dataset.tag, torch.get_num_threads()


def tag_dataset(worker):
    data.get_worker_info().dataset.tag = f"{worker} {random.random()}"


@pytest.mark.slow
def test_worker_info_and_worker_init_fn_are_torchs():
    arguments = {"num_workers": 2, "worker_init_fn": tag_dataset}
    assert_same(run(DataLoader, Identity(), arguments), run(data.DataLoader, Identity(), arguments))


def test_every_argument_of_torchs_is_taken_in_order_and_stored():
    ours = inspect.signature(DataLoader.__init__).parameters
    theirs = inspect.signature(data.DataLoader.__init__).parameters
    assert [(p.name, p.kind, p.default) for p in ours.values()][: len(theirs)] == [
        (p.name, p.kind, p.default) for p in theirs.values()
    ]
    loader = DataLoader(Clean(3))
    assert [name for name in list(ours)[1:] if not hasattr(loader, name)] == ["shuffle"]


@pytest.mark.slow
def test_a_loader_that_has_run_can_be_pickled():
    loader = DataLoader(Faulty(9, "exception", (2,)), 3, num_workers=1, persistent_workers=True)
    assert support.ids(loader) == support.ids(pickle.loads(pickle.dumps(loader)))


@pytest.mark.parametrize(
    "value",
    [
        tv_tensors.BoundingBoxes([[0, 0, 2, 2]], format="XYXY", canvas_size=(4, 4)),
        torch.nn.Parameter(torch.ones(3)),
        torch.ones(2, 3, 50, 50).to(memory_format=torch.channels_last),
        torch.arange(20000)[::2].clone().view(100, 100).T,
        torch.tensor([1 + 2j]).conj().resolve_conj(),
        torch.tensor(5, dtype=torch.uint16),
        np.asfortranarray(np.arange(40000.0).reshape(200, 200)),
        "x" * 300_000,
    ],
    ids=lambda value: type(value).__name__,
)
def test_whatever_a_collate_fn_returns_arrives_as_it_was(value):
    (batch,) = DataLoader([0], num_workers=1, collate_fn=lambda _: [value, value])
    assert_same(batch[0], value)
    assert batch[0] is batch[1]
    if isinstance(value, torch.Tensor):
        assert (batch[0].stride(), vars(batch[0])) == (value.stride(), vars(value))
        assert batch[0].requires_grad == value.requires_grad


@pytest.mark.parametrize(
    "container", [list, lambda values: dict(zip("abcdef", values, strict=True))]
)
@pytest.mark.parametrize(
    "odd",
    [
        torch.tensor(True),
        torch.empty(0, 3),
        torch.ones(9, 9).T,
        torch.ones(3, requires_grad=True),
        torch.ones(3, dtype=torch.bfloat16),
        torch.tensor([1 + 2j]).conj().imag,
        tv_tensors.Mask(torch.ones(2, 2)),
        torch.arange(100_000.0)[50_000:],
    ],
)
def test_a_flat_batch_of_tensors_arrives_as_it_was_whatever_one_of_them_is(odd, container):
    values = [torch.arange(size).view(-1, 2) for size in (2, 6000, 10, 9000, 400)]
    values.insert(2, odd)
    (batch,) = DataLoader([0], num_workers=1, collate_fn=lambda _: container(values))
    assert_same(batch, container(values))
    arrived = batch[2 if container is list else "c"]
    assert (type(arrived), arrived.requires_grad) == (type(odd), odd.requires_grad)


@pytest.mark.parametrize(
    "sample",
    [
        lambda: torch.rand(3, 300, 300),
        lambda: torch.rand(300, 300, 3).permute(2, 0, 1),
        lambda: torch.rand(2, 200, 300, 3).permute(0, 3, 1, 2),
        lambda: torch.rand(3, 300, 300, requires_grad=True),
        lambda: tv_tensors.Image(torch.rand(3, 300, 300)),
    ],
)
def test_without_workers_a_large_batch_is_an_ordinary_tensor_in_torchs_layout(sample):
    samples = [sample() for _ in range(5)]
    (ours,), (theirs,) = DataLoader(samples, 5), data.DataLoader(samples, 5)
    assert_same(ours, theirs)
    assert (ours.stride(), ours.requires_grad) == (theirs.stride(), theirs.requires_grad)
    assert ours.untyped_storage().resizable()


@pytest.mark.parametrize("workers", [0, 1])
def test_a_clean_run_reads_none_of_the_attributes_that_name_a_samples_file(workers):
    class Listing(Clean):
        samples = property(lambda self: [torch.rand(1)])

    batches = []
    for kind in (DataLoader, data.DataLoader):
        seed_all(0)
        batches.append(list(kind(Listing(8), 4, num_workers=workers)))
    assert_same(*batches)


def test_a_sparse_batch_arrives():
    (batch,) = DataLoader([0], num_workers=1, collate_fn=lambda _: torch.eye(200).to_sparse())
    assert torch.equal(batch.to_dense(), torch.eye(200))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("side", [3, 90])
def test_arrays_that_torch_refuses_are_collated(workers, side):
    values = np.arange(side * side, dtype=np.float32).reshape(side, side)
    sample = (values[::-1], values.astype(">f4"))
    ((flipped, swapped),) = DataLoader([sample] * 2, 2, num_workers=workers)
    assert torch.equal(flipped[1], torch.from_numpy(values).flip(0))
    assert torch.equal(swapped[1], torch.from_numpy(values))


@pytest.mark.skipif(torch.accelerator.is_available(), reason="an accelerator is present")
def test_pin_memory_without_a_gpu_warns_as_torch_does():
    def said(kind):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert support.ids(kind(Clean(4), 2, pin_memory=True)) == [0, 1, 2, 3]
        return [str(warning.message) for warning in caught]

    assert said(DataLoader) == said(data.DataLoader)


@pytest.mark.parametrize(
    "draw",
    [
        random.random,
        lambda: random.gauss(0, 1),
        np.random.rand,
        np.random.normal,
        lambda: torch.rand(1),
    ],
)
def test_the_quick_watch_sees_every_draw_that_a_snapshot_sees(draw):
    states = rng.RandomStates()
    for _ in range(700):
        before = states.snapshot()
        assert states.snapshot() is before
        draw()
        assert len(rng.moved(before, states.snapshot())) == 1
    assert states.snapshot() == {name: state_of(one) for name, one in rng.GLOBALS.items()}


@pytest.mark.slow
@pytest.mark.parametrize("persistent", [False, True])
def test_a_shuffled_datapipe_gives_torchs_batches(persistent):
    def pipe():
        return data.datapipes.iter.IterableWrapper(range(40)).shuffle().sharding_filter()

    arguments = {"batch_size": 4, "num_workers": 2, "persistent_workers": persistent}
    assert_same(run(DataLoader, pipe(), arguments), run(data.DataLoader, pipe(), arguments))


class OwnGenerator(Faulty):
    def __init__(self, *arguments, **more):
        super().__init__(*arguments, **more)
        self.rng = np.random.default_rng(0)

    def __getitem__(self, index):
        return self.rng.random(), super().__getitem__(index)[1]


@pytest.mark.slow
@pytest.mark.parametrize("how", [{"isolate": True}, {"num_workers": 1}])
def test_a_datasets_own_generator_goes_on_through_a_crash_and_across_epochs(how, tmp_path):
    ours = run(
        DataLoader,
        OwnGenerator(12, "segv", (9,), times=1, folder=tmp_path),
        {"batch_size": 4},
        **how,
    )
    theirs = {"batch_size": 4, "num_workers": how.get("num_workers", 0)}
    assert_same(ours, run(data.DataLoader, OwnGenerator(12, "segv"), theirs))


def test_batches_of_sets_and_batches_that_refer_to_themselves_arrive():
    def collate(samples):
        batch = {"values": torch.tensor(samples)}
        return batch.update(whole=batch) or batch

    (batch,) = DataLoader(range(3), batch_sampler=[{2}], collate_fn=collate, num_workers=1)
    assert batch["whole"]["whole"]["values"].tolist() == [2]


def test_a_batch_of_numbers_can_be_resized_in_the_main_process():
    (labels,) = DataLoader(range(4), 4)
    assert labels.resize_(8)[:4].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "mode", [lambda: FakeTensorMode(allow_non_fake_inputs=True), lambda: torch.device("meta")]
)
def test_numbers_are_collated_under_a_mode_as_torch_collates_them(mode):
    def fields(kind):
        batches = iter(kind([(number, number / 2) for number in range(8)], 4))
        with mode():
            return [(type(one), one.device, one.dtype, one.shape) for one in next(batches)]

    assert fields(DataLoader) == fields(data.DataLoader)
