import pickle
from collections import OrderedDict, UserDict
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pytest
import torch
from support.labels import Listed, Pair, Record, offered, refusal, repairs, stripes
from torch.utils.data import ConcatDataset, Subset, default_collate

from robustload import Binary, Boxes, Classes, LabelError, Mask, Values
from robustload._labels.checker import LabelChecker

NAMES = Classes(["cat", "dog"])


class Wrapping(UserDict):
    """Its copies share their contents, as those of many hand-written mappings do."""

    def __copy__(self):
        clone = Wrapping()
        clone.data = self.data
        return clone


CONTAINERS = {
    "tuple": lambda label: ("x", label, "extra"),
    "list": lambda label: ["x", label],
    "named tuple": lambda label: Pair("x", label),
    "dataclass": lambda label: Record("x", label),
    "dict": lambda label: {"image": "x", "target": label},
    "ordered dict": lambda label: OrderedDict(image="x", labels=label),
    "wrapping": lambda label: Wrapping(image="x", label=label),
    "read-only": lambda label: MappingProxyType({"image": "x", "mask": label}),
}


@pytest.mark.parametrize("make", CONTAINERS.values(), ids=CONTAINERS)
def test_the_label_changes_in_a_copy_of_the_same_type(make):
    sample = make("dog")
    checked = pickle.loads(pickle.dumps(LabelChecker(NAMES, None))).check(sample)
    assert (type(checked), checked, sample) == (type(sample), make(1), make("dog"))


def test_several_labels_are_found_by_position_or_name():
    checker = LabelChecker({"image": NAMES, -1: Classes([5, 6])}, None)
    assert checker.check(Pair("cat", 6)) == Pair(0, 1)


def test_a_flat_record_with_boxes_is_the_target():
    checked = LabelChecker(Boxes(["a"]), None).check(
        {"image": 0, "boxes": [0, 0, 1, 1], "labels": "a"}
    )
    assert (checked["image"], checked["labels"].tolist()) == (0, [1])


@pytest.mark.parametrize(
    ("labels", "sample", "words"),
    [
        (NAMES, ("x",), "position 1"),
        (NAMES, torch.zeros(2), "Tensor"),
        (NAMES, {"image": 0, "y": 0}, "['image', 'y']"),
        (NAMES, {"image": 0, "label": 0, "mask": 0}, "['label', 'mask']"),
        ({"y": NAMES}, {"label": 0}, "['label']"),
        ({"y": NAMES}, ("x", 0), "tuple"),
    ],
)
def test_a_spec_that_cannot_apply_is_a_bug(labels, sample, words):
    checker = LabelChecker(labels, None)
    error = pickle.loads(pickle.dumps(refusal(checker.check, sample)))
    assert words in str(error)
    assert error._fatal
    assert checker.check_all([sample]) is None


@pytest.mark.parametrize("labels", [3, ["cat"], Classes, {1: 3}, {}], ids=repr)
def test_labels_that_are_no_spec_are_refused_at_once(labels):
    with pytest.raises((TypeError, ValueError), match="labels="):
        LabelChecker(labels, None)


SWAP = Classes([1, 0])
OWN = Listed([0, 1], labels=Classes([1, 0]))


@pytest.mark.parametrize(
    "dataset",
    [
        OWN,
        Subset(ConcatDataset([OWN, Subset(OWN, [0])]), [0]),
        SimpleNamespace(dataset=OWN),
        SimpleNamespace(dataset=Listed([]), _applied_labels=SWAP),
        SimpleNamespace(_applied_labels={1: SWAP}),
    ],
    ids=["own", "nested", "wrapper", "applied", "applied by key"],
)
@pytest.mark.parametrize("labels", [SWAP, {1: SWAP}], ids=["bare", "keyed"])
def test_a_datasets_own_spec_checks_and_does_not_map_twice(dataset, labels):
    checker = LabelChecker(labels, dataset)
    assert checker.check(("x", 1)) == ("x", 1)
    assert checker.check_all([("x", 1)]) == [("x", 1)]
    assert "applies Classes([1, 0]) itself" in str(refusal(checker.check, ("x", 2)))


def test_an_own_mask_spec_does_not_scale_twice():
    spec = Mask({0: 0, 38: 1, 9: 255}, ignore_index=255, scale=255, tolerance=3)
    mask = stripes([0, 1, 255])
    assert np.array_equal(LabelChecker(spec, Listed([], labels=spec)).check((0, mask))[1], mask)


def test_an_attribute_that_is_merely_called_labels_changes_nothing():
    assert LabelChecker(SWAP, Listed([], labels=np.arange(3))).check(("x", 1)) == ("x", 0)


def test_parts_of_which_only_some_map_their_labels_are_refused():
    with pytest.raises(ValueError, match="some parts"):
        LabelChecker(SWAP, ConcatDataset([OWN, Listed([0])]))


@pytest.mark.parametrize("spec", [Classes(2), SWAP, Binary(), Values(torch.float64)], ids=repr)
@pytest.mark.parametrize(
    "make", [int, bool, str, float, np.uint16, torch.tensor, lambda id_: torch.tensor(id_).half()]
)
@pytest.mark.parametrize("container", ["tuple", "list", "dict"])
def test_the_fast_path_gives_the_batch_that_single_checks_give(spec, make, container):
    samples = [CONTAINERS[container](make(id_)) for id_ in (0, 1, 1)]
    checker = LabelChecker(spec, None)
    fast = default_collate(checker.check_all(samples))
    slow = default_collate([checker.check(sample) for sample in samples])
    key = "target" if container == "dict" else 1
    torch.testing.assert_close(fast[key], slow[key])
    assert (fast[key].dtype == torch.int64) == isinstance(spec, Classes)


@pytest.mark.parametrize("odd", [[1, np.nan], [1, 2.0], [1.0], [True, False]], ids=repr)
@pytest.mark.parametrize("make", [np.array, torch.tensor])
def test_the_fast_path_leaves_repairs_and_odd_targets_to_single_checks(make, odd):
    checker = LabelChecker(Binary(missing=0), None)
    samples = [("x", make([0, 1.0]))] * 2
    assert [label.tolist() for _, label in checker.check_all(samples)] == [[0, 1]] * 2
    with repairs() as counted:
        assert checker.check_all([*samples, ("x", make(odd))]) is None
    assert counted == []


@pytest.mark.parametrize(
    "odd",
    [2, -1, 1.5, None, [0, 1], torch.tensor(2), torch.tensor(0.5), torch.tensor([1, 0])],
    ids=repr,
)
@pytest.mark.parametrize("good", [1, torch.tensor(1)], ids=repr)
def test_the_fast_path_lets_no_bad_label_through(good, odd):
    checker = LabelChecker(Classes(2), None)
    samples = [("x", good)] * 2
    assert default_collate(checker.check_all(samples))[1].tolist() == [1, 1]
    assert checker.check_all(samples) is samples
    assert checker.check_all([*samples, ("x", odd)]) is None


@pytest.mark.parametrize("step", [1, -1])
def test_ids_of_mixed_types_collate_together(step):
    checker = LabelChecker(Classes(2), None)
    labels = [torch.tensor(1), 1, np.uint8(1), True][::step]
    batch = default_collate([checker.check((0, label)) for label in labels])[1]
    assert (batch.dtype, batch.tolist()) == (torch.int64, [1] * 4)


def test_the_first_error_knows_the_labels_that_follow_in_its_batch():
    checker = LabelChecker(Classes(3), None)
    assert checker.check_all([("x", 3), ("x", 0), ("x", 1), ("x", 2)]) is None
    assert offered(refusal(checker.check, ("x", 3))) == Classes(4)


def run(spec, dataset, final=False):
    """The verdict on the dataset's labels, and the index at which it fell."""
    checker, errors = LabelChecker(spec, dataset), []
    for index in range(len(dataset)):
        try:
            checker.check(dataset[index])
        except LabelError as error:
            errors.append(pickle.loads(pickle.dumps(error)))
            if (verdict := checker.verdict(errors, final=final)) is not None:
                return verdict, index
    return None, None


@pytest.mark.parametrize("listed", [False, True])
def test_scattered_bad_labels_cost_only_their_samples(listed):
    raw = [0, 1, 2] * 40
    raw[0:120:6] = [*range(10, 20), 7, 7, *[float("nan")] * 8]
    assert run(Classes(3), Listed(raw, targets=raw if listed else None)) == (None, None)


def test_the_same_unknown_value_in_three_samples_stops_the_run():
    verdict, index = run(Classes(3), Listed([1, 2, 3] * 9))
    assert (index, offered(verdict)) == (8, Classes([1, 2, 3]))
    assert "1-based" in str(verdict)


def test_labels_that_include_0_are_not_called_1_based():
    verdict, _ = run(Classes(3), Listed([0, 1, 2, 3] * 9))
    assert "1-based" not in str(verdict)
    assert offered(verdict) == Classes(4)


@pytest.mark.parametrize(
    ("raw", "fix"),
    [([0, 0, 1, 1, 2, 2, 3, 3], Classes(4)), ([1, 1, 1, 2, 2, 2, 3], Classes([1, 2, 3]))],
)
def test_a_class_that_would_vanish_stops_the_run_at_its_first_sample(raw, fix):
    dataset = Subset(ConcatDataset([Listed(raw, targets=torch.tensor(raw))]), range(len(raw)))
    verdict, index = run(Classes(3), dataset)
    assert (index, offered(verdict)) == (6, fix)


def test_targets_outside_the_subset_or_before_a_transform_are_not_counted():
    raw = [0, 1, 2, 0, 9, 9, 9]
    assert run(Classes(3), Subset(Listed(raw, targets=raw), range(5))) == (None, None)
    assert run(Classes(3), Listed(raw[:5], targets=[9] * 5, target_transform=abs)) == (None, None)


@pytest.mark.parametrize(
    ("spec", "raw", "fix"),
    [
        (Classes(4), np.eye(4)[np.arange(99) % 4], Binary()),
        (Binary(), [[1, np.nan]] * 99, Binary(missing=0)),
    ],
    ids=["one-hot", "NaN"],
)
def test_labels_that_are_wrong_throughout_stop_the_run_early(spec, raw, fix):
    verdict, index = run(spec, Listed(raw))
    assert (index, offered(verdict)) == (9, fix)


def test_the_verdict_pools_what_several_masks_show():
    verdict, _ = run(Mask(3), Listed([stripes(v) for v in ([0, 200], [100, 200], [200])]))
    assert offered(verdict) == Mask([0, 100, 200])


def test_a_spent_budget_always_gets_a_verdict():
    assert run(Classes(3), Listed([0, 1, 2, 7]), final=True)[0]._unknown == (7,)
    verdict = LabelChecker(None, None).verdict([LabelError("a.txt, line 3")], final=True)
    assert "a.txt, line 3" in str(verdict)


@pytest.mark.parametrize("container", ["tuple", "dict"])
def test_tensors_become_ints_where_the_default_collation_stacks_them(container):
    checker = LabelChecker(SWAP, None, stacked=True)
    samples = [CONTAINERS[container](torch.tensor(id_)) for id_ in (0, 1, 1)]
    key = "target" if container == "dict" else 1
    checked = [*checker.check_all(samples), checker.check(samples[0])]
    assert [repr(sample[key]) for sample in checked] == ["1", "0", "0", "1"]
    for odd in (torch.tensor(2), torch.tensor(0.5), torch.tensor([1, 0]), None):
        assert checker.check_all([*samples, CONTAINERS[container](odd)]) is None
