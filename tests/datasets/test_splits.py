"""Splits that lie beside each other give each class one id."""

import re

import numpy as np
import pytest
from support.datasets import BOX, FORMATS, detection_files, flat_image, save, write
from support.projects import run_epochs

import robustload
from robustload import CsvDataset, DetectionDataset, ImageFolder, LabelError, Mask
from robustload._datasets.splits import reference_for


def folders(root, split, names):
    for name in names:
        flat_image(root / split / name / "1.png")
    return root / split, lambda **options: ImageFolder(root / split, **options)


def table(root, split, names):
    for name in names:
        flat_image(root / f"{split}_images" / f"{split}_{name}.png")
    rows = "".join(f"{split}_{name}.png,{name}\n" for name in names)
    path = write(root / f"{split}.csv", "image,label\n" + rows)
    return path, lambda **options: CsvDataset(path, root / f"{split}_images", **options)


def boxes(format):
    def make(root, split, names):
        paths = detection_files(root / split, format, {name: [(name, BOX)] for name in names})
        return root / split, lambda **options: DetectionDataset(*paths, **options)

    return make


def last_class(dataset):
    target = dataset[-1][1]
    return int(target["labels"][0] if isinstance(target, dict) else target)


each_kind = pytest.mark.parametrize(
    "kind", [folders, table, *map(boxes, FORMATS)], ids=["folders", "table", *FORMATS]
)


@each_kind
def test_a_split_that_lacks_a_class_has_the_ids_of_the_training_split(tmp_path, kind, caplog):
    val = kind(tmp_path, "val", ["ant", "cat"])[1]
    train = kind(tmp_path, "train", ["ant", "bee", "cat"])[1]
    assert val().classes == train().classes
    assert last_class(val()) == last_class(train())
    assert not caplog.messages


@pytest.mark.slow
@each_kind
def test_a_class_that_training_lacks_asks_for_classes_and_the_scan_passes_them(tmp_path, kind):
    train = kind(tmp_path, "train", ["ant", "cat"])[1]
    path, val = kind(tmp_path, "val", ["ant", "bee", "cat"])
    classes = ["ant", "cat", "bee"]
    with pytest.raises(LabelError, match=re.escape(f"classes={classes}")):
        val()
    assert last_class(val(classes=classes)) == last_class(train())
    (loader,), _ = run_epochs(robustload.scan(path, workers=1).code)
    assert loader.dataset.classes[-3:] == classes


def test_splits_of_ids_without_names_have_as_many_classes(tmp_path):
    for split, last in (("train", 2), ("val", 1)):
        flat_image(tmp_path / "images" / split / "1.png")
        write(tmp_path / "labels" / split / "1.txt", f"{last} .5 .5 .2 .2")
        write(tmp_path / f"{split}.csv", f"image,label\nimages/{split}/1.png,{last}")
    rows = CsvDataset(tmp_path / "val.csv")
    yolo = DetectionDataset(tmp_path / "images/val", tmp_path / "labels/val")
    assert (rows.classes, rows.labels, last_class(rows)) == ([0, 1, 2], robustload.Classes(3), 1)
    assert (yolo.classes[1:], last_class(yolo)) == (["0", "1", "2"], 2)


def test_an_unlabelled_split_keeps_its_one_class_and_changes_no_other(tmp_path):
    test, train = folders(tmp_path, "test", ["a"])[1], folders(tmp_path, "train", ["b", "c"])[1]
    assert (test().classes, train().classes) == (["a"], ["b", "c"])


def test_lists_and_columns_of_labels_keep_the_order_of_the_training_table(tmp_path):
    flat_image(tmp_path / "1.png")
    for train, val, options in [
        ("image,tags\n1.png,a b c", "image,tags\n1.png,c", {"label_separator": " "}),
        ("image,a,b,c\n1.png,1,1,0", "image,c,b,a\n1.png,1,0,0", {}),
    ]:
        write(tmp_path / "labels_train.csv", train)
        dataset = CsvDataset(write(tmp_path / "labels_val.csv", val), **options)
        assert dataset[0][1].tolist() == [0, 0, 1]


def masks(root, split, *levels):
    flat_image(root / "images" / split / "1.png", shape=(4, 4 * len(levels)))
    save(root / "masks" / split / "1.png", np.uint8([levels] * 4).repeat(4, axis=1))
    return lambda: robustload.SegmentationFolder(root / "images" / split, root / "masks" / split)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("train", "val", "ids"),
    [
        ((0, 1, 2, 3, 4), (0, 2, 4), [0, 2, 4]),
        ((1, 2, 3), (1, 3), [0, 2]),
        ((0, 128, 255), (0, 255), [0, 2]),
        ((0, 1, 255), (0, 255), [0, 255]),
        ((0, 1), (0, 255), [0, 1]),
        (((0, 0, 0), (0, 9, 200), (200, 9, 0)), ((0, 0, 0), (200, 9, 0)), [0, 2]),
    ],
)
def test_masks_have_the_ids_of_the_training_split(tmp_path, train, val, ids):
    masks(tmp_path, "train", *train)
    dataset = masks(tmp_path, "val", *val)()
    assert dataset[0][1][0, ::4].tolist() == ids
    scanned = robustload.scan(tmp_path / "images/val", masks=tmp_path / "masks/val", workers=1)
    assert repr(dataset.labels) in scanned.code


def test_a_grey_level_that_training_lacks_asks_for_labels(tmp_path):
    assert masks(tmp_path, "train", 0, 255)().labels == Mask([0, 255])
    with pytest.raises(LabelError, match=re.escape("labels=Mask([0, 128, 255])")):
        masks(tmp_path, "val", 0, 128, 255)()


@pytest.mark.parametrize(
    ("own", "expected", "decoy"),
    [
        ("seg_test/seg_test", "seg_train/seg_train", "seg_pred/seg_pred"),
        ("a/instances_val2017.json", "a/instances_train2017.json", "a/instances_train2014.json"),
        ("Validation/labels", "Training/labels", "trainval/labels/x"),
        ("test.csv", "valid.csv", "train_extra.csv"),
        ("cars_val", None, "dogs_train"),
        ("train", None, "val"),
    ],
)
def test_the_reference_is_named_alike_but_for_its_split(tmp_path, own, expected, decoy):
    for name in filter(None, (own, expected, decoy)):
        (tmp_path / name).mkdir(parents=True)
    assert reference_for(str(tmp_path / own)) == (expected and str(tmp_path / expected))
