import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from support.datasets import (
    BOX,
    FORMATS,
    SCENES,
    coco_document,
    detection_files,
    exif,
    flat_image,
    kitti_line,
    objects_of,
    save,
    scenes_of,
    voc_text,
    write,
)
from torchvision.transforms import v2

from robustload import Boxes, DetectionDataset, LabelError, read_image

each_format = pytest.mark.parametrize("format", FORMATS)
CLEAN = list(SCENES.values())


def opened(root, format, scenes=SCENES, **options):
    return DetectionDataset(*detection_files(root, format, scenes), **options)


def with_file(root, format, name, content, **options):
    """The usual scenes, with one file among the labels replaced or added."""
    images, labels = detection_files(root, format)
    write(labels / name, content)
    return DetectionDataset(images, labels, **options)


def with_coco(root, change, **options):
    images, path = detection_files(root, "coco")
    change(document := coco_document(SCENES))
    return DetectionDataset(images, write(path, json.dumps(document)), **options)


def white_area(image):
    rows, columns = torch.nonzero(image[0] > 0.5).T
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


@pytest.mark.parametrize("format", ["kitti", "yolo", "voc", "coco"])
def test_real_annotations_give_the_published_counts(shared_data, format):
    folder = shared_data / "annotations"
    expected = json.loads((folder / "expected.json").read_text())[format]
    dataset = DetectionDataset(folder / expected["images"], folder / expected["annotations"])
    counts = {}
    for index, objects in enumerate(scenes_of(dataset)):
        paths = dataset.sample_path(index)
        counts[Path(paths if format == "coco" else paths[0]).stem] = Counter(n for n, _ in objects)
    assert counts == expected["boxes"]
    assert not {"DontCare", "_background_"} & set(dataset.classes)


@each_format
def test_each_format_is_recognised_and_gives_the_same_targets(tmp_path, format, repairs):
    dataset = opened(tmp_path, format)
    assert dataset.classes == ["__background__", "car", "person"]
    assert dataset.labels == Boxes(["car", "person"])
    assert scenes_of(dataset) == CLEAN
    image, target = dataset[-2]
    assert (image.dtype, image.shape) == (torch.float32, (3, 40, 80))
    assert (target["boxes"].dtype, target["boxes"].shape) == (torch.float32, (0, 4))
    assert (target["labels"].dtype, target["labels"].shape) == (torch.int64, (0,))
    assert not repairs


@each_format
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_annotations_saved_on_windows_give_the_same_targets(tmp_path, format, encoding):
    scenes = {"a": [("café au lait", BOX)]}
    images, labels = detection_files(tmp_path, format, scenes)
    for path in [labels] if labels.is_file() else labels.iterdir():
        text = path.read_text("utf-8").replace("\\u00e9", "é").replace("\n", "\r\n\r\n")
        write(path, text.encode(encoding))
    assert scenes_of(DetectionDataset(images, labels)) == [scenes["a"]]


@each_format
@pytest.mark.parametrize("reader", [None, read_image])
def test_boxes_follow_the_image_through_resize_flip_and_padding(tmp_path, format, reader):
    options = {"size": (20, 120), "size_multiple": 32, "transforms": v2.RandomHorizontalFlip(1)}
    image, target = opened(tmp_path, format, {"a": [("car", BOX)]}, reader=reader, **options)[0]
    assert image.shape == (3 if reader is None else 1, 32, 128)
    assert target["boxes"].canvas_size == (32, 128)
    assert target["boxes"][0].tolist() == pytest.approx([60, 2, 108, 10]) == white_area(image)


@each_format
def test_boxes_are_clipped_or_dropped_with_their_labels_and_counted(tmp_path, format, repairs):
    objects = [("flat", (5, 5, 5, 9)), ("over", (-1, 2, 81, 30)), ("out", (82, 0, 90, 9))]
    dataset = opened(tmp_path, format, {"a": [*objects, ("car", BOX)]})
    assert not repairs
    assert objects_of(dataset, 0) == [("over", (0, 2, 80, 30)), ("car", BOX)]
    assert [message.split()[-1] for message in repairs] == ["dropped", "image", "dropped"]
    place = {"coco": "coco.json, annotations[1]", "voc": "a.xml, line 4"}
    place |= {"labelme": "a.json, shapes[1]", "cvat": "annotations.xml, line 4"}
    assert place.get(format, "a.txt, line 2") in repairs[1]


def test_a_box_that_a_transform_crops_away_goes_with_its_label(tmp_path, repairs):
    def crop(*sample):
        return v2.CenterCrop((40, 10))(*sample)

    assert objects_of(opened(tmp_path, "voc", transforms=crop), 0) == [("car", (0, 4, 5, 20))]
    assert len(repairs) == 1


@each_format
@pytest.mark.parametrize(
    "classes",
    [
        ["PERSON", "Car"],
        ["__background__", "PERSON", "Car"],
        {"Car": 1, "PERSON": 0},
        {"Car": 2, "PERSON": 1, "background": 0},
    ],
)
def test_given_classes_are_numbered_from_one_in_any_letter_case(tmp_path, format, classes):
    dataset = opened(tmp_path, format, classes=classes)
    assert dataset.classes == ["__background__", "PERSON", "Car"]
    assert dataset[0][1]["labels"].tolist() == [2, 1]


@each_format
def test_classes_that_match_no_label_show_both_lists(tmp_path, format):
    with pytest.raises(LabelError, match=r"\['auto', 'walker'\].*\['car', 'person'\]"):
        opened(tmp_path, format, classes=["auto", "walker"])


def test_boxes_of_other_classes_are_left_out_and_counted(tmp_path, repairs, caplog):
    dataset = opened(tmp_path, "kitti", classes=["person"])
    assert "('car', 1)" in caplog.text
    assert objects_of(dataset, 0) == CLEAN[0][1:]
    assert len(repairs) == 1
    assert "a.txt, line 1: 'car'" in repairs[0]


def test_kitti_folds_case_and_dontcare_is_no_class(tmp_path):
    text = kitti_line("DontCare", BOX) + kitti_line("Person", BOX)
    images, labels = detection_files(tmp_path / "my data", "kitti")
    (labels / "b.txt").unlink()
    write(labels / "B.TXT", text)
    dataset = DetectionDataset(images, labels)
    assert dataset.classes == ["__background__", "car", "person"]
    assert objects_of(dataset, 1) == [("person", BOX)]
    assert dataset.sample_path(1) == (str(images / "b.png"), str(labels / "B.TXT"))


def test_kitti_with_numbered_classes_is_not_taken_for_yolo(tmp_path):
    assert scenes_of(opened(tmp_path, "kitti", {"a": [("3", BOX)]})) == [[("3", BOX)]]


@pytest.mark.parametrize(
    ("format", "content", "message"),
    [
        ("kitti", "\ncar 0 0 0 1 2 3\n", r"b\.txt, line 2: a KITTI line has"),
        ("kitti", kitti_line("car", (1, 2, "nan", 4)), r"b\.txt, line 1: 'nan'"),
        ("kitti", kitti_line("car", (30, 2, 10, 4)), r"b\.txt, line 1: .*negative width"),
        ("yolo", "0 .5 .5 .1 .1\n0 .5 .5 .1\n", r"b\.txt, line 2: a YOLO line has 5"),
        ("yolo", "0 40 20 8 8\n", r"b\.txt, line 1: .*pixels"),
        ("yolo", "2 .5 .5 .1 .1\n", r"b\.txt, line 1: class 2 is not in .*classes\.txt"),
        ("yolo", "-1 .5 .5 .1 .1\n", r"b\.txt, line 1: '-1' is not a class id"),
        ("voc", voc_text([("car", (1, 2, "x", 4))]), r"b\.xml, line 3: 'x'"),
        ("voc", voc_text([("", BOX)]), r"b\.xml, line 3: this object has no <name>"),
        ("voc", voc_text([("car", BOX)])[:-20], r"b\.xml, line 3: this is not valid XML"),
        ("voc", "<html/>", r"b\.xml, line 1: .*not <html>"),
        ("voc", voc_text([], size=(80, 40)), r"b\.xml: the stated size is 40×80.*is 80×40"),
    ],
)
def test_a_bad_annotation_costs_its_image_and_names_its_line(tmp_path, format, content, message):
    dataset = with_file(tmp_path, format, "b.xml" if format == "voc" else "b.txt", content)
    with pytest.raises(LabelError, match=message):
        dataset[1]
    assert [objects_of(dataset, index) for index in (0, 2)] == CLEAN[::2]


@pytest.mark.parametrize(
    "doctype",
    ['[<!ENTITY e "car">]', '[<!ENTITY e SYSTEM "{secret}">]', 'SYSTEM "{secret}"'],
)
def test_xml_entities_are_not_expanded(tmp_path, doctype):
    secret = write(tmp_path / "secret.dtd", '<!ENTITY e "car">').as_uri()
    text = f"<!DOCTYPE annotation {doctype.format(secret=secret)}>" + voc_text([("&e;", BOX)])
    with pytest.raises(LabelError, match=r"b\.xml, line \d: the XML entity 'e' is not expanded"):
        with_file(tmp_path, "voc", "b.xml", text)[1]


def test_voc_reads_its_declared_encoding_and_skips_the_parts_of_an_object(tmp_path):
    part = "<part><name>hand</name><bndbox><xmin>1</xmin></bndbox></part>"
    text = voc_text([("猫 &amp; 狗", BOX)], size=(0, 0)).replace("<object>", "<object>" + part)
    data = f'\n<?xml version="1.0" encoding="GBK"?>{text}'.encode("gbk")
    assert objects_of(with_file(tmp_path, "voc", "b.xml", data), 1) == [("猫 & 狗", BOX)]


def test_voc_counted_from_zero_or_one_has_no_negative_corner(tmp_path, repairs):
    scenes = {"a": [("x", (0, 0, 79, 39)), ("x", (1, 1, 80, 40))]}
    assert scenes_of(opened(tmp_path, "voc", scenes)) == [scenes["a"]]
    assert not repairs


def test_boxes_drawn_on_a_larger_copy_are_scaled_and_counted(tmp_path, repairs):
    text = voc_text([("car", (16, 8, 80, 40))], size=(80, 160))
    assert objects_of(with_file(tmp_path, "voc", "b.xml", text), 1) == [("car", BOX)]
    assert len(repairs) == 1


@pytest.mark.parametrize(("size", "box"), [((80, 40), (20, 8, 36, 40)), ((40, 80), BOX)])
def test_an_exif_rotated_image_agrees_with_its_annotation(tmp_path, size, box):
    pixels = np.zeros((40, 80), np.uint8)
    pixels[4:20, 8:40] = 255
    save(tmp_path / "a.jpg", pixels, exif=exif(6))
    write(tmp_path / "a.xml", voc_text([("car", box)], size))
    image, target = DetectionDataset(tmp_path, tmp_path)[0]
    assert target["boxes"][0].tolist() == list(box) == white_area(image)


@pytest.mark.parametrize(
    "line",
    [
        "0 0.3 0.3 0.4 0.4 0.97",
        "0.0\t0,3\t0,3\t0,4\t0,4",
        "# a comment\n0, 0.3, 0.3, 0.4, 0.4",
        "0,0.3,0.3,0.4,0.4",
        "0 0.1 0.1 0.5 0.2 0.3 0.5",
    ],
)
def test_yolo_lines_in_other_forms_give_the_same_box(tmp_path, line):
    assert objects_of(with_file(tmp_path, "yolo", "b.txt", line), 1) == [("car", BOX)]


@pytest.mark.parametrize("names", ["[no, yes]", "\n\t1: yes\n\t0:\xa0no"])
def test_yolo_names_and_keypoints_come_from_the_yaml_above_the_splits(tmp_path, names):
    flat_image(tmp_path / "images" / "train" / "a.png", shape=(40, 80))
    write(tmp_path / "labels" / "train" / "a.txt", "1 0.3 0.3 0.4 0.4 0.2 0.2 0.4 0.4")
    write(tmp_path / "data.yaml", f"kpt_shape: [2, 2]\nnames: {names}\n")
    dataset = DetectionDataset(tmp_path / "images" / "train", tmp_path / "labels" / "train")
    assert scenes_of(dataset) == [[("yes", BOX)]]


def test_a_broken_yaml_is_an_error_only_if_it_has_the_names(tmp_path):
    assert scenes_of(with_file(tmp_path, "yolo", "hyp.yaml", "lr: [")) == CLEAN
    with pytest.raises(LabelError, match=r"(?s)data\.yaml has the class names.*line 1"):
        with_file(tmp_path, "yolo", "data.yaml", "names: [car")


def test_yolo_ids_without_names_start_at_one_and_take_the_given_names(tmp_path):
    images, labels = detection_files(tmp_path, "yolo")
    (labels / "classes.txt").unlink()
    train = DetectionDataset(images, labels)
    assert (train.classes, train.category_ids) == (["__background__", "0", "1"], {1: 0, 2: 1})
    for classes in (train.classes, 2, ["car", "person"]):
        assert DetectionDataset(images, labels, classes=classes)[0][1]["labels"].tolist() == [1, 2]


@pytest.mark.parametrize(("format", "length"), [("yolo", 4), ("kitti", 3), ("voc", 3)])
def test_files_without_a_partner_are_named(tmp_path, format, length, caplog):
    flat_image(tmp_path / "images" / "lone.png")
    dataset = with_file(tmp_path, format, "stray.xml" if format == "voc" else "stray.txt", "")
    assert scenes_of(dataset) == [*CLEAN, []][:length]
    assert "lone.png" in caplog.text
    assert "stray." in caplog.text


def test_coco_ids_with_gaps_become_contiguous_with_a_way_back(tmp_path):
    dataset = opened(tmp_path, "coco")
    assert dataset[0][1]["labels"].tolist() == [1, 2]
    assert dataset.category_ids == {1: 0, 2: 7}
    assert dataset.image_ids.tolist() == [100, 101, 102]
    assert dataset.sample_path(0) == str(tmp_path / "images" / "a.png")
    assert opened(tmp_path, "coco", classes=[7, 0])[0][1]["labels"].tolist() == [2, 1]


def test_coco_as_other_tools_write_it_gives_the_same_targets(tmp_path, caplog):
    def change(document):
        first, *_ = records = document["annotations"]
        records += [{**first, "iscrowd": 1}, {**first, "image_id": 999}]
        first.update(image_id="100", category_id=0.0, bbox=list(map(str, first["bbox"])))
        records.insert(0, records.pop(2))
        document["categories"].reverse()
        for image in document["images"]:
            image["file_name"] = "D:\\export\\" + image["file_name"].upper()

    assert scenes_of(with_coco(tmp_path, change)) == CLEAN
    assert "1 crowd region" in caplog.text
    assert "unknown image_id 999" in caplog.text


@pytest.mark.parametrize(
    "damage",
    [{"bbox": []}, {"bbox": [1, 2, None, 4]}, {"bbox": [1, 2, [3], 4]}, {"category_id": 5}],
)
def test_a_bad_coco_annotation_costs_its_image(tmp_path, damage):
    dataset = with_coco(tmp_path, lambda document: document["annotations"][2].update(damage))
    assert objects_of(dataset, 0) == CLEAN[0]
    with pytest.raises(LabelError, match=rf"coco\.json, annotations\[2\].*{next(iter(damage))}"):
        dataset[2]


def test_a_bad_coco_box_changes_no_class_id(tmp_path):
    def change(document, bad):
        document["categories"].insert(0, {"id": -1, "name": "background"})
        document["annotations"][0]["category_id"] = -1
        document["annotations"][1].update(bad)

    sound = with_coco(tmp_path / "a", lambda document: change(document, {}))
    damaged = with_coco(tmp_path / "b", lambda document: change(document, {"bbox": None}))
    assert damaged.classes == sound.classes


@pytest.mark.parametrize(
    "odd", [{"\ud83d": 1}, {"segmentation": {"counts": "\ud83d"}}, {"area": float("nan")}]
)
def test_an_odd_field_of_a_coco_record_is_passed_over(tmp_path, odd):
    dataset = with_coco(tmp_path, lambda document: document["annotations"][0].update(odd))
    assert objects_of(dataset, 0) == CLEAN[0]


def test_a_missing_coco_image_costs_its_sample(tmp_path):
    dataset = with_coco(tmp_path, lambda document: document["images"][1].update(file_name="x.png"))
    with pytest.raises(FileNotFoundError, match=r"coco\.json, images\[1\].*x\.png"):
        dataset[1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda document: document.pop("categories"), "not a COCO file.*'categories'"),
        (lambda document: document["images"][1].update(id=100), "two images have the id 100"),
        (lambda document: document["images"].clear(), "no annotation has the image_id"),
        (lambda document: document["categories"][0].pop("id"), "categories has no id"),
    ],
)
def test_a_coco_file_that_is_wrong_throughout_does_not_open(tmp_path, change, message):
    with pytest.raises(LabelError, match=rf"coco\.json.*{message}"):
        with_coco(tmp_path, change)


def test_other_input_that_is_wrong_throughout_does_not_open(tmp_path):
    images, labels = detection_files(tmp_path, "kitti")
    with pytest.raises(LabelError, match=r"No box can be read.*a\.txt, line 1"):
        DetectionDataset(images, labels, format="yolo")
    with pytest.raises(LabelError, match=r"No image in .* has a label file"):
        DetectionDataset(images, images)
    with pytest.raises(LabelError, match=r"x\.json, line 2, column 1: this is not valid JSON"):
        DetectionDataset(images, write(tmp_path / "x.json", '{"images": [\n'))
    with pytest.raises(LabelError, match="within one pixel"):
        opened(tmp_path / "shares", "voc", {"a": [("car", (0.1, 0.2, 0.5, 0.9))]})
    with pytest.raises(ValueError, match="'kitti', 'yolo', 'voc', 'coco'"):
        DetectionDataset(images, labels, format="pascal")
