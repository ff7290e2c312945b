"""Every kind of batch is pinned as torch pins it, and reaches the device whole and in time."""

import collections
import dataclasses
import functools
import warnings
from collections.abc import Mapping, Sequence

import pytest
import torch
from support.cuda import Moves, Pins, counting, grid, only_batch
from support.loader import Pair
from torch.nn.utils.rnn import pack_sequence
from torchvision import tv_tensors

from robustload import Classes, DataLoader

WORKERS = pytest.mark.parametrize("workers", [0, 1])


class PinsSlots:
    __slots__ = ("x",)

    def __init__(self, x):
        self.x = x

    def pin_memory(self):
        return PinsSlots([self.x[0].pin_memory()])


class Row(Sequence):
    def __init__(self, items):
        self.items = tuple(items)

    def __len__(self):
        return len(self.items)

    def __getitem__(self, position):
        return self.items[position]


class Lazy(Mapping):
    """Computes a value each time that it is read."""

    def __init__(self, values):
        self.stored = dict(values)

    def __len__(self):
        return len(self.stored)

    def __iter__(self):
        return iter(self.stored)

    def __getitem__(self, key):
        return self.stored[key][:]


@dataclasses.dataclass(frozen=True)
class Record:
    x: torch.Tensor


class Typed:
    x: torch.Tensor


def jagged():
    return torch.nested.nested_tensor([grid()[:1], grid()[1:]], layout=torch.jagged)


def plain_kinds():
    """Each makes a batch, and finds `grid()` in it."""
    return {
        "tensor": (grid, lambda batch: batch),
        "transposed": (lambda: grid().T, lambda batch: batch.T),
        "subclass": (lambda: tv_tensors.Image(grid()), lambda batch: batch[0]),
        "nested": (lambda: {"a": [Pair(grid(), "n")]}, lambda batch: batch["a"][0].values),
        "dataclass": (lambda: Record(grid()), lambda batch: batch.x),
        "deque": (lambda: collections.deque([grid(), "n"], 5), lambda batch: batch[0]),
        "UserList": (lambda: collections.UserList([grid()]), lambda batch: batch[0]),
        "UserDict": (lambda: collections.UserDict(x=grid()), lambda batch: batch["x"]),
        "sequence": (lambda: Row([range(3), grid()]), lambda batch: batch[1]),
        "lazy mapping": (lambda: Lazy({"x": grid()}), lambda batch: batch["x"]),
        "packed": (lambda: pack_sequence([grid()], False), lambda batch: batch.data),
        "jagged": (jagged, lambda batch: batch.values()),
        "pin_memory alone": (lambda: Pins(grid()), lambda batch: batch.x),
        "pin_memory and slots": (lambda: PinsSlots([grid()]), lambda batch: batch.x[0]),
        "pin_memory and to": (lambda: Moves(grid()), lambda batch: batch.x),
    }


@functools.cache
def tensordict_kinds():
    module = pytest.importorskip("tensordict")
    table = module.TensorDict
    globals()["Typed"] = module.tensorclass(Typed)  # where pickle will look for it

    def ragged():
        return module.lazy_stack([table(x=grid()), table(x=grid()[:1], y=torch.ones(1))])

    return {
        "TensorDict": (lambda: table({"x": grid()}, [2]), lambda batch: batch["x"]),
        "on the CPU": (lambda: table({"x": grid()}, [2], "cpu"), lambda batch: batch["x"]),
        "locked": (lambda: table({"a": {"x": grid()}}, [2]).lock_(), lambda batch: batch["a", "x"]),
        "tensorclass": (lambda: Typed(grid(), batch_size=[2], device="cpu"), lambda batch: batch.x),
        "ragged": (ragged, lambda batch: batch[0]["x"]),
        "in a list": (lambda: [table({"x": grid()}, [2], "cpu")], lambda batch: batch[0]["x"]),
    }


def graph_kinds():
    data = pytest.importorskip("torch_geometric.data")

    def batch():
        edges = torch.zeros(2, 1, dtype=torch.int64)
        return data.Batch.from_data_list([data.Data(row[None], edges) for row in grid()])

    def typed():
        return data.HeteroData({"paper": {"x": grid()}})

    return {"Batch": (batch, lambda b: b.x), "HeteroData": (typed, lambda b: b["paper"].x)}


def token_kinds():
    encoding = pytest.importorskip("transformers").BatchEncoding

    def batch():
        return encoding({"x": grid()}, encoding=["offsets"], n_sequences=1)

    return {"BatchEncoding": (batch, lambda b: b.x)}


KINDS = pytest.mark.parametrize("kinds", [plain_kinds, tensordict_kinds, graph_kinds, token_kinds])
KEPT = ("batch_size", "is_locked", "maxlen", "encodings", "num_graphs", "pinned")


def traits(batch):
    return type(batch), [getattr(batch, name, None) for name in KEPT]


def one_of_each(loader, kinds, **options):
    return list(loader(list(kinds), None, collate_fn=lambda name: kinds[name][0](), **options))


@KINDS
@WORKERS
def test_a_pinned_batch_is_what_torch_gives(kinds, workers):
    kinds, options = kinds(), {"pin_memory": True, "num_workers": workers, "timeout": 20 * workers}
    both = (one_of_each(one, kinds, **options) for one in (DataLoader, torch.utils.data.DataLoader))
    for (name, (_, find)), ours, theirs in zip(kinds.items(), *both, strict=True):
        assert traits(ours) == traits(theirs), name
        assert find(ours).is_pinned() == find(theirs).is_pinned() == (name != "dataclass"), name
        assert torch.equal(find(ours), grid()), name


@KINDS
@WORKERS
def test_a_batch_reaches_the_device_without_a_wait_or_a_pageable_copy(kinds, workers):
    with counting() as happened:
        batches = one_of_each(DataLoader, kinds(), device="cuda", num_workers=workers)
    assert happened.keys() - {"side copies"} == {"pinned copies"}
    for (name, (make, find)), batch in zip(kinds().items(), batches, strict=True):
        assert find(batch).is_cuda, name
        assert torch.equal(find(batch).cpu(), grid()), name
        expected = make().pin_memory() if isinstance(batch, Pins) else make()
        assert traits(batch) == traits(expected), name


def test_tensors_go_on_the_side_stream_and_an_object_with_its_own_to_on_the_users():
    for name, (make, _) in plain_kinds().items():
        with counting() as happened:
            only_batch(DataLoader, make, device="cuda")
        on_the_side = 0 if name == "pin_memory and to" else happened["pinned copies"]
        assert happened.get("side copies", 0) == on_the_side, name


def test_the_datasets_own_containers_stay_on_the_cpu():
    kinds = [kind for name, kind in plain_kinds().items() if name != "pin_memory and to"]
    samples = [make() for make, _ in kinds]
    list(DataLoader(samples, None, collate_fn=lambda sample: sample, device="cuda"))
    assert all(find(sample).is_cpu for sample, (_, find) in zip(samples, kinds, strict=True))


@WORKERS
def test_jagged_tensors_keep_their_shape_and_still_fit_together(workers):
    def make():
        one = jagged()
        return one, one * 2, one.transpose(1, 2)

    one, two, turned = only_batch(DataLoader, make, device="cuda", num_workers=workers)
    assert one.shape == two.shape == (2, turned.shape[2], 3)
    assert one.offsets().is_cuda
    assert [part.tolist() for part in two.cpu().unbind()] == [[[0, 2, 4]], [[6, 8, 10]]]


def test_a_packed_sequence_keeps_only_its_sizes_on_the_cpu():
    batch = only_batch(DataLoader, lambda: pack_sequence([grid()], False), device="cuda")
    assert [tensor.is_cuda for tensor in batch] == [True, False, True, True]


@WORKERS
def test_odd_tensors_reach_the_device(workers):
    def make():
        return [torch.zeros(0, 4), torch.tensor(3), grid().requires_grad_(), grid().expand(2, 2, 3)]

    batch = only_batch(DataLoader, make, device="cuda", pin_memory=True, num_workers=workers)
    for ours, original in zip(batch, make(), strict=True):
        assert (ours.is_cuda, ours.requires_grad) == (True, original.requires_grad)
        assert torch.equal(ours.cpu(), original)


def test_a_subclass_that_wraps_its_data_moves_itself():
    with warnings.catch_warnings(action="ignore"):
        masked = torch.masked.masked_tensor(grid(), grid() > 1)
        batch = only_batch(DataLoader, lambda: masked, device="cuda")
    assert batch.get_data().is_cuda and batch.get_mask().is_cuda


def test_a_to_that_takes_a_device_alone_and_returns_nothing_is_enough():
    class Boxes:
        x = grid()

        def to(self, device):
            self.x = self.x.to(device)

    assert only_batch(DataLoader, Boxes, device="cuda").x.is_cuda


def test_an_object_that_cannot_be_pinned_stops_the_run_only_if_pinning_was_asked_for():
    def make():
        return Moves(grid().to("cuda"))

    assert only_batch(DataLoader, make, device="cuda").x.is_cuda
    with pytest.raises(RuntimeError, match="cannot pin"):
        only_batch(DataLoader, make, device="cuda", pin_memory=True)


def test_a_pinned_tensor_that_the_dataset_reuses_arrives_as_it_was():
    buffer = torch.zeros(4).pin_memory()
    batches = list(DataLoader(range(3), None, collate_fn=buffer.fill_, device="cuda"))
    assert [batch.cpu()[0] for batch in batches] == [0, 1, 2]


@WORKERS
@pytest.mark.parametrize("how", [{"device": "cuda"}, {"pin_memory": True}], ids=str)
def test_dtypes_are_final_before_a_batch_leaves_the_host(how, workers):
    dataset = [(0.5, 1.0)] * 2 + [(True, 0.0)] * 2
    with counting() as happened:
        batches = list(DataLoader(dataset, num_workers=workers, labels=Classes(2), **how))
    assert "kernels" not in happened
    for (flag, label), sample in zip(batches, dataset, strict=True):
        assert (flag.dtype, label.dtype) == (torch.float64, torch.int64)
        assert (flag.cpu().item(), label.cpu().item()) == sample
        assert flag.is_cuda if "device" in how else flag.is_pinned()
