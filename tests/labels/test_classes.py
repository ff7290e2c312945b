import enum
import pickle

import numpy as np
import pytest
import torch
from support.labels import offered, paste, refusal

from robustload import Binary, Boxes, Classes, Mask, Values


class Animal(enum.Enum):
    DOG = 1


@pytest.mark.parametrize(
    "label",
    [
        1,
        True,
        1.0,
        "1",
        b"1",
        Animal.DOG,
        np.uint16(1),
        np.uint64(1),
        np.bool_(True),
        np.float32(1),
        np.array([1], ">i4"),
        [1],
        torch.tensor(1, dtype=torch.uint16),
        torch.tensor([[1.0]], requires_grad=True),
        torch.tensor(1, dtype=torch.bfloat16),
    ],
    ids=repr,
)
def test_an_id_in_any_type_collates_to_int64(label):
    batch = torch.utils.data.default_collate([Classes(2)(label)] * 2)
    assert (batch.dtype, batch.tolist()) == (torch.int64, [1, 1])


@pytest.mark.parametrize(
    "label",
    [
        2,
        -1,
        0.5,
        float("nan"),
        float("inf"),
        None,
        "cat",
        "",
        2**70,
        1j,
        {},
        object(),
        [[0], [0, 1]],
    ],
    ids=lambda label: type(label).__name__,
)
def test_what_is_no_id_is_refused(label):
    assert str(refusal(Classes(2), label)).startswith("Classes(2): ")


@pytest.mark.parametrize(
    ("spec", "raws", "ids"),
    [
        (Classes(), [0, 10**12], [0, 10**12]),
        (Classes(["dog", "cat"]), ["cat", np.str_("dog"), b"cat"], [1, 0, 1]),
        (Classes(range(1, 4)), [1, 3.0, "2"], [0, 2, 1]),
        (Classes(np.array([7, 90])), [90, 7], [1, 0]),
        (Classes([0.1, 0.5]), [np.float32(0.1), 0.5], [0, 1]),
        (Classes(["007", "7"]), ["7", "007"], [1, 0]),
        (Classes({"a": 0, "b": 0, "?": -1}, ignore_index=-1), ["b", "?", -1], [0, -1, -1]),
        (Classes(3, ignore_index=-100), [2, -100], [2, -100]),
        (Classes([2**60, 2**60 + 1]), [np.int64(2**60 + 1)], [1]),
    ],
    ids=repr,
)
def test_raw_values_get_their_ids(spec, raws, ids):
    assert [spec(raw) for raw in raws] == ids


def test_a_number_is_not_taken_for_a_name_that_spells_it():
    error = refusal(Classes(["1", "2", "3"]), 1)
    assert "ids already" in str(error)
    assert offered(error) == Classes(3)


def test_a_sequence_of_ids_keeps_its_shape():
    tokens = np.array([4, -100, 0, 1], np.int16)[::-1]
    final = Classes(5, ignore_index=-100)(tokens)
    assert (final.dtype, final.tolist()) == (torch.int64, [1, 0, -100, 4])


@pytest.mark.parametrize(
    ("spec", "label", "words", "fix"),
    [
        (Classes(3), 3, "1-based", Classes([1, 2, 3])),
        (Classes(90), 90, "1-based", Classes(range(1, 91))),
        (Classes(2), -1, "-1 and 1", Classes([-1, 1])),
        (Classes(5), -100, "unlabelled", Classes(5, ignore_index=-100)),
        (Classes(3), [0, 1, 0], "one-hot", Binary()),
        (Classes(3), [1.0, 1.0, 0.0], "several classes", Binary()),
        (Classes(3), 0.25, "not class ids", Values()),
        (Classes(["cat"]), "Cat ", "misspelt", Classes({"cat": 0, "Cat ": 0})),
        (Classes(1), "cat", "names", Classes(["cat"])),
    ],
    ids=repr,
)
def test_a_refusal_names_the_pattern_and_a_spec_that_takes_the_label(spec, label, words, fix):
    error = refusal(spec, label)
    assert words in str(error)
    assert offered(error) == fix
    fix(label)


def test_an_error_keeps_its_unknown_values_across_processes():
    error = refusal(Classes(3), torch.tensor([0, 7, 9, 7]))
    copy = pickle.loads(pickle.dumps(error))
    assert (str(copy), copy._unknown) == (str(error), (7, 9))


def test_nan_is_a_missing_label_and_no_unknown_class():
    error = refusal(Classes(3), float("nan"))
    assert "NaN" in str(error)
    assert error._unknown == ()


SPECS = [
    Classes(),
    Classes(3),
    Classes(3, ignore_index=0),
    Classes(range(1, 91)),
    Classes(["b", "a'\"\n"]),
    Classes(["void", "a"], ignore_index=0),
    Classes([0, 1, 255], ignore_index=255),
    Classes({1: 1, 0: 0, 5: -1}, ignore_index=-1),
    Mask(3),
    Mask(np.array([[0, 0, 0], [255, 0, 0]]), tolerance=np.int64(3)),
    Mask([0, 255], scale=255),
    Binary(),
    Binary(missing=0),
    Values(),
    Values(torch.float64),
    Boxes(3),
    Boxes(3, background=False),
    Boxes(["car"]),
    Boxes(range(3)),
]


@pytest.mark.parametrize("spec", SPECS, ids=repr)
def test_a_spec_equals_its_pasted_and_pickled_copies_and_no_other(spec):
    assert len({spec, paste(repr(spec)), pickle.loads(pickle.dumps(spec))}) == 1
    assert SPECS.count(spec) == 1


def test_specs_that_mean_the_same_are_equal():
    assert Classes([0, 1, 2]) == Classes(3) == Classes({2: 2, 1: 1, 0: 0}) == Classes(np.int8(3))
    assert Boxes(["__background__", "car"]) == Boxes(["car"]) == Boxes({"car": 1})


def test_raw_classes_come_in_id_order():
    assert Classes({"b": 1, "a": 0, "A": 0, "?": -1}, ignore_index=-1)._raw_classes() == ["a", "b"]
    assert Mask(2, ignore_index=255)._raw_classes() == [0, 1]
    assert Boxes([17, 90])._raw_classes() == [17, 90]


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("Classes(0)", "no class"),
        ("Classes([])", "no class"),
        ("Classes(2.5)", "must be an int"),
        ("Classes('abc')", "id order"),
        ("Classes({'a', 'b'})", "id order"),
        ("Classes([1, 1.0])", "more than once"),
        ("Classes({0: 'cat'})", "class id must be an int"),
        ("Classes({'a': -1})", "start at 0"),
        ("Classes([1, 2], ignore_index=0)", "would get id 0"),
        ("Classes([float('nan')])", "finite"),
        ("Classes([(0, 0, 0)])", "use Mask"),
        ("Mask(['sky', 'road'])", "number of classes"),
        ("Mask(2, scale=0)", "scale"),
        ("Mask(2, tolerance=-1)", "tolerance"),
        ("Binary(missing=-1)", "from 0 to 1"),
        ("Values(float)", "dtype"),
        ("Boxes(None)", "needs its classes"),
        ("Boxes({'car': 0})", "start at 1"),
    ],
)
def test_a_spec_that_makes_no_sense_is_refused_when_it_is_made(code, words):
    with pytest.raises((TypeError, ValueError), match=words):
        paste(code)
