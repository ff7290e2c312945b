"""Input with several readings, or with wholesale losses, stops with the argument to paste."""

import json
import os
import re

import numpy as np
import pytest
from PIL import Image
from support.datasets import (
    BOX,
    FORMATS,
    coco_document,
    detection_files,
    flat_image,
    save,
    scenes_of,
    write,
)

import robustload
from robustload import CsvDataset, DetectionDataset, LabelError, Mask, SegmentationFolder


def stop(make, *arguments, **options):
    with pytest.raises(LabelError) as raised:
        make(*arguments, **options)
    return str(raised.value)


def scan_stops_with(message, source, **options):
    result = robustload.scan(source, workers=1, **options)
    errors = [finding.message for finding in result.findings if finding.severity == "error"]
    return result.code is None and any(message.endswith(error) for error in errors)


def table(root, rows, header="file,label", name="t.csv"):
    return write(root / name, "\n".join([header, *(",".join(map(str, row)) for row in rows)]))


def labelled(root, cells, header="file,label"):
    for number in range(len(cells)):
        flat_image(root / f"{number}.png")
    return table(root, [(f"{number}.png", cell) for number, cell in enumerate(cells)], header)


@pytest.mark.parametrize(
    ("folders", "written", "root", "level"),
    [
        (["images"], "/old/data", None, 0),
        (["images"], "/old/train", None, 0),
        (["images"], "/old/test", "images", 0),
        (["images", "other"], "/old/images", None, 0),
        (["train", "test"], "C:\\old\\test", None, 1),
        (["images", "images_small"], "/old/images", "images_small", 1),
        (["images"], "/old/test", None, None),
        (["images", "more/images"], "/old/data", None, None),
        (["train", "test"], "/old/test", "train", None),
        (["train/images", "test/images"], "/old/test/images", "train/images", None),
    ],
)
def test_a_path_from_another_machine_gets_its_own_image_or_asks(
    tmp_path, folders, written, root, level
):
    for shade, folder in enumerate(folders):
        flat_image(tmp_path / folder / "5.png", shade)
    arguments = table(tmp_path, [(f"{written}/5.png", "x")]), root and tmp_path / root
    if level is None:
        assert "root=" in stop(CsvDataset, *arguments)
    else:
        assert CsvDataset(*arguments)[0][0].max() == level


@pytest.mark.parametrize("first_dog", [150, 200])
def test_rows_of_two_folders_are_not_read_from_one_of_them(tmp_path, first_dog):
    for number in (0, 150, 200):
        flat_image(tmp_path / "cat" / f"{number}.png")
    names = [f"/old/cat/{number}.png" for number in range(200)] + [f"/old/dog/{first_dog}.png"]
    path = table(tmp_path, [(name, "x") for name in names])
    assert "/old/dog/" in stop(CsvDataset, path, tmp_path / "cat")
    document = coco_document({name[:-4]: [("car", BOX)] for name in names})
    coco = write(tmp_path / "coco.json", json.dumps(document))
    assert "/old/dog/" in stop(DetectionDataset, tmp_path / "cat", coco)


def test_folders_that_were_poured_into_one_need_no_argument(tmp_path):
    for level in range(2):
        flat_image(tmp_path / "images" / f"{level}.png", level)
    dataset = CsvDataset(table(tmp_path, [("/old/cat/0.png", "cat"), ("/old/dog/1.png", "dog")]))
    assert [int(image.max()) for image, _ in dataset] == [0, 1]


@pytest.mark.skipif(os.name == "nt", reason="letter case tells no files apart")
@pytest.mark.parametrize("names", [("a.png", "A.png"), ("a", "A")])
def test_two_spellings_that_are_both_listed_never_share_a_file(tmp_path, names):
    flat_image(tmp_path / "a.png")
    dataset = CsvDataset(table(tmp_path, [*zip(names, "xy", strict=True), ("a.png", "x")]))
    assert dataset[0][1] == 0
    with pytest.raises(FileNotFoundError):
        dataset[1]


@pytest.mark.slow
def test_numbers_that_never_recur_are_not_taken_for_the_label(tmp_path):
    def opened(header, cell):
        return CsvDataset(labelled(tmp_path, list(map(cell, range(12))), header))

    for header in ("file,photo_no,author", "file,label_id,kind"):
        assert opened(header, lambda n: f"{1000 + n},{'ab'[n % 2]}").classes == ["a", "b"]
    assert "'photo_no'" in stop(opened, "file,photo_no", lambda n: n)
    assert "'price', 'kind'" in stop(opened, "file,price,kind", lambda n: f"{n**3},a")
    assert "'year', 'author'" in stop(opened, "file,year,author", lambda n: f"{n % 2},a")
    assert len(opened("file,label", lambda n: n).classes) == 12


@pytest.mark.parametrize(
    ("cells", "separator"),
    [
        (["clear primary", "haze primary", "clear", "clear primary water", "haze", "primary"], " "),
        (["0 2", "1", "2", "0", "1"], " "),
        (["cat|dog", "dog|fox", "owl"], "|"),
        ([f"{a} {b}" for a in ("red", "white", "black") for b in ("oak", "pine", "ash")], None),
        (["orange", "juice", "orange juice", "sea lion", "fire truck"], None),
    ],
)
def test_combined_labels_ask_and_long_names_do_not(tmp_path, cells, separator):
    if separator:
        assert f"label_separator={separator!r}" in stop(CsvDataset, labelled(tmp_path, cells))
    else:
        assert CsvDataset(labelled(tmp_path, cells)).classes == sorted(cells)


@pytest.mark.slow
def test_letter_case_merges_slips_only(tmp_path):
    assert CsvDataset(labelled(tmp_path, ["dog"] * 20 + ["Dog"] * 3)).classes == ["dog"]
    assert CsvDataset(labelled(tmp_path, ["dog", "dog."] * 9)).classes == ["dog"]
    assert "classes=['AA', 'aa']" in stop(CsvDataset, labelled(tmp_path, ["AA"] * 20 + ["aa"] * 3))
    paths = detection_files(tmp_path, "voc", {"a": [("car", BOX), ("Car", BOX)] * 4})
    assert re.search(r"\['Car', 'car'\].*\['car'\]", stop(DetectionDataset, *paths))
    assert DetectionDataset(*paths, classes=["car"])[0][1]["labels"].tolist() == [1] * 8


@pytest.mark.slow
def test_a_row_for_each_object_does_not_give_an_image_several_classes(tmp_path):
    labelled(tmp_path, range(8))
    path = table(tmp_path, [(f"{n}.png", name) for n in range(8) for name in "ab"])
    message = stop(CsvDataset, path)
    assert "'0.png' has 'a', 'b'" in message and "max_bad=8" in message
    assert len(CsvDataset(path, max_bad=8)) == 16
    assert scan_stops_with(message, path)
    rows = [(f"{n}.png", "a", 1) for n in range(8)] + [("0.png", "b", 2)]
    assert "boxes" in stop(CsvDataset, table(tmp_path, rows, "file,class,xmin"))


def mask(values, palette=None, mode=None):
    image = Image.fromarray(np.uint8([values] * 4).repeat(4, axis=1))
    if palette:
        image.putpalette(np.ravel(palette).tolist())
    return image.convert(mode) if mode else image


BLACK, RED, GREEN, GREY = (0, 0, 0), (255, 0, 0), (0, 255, 0), (99, 99, 99)
PALETTE = BLACK, RED, GREEN


def mask_folders(root, *masks):
    (root / "masks").mkdir()
    for number, image in enumerate(masks):
        flat_image(root / "images" / f"{number}.png", number, image.size[::-1])
        image.save(root / "masks" / f"{number}.png")
    return root / "images", root / "masks"


@pytest.mark.slow
@pytest.mark.parametrize(
    "masks",
    [
        (mask([0, 1]), mask([0, 255])),
        (mask([0, 255], mode="1"), mask([0, 255])),
        (mask([0, 1, 2], PALETTE), mask([0, 2, 1], (BLACK, GREEN, RED))),
        (mask([0, 1, 2], PALETTE), mask([0, 1, 2], PALETTE, "RGB")),
        (mask([0, 1], (BLACK, GREY)), mask([0, 99])),
    ],
    ids=["1 and 255", "1 bit", "palettes", "RGB", "grey palette"],
)
def test_masks_that_are_stored_unalike_name_two_files_and_the_spec_that_joins_them(tmp_path, masks):
    paths = mask_folders(tmp_path, *masks)
    message = stop(SegmentationFolder, *paths)
    assert "0.png" in message and "1.png" in message
    spec = eval(re.search(r"labels=(Mask\(.*?[]}]\))", message)[1], {"Mask": Mask})
    first, second = (ids[0, ::4].tolist() for _, ids in SegmentationFolder(*paths, labels=spec))
    assert first == second and sorted(first) == list(range(len(first)))
    assert scan_stops_with(message, tmp_path)


def test_masks_that_agree_on_their_ids_may_be_stored_unalike(tmp_path):
    masks = (
        mask([0, 1], PALETTE[:2]),
        mask([0, 2], PALETTE),
        mask([0, 2]),
        mask([0], PALETTE, "RGB"),
    )
    assert SegmentationFolder(*mask_folders(tmp_path, *masks)).labels == Mask(3)


@pytest.mark.slow
@pytest.mark.parametrize("gone", ["images", "masks"])
def test_a_third_without_a_partner_is_a_stop_unless_it_is_meant(tmp_path, gone):
    paths = mask_folders(tmp_path, *[mask([0, 1])] * 12)
    for number in range(4):
        (tmp_path / gone / f"{number}.png").unlink()
    assert (message := stop(SegmentationFolder, *paths)).endswith("max_bad=4.")
    assert len(SegmentationFolder(*paths, max_bad=4)) == 8
    assert scan_stops_with(message, tmp_path)


def test_the_other_files_of_cityscapes_are_no_lost_samples(tmp_path):
    for number in range(4):
        flat_image(tmp_path / "images" / f"ulm_{number}_leftImg8bit.png")
        for kind in ("labelIds", "color", "instanceIds"):
            save(tmp_path / "gt" / f"ulm_{number}_gtFine_{kind}.png", np.eye(4, 6, dtype=np.uint8))
    assert len(SegmentationFolder(tmp_path / "images", tmp_path / "gt")) == 4


SCENES = {f"{number:02}": [("car", BOX)] for number in range(12)}


@pytest.mark.slow
@pytest.mark.parametrize("format", ["kitti", "yolo", "voc", "labelme"])
def test_label_files_that_match_no_image_are_a_stop(tmp_path, format):
    images, labels = detection_files(tmp_path, format, SCENES)
    for path in sorted(labels.iterdir())[:6]:
        path.rename(path.with_stem(f"x{path.stem}y"))
    assert "max_bad=6" in (message := stop(DetectionDataset, images, labels))
    assert scenes_of(DetectionDataset(images, labels, max_bad=6)) == [[("car", BOX)]] * 6
    assert scan_stops_with(message, images, annotations=labels)


def test_yolo_has_any_number_of_backgrounds_while_no_boxes_are_left_over(tmp_path):
    images, labels = detection_files(tmp_path, "yolo", SCENES)
    for path in sorted(labels.iterdir())[:9]:
        path.unlink()
    write(labels / "README.txt", "These are the labels of the second batch.")
    assert scenes_of(DetectionDataset(images, labels))[:9] == [[]] * 9


def test_coco_annotations_of_unlisted_images_are_a_stop(tmp_path):
    images, path = detection_files(tmp_path, "coco", SCENES)
    document = coco_document(SCENES)
    del document["images"][:6]
    assert "max_bad=6" in stop(DetectionDataset, images, write(path, json.dumps(document)))


@pytest.mark.slow
@pytest.mark.parametrize("format", FORMATS)
def test_boxes_that_mostly_leave_their_images_are_a_stop_but_a_slight_overshoot_is_not(
    tmp_path, format
):
    paths = detection_files(
        tmp_path, format, {name: [("car", (50, 20, 110, 50))] for name in SCENES}
    )
    assert "12 of 12 boxes" in (message := stop(DetectionDataset, *paths))
    assert len(DetectionDataset(*paths, max_bad=12)) == 12
    assert scan_stops_with(message, paths[0], annotations=paths[1])
    slight = {name: [("car", (50, 20, 81, 40))] for name in SCENES}
    assert len(DetectionDataset(*detection_files(tmp_path, format, slight))) == 12


@pytest.mark.slow
@pytest.mark.skipif(os.name == "nt", reason="names hold no control characters")
def test_no_name_sends_escape_codes_to_the_terminal(tmp_path, caplog):
    root = tmp_path / "\x1b[2J\x9b"
    images, labels = detection_files(root, "voc")
    write(labels / "b.xml", "<html/>")
    flat_image(images / "lone.png")
    (root / "empty" / "\x1b[2J").mkdir(parents=True)
    rows = CsvDataset(table(root, [("images/a.png", "x"), ("images/gone.png", "x")]))
    save(root / "masks" / "a.png", np.ones((80, 40), np.uint8))
    failures = [
        lambda: DetectionDataset(images, labels)[1],
        lambda: DetectionDataset(images, images),
        lambda: SegmentationFolder(images, labels),
        lambda: SegmentationFolder(images, root / "masks", max_bad=None)[0],
        lambda: SegmentationFolder(images, root / "masks", labels=Mask(1), max_bad=None)[0],
        lambda: robustload.ImageFolder(root / "empty"),
        lambda: CsvDataset(write(root / "blank.csv", "")),
        lambda: rows[1],
    ]
    for fail in failures:
        with pytest.raises((LabelError, OSError)) as raised:
            fail()
        assert str(raised.value).isprintable() and "\\x1b[2J" in str(raised.value)
    assert caplog.messages and all(map(str.isprintable, caplog.messages))
