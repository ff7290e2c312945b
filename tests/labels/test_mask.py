import json

import numpy as np
import pytest
import torch
from PIL import Image
from support.labels import blobs, offered, refusal, repairs, resized, stripes, through_jpeg
from torchvision import tv_tensors
from torchvision.transforms.functional import to_tensor

from robustload import Binary, Mask

IDS = blobs([0, 1, 2])[:, :50]
BINARY = blobs([0, 255])
COLOURS = np.array([(0, 0, 0), (255, 0, 0), (0, 128, 0)], np.uint8)


def palette_image():
    image = Image.fromarray(IDS)
    image.putpalette(COLOURS.tobytes())
    return image


FORMS = {
    "uint8": lambda: IDS,
    "uint16": lambda: IDS.astype(np.uint16),
    "uint64": lambda: IDS.astype(np.uint64),
    "big-endian": lambda: IDS.astype(">i4"),
    "negative strides": lambda: IDS[::-1, ::-1].copy()[::-1, ::-1],
    "column-major": lambda: np.asfortranarray(IDS),
    "read-only": lambda: np.broadcast_to(IDS.astype(np.int64), IDS.shape),
    "float16": lambda: IDS.astype(np.float16),
    "lists": IDS.tolist,
    "channel first": lambda: torch.tensor(IDS)[None].float(),
    "channel last": lambda: IDS[..., None],
    "two stray axes": lambda: IDS[None, None],
    "uint16 tensor": lambda: torch.tensor(IDS).to(torch.uint16),
    "grey as RGB tensor": lambda: torch.tensor(IDS).expand(3, -1, -1),
    "palette image": palette_image,
    **{
        f"{mode} image": lambda mode=mode: Image.fromarray(IDS).convert(mode)
        for mode in ("L", "LA", "RGB", "RGBA", "I", "I;16", "F")
    },
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("spec", "ids"), [(Mask(3), IDS), (Mask([2, 1, 0]), 2 - IDS)], ids=["", "mapped"]
)
def test_a_mask_in_any_form_comes_out_as_int64_height_by_width(form, spec, ids):
    given = FORMS[form]()
    final = spec(given)
    assert (final.dtype, final.is_contiguous()) == (torch.int64, True)
    assert np.array_equal(final, ids)
    final += 1
    assert np.array_equal(spec(given), ids)


def test_a_tv_mask_stays_one():
    final = Mask([0, 255])(tv_tensors.Mask(BINARY[None]))
    assert type(final) is tv_tensors.Mask
    assert np.array_equal(final, BINARY // 255)


@pytest.mark.parametrize("spec", [Mask(2), Mask([0, 255]), Mask([0, 255], scale=255)], ids=repr)
def test_a_one_bit_mask_gives_0_and_1(spec):
    assert np.array_equal(spec(Image.fromarray(BINARY).convert("1")), BINARY // 255)


@pytest.mark.parametrize(
    ("given", "scale"),
    [
        (COLOURS[IDS], None),
        (Image.fromarray(COLOURS[IDS]).convert("RGBA"), None),
        (torch.tensor(COLOURS[IDS]).permute(2, 0, 1).long(), None),
        (palette_image(), None),
        (to_tensor(COLOURS[IDS]), 255),
    ],
    ids=["HWC", "RGBA", "CHW", "palette", "ToTensor"],
)
def test_colours_become_ids(given, scale):
    assert np.array_equal(Mask(COLOURS, scale=scale)(given), IDS)


def test_an_all_black_mask_is_a_colour_too():
    assert Mask(COLOURS[::-1])(np.zeros((5, 6, 3), np.uint8)).tolist() == [[2] * 6] * 5


SIXTEEN = stripes(range(16))


@pytest.mark.parametrize(
    ("spec", "mask", "words", "fix", "ids"),
    [
        (Mask(2), BINARY, "0 and 255", Mask([0, 255]), BINARY // 255),
        (Mask(2), blobs([0, 38]), "0, 38", Mask([0, 38]), BINARY // 255),
        (Mask(2), blobs([0, 38]) / 255, "divided by 255", Mask([0, 38], scale=255), BINARY // 255),
        (Mask([0, 255]), to_tensor(BINARY), "ToTensor", Mask([0, 255], scale=255), BINARY // 255),
        (Mask([0, 255]), BINARY // 255, "ids already", Mask(2), BINARY // 255),
        (Mask(16), SIXTEEN / 255, "not class ids", Mask(16, scale=255), SIXTEEN),
        (Mask(16), SIXTEEN / 15, "not class ids", Mask(16, scale=15), SIXTEEN),
        (Mask(16), np.round(SIXTEEN / 15, 4), "by 15", Mask(16, scale=15), SIXTEEN),
        (Mask(16), stripes([0, 5]) / 15, "by 15", Mask(16, scale=15), stripes([0, 5])),
        (Mask(16, scale=255), SIXTEEN / 15, "by 15", Mask(16, scale=15), SIXTEEN),
        (Mask(16, scale=255), SIXTEEN, "no scale", Mask(16), SIXTEEN),
        (Mask(3), IDS + 1, "1-based", Mask([1, 2, 3]), IDS),
        (Mask(3), IDS * 100, "0, 100, 200", Mask([0, 100, 200]), IDS),
        (Mask(3), COLOURS[IDS], "colours", Mask(COLOURS[[0, 2, 1]]), np.array([0, 2, 1])[IDS]),
        (Mask(3), np.eye(3)[IDS], "one-hot", Binary(), np.eye(3)[IDS]),
        (Mask(2), stripes([0, 1, 255]), "255", Mask(2, ignore_index=255), stripes([0, 1, 255])),
        (
            Mask(21),
            stripes([0, 15, 255]) / 255,
            "divided by 255",
            Mask(21, ignore_index=255, scale=255),
            stripes([0, 15, 255]),
        ),
        (Mask(2), through_jpeg(BINARY), "JPEG", Mask([0, 255], tolerance=85), BINARY // 255),
    ],
    ids=lambda value: repr(value) if isinstance(value, Mask | str) else "",
)
def test_a_refusal_names_the_pattern_and_the_spec_that_undoes_it(spec, mask, words, fix, ids):
    error = refusal(spec, mask)
    assert words in str(error)
    assert offered(error) == fix
    assert np.array_equal(fix(mask), ids)


@pytest.mark.parametrize(
    ("spec", "mask"),
    [
        (Mask(2), resized(BINARY)),
        (Mask([0, 255]), resized(BINARY, Image.Resampling.BICUBIC)),
        (Mask([0, 255], scale=255), to_tensor(resized(BINARY))),
        (Mask(2), to_tensor(resized(BINARY, side=128))),
        (Mask(3), resized(IDS.astype(np.float32), side=128)),
        (Mask(COLOURS), resized(COLOURS[IDS])),
    ],
    ids=lambda value: repr(value) if isinstance(value, Mask) else "",
)
def test_an_interpolated_mask_is_told_to_use_nearest_neighbour(spec, mask):
    message = str(refusal(spec, mask))
    assert "look interpolated" in message
    assert "nearest neighbour" in message


def test_snapping_is_a_counted_repair_and_a_clean_mask_is_none():
    noisy = through_jpeg(BINARY)
    with repairs() as counted:
        Mask([0, 255], tolerance=85)(BINARY)
        Mask([0, 255], tolerance=85)(noisy)
    strays = np.count_nonzero((noisy != 0) & (noisy != 255))
    assert [message.split()[0] for message in counted] == [str(strays)]


def test_a_value_past_the_tolerance_or_halfway_between_classes_is_refused():
    assert Mask([0, 100], tolerance=10)([[10, 90.5, 110]] * 2).tolist() == [[0, 1, 1]] * 2
    assert refusal(Mask([0, 100], tolerance=10), [[11, 0]] * 2)._unknown == (11,)
    assert refusal(Mask([0, 100], tolerance=60), [[50, 0]] * 2)._unknown == (50,)
    assert refusal(Mask(2, tolerance=0.5), [[0.5, 0]] * 2)._unknown == (0.5,)


def test_cityscapes_label_ids_need_a_map_to_train_ids():
    mask = stripes([0, 7, 8, 26, 33, -1])
    message = str(refusal(Mask(19, ignore_index=255), mask))
    assert "-1, 0, 7, 8, 26, 33" in message
    assert "Mask({raw: id})" in message
    spec = Mask({-1: 255, 0: 255, 7: 0, 8: 1, 26: 13, 33: 18}, ignore_index=255)
    assert np.array_equal(spec(mask), stripes([255, 0, 1, 13, 18, 255]))


def test_voc_palette_masks_give_their_indices_and_keep_the_void(shared_data):
    folder = shared_data / "annotations"
    expected = json.loads((folder / "expected.json").read_text())["voc_masks"]
    for stem, pixels in expected["pixels"].items():
        with Image.open(folder / expected["masks"] / f"{stem}.png") as image:
            ids, counts = Mask(21, ignore_index=255)(image).unique(return_counts=True)
        assert dict(zip(map(str, ids.tolist()), counts.tolist(), strict=True)) == pixels


@pytest.mark.parametrize(
    ("mask", "words"),
    [
        (np.full((4, 4), np.nan), "NaN"),
        (np.full((4, 4), 65536.0), "65536"),
        (np.full((4, 4), 2**32), "4294967296"),
        (np.zeros(4), "shape"),
        (np.zeros((0, 4)), "shape"),
        (np.arange(5 * 64).reshape(5, 8, 8) % 3, "channels"),
        (None, "shape"),
        ("mask.png", "text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_mask_is_refused(mask, words):
    assert words in str(refusal(Mask(3), mask))


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.float32])
@pytest.mark.parametrize("channels_last", [True, False])
def test_colours_that_differ_in_one_channel_stay_apart_in_any_layout(dtype, channels_last):
    top = 1 if dtype is np.uint8 else 256
    colours = np.array([(r, g, b) for r in (0, top) for g in (0, top) for b in (0, top)], dtype)
    ids = np.random.default_rng(0).integers(8, size=(20, 30))
    pixels = colours[ids] if channels_last else colours[ids].transpose(2, 0, 1).copy()
    assert Mask(colours)(pixels).tolist() == ids.tolist()
