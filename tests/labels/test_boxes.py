import numpy as np
import pytest
import torch
from support.labels import offered, refusal, repairs
from torchvision import tv_tensors

from robustload import Boxes

BOX = [1, 2, 5, 8]


@pytest.mark.parametrize(
    "target",
    [
        {"boxes": [], "labels": []},
        {"boxes": torch.tensor([]), "labels": torch.tensor([])},
        {"boxes": np.zeros((0, 4), int), "labels": np.array([], str)},
        {"boxes": [[3, 3, 3, 9]], "labels": ["car"]},
        {"image_id": 7},
    ],
    ids=repr,
)
def test_no_boxes_give_zero_by_four(target):
    final = Boxes(["car"])(target)
    assert (final["boxes"].shape, final["boxes"].dtype) == ((0, 4), torch.float32)
    assert (final["labels"].shape, final["labels"].dtype) == ((0,), torch.int64)


def test_a_box_without_area_is_dropped_with_all_that_belongs_to_it_and_counted():
    target = {
        "boxes": np.array([[4, 4, 4, 9], BOX]),
        "labels": [1, 2],
        "masks": tv_tensors.Mask(torch.arange(2).view(2, 1, 1)),
        "area": np.array([0, 24]),
        "notes": ["flat", "whole"],
        "orig_size": torch.tensor([480, 640]),
    }
    with repairs() as counted:
        final = Boxes(2)(target)
    assert type(final["masks"]) is tv_tensors.Mask
    assert {name: np.asarray(value).tolist() for name, value in final.items()} == {
        "boxes": [BOX],
        "labels": [2],
        "masks": [[[1]]],
        "area": [24],
        "notes": ["whole"],
        "orig_size": [480, 640],
    }
    assert len(counted) == 1
    assert all(len(value) == 2 for value in target.values())


@pytest.mark.parametrize(
    ("spec", "raws", "ids"),
    [
        (Boxes(2), [2, 1], [2, 1]),
        (Boxes(2, background=False), [0, 1], [0, 1]),
        (Boxes(range(2)), [0, 1], [1, 2]),
        (Boxes([1, 17, 90]), [90, 17], [3, 2]),
        (Boxes(["car", "van"]), ["van", "car"], [2, 1]),
        (Boxes(["car", "van"], background=False), ["van", "car"], [1, 0]),
    ],
    ids=repr,
)
def test_labels_are_numbered_as_the_spec_says(spec, raws, ids):
    assert spec({"boxes": [BOX, BOX], "labels": raws})["labels"].tolist() == ids


def test_objects_with_id_0_are_refused_with_the_spec_that_numbers_them_from_1():
    error = refusal(Boxes(3), {"boxes": [BOX, BOX], "labels": [0, 2]})
    assert "background" in str(error)
    assert offered(error) == Boxes([0, 1, 2])


def test_a_class_list_that_matches_no_label_shows_both_lists():
    message = str(refusal(Boxes(["cat", "dog"]), {"boxes": [BOX], "labels": ["Van"]}))
    assert "hold 'Van'; the classes are 'cat', 'dog'" in message


@pytest.mark.parametrize(
    ("layout", "box"), [("XYXY", BOX), ("XYWH", [1, 2, 4, 6]), ("CXCYWH", [3, 5, 4, 6])]
)
def test_tv_boxes_come_out_as_corners_on_their_canvas(layout, box):
    given = tv_tensors.BoundingBoxes([box], format=layout, canvas_size=(20, 30))
    boxes = Boxes(1)({"boxes": given, "labels": torch.tensor([1])})["boxes"]
    assert (boxes.tolist(), boxes.format.name, boxes.canvas_size) == ([BOX], "XYXY", (20, 30))
    assert given.tolist() == [box]


@pytest.mark.parametrize(
    ("target", "words"),
    [
        ({"boxes": [[50, 50, 10, 10]], "labels": [1]}, "xywh"),
        ({"boxes": [[0, 0, np.nan, 1]], "labels": [1]}, "NaN"),
        ({"boxes": [[0, 0, 1e39, 1]], "labels": [1]}, "infinity"),
        ({"boxes": [[*BOX, 1]], "labels": [1]}, "not N×4"),
        ({"boxes": [BOX], "labels": [1, 1]}, "1 box(es) but 2 label(s)"),
        ({"bbox": [BOX], "category": [1]}, "['bbox', 'category']"),
        ([BOX], "not a dict"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_target_that_cannot_be_mended_is_refused(target, words):
    assert words in str(refusal(Boxes(1), target))


def test_a_field_is_not_cut_for_being_as_long_as_the_boxes():
    whole = {"img_shape": torch.tensor([480, 640]), "scale_factor": [1.0, 2.0]}
    target = {"boxes": [[4, 4, 4, 9], BOX], "labels": [1, 2], "gt_areas": [0, 24], **whole}
    final = Boxes(2)(target)
    assert final["gt_areas"] == [24] and all(final[name] is whole[name] for name in whole)
    target |= {"focal": [700, 710], "depth": [3, 5]}
    assert "per_box=('gt_areas', 'focal', 'depth')" in str(refusal(Boxes(2), target))
    final = Boxes(2, per_box=["gt_areas", "depth"])(target)
    assert (final["focal"], final["depth"]) == ([700, 710], [5])
