"""Whatever a spec lets through, its loss accepts, and no value has changed its meaning.

Each test works out in plain Python what the label means, and so whether it may be refused.
"""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support.labels import repairs
from torch.utils.data import default_collate
from torchvision.models.detection.transform import GeneralizedRCNNTransform
from torchvision.ops import generalized_box_iou_loss

from robustload import Binary, Boxes, Classes, LabelError, Mask, Values

pytestmark = pytest.mark.slow

DTYPES = ["?", "u1", "i1", "<u2", ">u2", ">i4", "i8", "u8", "f2", "f4", ">f8"]
RAWS = [0, 1, 2, 3, 38, 255, 5000, 70000]
ODD = [-100, -1, 0.5, 256, 65536, math.nan, math.inf]


@st.composite
def stored(draw, cells, shape):
    """The cells in some dtype that holds them exactly, in some container and memory layout."""
    exact = np.array(cells, np.float64).reshape(shape)
    with np.errstate(all="ignore"):
        casts = [exact.astype(dtype) for dtype in DTYPES]
    array = draw(st.sampled_from([c for c in casts if np.array_equal(c, exact, equal_nan=True)]))
    container = draw(st.sampled_from(["array", "flipped", "list", "tensor"]))
    if container == "tensor":
        return torch.from_numpy(array.astype(array.dtype.newbyteorder("=")))
    if container == "flipped":
        return np.flip(np.flip(array).copy())
    return array.tolist() if container == "list" else array


@st.composite
def tables(draw, first=0):
    """A `classes` argument, and the id that it gives to each raw value."""
    raws = draw(st.lists(st.sampled_from(RAWS), min_size=1, max_size=4, unique=True))
    form = draw(st.sampled_from(["count", "list", "dict"]))
    if form == "count":
        return len(raws), {id_: id_ for id_ in range(first, first + len(raws))}
    ids = {raw: id_ for id_, raw in enumerate(raws, first)}
    if form == "list":
        return raws, ids
    merged = {raw: draw(st.integers(first, id_)) for raw, id_ in ids.items()}
    return merged, merged


def cells_of(usual, size):
    """Mostly values that fit, now and then one that may not."""
    fitting = st.lists(st.sampled_from(usual), min_size=size, max_size=size)
    anything = st.lists(st.sampled_from([*usual, *RAWS, *ODD]), min_size=size, max_size=size)
    return st.one_of(fitting, anything)


def outcome(spec, label, fits):
    """The final label, which must come exactly when the label fits."""
    if fits:
        with repairs():
            return spec(label)
    with pytest.raises(LabelError):
        spec(label)
    return None


def assert_cross_entropy_accepts(final, ids, expected, ignore):
    batch = default_collate([final, final])
    assert batch[0].flatten().tolist() == expected
    logits = torch.zeros(2, max(ids.values()) + 1, *batch.shape[1:])
    assert batch.dtype == torch.int64
    assert F.cross_entropy(logits, batch, ignore_index=ignore or -100, reduction="sum").isfinite()


@settings(max_examples=250)
@given(st.data(), tables(), st.sampled_from([None, -1, -100]), st.sampled_from([(), (1,)]))
def test_classes(data, table, ignore, shape):
    classes, ids = table
    meaning = ids | ({ignore: ignore} if ignore else {})
    [cell] = data.draw(cells_of(list(meaning), 1))
    label = data.draw(stored([cell], shape))
    final = outcome(Classes(classes, ignore_index=ignore), label, cell in meaning)
    if final is not None:
        assert_cross_entropy_accepts(final, ids, [meaning[cell]], ignore)


@settings(max_examples=400)
@given(
    st.data(),
    tables(),
    st.sampled_from([None, -1, -100]),
    st.sampled_from([None, 15, 255]),
    st.sampled_from([0, 1]),
    st.sampled_from([(2, 3), (1, 2, 3), (2, 3, 1)]),
)
def test_mask(data, table, ignore, scale, tolerance, shape):
    classes, ids = table
    meaning = ids | ({ignore: ignore} if ignore else {})
    cells = data.draw(cells_of(list(meaning), 6))

    def nearest(cell):
        near = {raw: abs(raw - cell) for raw in meaning if abs(raw - cell) <= tolerance}
        found = {meaning[raw] for raw, distance in near.items() if distance == min(near.values())}
        return found.pop() if len(found) == 1 else None

    label = np.reshape(cells, shape) / scale if scale else data.draw(stored(cells, shape))
    if np.asarray(label).dtype == bool and 255 in ids and 1 not in ids:
        cells = [255 * cell for cell in cells]
    expected = list(map(nearest, cells))
    spec = Mask(classes, ignore_index=ignore, scale=scale, tolerance=tolerance)
    if (final := outcome(spec, label, None not in expected)) is not None:
        assert final.shape == (2, 3)
        assert_cross_entropy_accepts(final, ids, expected, ignore)


@settings(max_examples=150)
@given(st.data(), cells_of([0, 1, 0.25, math.nan], 3), st.sampled_from([None, 0, 0.5]))
def test_binary(data, cells, missing):
    expected = [missing if math.isnan(cell) else cell for cell in cells]
    fits = all(cell is not None and 0 <= cell <= 1 for cell in expected)
    final = outcome(Binary(missing=missing), data.draw(stored(cells, (3,))), fits)
    if final is not None:
        assert final.tolist() == expected
        assert F.binary_cross_entropy(torch.full((3,), 0.5), final).isfinite()


@settings(max_examples=150)
@given(st.data(), st.lists(st.floats() | st.integers(-300, 300), min_size=2, max_size=2))
def test_values(data, cells):
    fits = all(abs(cell) <= torch.finfo(torch.float32).max for cell in cells)
    if (final := outcome(Values(), data.draw(stored(cells, (2,))), fits)) is not None:
        assert final.tolist() == np.float32(cells).tolist()
        assert F.l1_loss(torch.zeros(2), final, reduction="none").isfinite().all()


@settings(max_examples=200)
@given(st.data(), tables(first=1), st.integers(0, 3))
def test_boxes(data, table, size):
    classes, ids = table
    raws = data.draw(cells_of(list(ids), size))
    sides = data.draw(cells_of([0, 1, 2.5], 2 * size))
    boxes = [[1, 2, 1 + w, 2 + h] for w, h in zip(sides[::2], sides[1::2], strict=True)]
    fits = set(raws) <= ids.keys() and all(0 <= side < math.inf for side in sides)
    target = {"boxes": data.draw(stored(boxes, (size, 4))), "labels": data.draw(stored(raws, size))}
    if (final := outcome(Boxes(classes), target, fits)) is not None:
        kept = [(b, ids[raw]) for b, raw in zip(boxes, raws, strict=True) if b[2] > 1 and b[3] > 2]
        assert list(zip(final["boxes"].tolist(), final["labels"].tolist(), strict=True)) == kept
        prepare = GeneralizedRCNNTransform(8, 8, [0], [1])
        _, [resized] = prepare([torch.zeros(1, 8, 8)], [final])
        assert generalized_box_iou_loss(resized["boxes"], final["boxes"]).isfinite().all()
        assert F.one_hot(final["labels"], max(ids.values()) + 1)[:, 0].sum() == 0
