import numpy as np
import pytest
import torch
from support.labels import blobs, offered, refusal, repairs

from robustload import Binary, Values


@pytest.mark.parametrize("spec", [Binary(), Values()], ids=repr)
@pytest.mark.parametrize(
    "label",
    [
        [True, False],
        (1, 0),
        ["1", "0.0"],
        np.array([0, 1], ">f8")[::-1],
        np.array([1, 0], np.uint16),
        np.array([True, 0.0], object),
        torch.tensor([True, False]),
        [torch.tensor(1), torch.tensor(0)],
    ],
    ids=repr,
)
def test_numbers_in_any_type_come_out_as_float32(spec, label):
    final = spec(label)
    assert (final.dtype, final.tolist()) == (torch.float32, [1, 0])


@pytest.mark.parametrize("spec", [Binary(), Values()], ids=repr)
@pytest.mark.parametrize("shape", [(), (1,), (0,), (1, 3, 2)])
def test_the_shape_is_kept(spec, shape):
    assert spec(np.ones(shape)).shape == shape


@pytest.mark.parametrize(
    "label", [[1, np.nan], [1, None], ["1", " "], np.ma.array([1, 7], mask=[0, 1])], ids=repr
)
def test_a_blank_target_is_an_error_or_a_counted_repair(label):
    spec = offered(refusal(Binary(), label))
    with repairs() as counted:
        assert spec(label).tolist() == [1, 0]
    assert (spec, len(counted)) == (Binary(missing=0), 1)


def test_missing_does_not_cover_for_minus_one():
    error = refusal(Binary(missing=0), [np.nan, -1, 1])
    assert "uncertain" in str(error)
    assert error._unknown == (-1,)


def test_a_binary_mask_of_0_and_255_is_named_as_such():
    assert "0 and 255" in str(refusal(Binary(), blobs([0, 255])))


@pytest.mark.parametrize(
    ("dtype", "label", "words"),
    [
        (torch.float32, [1, np.nan], "NaN"),
        (torch.float32, -np.inf, "infinity"),
        (torch.float32, None, "NaN"),
        (torch.float32, "tall", "text"),
        (torch.float32, 1e39, "cannot hold"),
        (torch.float16, 70000, "cannot hold"),
        (torch.int64, 1.5, "cannot hold 1.5"),
        (torch.int64, 2.0**63, "cannot hold"),
        (torch.uint8, -1, "cannot hold -1"),
    ],
)
def test_values_refuses_what_its_dtype_cannot_hold(dtype, label, words):
    assert words in str(refusal(Values(dtype), label))


def test_values_keeps_every_bit_of_a_wide_dtype():
    assert Values(torch.float64)(0.1).item() == 0.1
    assert Values(torch.int64)(2**60 + 1).item() == 2**60 + 1
