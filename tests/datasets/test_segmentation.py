import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support.datasets import exif, flat_image, save, write
from torchvision import tv_tensors
from torchvision.transforms import v2

from robustload import LabelError, Mask, SegmentationFolder, read_image
from robustload._datasets.matching.pairing import pair, pair_masks

SHAPE = np.zeros((24, 40), np.uint8)
SHAPE[4:12, 8:24] = 1


def opened(root, *masks, name="{}.png", **options):
    """A dataset in which each image shows `SHAPE` in white."""
    for index, mask in enumerate(masks):
        save(root / "images" / f"{index}.png", SHAPE * 255)
        save(root / "masks" / name.format(index), mask)
    return SegmentationFolder(root / "images", root / "masks", **options)


def test_real_voc_masks_keep_their_indices_and_their_void(shared_data):
    folder = shared_data / "annotations"
    expected = json.loads((folder / "expected.json").read_text())["voc_masks"]
    dataset = SegmentationFolder(folder / expected["images"], folder / expected["masks"])
    pixels = {}
    for index, (_, mask) in enumerate(dataset):
        ids, counts = np.unique(mask.numpy(), return_counts=True)
        raws = [str(255 if id_ == 255 else dataset.classes[id_]) for id_ in ids]
        pixels[Path(dataset.sample_path(index)[0]).stem] = dict(zip(raws, counts, strict=True))
    assert pixels == expected["pixels"]
    assert "ignore_index=255" in repr(dataset.labels)


@pytest.mark.parametrize(
    ("images", "masks"),
    [
        (["a.jpg", "b.PNG"], ["a.png", "B.gif"]),
        (["a.jpg", "b.jpg"], ["a_mask.png", "b-GT.npy"]),
        (["a.jpg", "a.png"], ["a.jpg.png", "a.png.png"]),
        (["A.jpg", "a.jpg"], ["A.png", "a.png"]),
        (["a.jpg", "a_mask.jpg"], ["a.png", "a_mask.png"]),
        (["img_1.jpg", "img2.jpg"], ["mask_1.png", "mask2.png"]),
        (["x/1.jpg", "y/1.jpg"], ["x/1.png", "y/1.png"]),
        (["x/1.jpg", "y/2.jpg"], ["1_mask.png", "2_mask.png"]),
        (["ulm/ulm_1_leftImg8bit.png"], ["ulm/ulm_1_gtFine_labelIds.png"]),
        (["e\u0301.jpg"], ["é.png"]),
    ],
)
def test_files_pair_by_name(images, masks):
    assert pair("i", images, "m", masks[::-1]).pairs == sorted(zip(images, masks, strict=True))


def test_no_pair_is_guessed():
    images = ["a.jpg", "a.png", "b.jpg", "train/1.jpg", "c1.jpg"]
    found = pair("i", images, "m", ["a.gif", "b.png", "val/1.png", "c10.png"])
    assert found.pairs == [("b.jpg", "b.png")]
    assert found.ambiguous == [("a.jpg", "a.png", "a.gif")]
    assert found.lone_images == ["train/1.jpg", "c1.jpg"]
    assert found.lone_partners == ["val/1.png", "c10.png"]


def test_what_has_no_partner_is_named_and_litter_is_not(tmp_path, caplog):
    for name in ("images/lone.png", "masks/stray.png", "images/._0.png", "masks/._0.png"):
        flat_image(tmp_path / name)
    dataset = opened(tmp_path, SHAPE)
    assert len(dataset) == 1
    assert dataset.sample_path(0) == (str(tmp_path / "images/0.png"), str(tmp_path / "masks/0.png"))
    assert "'lone.png'" in caplog.text
    assert "'stray.png'" in caplog.text
    assert "._0" not in caplog.text


def test_folders_with_no_pair_show_names_from_both(tmp_path):
    with pytest.raises(LabelError, match=r"Images: '0\.png'\. Masks: 'x0\.png'"):
        opened(tmp_path, SHAPE, name="x{}.png")


@pytest.mark.parametrize("mask", ["a_mask.png", "masks/a.png"])
def test_masks_may_lie_among_or_below_the_images(tmp_path, mask):
    image, mask = save(tmp_path / "a.png", SHAPE * 9), save(tmp_path / mask, SHAPE)
    dataset = SegmentationFolder(tmp_path, mask.parent)
    assert (len(dataset), dataset.sample_path(0)) == (1, (str(image), str(mask)))


@pytest.mark.parametrize(
    "stored",
    [SHAPE * 255, SHAPE * 38, SHAPE.astype(bool), SHAPE[..., None] * np.uint8([128, 0, 64])],
)
def test_binary_masks_arrive_as_zero_and_one(tmp_path, stored):
    dataset = opened(tmp_path, np.zeros_like(stored), stored)
    image, mask = dataset[1]
    assert (image.dtype, mask.dtype, len(dataset.classes)) == (torch.float32, torch.int64, 2)
    assert np.array_equal(mask, SHAPE)
    assert np.array_equal(image, [SHAPE] * 3)
    assert not dataset[0][1].any()


def test_masks_saved_as_jpeg_are_snapped_and_counted(tmp_path, repairs):
    dataset = opened(tmp_path, SHAPE * 255, SHAPE * 255, name="{}.jpg")
    assert np.array_equal(dataset[0][1], SHAPE)
    assert len(repairs) == 1


@pytest.mark.parametrize("scale", [255, 15])
def test_the_scale_of_csv_masks_is_found(tmp_path, scale):
    ids = np.arange(24 * 40).reshape(24, 40) // 60
    for name, grid in (("a", ids), ("b", SHAPE * 15)):
        flat_image(tmp_path / "images" / f"{name}.png", shape=ids.shape)
        np.savetxt(write(tmp_path / "masks" / f"{name}.csv", ""), grid / scale, delimiter=",")
    dataset = SegmentationFolder(tmp_path / "images", tmp_path / "masks")
    assert dataset.labels == Mask(16, scale=scale)
    assert np.array_equal(dataset[0][1], ids)
    assert np.array_equal(dataset[1][1], SHAPE * 15)


def test_masks_that_were_resized_bilinearly_do_not_open(tmp_path):
    blurred = np.asarray(Image.fromarray(SHAPE * 255).resize((133, 77), Image.Resampling.BILINEAR))
    with pytest.raises(LabelError, match=r"masks: .*nearest neighbour"):
        opened(tmp_path, blurred, blurred)


def test_a_given_spec_is_applied_and_its_error_names_the_file(tmp_path):
    train = opened(tmp_path / "train", SHAPE * 100, SHAPE * 200)
    assert opened(tmp_path / "val", SHAPE * 200, labels=train.labels)[0][1].max() == 2
    with pytest.raises(LabelError, match=r"0\.png: .*255.*Mask\(\[0, 255\]\)"):
        opened(tmp_path, SHAPE * 255, labels=Mask(2))[0]


@pytest.mark.parametrize("size", [7, (50, 33), (12, 20)])
def test_masks_are_resized_by_nearest_neighbour(tmp_path, size):
    ids = np.random.default_rng(0).choice(np.uint8([0, 9]), SHAPE.shape)
    image, mask = opened(tmp_path, ids, labels=Mask(10), size=size)[0]
    nearest = v2.Resize(size, v2.InterpolationMode.NEAREST_EXACT)
    assert torch.equal(mask, nearest(torch.from_numpy(ids)[None].float())[0].long())
    assert image.shape == (3, *mask.shape)


def test_v2_transforms_move_image_and_mask_together(tmp_path):
    steps = v2.Compose([v2.RandomHorizontalFlip(1), v2.RandomCrop(20), v2.Normalize([0], [0.5])])
    inside, outside = opened(tmp_path, SHAPE, transforms=steps), opened(tmp_path, SHAPE)
    for image, mask in (inside[0], steps(*outside[0])):
        assert (type(mask), mask.dtype, mask.shape) == (tv_tensors.Mask, torch.int64, (20, 20))
        assert mask.any()
        assert torch.equal(image[0], 2.0 * mask)


def test_a_transform_that_spoils_the_mask_is_named(tmp_path):
    with pytest.raises(LabelError, match=r"0\.png, after the transforms"):
        opened(tmp_path, SHAPE, transforms=lambda image, mask: (image, mask / 3))[0]


def test_a_mask_of_another_size_is_fitted_only_where_that_is_safe(tmp_path, repairs):
    masks = SHAPE[::2, ::2], SHAPE[:, ::2], SHAPE.T
    dataset = opened(tmp_path, *masks)
    assert np.array_equal(dataset[0][1], SHAPE)
    with pytest.raises(LabelError, match=r"1\.png: the mask is 20×24.*40×24.*size="):
        dataset[1]
    dataset = opened(tmp_path, *masks, size=24)
    assert np.array_equal(dataset[1][1], SHAPE)
    with pytest.raises(LabelError, match=r"2\.png: .*rotated"):
        dataset[2]
    assert len(repairs) == 2


@pytest.mark.parametrize(
    ("mask", "options"), [(np.rot90(SHAPE, -1), {}), (SHAPE, {}), (SHAPE, {"exif": exif(6)})]
)
def test_an_exif_rotated_image_agrees_with_its_mask(tmp_path, mask, options):
    save(tmp_path / "images" / "a.jpg", SHAPE * 255, exif=exif(6))
    save(tmp_path / "masks" / "a.png", mask, **options)
    image, mask = SegmentationFolder(tmp_path / "images", tmp_path / "masks")[0]
    assert torch.equal(image[0] > 0.5, mask == 1)


def test_a_reader_decides_the_images_range(tmp_path):
    save(tmp_path / "images" / "a.png", SHAPE.astype(np.uint16) * 4095)
    save(tmp_path / "masks" / "a.png", SHAPE)
    reader = partial(read_image, dtype=torch.float32, value_range=(0, 4095))
    image, mask = SegmentationFolder(tmp_path / "images", tmp_path / "masks", reader=reader)[0]
    assert torch.equal(image, mask[None].float())


def paired(root, images, masks, folder="masks"):
    for name in [*(f"images/{name}" for name in images), *(f"{folder}/{name}" for name in masks)]:
        write(root / name, "")
    return pair_masks(str(root / "images"), str(root / folder))


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("0001TP_00{}.png", "0001TP_00{}_L.png"),
        ("Image_0{}L.jpg", "Image_0{}L_1stHO.png"),
        ("IMD00{}.bmp", "IMD00{}_lesion.bmp"),
        ("im000{}.ppm", "im000{}.ah.ppm"),
        ("um_00{}.png", "um_road_00{}.png"),
        ("case_{}_0000.png", "case_{}.png"),
        ("volume-{}.png", "liver-{}.npy"),
        ("ulm/ulm_{}_leftImg8bit.png", "ulm/ulm_{}_gtFine_labelTrainIds.png"),
        ("day/{}.jpg", "m{}.png"),
        ("{}cat.jpg", "{}catMatte.png"),
        ("{}.jpg", "{}_1.png"),
        ("seg_{}.jpg", "seg_{}_mask.png"),
    ],
)
def test_masks_pair_by_any_one_consistent_affix(tmp_path, image, mask):
    images, masks = ([name.format(n) for n in range(1, 13)] for name in (image, mask))
    found = paired(tmp_path, [*images, "lone.png"], [*masks, "stray.png"])
    assert found.pairs == sorted(zip(images, masks, strict=True))
    assert (found.lone_images, found.lone_partners) == (["lone.png"], ["stray.png"])


@pytest.mark.parametrize("affix", ["_P", "matte"])
def test_an_affix_tells_masks_from_images_in_one_folder(tmp_path, affix):
    images, masks = ["cat.png", "dog.png"], [f"cat{affix}.png", f"dog{affix}.png"]
    found = paired(tmp_path, images, masks, folder="images")
    assert (found.pairs, found.lone_images) == (list(zip(images, masks, strict=True)), [])


@pytest.mark.parametrize(
    ("image", "masks"),
    [
        ("train_{}.png", ["val_{}.png"]),
        ("10{}.png", ["20{}.png"]),
        ("{}.png", ["{}0.png"]),
        ("p1_{}.png", ["p2_{}.png"]),
        ("{}.png", ["{}_1stHO.png", "{}_2ndHO.png"]),
    ],
)
def test_no_affix_is_guessed(tmp_path, image, masks):
    numbers = range(1, 6)
    names = [mask.format(n) for mask in masks for n in numbers]
    assert not paired(tmp_path, list(map(image.format, numbers)), names).pairs


def test_a_learnt_affix_is_named(tmp_path, caplog):
    assert len(opened(tmp_path, SHAPE, SHAPE, name="{}_L.png")) == 2
    assert "'0_L.png' is with '0.png'" in caplog.text


@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (9, 1), (2, 9), (3, 3), (9, 3)])
@pytest.mark.parametrize("levels", [[0, 255], [[0, 0, 0], [128, 0, 64]]], ids=["grey", "colour"])
def test_masks_of_any_shape_get_a_spec(tmp_path, shape, levels):
    ids = np.indices(shape).sum(0) % 2
    for name, mask in (("a.png", ids), ("b.png", 1 - ids)):
        flat_image(tmp_path / "images" / name, shape=shape)
        save(tmp_path / "masks" / name, np.uint8(levels)[mask])
    dataset = SegmentationFolder(tmp_path / "images", tmp_path / "masks")
    assert np.array_equal(dataset[0][1], ids)


def test_flat_blocks_that_jpeg_has_shifted_are_two_classes_but_four_in_a_png(tmp_path, repairs):
    blocks = np.kron(
        np.uint8([[0, 2, 2, 0, 0], [252, 255, 252, 2, 0], [0] * 5]), np.ones((8, 8), "u1")
    )
    assert len(opened(tmp_path / "png", blocks).classes) == 4
    for name in ("a", "b"):
        save(tmp_path / "images" / f"{name}.png", blocks)
        save(tmp_path / "masks" / f"{name}.jpg", blocks, quality=100)
    dataset = SegmentationFolder(tmp_path / "images", tmp_path / "masks")
    assert (dataset.classes, dataset[0][1].tolist()) == ([0, 255], (blocks > 128).tolist())
    assert len(repairs) == 1


def test_rare_values_beside_both_levels_are_strays_but_a_rare_id_is_a_class(tmp_path):
    mask = SHAPE * 255
    mask[0, 0] = 2
    assert opened(tmp_path / "ids", mask).labels == Mask(3, ignore_index=255)
    mask[5, 9] = 252
    assert opened(tmp_path / "strays", mask).classes == [0, 255]


@pytest.mark.parametrize("quality", [90, 95, 100])
def test_a_thin_grey_class_survives_jpeg(tmp_path, quality):
    line = np.eye(24, 40, 3, np.uint8)
    save(tmp_path / "images" / "a.png", line)
    save(tmp_path / "masks" / "a.jpg", line * 128, quality=quality)
    assert np.array_equal(SegmentationFolder(tmp_path / "images", tmp_path / "masks")[0][1], line)
