"""A scan that is pointed at a whole project: its layout, its splits and what they share."""

import json
import os
import zlib
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image
from support.cli import cut, encoded, pixels, run, snapshot, write
from support.projects import (
    LAYOUTS,
    by_cause,
    jpeg,
    keeps_its_promise,
    mask,
    picture,
    project,
    voc,
    yolo,
)

import robustload
from robustload._platform import quote

pytestmark = pytest.mark.slow

SAID = {
    "class folders": "a folder for each class, in the splits train, validation",
    "class folders, unzipped": "a folder for each class, in the splits seg_train, seg_val",
    "no labels": "images without labels",
    "Ultralytics": "an Ultralytics project: images with YOLO boxes, in the splits train, val",
    "Roboflow YOLO": "a Roboflow project: images with YOLO boxes",
    "Roboflow VOC": "Pascal VOC boxes",
    "COCO": "COCO boxes, in the splits train2017, val2017",
    "VOC": "a Pascal VOC project",
    "labelme": "labelme boxes",
    "CVAT": "CVAT boxes",
    "CamVid": "images with masks, in the splits train, val",
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_project_is_recognised_and_its_code_loses_only_the_errors(tmp_path, layout):
    root = project(tmp_path / "pets", layout)
    before = snapshot(root)
    result = robustload.scan(root, workers=1)
    found = [f for f in result.findings if f.severity != "note"]
    assert [(f.cause, Path(f.path).stem) for f in found] == [("truncated", "cut"), ("leak", "leak")]
    assert Path(found[1].twin).stem == "p0" and "train" in found[1].twin_split
    assert SAID.get(layout, "in the splits train, val") in repr(result).split("\n")[1]
    train, val = (loader.dataset for loader in keeps_its_promise(result, lost=1))
    assert (len(train), len(val)) == (6, 3) and snapshot(root) == before
    train, val = (getattr(split, "dataset", split) for split in (train, val))
    assert train.classes == val.classes


@pytest.mark.parametrize(
    ("layout", "file", "samples"),
    [("Roboflow YOLO", "data.yaml", 9), ("COCO", "annotations/instances_val2017.json", 3)],
)
def test_the_file_that_describes_a_project_stands_for_it(tmp_path, layout, file, samples):
    document = run("scan", project(tmp_path / "pets", layout) / file, "--json").json
    assert document["counts"]["samples"] == samples
    assert set(document["tallies"]["boxes_per_class"]) == {"cat", "dog"}


def test_a_yaml_file_apart_from_its_data_still_names_the_classes(tmp_path):
    root = project(tmp_path / "datasets" / "pets", "Ultralytics", **{"more/images/x.jpg": jpeg(40)})
    (root / "data.yaml").unlink()
    text = f"path: {root}\ntrain: [images/train, more/images]\nval: images/val\nnames: [a, b, c]"
    write(tmp_path, {"cfg/pets.yaml": text, "datasets/pets/more/labels/x.txt": "2 0.5 0.5 -1 1"})
    result = robustload.scan("cfg/pets.yaml")
    train, val = (loader.dataset for loader in keeps_its_promise(result, lost=2))
    assert len(train) == 7 and val.classes == ["__background__", "a", "b", "c"]


def test_a_yaml_file_as_people_save_it_gives_the_same_splits(tmp_path):
    text = "train:\xa0images/train\r\nval: images\\val\r\nnames:\r\n\t0: cat\r\n\t1: dog"
    root = project(tmp_path / "pets", "Ultralytics", **{"data.yaml": text.encode("utf-16")})
    splits = run("scan", root / "data.yaml", "--json").json["splits"]
    assert [split["total"] for split in splits] == [6, 3]


def test_a_yaml_file_that_validates_on_its_training_images_is_one_leak(tmp_path):
    text = "train: images/train\nval: images/train\ntest: nowhere\nnames: [cat, dog]"
    root = project(tmp_path / "pets", "Ultralytics", **{"data.yaml": text})
    result = robustload.scan(root)
    assert by_cause(result, root)["leak"] == {"images/train"}
    assert {Path(f.path).name for f in result.findings if f.cause == "left-out"} == {
        "data.yaml",
        "val",
    }


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "has no `train`"),
        ("lr: 0.1", "has no `train`"),
        ("train: " + "[" * 600, "cannot be read as YAML"),
        ("train: gone/train\nnc: 2", "'gone/train' for train"),
    ],
    ids=["blank", "other", "nested", "no images"],
)
def test_a_yaml_file_that_leads_nowhere_says_why(tmp_path, text, complaint):
    ran = run("scan", write(tmp_path, {"data.yaml": text}) / "data.yaml")
    assert ran.status == 2 and complaint in ran.err


@pytest.mark.parametrize(
    "classes", [("bus", "train"), ("bullet train", "test tube"), ("with_mask", "without_mask")]
)
def test_classes_with_telling_names_stay_classes(tmp_path, classes):
    root = write(
        tmp_path / "data", {f"{c}/{n}.jpg": jpeg(len(c) + n * 50) for c in classes for n in (0, 1)}
    )
    write(root, {f"{classes[0]}/{n}.txt": "A caption of more than five words." for n in (0, 1)})
    assert run("scan", root, "--json").json["labels"] == f"Classes({list(classes)})"


def test_several_paths_are_splits_and_the_leak_is_never_the_training_image(tmp_path):
    root = project(tmp_path / "pets", "class folders")
    for paths in (["validation", "train"], ["train", "validation"]):
        document = run("scan", *(root / path for path in paths), "--json").json
        (leak,) = (finding for finding in document["findings"] if finding["cause"] == "leak")
        assert Path(leak["path"]) == root / "validation/cat/leak.jpg"
        assert document["splits"] == [
            {"name": "train", "lost": 1, "total": 6},
            {"name": "validation", "lost": 0, "total": 3},
        ]


def test_a_test_split_is_compared_with_both_others(tmp_path):
    copies = {"test/a.jpg": jpeg(1), "test/b.png": encoded(picture(5)), "test/c.jpg": jpeg(50)}
    result = robustload.scan(project(tmp_path / "pets", "class folders", **copies))
    twins = {Path(f.path).name: f.twin_split for f in result.findings if f.cause == "leak"}
    assert twins == {"leak.jpg": "train", "a.jpg": "train", "b.png": "validation"}
    assert [len(loader.dataset) for loader in keeps_its_promise(result, lost=1)] == [6, 3, 3]


@pytest.mark.parametrize(
    ("layout", "extra", "name"),
    [
        ("class folders", {"validation/ant/x.jpg": jpeg(40)}, "ant"),
        (
            "Roboflow VOC",
            {"valid/x.jpg": jpeg(40), "valid/x.xml": voc("x", (64, 48), "ant")},
            "ant",
        ),
        (
            "YOLO without a YAML file",
            {"val/images/x.jpg": jpeg(40), "val/labels/x.txt": yolo(2)},
            "2",
        ),
        ("CamVid", {"val/x.jpg": jpeg(40), "valannot/x.png": mask(value=3)}, "3"),
    ],
)
def test_a_class_that_a_split_lacks_is_named_and_has_one_id_in_all(tmp_path, layout, extra, name):
    result = robustload.scan(project(tmp_path / "pets", layout, **extra))
    (lacking,) = (finding for finding in result.findings if finding.cause == "missing-class")
    assert (lacking.split, lacking.label, lacking.severity) == ("train", name, "warning")
    train, val = (loader.dataset for loader in keeps_its_promise(result, lost=1))
    assert train.classes == val.classes and name in map(str, train.classes)


def test_one_image_under_two_labels_is_a_warning_also_when_resized(tmp_path):
    copies = {
        "b/same.jpg": jpeg(0),
        "b/small.png": encoded(picture(1, (48, 36))),
        "a/x.jpg": jpeg(2),
    }
    root = write(tmp_path / "data", {f"a/{n}.jpg": jpeg(n) for n in range(3)} | copies)
    found = {
        Path(f.path).stem: (f.severity, Path(f.twin).stem) for f in robustload.scan(root).findings
    }
    assert found == {"same": ("warning", "0"), "small": ("warning", "1"), "x": ("note", "2")}


def test_copies_of_real_photos_are_found_and_other_photos_raise_no_alarm(shared_data, tmp_path):
    sideways = Image.Exif()
    sideways[274] = 6
    changes = {
        "half.jpg": lambda image: encoded(image.reduce(2), "JPEG", quality=50),
        "square.jpg": lambda image: encoded(image.resize((224, 224)), "JPEG"),
        "thumbnail.png": lambda image: encoded(image.resize((64, 48))),
        "same.webp": lambda image: encoded(image, "WEBP", method=0),
        "grey.jpg": lambda image: encoded(image.convert("L"), "JPEG"),
        "deep.png": lambda image: encoded(
            np.uint16(257) * np.asarray(image.convert("L").reduce(3))
        ),
        "turned.jpg": lambda image: encoded(image.rotate(90, expand=True), "JPEG", exif=sideways),
    }
    root, expected = tmp_path / "data", {}
    for number, photo in enumerate(sorted((shared_data / "photos").iterdir())):
        split = ("train", "val")[number % 2]
        write(root, {f"{split}/{number % 3}/{photo.name}": photo.read_bytes()})
        if split == "train" and number < 56:
            ending, change = list(changes.items())[number // 2 % 7]
            copy = change(Image.open(photo).convert("RGB"))
            write(root, {f"val/{number % 3}/{number}-{ending}": copy})
            expected[f"{number}-{ending}"] = photo.name
    twins = {Path(f.path).name: Path(f.twin).name for f in robustload.scan(root).findings if f.twin}
    assert twins == expected and len(expected) == 28


def test_plain_images_and_small_differences_are_no_leaks(tmp_path):
    scenes = {}
    for number in range(8):
        scene = np.array(picture(0, (128, 128)))
        scene[16 * number : 16 * number + 16, 40:56] ^= 128
        split = ("train", "val")[number % 2]
        scenes[f"{split}/scene{number}.png"] = scene
        scenes[f"{split}/tiny{number}.png"] = np.uint8([[0, 255], [0, number]])
        scenes[f"{split}/flat{number}.png"] = np.full((32, 32), 100 + number, np.uint8)
        scenes[f"{split}/noise{number}.png"] = pixels(number, (128, 128, 3))
    assert robustload.scan(write(tmp_path / "data", scenes)).findings == []


def test_a_rescan_finds_the_same_leaks_without_reading(tmp_path):
    words = "scan", project(tmp_path / "pets", "Ultralytics"), "--json", "--quarantine-dir", "q"
    first, second = run(*words).json, run(*words).json
    assert second["counts"]["read"] == 0 and first["findings"] == second["findings"]


def test_images_that_the_layout_has_no_place_for_are_named(tmp_path):
    extra = {
        "VOCdevkit/VOC2012/SegmentationClass/p0.png": mask(),
        "VOCdevkit/VOC2012/JPEGImages/unlisted.jpg": cut(jpeg(40, (128, 96))),
        "VOCdevkit/VOC2012/ImageSets/Main/test.txt": "absent",
    }
    result = robustload.scan(project(tmp_path / "pets", "VOC", **extra))
    found = {Path(finding.path or "").name: finding for finding in result.findings}
    assert "--masks" in found["SegmentationClass"].message
    assert "1 image not in" in found["JPEGImages"].message and "absent" in found["test.txt"].message
    assert (found["unlisted.jpg"].cause, found["unlisted.jpg"].severity) == ("truncated", "warning")
    keeps_its_promise(result, lost=1)


@pytest.mark.parametrize(
    ("pattern", "commands"),
    [
        ("{split}/{kind}", [("train/images", "train/masks"), ("val/images", "val/masks")]),
        ("{kind}/{split}", [("images", "masks")]),
    ],
)
def test_masks_beside_boxes_get_a_warning_with_their_own_images(tmp_path, pattern, commands):
    for seed, split in enumerate(("train", "val")):
        files = {"images/a.png": pixels(seed), "masks/a.png": mask(), "labels/a.txt": "0 .5 .5 1 1"}
        for name, content in files.items():
            kind, file = name.split("/")
            write(tmp_path / "pets" / pattern.format(split=split, kind=kind), {file: content})
    warnings = [f for f in robustload.scan(tmp_path / "pets").findings if f.severity == "warning"]
    assert [warning.message.partition("robustload scan ")[2] for warning in warnings] == [
        f"{quote(str(tmp_path / 'pets' / images))} --masks {quote(str(tmp_path / 'pets' / masks))}"
        for images, masks in commands
    ]


def test_a_folder_beside_the_splits_of_class_folders_is_named(tmp_path):
    folders = ("train/cat", "val/cat", "extra")
    write(tmp_path / "pets", {f"{folder}/a.png": pixels(n) for n, folder in enumerate(folders)})
    (left_out,) = robustload.scan(tmp_path / "pets").findings
    assert (left_out.cause, left_out.path) == ("left-out", str(tmp_path / "pets" / "extra"))


def test_cvat_s_exports_are_read_with_and_without_subsets(tmp_path):
    box = '<box label="cat" xtl="1" ytl="1" xbr="5" ybr="5"/>'
    listed = "".join(f'<image name="a.png" subset="{s}">{box}</image>' for s in ("Test", "Train"))
    files = {"images/Test/a.png": pixels(0), "images/Train/a.png": pixels(0)}
    write(tmp_path / "xml", files | {"annotations.xml": f"<annotations>{listed}</annotations>"})
    found = by_cause(robustload.scan(tmp_path / "xml"), tmp_path / "xml")
    assert found == {"leak": {"images/Test/a.png"}}

    coco = {
        "images": [{"id": 1, "file_name": "a.png"}],
        "categories": [{"id": 1, "name": "cat"}],
        "annotations": [{"image_id": 1, "category_id": 1, "bbox": [1, 1, 4, 4]}],
    }
    write(tmp_path / "coco/annotations", {"instances_default.json": json.dumps(coco)})
    write(tmp_path / "coco/images/default", {"a.png": pixels(0)})
    result = robustload.scan(tmp_path / "coco")
    assert (result.findings, result.good_indices) == ([], [0])


def test_real_projects_need_no_flags(shared_data):
    for name, said in {"coco": "COCO", "kitti": "KITTI", "voc": "VOC", "yolo": "YOLO"}.items():
        document = run("scan", shared_data / "annotations" / name, "--json").json
        assert f"{said} boxes" in document["layout"] and document["counts"]["errors"] == 0


@pytest.mark.parametrize(
    ("name", "kind"), [("0.nii.gz", "NIfTI"), ("0.dcm", "DICOM"), ("0.wav", "audio")]
)
def test_files_that_a_scan_cannot_read_lead_to_a_factory(tmp_path, name, kind):
    root = write(tmp_path / "data", {f"a/{name}": "bytes", f"b/1{name}": "bytes"})
    for path in (root, root / "a" / name):
        ran = run("scan", path)
        assert ran.status == 2 and kind in ran.err and "module:factory" in ran.err
    write(tmp_path, {"data/a/preview.png": pixels(0), "t.csv": f"id,y\na/{name},x\nb/1{name},y"})
    for words in ([root], ["t.csv", "--root", root]):
        ran = run("scan", *words, "--quarantine-dir", "q")
        assert kind in ran.out and "module:factory" in ran.out and "0 errors" in ran.out
    assert not os.path.exists("q/entries")


def test_pages_of_a_tiff_that_are_left_out_are_a_finding(data):
    tifffile.imwrite(data / "a" / "stack.tif", pixels(0, (3, 24, 32)), photometric="minisblack")
    with tifffile.TiffWriter(data / "a" / "pyramid.tif") as file:
        file.write(pixels(1, (24, 32)))
        file.write(pixels(1, (12, 16)), subfiletype=1)
    result = robustload.scan(data)
    assert by_cause(result, data) == {"pages": {"a/stack.tif"}}
    assert "3 pages" in result.findings[0].message and 'page="all"' in repr(result)


def test_a_drive_is_not_taken_for_a_module():
    for path in (r"C:\data\pets", "C:/data/pets"):
        assert "there is no folder or file" in run("scan", path).err


def test_a_cache_of_the_first_release_which_has_no_fingerprints_hides_no_leak(tmp_path):
    words = "scan", project(tmp_path / "pets", "class folders"), "--json", "--quarantine-dir", "q"
    first = run(*words).json
    (cache,) = tmp_path.glob("q/scans/*")
    heading, *lines = cache.read_bytes().splitlines(keepends=True)
    heading = json.loads(heading)
    heading["versions"]["robustload"] = "0.1.0"
    records = [json.loads(line[9:]) for line in lines]
    older = [{k: v for k, v in r.items() if k not in ("fingerprint", "planes")} for r in records]
    heading, *texts = (json.dumps(record).encode() + b"\n" for record in (heading, *older))
    cache.write_bytes(heading + b"".join(b"%08x %b" % (zlib.crc32(t), t) for t in texts))
    assert run(*words).json == first
