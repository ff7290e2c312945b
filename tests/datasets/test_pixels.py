"""What each of the four datasets decides once about its pixels."""

import ctypes
import os
from functools import partial

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image, PngImagePlugin
from support.datasets import BOX, exif, save, voc_text, write
from support.projects import run_epochs

import robustload
from robustload import DecodeError, LabelError, open_image, read_image
from robustload._images import chain

each_dataset = pytest.mark.parametrize("kind", ["folder", "table", "masks", "boxes"])


def ramp(top):
    return np.linspace(0, top, 40 * 80).reshape(40, 80).astype(np.uint16)


def files(root, kind, images, **saving):
    """What opens the images as one kind of dataset, and what scans them."""
    folder = root / "images" / "a"
    for number, pixels in enumerate(images):
        save(folder / f"{number:03}.png", pixels, **saving)
        if kind == "masks":
            save(root / "masks" / f"{number:03}.png", np.eye(40, 80, dtype=np.uint8))
        if kind == "boxes":
            write(root / "boxes" / f"{number:03}.xml", voc_text([("car", BOX)]))
    rows = "".join(f"images/a/{number:03}.png,x\n" for number in range(len(images)))
    make, paths, options = {
        "folder": (robustload.ImageFolder, [folder.parent], {}),
        "table": (robustload.CsvDataset, [write(root / "t.csv", "image,label\n" + rows)], {}),
        "masks": (robustload.SegmentationFolder, [folder, root / kind], {kind: root / kind}),
        "boxes": (robustload.DetectionDataset, [folder, root / kind], {"annotations": root / kind}),
    }[kind]
    return partial(make, *paths), partial(robustload.scan, paths[0], workers=1, **options)


def levels(dataset, index):
    """The darkest and the brightest value of a sample, from 0 to 255."""
    image = np.asarray(dataset[index][0])
    return tuple(
        round(v * (255 if image.dtype.kind == "f" else 1))
        for v in (float(image.min()), float(image.max()))
    )


@pytest.mark.slow
@each_dataset
def test_twelve_bits_ask_for_a_range_that_leaves_eight_bit_images_alone(tmp_path, kind):
    make, scan = files(tmp_path, kind, [ramp(4095), ramp(2048), ramp(200).astype(np.uint8)])
    with pytest.raises(LabelError, match=r"000\.png.*value_range=\(0, 4095\)"):
        make()
    result = scan()
    assert "low-bits" in {finding.cause for finding in result.findings}
    for dataset in (make(value_range=(0, 4095)), run_epochs(result.code)[0][0].dataset):
        assert [levels(dataset, index)[1] for index in range(3)] == [255, 128, 200]


@each_dataset
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("tops", "bits", "expected"),
    [((250, 100), 0, [250, 100]), ((65535, 2570), 0, [255, 10]), ((4095, 160), 12, [255, 10])],
)
def test_other_deep_images_need_no_argument(tmp_path, kind, tops, bits, expected):
    info = PngImagePlugin.PngInfo()
    if bits:
        info.add(b"sBIT", bytes([bits]))
    dataset = files(tmp_path, kind, list(map(ramp, tops)), pnginfo=info)[0]()
    assert [levels(dataset, index)[1] for index in range(2)] == expected


def test_a_deep_image_that_the_sample_missed_is_never_dark(tmp_path):
    dataset = files(tmp_path, "folder", [ramp(9).astype(np.uint8)] * 3)[0]()
    for number, top in enumerate((200, 65535, 4095)):
        save(tmp_path / f"images/a/00{number}.png", ramp(top))
    assert [levels(dataset, index)[1] for index in range(2)] == [200, 255]
    with pytest.raises(DecodeError, match=r"value_range=\(0, 4095\)"):
        dataset[2]


def test_signed_images_ask_for_their_range(tmp_path):
    (tmp_path / "a").mkdir()
    tifffile.imwrite(tmp_path / "a/1.tif", ramp(3000).astype(np.int16) - 1000)
    with pytest.raises(LabelError, match=r"value_range=\(-1000, 2000\)"):
        robustload.ImageFolder(tmp_path)
    assert levels(robustload.ImageFolder(tmp_path, value_range=(-1000, 2000)), 0) == (0, 255)


def test_a_reader_that_has_chosen_its_range_or_type_is_obeyed(tmp_path):
    make = files(tmp_path, "folder", [ramp(4095)])[0]
    assert make(loader=partial(read_image, dtype=torch.float32))[0][0].max() < 0.07
    assert levels(make(loader=partial(open_image, value_range=(0, 8190))), 0) == (0, 128)
    with pytest.raises(ValueError, match="chooses its own range"):
        make(loader=Image.open, value_range=(0, 4095))


@pytest.mark.skipif(os.name != "posix", reason="needs fork")
def test_a_file_that_crashes_its_decoder_does_not_end_the_program(tmp_path, monkeypatch):
    run = chain.run

    def crashing(header, data, path, *more):
        return ctypes.string_at(0) if path.endswith("000.png") else run(header, data, path, *more)

    monkeypatch.setattr(chain, "run", crashing)
    assert levels(files(tmp_path, "folder", [ramp(250)] * 2)[0](), 1) == (0, 250)


def drawing(ink, sheet=(0, 0, 0)):
    pixels = np.full((40, 80, 4), (*sheet, 0), np.uint8)
    pixels[4:20, 8:40] = *ink, 255
    return pixels


@pytest.mark.slow
@each_dataset
def test_all_drawings_of_a_dataset_lie_on_one_background(tmp_path, kind):
    make, scan = files(tmp_path, kind, [drawing((0, 0, 0)), drawing((90, 90, 90))])
    dataset = make()
    assert [levels(dataset, index) for index in range(2)] == [(0, 255), (90, 255)]
    assert [finding.cause for finding in scan().findings if "alpha" in finding.message] == [
        "repaired"
    ]


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
@pytest.mark.parametrize("ink", [0, 255])
def test_one_drawing_is_seen_and_counted(tmp_path, mode, ink, monkeypatch):
    said = []
    monkeypatch.setattr(robustload._faults.trace, "repaired", lambda *_, **__: said.append(1))
    pixels = drawing((ink,) * 3, (ink,) * 3)
    if mode == "P":
        image = Image.fromarray(pixels[..., 3] // 255)
        image.putpalette([ink] * 6)
        image.save(tmp_path / "a.png", transparency=0)
    else:
        Image.fromarray(pixels).convert(mode).save(tmp_path / "a.png")
    image = read_image(tmp_path / "a.png", "GRAY")[0]
    assert (image[9, 9], image[0, 0], said) == (ink, 255 - ink, [1])


def test_a_cut_out_keeps_the_pixels_that_pillow_gives(tmp_path):
    dataset = files(tmp_path, "folder", [drawing((200, 90, 30))])[0]()
    assert dataset[0][0].tobytes() == Image.open(dataset.sample_path(0)).convert("RGB").tobytes()


def photos(root, kind, labelled):
    """`labelled` has each photo's orientation, and whether it was labelled upright."""
    stored = np.zeros((40, 80), np.uint8)
    stored[4:20, 8:40] = 255
    for number, (orientation, upright) in enumerate(labelled):
        path = save(root / "images" / f"{number}.png", stored, exif=exif(orientation))
        seen = read_image(path, "GRAY", upright)[0].numpy()
        if kind == "masks":
            save(root / kind / f"{number}.png", seen)
        else:
            text = voc_text([("car", Image.fromarray(seen).getbbox())], seen.shape)
            write(root / kind / f"{number}.xml", text)
    make = robustload.SegmentationFolder if kind == "masks" else robustload.DetectionDataset
    return make(root / "images", root / kind)


def is_aligned(image, target):
    white = image[0] > 0.5
    if isinstance(target, dict):
        return list(Image.fromarray(white.numpy()).getbbox()) == target["boxes"][0].tolist()
    return torch.equal(white, target > 0)


@pytest.mark.parametrize("kind", ["masks", "boxes"])
@pytest.mark.parametrize("upright", [False, True])
def test_sideways_photos_decide_for_those_that_show_nothing(tmp_path, kind, upright):
    dataset = photos(tmp_path, kind, [(turn, upright) for turn in range(1, 9)])
    assert all(is_aligned(*dataset[index]) for index in range(8))


@pytest.mark.parametrize("kind", ["masks", "boxes"])
def test_where_sideways_photos_disagree_an_upside_down_one_is_not_guessed(tmp_path, kind):
    dataset = photos(tmp_path, kind, [(3, True), (6, True), (6, False)])
    assert is_aligned(*dataset[1]) and is_aligned(*dataset[2])
    with pytest.raises(LabelError, match=r"0\.png.*upright, as .*1\.png.*stored, as .*2\.png"):
        dataset[0]
    labels = {"masks" if kind == "masks" else "annotations": tmp_path / kind}
    assert robustload.scan(tmp_path / "images", workers=1, **labels).bad_indices == [0]
