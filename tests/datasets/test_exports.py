"""Box annotations as labelme, CVAT, Roboflow and Ultralytics write them."""

import json
import os
import re

import pytest
from support.datasets import (
    BOX,
    FORMATS,
    SCENES,
    coco_document,
    cvat_box,
    cvat_text,
    detection_files,
    flat_image,
    labelme_shape,
    labelme_text,
    scenes_of,
    voc_text,
    write,
)

from robustload import DetectionDataset, LabelError

LINE = "0.3 0.3 0.4 0.4"
"""`BOX` in YOLO's terms."""


@pytest.fixture
def opened(tmp_path):
    """Opens these files, beside the one image `images/a.png`."""
    flat_image(tmp_path / "images" / "a.png", shape=(40, 80))

    def open_(files, annotations="labels", **options):
        for name, content in files.items():
            write(tmp_path / "labels" / name, content)
        return DetectionDataset(tmp_path / "images", tmp_path / annotations, **options)

    return open_


def coco(*boxes, **others):
    records = [{"image_id": 100, "category_id": 0, **box} for box in boxes]
    document = {**coco_document({"a": [("car", BOX)]}), "annotations": records, **others}
    return {"coco.json": json.dumps(document)}


@pytest.mark.parametrize("format", FORMATS)
def test_encoding_is_obeyed_and_without_it_the_error_names_it(tmp_path, format, caplog):
    scenes = {"a": [("łoś", BOX)], "b": [("łoś", BOX)]}
    images, labels = detection_files(tmp_path, format, scenes)
    for path in [labels] if labels.is_file() else labels.iterdir():
        text = path.read_text("utf-8").replace("\\u0142o\\u015b", "łoś")
        write(path, text.encode("cp1250"))
    assert DetectionDataset(images, labels, format=format, encoding="cp1250").classes[1] == "łoś"
    assert not caplog.messages
    with pytest.raises(LabelError, match=r"'łoś'.*'³oœ'.*encoding='cp1250'"):
        DetectionDataset(images, labels)


def test_a_path_in_another_code_page_does_not_matter(opened):
    text = voc_text([("car", BOX)]).replace("<size>", "<path>D:/数据/亜.png</path><size>")
    assert scenes_of(opened({"a.xml": text.encode("gbk")})) == [[("car", BOX)]]


@pytest.mark.parametrize(
    ("name", "declared", "actual"),
    [
        ("łoś", "windows-1250", "cp1250"),
        ("ねこ", "Shift_JIS", "shift_jis"),
        ("кошка", "KOI8-R", "koi8-r"),
        ("café", "ISO-8859-1", "latin-1"),
        ("café", "windows-1252", "cp1252"),
        ("猫", "GBK", "utf-8"),
        ("猫", "utf-8", "utf-16"),
        ("猫", "ANSI", "utf-8"),
    ],
)
def test_xml_follows_its_declaration_unless_saved_again(opened, name, declared, actual, caplog):
    text = f'<?xml version="1.0" encoding="{declared}"?>' + voc_text([(name, BOX)])
    assert opened({"a.xml": text.encode(actual)}).classes[1:] == [name]
    assert not caplog.messages


def test_each_labelme_shape_with_an_area_gives_its_box(opened, caplog):
    shapes = [
        labelme_shape("rectangle", "rectangle", 40, 4, 8, 20),
        labelme_shape("polygon", None, 8, 9, 20, 4, 40, 20),
        labelme_shape("\x1b[32mcircle\x1b[0m\0", " Circle", 20, 20, 23, 24),
        labelme_shape("mask", "mask", 8, 4, 39, 19),
        labelme_shape("pieces", "polygon", 8, 4, 9, 4, 9, 9, group_id=0),
        labelme_shape("pieces", "polygon", 30, 9, 40, 9, 40, 20, group_id=0),
        labelme_shape("nose", "point", 9, 9, group_id=0),
        labelme_shape("__ignore__", "polygon", 1, 1, 5, 1, 5, 5),
    ]
    expected = dict.fromkeys(["rectangle", "polygon", "circle", "mask", "pieces"], BOX)
    dataset = opened({"a.json": labelme_text(shapes)})
    assert scenes_of(dataset) == [list((expected | {"circle": (15, 15, 25, 25)}).items())]
    assert dataset.classes[1:] == sorted(expected)
    assert "('point', 1), ('__ignore__', 1)" in caplog.text


@pytest.mark.parametrize(
    "damage", [{"label": None}, {"points": [[1, 2]]}, {"points": [[1, 2], 3]}, {"shape_type": [1]}]
)
def test_a_bad_labelme_shape_costs_its_image(tmp_path, damage):
    images, labels = detection_files(tmp_path, "labelme")
    write(labels / "b.json", labelme_text([labelme_shape("car", "rectangle", *BOX) | damage]))
    dataset = DetectionDataset(images, labels)
    assert len(dataset[0][1]["boxes"]) == 2
    with pytest.raises(LabelError, match=rf"b\.json, shapes\[0\].*{next(iter(damage))}"):
        dataset[1]


def test_each_cvat_shape_with_an_area_gives_its_box(opened, repairs, caplog):
    shapes = (
        cvat_box("box", (16, -4, 32, 28), 'rotation="90.00"')
        + '<polygon label="polygon" points="8,4;9,4;9,9" group_id="1"/>'
        + '<polygon label="polygon" points="30,9;40,9;40,20" group_id="1"/>'
        + '<ellipse label="ellipse" cx="20" cy="20" rx="5" ry="5" rotation="45"/>'
        + '<mask label="mask" rle="0, 512" left="8" top="4" width="32" height="16"/>'
        + '<tag label="sunny"/><polyline label="lane" points="1,1;9,9"/>'
    )
    labels = "<label><name>unused</name></label><label><name>sunny</name><type>tag</type></label>"
    text = cvat_text({'name="a.png"': shapes}, f"<job><labels>{labels}</labels></job>")
    dataset = opened({"annotations.xml": text})
    expected = [("box", BOX), ("polygon", BOX), ("ellipse", (15, 15, 25, 25)), ("mask", BOX)]
    assert scenes_of(dataset) == [expected]
    assert dataset.classes[1:] == ["box", "ellipse", "mask", "polygon", "unused"]
    assert ["rotated" in message for message in repairs] == [True, True]
    assert "('tag', 1), ('polyline', 1)" in caplog.text


def test_a_bad_cvat_shape_costs_its_image(tmp_path):
    images, path = detection_files(tmp_path, "cvat")
    write(path, path.read_text().replace('xtl="0"', 'xtl="left"'))
    dataset = DetectionDataset(images, path)
    assert len(dataset[0][1]["boxes"]) == 2
    with pytest.raises(LabelError, match=r"annotations\.xml, line 9: 'left'"):
        dataset[2]


def test_the_subsets_of_a_cvat_project_never_lend_each_other_boxes(tmp_path):
    shapes = {f'name="1.png" subset="{name}"': cvat_box(name, BOX) for name in ("Test", "Train")}
    path = write(tmp_path / "annotations.xml", cvat_text(shapes))
    for folder in ("images/Test", "images/Train", "other"):
        flat_image(tmp_path / folder / "1.png", shape=(40, 80))
    both = scenes_of(DetectionDataset(tmp_path / "images", path))
    assert both == [[("Test", BOX)], [("Train", BOX)]]
    assert scenes_of(DetectionDataset(tmp_path / "images" / "Train", path)) == both[1:]
    with pytest.raises(LabelError, match="subsets 'Test', 'Train'"):
        DetectionDataset(tmp_path / "other", path)


@pytest.mark.parametrize(
    ("degrees", "box"),
    [(90, (35, 10, 45, 30)), (-30, (28.84, 10.67, 51.16, 29.33)), (180, (30, 15, 50, 25))],
)
def test_a_rotated_coco_box_gives_the_upright_one_around_it(opened, degrees, box, repairs):
    dataset = opened(coco({"bbox": [30, 15, 20, 10], "attributes": {"rotation": degrees}}))
    assert scenes_of(dataset) == [[("car", box)]]
    assert len(repairs) == (degrees != 180)


@pytest.mark.parametrize("parent", ["car", "traffic"])
def test_roboflows_parent_category_keeps_its_id_until_classes_drops_it(opened, parent, caplog):
    categories = [{"id": 0, "name": parent, "supercategory": "none"}]
    for id_, name in enumerate(["bus", "car"], 1):
        categories.append({"id": id_, "name": name, "supercategory": parent})
    files = coco({"bbox": [1, 1, 5, 5], "category_id": 2}, categories=categories)
    train = opened(files)
    assert train.classes[1:] == ["car (id 0)" if parent == "car" else parent, "bus", "car"]
    assert train.category_ids == {1: 0, 2: 1, 3: 2}
    assert "classes=['bus', 'car']" in caplog.text
    assert opened(files, classes=train.classes)[0][1]["labels"].tolist() == [3]
    assert opened(files, classes=["bus", "car"]).category_ids == {1: 1, 2: 2}


def test_coco_without_annotations_gives_images_without_boxes(opened):
    document = coco_document({"a": SCENES["a"]})
    del document["annotations"]
    dataset = opened({"test.json": json.dumps(document)})
    assert (dataset.classes[1:], scenes_of(dataset)) == (["car", "person"], [[]])
    del document["categories"]
    assert scenes_of(opened({"test.json": json.dumps(document)}, classes=["car"])) == [[]]


@pytest.mark.parametrize(
    ("settings", "classes"),
    [
        ("nc: 3", ["0", "1", "2"]),
        ("nc: 3.0\nnames:", ["0", "1", "2"]),
        ("names: [background, car, bus]", ["background", "car", "bus"]),
        ("names: [car, car, bus]", ["car", "car (id 1)", "bus"]),
    ],
)
@pytest.mark.parametrize("id_", [0, 1])
def test_yolo_ids_are_the_same_whichever_classes_a_split_has(opened, settings, classes, id_):
    files = {"data.yaml": settings, "model.yaml": "nc: 80\nbackbone: []", "a.txt": f"{id_} {LINE}"}
    dataset = opened(files)
    assert dataset.classes[1:] == classes
    for split in (dataset, opened(files, classes=dataset.classes)):
        assert split[0][1]["labels"].tolist() == [id_ + 1]


def test_a_repeated_yolo_line_is_dropped_and_counted(opened, repairs):
    dataset = opened({"a.txt": f"0 {LINE}\n1 {LINE}\n0 .30 .3 .4 .4"})
    assert scenes_of(dataset) == [[("0", BOX), ("1", BOX)]]
    assert ["a.txt, line 3" in message for message in repairs] == [True]


@pytest.mark.parametrize(
    ("keypoints", "files"),
    [
        (".2 .2 2", {}),
        (".2 .2 2 0 0 0", {}),
        (".2 .2 1 .4 .4 1", {}),
        (".2 .2 .98", {}),
        (".2 .2 .98 .4 .4 .97", {}),
        (".2 .2 .98 .4 .4 .31 .87", {}),
        (".2 .2 .4 .4", {"data.yaml": "nc: 1\nkpt_shape: [2, 2]"}),
        (".2 .2 .4 .4", {"classes.txt": "0", "pose.yaml": "kpt_shape: [2, 2]"}),
    ],
)
def test_keypoints_never_become_a_box(opened, keypoints, files):
    assert scenes_of(opened({"a.txt": f"0 {LINE} {keypoints}", **files})) == [[("0", BOX)]]


def test_a_yolo_line_that_could_be_a_pose_or_an_outline_is_not_guessed(opened):
    for outline in (".7 .7 .9 .7 .9 .9 .7 .9", ".45 .45 .55 .45 .55 .55 .45 .55"):
        assert len(opened({"a.txt": f"0 {outline}"})[0][1]["boxes"]) == 1
    with pytest.raises(LabelError, match=r"a\.txt, line 1.*'yolo-pose' or format='yolo-seg'"):
        opened({"a.txt": f"0 {LINE} .2 .2 .4 .3"})
    assert scenes_of(opened({}, format="yolo-pose")) == [[("0", BOX)]]
    assert scenes_of(opened({}, format="yolo-seg")) == [[("0", (16, 8, 32, 16))]]
    with pytest.raises(LabelError, match=r"a\.txt, line 1: this line has 9 fields.*has 11"):
        opened({"data.yaml": "kpt_shape: [3, 2]"})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("names: " + "[" * 5000 + "]" * 5000, "nested too deeply"),
        ("nc: many", "`nc` must be"),
        ("nc: 1000000000", "`nc` must be"),
        ("kpt_shape: 17", "`kpt_shape` must be"),
    ],
    ids=["deep", "word", "huge", "shape"],
)
def test_yaml_that_cannot_be_used_is_refused(opened, text, message):
    with pytest.raises(LabelError, match=rf"data\.yaml.*{message}"):
        opened({"a.txt": f"0 {LINE}", "data.yaml": text})


def test_an_empty_file_of_names_is_pointed_out(opened, caplog):
    assert opened({"a.txt": f"0 {LINE}", "data.yaml": "\n"}).classes[1:] == ["0"]
    assert "data.yaml is empty" in caplog.text


def test_a_million_blank_lines_of_yaml_do_not_hold_the_dataset_up(opened):
    assert len(opened({"a.txt": f"0 {LINE}", "data.yaml": "\n" * 10**6 + "x: 1"})) == 1


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="there are no named pipes")
def test_a_pipe_among_the_labels_is_named_and_not_opened(tmp_path, caplog):
    images, labels = detection_files(tmp_path, "yolo")
    (labels / "b.txt").unlink()
    for name in ("b.txt", "data.yaml"):
        os.mkfifo(labels / name)
    assert scenes_of(DetectionDataset(images, labels)) == list(SCENES.values())
    assert re.search(r"2 pipe.*b\.txt", caplog.text)


@pytest.mark.parametrize(
    ("name", "content", "format"),
    [
        ("x.xml", '<annotations><track id="0"><box frame="0"/></track></annotations>', "video"),
        ("x.xml", "<dataset><images><image file='a.png'/></images></dataset>", "dlib"),
        ("a.xml", "<annotation><object><polygon><pt/></polygon></object></annotation>", "MIT"),
        ("x.json", '[{"annotations": [{"result": [{"from_name": "x"}]}]}]', "Label Studio"),
        ("x.json", '{"a.png1": {"regions": [{"shape_attributes": {}}]}}', "VIA"),
        ("x.json", '[{"image": "a.png", "annotations": [{"coordinates": {}}]}]', "Create ML"),
        ("x.json", '[{"image_id": 1, "bbox": [1, 2, 3, 4], "score": 1}]', "COCO results"),
        ("a.png.json", '{"size": {}, "objects": [{"classTitle": "car"}]}', "Supervisely"),
        ("a.json", '{"imgHeight": 40, "objects": []}', "Cityscapes"),
        ("x.csv", "filename,width,height,class,xmin,ymin,xmax,ymax\n", "CSV"),
        ("x.csv", "ImageID,Source,LabelName,Confidence,XMin\n", "Open Images"),
        ("a.txt", "1 1 9 1 9 9 1 9 plane 0\n", "DOTA"),
        ("a.txt", "684,8,273,116,1,4,0,0\n", "VisDrone"),
    ],
)
def test_other_well_known_formats_are_refused_by_name(opened, name, content, format):
    for annotations in ("labels", f"labels/{name}"):
        with pytest.raises(LabelError, match=f"looks like [^.]*{format}.*Export"):
            opened({name: content}, annotations)


@pytest.mark.parametrize(("format", "name"), [("labelme", "a.json"), ("voc", "a.xml")])
def test_one_file_of_many_is_answered_with_its_folder(tmp_path, format, name):
    images, labels = detection_files(tmp_path, format)
    with pytest.raises(LabelError, match="Give the folder"):
        DetectionDataset(images, labels / name)


@pytest.mark.parametrize(
    ("names", "ids", "expected"),
    [
        ("cat\n\ndog\nfox\n\n", [0, 2], ["cat", "dog"]),
        ("\ncat\ndog", [1, 2], ["cat", "dog"]),
        ("cat\r\r\ndog\r\r\nfox\r\r\n", [0, 2], ["cat", "fox"]),
        ("cat\n\ndog\nfox", [1, 2], ["dog", "fox"]),
    ],
)
def test_a_blank_line_among_the_names_counts_as_it_did_for_the_tool(opened, names, ids, expected):
    dataset = opened({"classes.txt": names, "a.txt": "".join(f"{id_} {LINE}\n" for id_ in ids)})
    assert [name for name, _ in scenes_of(dataset)[0]] == expected


def test_a_class_whose_name_is_blank_is_asked_for(opened):
    with pytest.raises(LabelError, match=r"classes\.txt, line 2 is blank"):
        opened({"classes.txt": "cat\n\ndog\nfox", "a.txt": f"1 {LINE}\n3 {LINE}"})


def test_a_box_that_cvat_rotated_is_the_same_in_voc(opened, repairs):
    turned = (
        "<attributes><attribute><name>rotation</name><value>90.0</value></attribute></attributes>"
    )
    text = voc_text([("car", (16, -4, 32, 28))]).replace("</object>", turned + "</object>")
    assert (scenes_of(opened({"a.xml": text})), len(repairs)) == ([[("car", BOX)]], 1)


OUTLINE = {"segmentation": [[8, 4, 40, 9, 30, 20]], "area": 201}


@pytest.mark.parametrize(
    "record",
    [
        {"bbox": [8, 4, 32, 16], **OUTLINE},
        {"bbox": [8, 4, 40, 20], **OUTLINE},
        {"bbox": [24, 12, 32, 16], **OUTLINE},
        {"bbox": [8, 4, 32, 16], "area": 512, "segmentation": []},
        {"bbox": [8, 4, 40, 20], "area": 512, "segmentation": []},
        {"bbox": [8, 4, 32, 16], "area": 250, "segmentation": {"counts": "x"}},
    ],
)
def test_a_coco_bbox_is_read_as_its_outline_or_area_shows(opened, record):
    assert set(scenes_of(opened(coco(*[record] * 12)))[0]) == {("car", BOX)}


def test_a_coco_file_with_nan_in_it_is_read_by_its_outlines_too(opened):
    record = {"bbox": [24, 12, 32, 16], **OUTLINE, "area": float("nan")}
    assert set(scenes_of(opened(coco(*[record] * 12)))[0]) == {("car", BOX)}


def test_corners_are_told_by_the_areas_of_masks_too(opened):
    dataset = opened(coco(*[{"bbox": [20, 10, 30, 18], "area": 60}] * 12))
    assert set(scenes_of(dataset)[0]) == {("car", (20, 10, 30, 18))}


def test_a_coco_file_with_two_kinds_of_bbox_does_not_open(opened):
    records = [{"bbox": box, **OUTLINE} for box in ([8, 4, 32, 16], [8, 4, 40, 20])]
    with pytest.raises(LabelError, match=r"annotations\[1\].*x1, y1, x2, y2.*only 1 of 2"):
        opened(coco(*records))


def test_corners_at_the_end_of_a_long_coco_file_are_noticed(opened):
    sizes, corners = ({"bbox": box, **OUTLINE} for box in ([8, 4, 32, 16], [8, 4, 40, 20]))
    with pytest.raises(LabelError, match="x1, y1, x2, y2"):
        opened(coco(*[sizes] * 1900, *[corners] * 100))


def test_one_area_that_fits_corners_by_chance_changes_nothing(opened):
    records = [{"bbox": [8, 4, 32, 16], "area": area} for area in (288, 300, 350, 400)]
    assert set(scenes_of(opened(coco(*records)))[0]) == {("car", BOX)}
