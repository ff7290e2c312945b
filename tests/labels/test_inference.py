import pickle

import numpy as np
import pytest
from PIL import Image
from support.labels import blobs, refusal, resized, stripes, through_jpeg

from robustload import Binary, Boxes, Classes, LabelError, Mask, Values
from robustload._labels.inference import Summary, fitting_mask, fitting_spec


def summary_of(labels):
    total = Summary()
    for label in labels:
        total.merge(pickle.loads(pickle.dumps(Summary.of(label))))
    return total


def boxes(*labels):
    return {"boxes": [[0, 0, 1, 1]] * len(labels), "labels": list(labels)}


NOISE = np.random.default_rng(0).random((3, 32, 32))
RED = np.array([(0, 0, 0), (255, 0, 0)], np.uint8)
CASES = [
    ([0, 2, 1], Classes(3)),
    ([0, 1, 3, 4], Classes(5)),
    ([3, 1, 2], Classes([1, 2, 3])),
    ([1, 17, 90], Classes([1, 17, 90])),
    ([-1, 1], Classes([-1, 1])),
    ([0, 1, 2, -1], Classes(3, ignore_index=-1)),
    ([0.0, 1.0, 2.0], Classes(3)),
    (["10", "9", "2"], Classes([2, 9, 10])),
    (["dog", "cat"], Classes(["cat", "dog"])),
    ([[2, 0, -100], [1, 1, 2]], Classes(3, ignore_index=-100)),
    ([True, False], Binary()),
    ([np.array([0.0, 1.0]), np.array([True, True])], Binary()),
    ([0.5, 0.25], Values()),
    (["0.5", "3"], Values()),
    ([18.0, 90.0], Values()),
    ([[-1.5, 2]], Values()),
    (NOISE, Values()),
    ([boxes(1, 3), boxes()], Boxes(3)),
    ([boxes(0, 1)], Boxes([0, 1])),
    ([boxes(1, 90)], Boxes([1, 90])),
    ([boxes("van"), boxes("car")], Boxes(["car", "van"])),
    ([blobs([0]), blobs([0, 255])], Mask([0, 255])),
    ([blobs([0, 38])], Mask([0, 38])),
    ([blobs([0, 255]) > 0], Mask(2)),
    ([blobs([0, 128, 255])], Mask([0, 128, 255])),
    ([blobs([1, 2, 3])], Mask([1, 2, 3])),
    ([blobs([0, 255]), blobs([0, 1, 255])], Mask(2, ignore_index=255)),
    ([blobs([0, 2, 4])], Mask(5)),
    ([blobs([0, 5, 15, 255])], Mask(16, ignore_index=255)),
    ([stripes(range(16)) / 255], Mask(16, scale=255)),
    ([stripes([0, 15]) / 15, stripes(range(15)).astype(np.float32) / 15], Mask(16, scale=15)),
    ([np.round(stripes(range(16)) / 15, 4)], Mask(16, scale=15)),
    ([stripes([0, 5, 15, 255]) / 255], Mask(16, ignore_index=255, scale=255)),
    ((NOISE * 300).astype(np.uint16), Mask(300)),
    ([RED[blobs([0, 1])], RED[blobs([0])]], Mask(RED)),
    ([RED[blobs([0, 1])] / 255, RED[blobs([0])] / 255], Mask(RED, scale=255)),
]


@pytest.mark.parametrize(("labels", "spec"), CASES, ids=[repr(spec) for _, spec in CASES])
def test_the_inferred_spec_fits_every_label(labels, spec):
    assert fitting_spec(summary_of(labels)) == spec
    for label in labels:
        spec(label)


@pytest.mark.parametrize("quality", [50, 75, 95, 100])
@pytest.mark.parametrize("divisor", [1, 255])
def test_jpeg_masks_are_recognised_and_snapped_to_their_two_levels(quality, divisor):
    masks = [blobs([0, 255], seed) for seed in range(6)]
    saved = [through_jpeg(mask, quality) / divisor for mask in masks]
    spec = fitting_spec(summary_of(saved))
    assert spec._raw_classes() == [0, 255]
    assert np.array_equal([spec(mask) for mask in saved], np.array(masks) // 255)


@pytest.mark.parametrize("levels", [[0, 255], [0, 38], [0, 15, 255]], ids=str)
@pytest.mark.parametrize("method", ["BILINEAR", "BICUBIC", "LANCZOS"])
@pytest.mark.parametrize("side", [45, 128])
def test_interpolated_masks_are_never_taken_for_many_classes(levels, method, side):
    masks = [resized(blobs(levels, seed), Image.Resampling[method], side) for seed in range(4)]
    try:
        spec = fitting_spec(summary_of(masks))
    except LabelError as error:
        assert "nearest neighbour" in str(error)
    else:
        # The other filters ring as JPEG does, and snapping gives the classes back.
        assert (method != "BILINEAR", spec._raw_classes()) == (True, levels)


def test_a_few_bad_labels_do_not_change_the_spec():
    assert fitting_spec(summary_of([0, 1, 2] * 9 + [None, np.nan, object()])) == Classes(3)


@pytest.mark.parametrize(
    ("fit", "labels", "words"),
    [
        (fitting_spec, [], "none of the 0"),
        (fitting_spec, [[1, -1, np.nan]] * 5, "NaN"),
        (fitting_mask, NOISE, "not class ids"),
        (fitting_mask, [np.eye(4)[blobs([0, 1, 3])]], "one-hot"),
        (fitting_spec, [blobs([0, 255]), blobs([0, 1])], "Mask({0: 0, 1: 1, 255: 1})"),
    ],
    ids=["empty", "blanks", "continuous", "one-hot", "1 and 255"],
)
def test_where_no_spec_fits_the_error_says_why(fit, labels, words):
    assert words in str(refusal(fit, summary_of(labels)))


@pytest.mark.slow
def test_the_summary_of_a_photograph_stays_small():
    photo = np.random.default_rng(0).integers(256, size=(256, 256, 3), dtype=np.uint8)
    assert len(pickle.dumps(Summary.of(photo))) < 100_000
