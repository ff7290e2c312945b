import dataclasses
from collections import UserDict, deque

import pytest
import torch
from support import loader as support
from support.loader import Clean, Faulty, assert_same, seed_all
from torch.nn.utils.rnn import pack_sequence
from torchvision import tv_tensors

from robustload import Classes, DataLoader, _tree

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
DEVICES = pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=needs_cuda)])


@dataclasses.dataclass(frozen=True)
class Detection:
    images: list
    targets: tuple
    pair: support.Pair
    name: str


def collate_nested(samples):
    boxes = tv_tensors.BoundingBoxes([[0, 0, 1, 1]], format="XYXY", canvas_size=(2, 2))
    targets = tuple({"boxes": boxes, "labels": torch.tensor([index])} for _, index in samples)
    return Detection([image for image, _ in samples], targets, support.Pair(torch.ones(1), 2), "n")


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
def test_device_cpu_gives_the_same_batches(workers):
    def batches(**arguments):
        seed_all(0)
        return list(DataLoader(Clean(30, "record"), 4, True, num_workers=workers, **arguments))

    assert_same(batches(device="cpu"), batches())


@DEVICES
@pytest.mark.parametrize("workers", [0, 2])
def test_every_tensor_of_a_nested_batch_reaches_the_device(device, workers):
    for batch in DataLoader(
        Clean(12), 2, num_workers=workers, collate_fn=collate_nested, device=device
    ):
        tensors = [leaf for _, leaf in _tree.leaves(batch) if isinstance(leaf, torch.Tensor)]
        assert [tensor.device.type for tensor in tensors] == [device] * 7
        assert (batch.name, batch.pair.index) == ("n", 2)
        assert batch.targets[0]["boxes"].canvas_size == (2, 2)


class OnlyPins:
    def __init__(self, x):
        self.x = x

    def pin_memory(self):
        return self


@DEVICES
def test_any_mapping_or_sequence_and_an_object_that_only_pins_reach_the_device(device):
    sample = UserDict(frames=deque([OnlyPins(torch.ones(2))], 3), name="n", span=range(2))
    (batch,) = DataLoader([sample], None, collate_fn=lambda one: one, device=device)
    assert (type(batch), batch["frames"].maxlen, batch["span"]) == (UserDict, 3, range(2))
    assert (batch["frames"][0].x.device.type, sample["frames"][0].x.device.type) == (device, "cpu")


@DEVICES
def test_a_packed_sequence_keeps_its_sizes_on_the_cpu(device):
    (batch,) = DataLoader([torch.ones(2)], collate_fn=pack_sequence, device=device)
    assert (batch.data.device.type, batch.batch_sizes.device.type) == (device, "cpu")


@DEVICES
def test_labels_have_their_final_dtype_on_the_device(device):
    dataset = [(0.0, 1.0)] * 4 + [(True, 0.0)] * 4
    for flags, labels in DataLoader(dataset, 2, num_workers=1, labels=Classes(2), device=device):
        assert (flags.dtype, labels.dtype, labels.device.type) == (
            torch.float64,
            torch.int64,
            device,
        )


@pytest.mark.parametrize("device", ["cuda:99", "xpu:99", 99])
def test_a_device_that_is_absent_is_refused(device):
    with pytest.raises(RuntimeError, match=r"device='\w+:99' is not available"):
        DataLoader(Clean(4), device=device)


class Large(Clean):
    def __getitem__(self, index):
        return torch.full((3, 256, 256), float(index)), index


@needs_cuda
@pytest.mark.parametrize("how", [{"device": "cuda"}, {"pin_memory": True}])
def test_no_batch_is_overwritten_while_a_slow_gpu_has_yet_to_read_it(how):
    errors = []
    for images, labels in DataLoader(Large(640), 8, num_workers=2, **how):
        assert images.is_cuda or images.is_pinned()
        torch.cuda._sleep(20_000_000)  # the reads below wait in the queue, long after we let go
        images, labels = (tensor.to("cuda", non_blocking=True) for tensor in (images, labels))
        errors.append((images - labels.view(-1, 1, 1, 1)).abs().max())
    assert torch.stack(errors).tolist() == [0] * 80


@needs_cuda
def test_a_worker_is_replaced_after_cuda_has_started():
    torch.ones(1, device="cuda")
    loader = DataLoader(Faulty(40, "segv", (21,)), 4, num_workers=2, device="cuda")
    assert support.ids(loader) == [index for index in range(40) if index != 21]


class Failing(list):
    """Sample 21 always fails, and sample 9 once."""

    failed = False

    def __getitem__(self, index):
        if index == 21 or (index == 9 and not self.failed):
            self.failed |= index == 9
            raise ValueError("a damaged record")
        return torch.full((3, 64, 64), float(index)), index % 2


@needs_cuda
@pytest.mark.parametrize("workers", [0, 2])
def test_a_fault_is_judged_in_a_fork_after_cuda_has_started_and_spoils_no_row(workers):
    loader = DataLoader(Failing(range(40)), 4, num_workers=workers, device="cuda")
    rows = loader.gather([images.mean((1, 2, 3)) for images, _ in loader])
    assert rows.values[rows.ok].tolist() == [index for index in range(40) if index != 21]
    assert loader.fault_counts == {"retried": 1, "replaced": 1}


@needs_cuda
def test_a_bad_label_never_becomes_a_device_side_assert():
    dataset = [(torch.zeros(3), 7 if index == 5 else index % 3) for index in range(40)]
    loader = DataLoader(dataset, 4, shuffle=True, labels=Classes(3), device="cuda")
    losses = [torch.nn.functional.cross_entropy(*batch) for batch in loader]
    assert torch.stack(losses).isfinite().sum() == 10
    assert [(fault.index, fault.kind) for fault in loader.faults] == [(5, "label")]


@pytest.mark.parametrize("size", [0, 3, 50_000])
def test_a_storage_crosses_from_a_worker(size):
    """MONAI's tensors are pickled as one."""
    values = torch.arange(size, dtype=torch.int32)
    loader = DataLoader([values], None, num_workers=1, collate_fn=torch.Tensor.untyped_storage)
    (storage,) = loader
    assert torch.equal(torch.empty(0, dtype=torch.int32).set_(storage), values)
