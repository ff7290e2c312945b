import numpy as np
import pytest
import torch

from robustload import DataLoader

pytestmark = pytest.mark.slow

FORMS = {
    "tensor": lambda value: torch.tensor(
        [value, value], dtype=None if value is True else torch.float64
    ),
    "array": lambda value: np.array([value, value]),
    "numpy scalar": lambda value: np.array(value)[()],
    "python": lambda value: value,
}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("bools", [(4, 5, 6, 7), (0,), (9, 10), (4, 5, 6, 7, 8)])
def test_a_field_that_turns_bool_is_cast_back_with_one_warning(bools, form, workers, caplog):
    dataset = [{"x": i, "label": FORMS[form](True if i in bools else 0.1)} for i in range(12)]
    loader = DataLoader(dataset, 4, num_workers=workers)
    labels = [batch["label"] for batch in loader]
    assert {label.dtype for label in labels} == {torch.float64}
    assert torch.cat(labels).reshape(12, -1)[:, 0].tolist() == [
        1 if i in bools else 0.1 for i in range(12)
    ]
    assert [(fault.index, fault.action) for fault in loader.faults] == [
        (i, "repaired") for i in bools
    ]
    (warning,) = [message for message in caplog.messages if "label" in message]
    assert f"bool in sample {bools[0]}" in warning
    assert "labels={'label': Binary()}" in warning


def test_any_other_change_is_left_as_torch_gives_it_and_warned_of_once(caplog):
    dataset = [torch.zeros(2, dtype=torch.int32 if i % 4 < 2 else torch.float32) for i in range(8)]
    loader = DataLoader(dataset, 2)
    assert [batch.dtype for batch in loader] == [torch.int32, torch.float32] * 2
    (warning,) = caplog.messages
    assert "int32 in sample 0 and float32 in sample 2" in warning
    assert loader.faults == []


def test_a_field_that_is_always_bool_stays_bool(caplog):
    assert {batch[1].dtype for batch in DataLoader([(1.0, True)] * 8, 2)} == {torch.bool}
    assert caplog.messages == []
