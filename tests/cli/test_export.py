"""`scan --export`: a project that scans clean and trains under plain torch, beside its source."""

import csv
import json
import os
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
import torch
import torchvision
import yaml
from PIL import Image
from support.cli import Troubled, cut, encoded, run, snapshot, write
from support.projects import LAYOUTS, coco, jpeg, mask, picture, project, voc, yolo

import robustload

pytestmark = pytest.mark.slow

BROKEN = cut(jpeg(20, (128, 96)))


def scan(source, **options):
    return robustload.scan(source, workers=1, **options)


def is_clean(source, **options):
    return [f for f in scan(source, **options).findings if f.severity != "note"] == []


def names_in(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir()}


def train(samples, outputs=2):
    """An epoch under torch's own loader, on images that Pillow reads. Gives the samples' number."""
    images = [
        (torchvision.transforms.functional.to_tensor(Image.open(file).resize((8, 8))), target)
        for file, target in samples
    ]
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, outputs))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch, targets in torch.utils.data.DataLoader(images, 2, shuffle=True):
        torch.nn.functional.cross_entropy(model(batch), targets).backward()
        optimizer.step()
    return len(images)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_export_has_the_same_layout_less_errors_and_leaks(tmp_path, layout):
    root = project(tmp_path / "pets", layout)
    before, result = snapshot(root), scan(root)
    export = result.export("clean")
    samples = [(Path(one.path).stem, one.split) for one in export.left_out if one.row is not None]
    assert [(stem, "train" in split) for stem, split in samples] == [
        ("cut", True),
        ("leak", False),
    ]
    again = scan("clean")
    assert [f for f in again.findings if f.severity != "note"] == []
    assert repr(again).split("\n")[1] == repr(result).split("\n")[1]
    assert export.samples == len(again.good_indices) == 7 and snapshot(root) == before
    behind = names_in(root) - names_in(tmp_path / "clean")
    listed = {Path(one.path).relative_to(root).as_posix() for one in export.left_out}
    assert all(name in listed or Path(name).stem.startswith(("cut", "leak")) for name in behind)


def test_exported_folders_train_and_no_class_changes_its_id(tmp_path):
    extra = {
        "train/ant/x.jpg": jpeg(40),
        "validation/ant/x.jpg": jpeg(40),
        "train/bee/x.jpg": "not an image",
        "train/dog/no end.jpg": jpeg(41)[:-2],
    }
    ran = run("scan", project(tmp_path / "pets", "class folders", **extra), "--export", "clean")
    assert ran.status == 1 and "Exported 8 samples" in ran.out
    for words in ("train/dog/no end.jpg: Pillow raises", "class bee", "allow_empty=True"):
        assert words in ran.out.partition("Exported")[2]
    first = torchvision.datasets.ImageFolder("clean/train")
    second = torchvision.datasets.ImageFolder("clean/validation", allow_empty=True)
    assert first.classes == second.classes == ["ant", "cat", "dog"]
    assert train(first.samples + second.samples, 3) == 8


@pytest.mark.parametrize(("encoding", "end"), [("utf-8-sig", "\r\n"), ("utf-16", "\n")])
def test_an_exported_table_loses_whole_rows_and_keeps_its_bytes(tmp_path, encoding, end):
    rows = [
        "file;label;note",
        '0.jpg;caf\xe9;"two\nlines"',
        'cut.jpg;dog;"three\n\nlines"',
        "1.jpg;dog;",
        "2.jpg;;no label",
        "3.jpg;caf\xe9;",
        "4.jpg;dog;",
        "gone.jpg;dog;",
    ]
    files = {f"images/{n}.jpg": jpeg(n) for n in range(5)} | {"images/cut.jpg": BROKEN}
    write(tmp_path / "data", files | {"t.csv": "".join(r + end for r in rows).encode(encoding)})
    export = scan("data/t.csv", label_column="label").export("clean")
    assert sorted(one.row for one in export.left_out) == [1, 3, 6]
    kept = [rows[n] + end for n in (0, 1, 3, 5, 6)]
    assert Path(export.paths[0]).read_bytes() == "".join(kept).encode(encoding)
    assert is_clean("clean/t.csv", label_column="label")
    with open("clean/t.csv", encoding=encoding, newline="") as table:
        found = list(csv.DictReader(table, delimiter=";"))
    assert train((f"clean/images/{r['file']}", int(r["label"] == "dog")) for r in found) == 4


def test_frames_become_tables_as_they_were_at_the_scan(tmp_path):
    write(tmp_path / "images", {f"{n}.jpg": jpeg(n) for n in range(5)} | {"cut.jpg": BROKEN})
    frames = {
        "train": pd.DataFrame({"file": ["0.jpg", "cut.jpg", "1.jpg"], "label": ["a", "a", "b"]}),
        "val": pd.DataFrame({"file": ["2.jpg", "0.jpg", "3.jpg"], "label": ["a", "a", "b"]}),
    }
    result = scan(frames, root="images")
    frames["train"].loc[0, "file"] = "4.jpg"
    paths = result.export("clean").paths
    assert [pd.read_csv(path)["file"].tolist() for path in paths] == [
        ["0.jpg", "1.jpg"],
        ["2.jpg", "3.jpg"],
    ]
    assert is_clean(paths)


def test_exported_masks_pair_in_sorted_order(tmp_path):
    files = {f"images/{n}.jpg": jpeg(n) for n in range(6)} | {"masks/lone.png": mask()}
    files |= {f"masks/{n}.png": mask() for n in range(5)} | {"masks/1.png": mask((100, 30))}
    write(tmp_path / "data", files | {"masks/2.png": cut(encoded(picture(0)))})
    export = scan("data/images", masks="data/masks").export("clean")
    left = {Path(one.path).name for one in export.left_out}
    assert left == {"1.png", "2.png", "5.jpg", "lone.png"} and is_clean("clean")
    pairs = zip(*(sorted(tmp_path.glob(f"clean/{k}/*")) for k in ("images", "masks")), strict=True)
    assert train((a, int(np.max(Image.open(b)))) for a, b in pairs if a.stem == b.stem) == 3


def test_nothing_in_a_yolo_export_leads_a_program_back_to_write_in_the_source(tmp_path):
    root = tmp_path / "pets"
    extra = {
        "data.yaml": f"path: {root}\ntrain: train.txt\nval: val.txt\ntest: gone\nnc: 2\n"
        "names: [cat, 'no']\ndownload: make.sh\n",
        "val.txt": f"{root}/images/p5.jpg\n{root}/images/p6.jpg\n{root}/images/p1.jpg\n",
        "images/p2.jpg": jpeg(2) + b"more",
        "labels/p3.txt": yolo(1) + "0 0.5 0.5 0 0.2\n" + yolo(1),
        "labels.cache": "stale",
        "obj.data": f"train = {root}/train.txt",
        "README.md": "Pets",
    }
    project(root, "Ultralytics, with lists", **extra)
    before, clean = snapshot(root), tmp_path / "clean"
    export = scan(root).export(clean)
    assert {"labels.cache", "obj.data"} <= {Path(one.path).name for one in export.left_out}
    assert yaml.safe_load((clean / "data.yaml").read_text()) == {
        "path": str(clean),
        "train": "train.txt",
        "val": "val.txt",
        "nc": 2,
        "names": ["cat", "no"],
    }
    assert (clean / "labels/p3.txt").read_text() == yolo(1) and is_clean(clean)
    images = [line for s in ("train", "val") for line in (clean / f"{s}.txt").read_text().split()]
    labels = [Path(image.replace("/images/", "/labels/")).with_suffix(".txt") for image in images]
    assert train(zip(images, (int(own.read_text()[0]) for own in labels), strict=True)) == 7
    # What YOLOv5 and labelling tools write.
    for file in (*labels, labels[0].parent.with_suffix(".cache"), clean / "images/p2.jpg"):
        file.write_text("written by the program")
    assert snapshot(root) == before and (clean / "images/p0.jpg").is_symlink()
    assert (clean / "README.md").read_text() == "Pets"


def test_an_image_without_a_label_file_is_a_background_only_if_no_label_file_is_over(tmp_path):
    root = project(tmp_path / "pets", "Ultralytics", **{"images/train/bare.jpg": jpeg(40)})
    scan(root).export("one")
    assert Path("one/labels/train/bare.txt").read_text() == "" and is_clean("one")
    (root / "labels/train/p1.txt").rename(root / "labels/train/q1.txt")
    left = {Path(one.path).name for one in scan(root).export("two").left_out}
    assert {"bare.jpg", "p1.jpg", "q1.txt"} <= left and is_clean("two")


def test_a_project_with_too_many_gaps_to_open_is_exported_without_them(tmp_path):
    files = {f"images/{n}.jpg": jpeg(n) for n in range(36)}
    root = write(tmp_path / "data", files | {f"masks/{n}.png": mask() for n in range(12)})
    result = scan(root)
    assert result.code is None and result.export("clean").samples == 12 and is_clean("clean")


def test_an_exported_coco_file_keeps_all_else_and_opens_in_torchvision(tmp_path):
    document = json.loads(coco("train")) | {"info": {"year": 2024}}
    document["annotations"][0] |= {"segmentation": [[1, 1, 5, 1, 5, 5]]}
    document["annotations"] += [
        {"id": 50, "image_id": 1, "category_id": 1, "bbox": [4, 4, 0, 9]},
        {"id": 51, "image_id": 2, "category_id": 1, "bbox": [4, 4]},
        {"id": 52, "image_id": 99, "category_id": 1, "bbox": [4, 4, 9, 9]},
        {"id": 53, "image_id": 3, "category_id": 1, "bbox": [4, 4, 9, 9], "iscrowd": 1},
    ]
    root = project(tmp_path / "pets", "COCO, one folder", **{"train.json": json.dumps(document)})
    assert "1 annotation is that of no image" in repr(scan(root).export("clean"))
    exported = json.loads(Path("clean/train.json").read_text())
    assert exported == document | {
        "images": [document["images"][n] for n in (0, 1, 3, 4)],
        "annotations": [document["annotations"][n] for n in (0, 1, 3, 4, -1)],
    }
    assert is_clean("clean")
    pytest.importorskip("pycocotools")
    dataset = torchvision.datasets.CocoDetection("clean/images", "clean/train.json")
    files = [f"clean/images/{image['file_name']}" for image in exported["images"]]
    assert train(zip(files, (own[0]["category_id"] - 1 for _, own in dataset), strict=True)) == 4


def test_all_of_voc_s_lists_are_filtered_and_a_box_without_area_goes(tmp_path):
    home = "VOCdevkit/VOC2012"
    flat = voc("p1", (64, 48), "ant", (8, 4, 8, 24)).partition("</size>")[2]
    two = voc("p1", (64, 48), "dog").replace("</annotation>", flat)
    scan(project(tmp_path / "pets", "VOC", **{f"{home}/Annotations/p1.xml": two})).export("clean")
    sets = tmp_path / "clean" / home / "ImageSets/Main"
    assert (sets / "trainval.txt").read_text().split() == [f"p{n}" for n in range(7)]
    assert (sets / "cat_train.txt").read_text() == "".join(f"p{n} 1\n" for n in range(5))
    objects = ElementTree.parse(f"clean/{home}/Annotations/p1.xml").iterfind("object/name")
    assert [name.text for name in objects] == ["dog"]


def test_the_function_and_the_json_give_what_the_text_lists(data):
    write(data, {"a/bad.png": "text", "a/bad.txt": "its caption", "a/0.txt": "a caption"})
    export = run("scan", data, "--export", "one", "--json").json["export"]
    assert [(Path(one["path"]).name, one["reason"]) for one in export["left_out"]] == [
        ("bad.png", "Not an image"),
        ("bad.txt", "In no sample"),
    ]
    assert "a/bad.png: it is" in repr(scan(data, export="two")).partition("Exported 6")[2]
    assert Path("two/a/0.txt").read_text() == "a caption"


@pytest.mark.parametrize(
    ("directory", "complaint"),
    [
        ("data/clean", "inside the data"),
        ("link/new/clean", "inside the data"),
        ("elsewhere/clean", "inside the data"),
        ("store/clean", "inside the data"),
        ("full", "not an empty folder"),
        ("full/file", "not an empty folder"),
        (".", "not an empty folder"),
        ("full/file/clean", "cannot export"),
    ],
)
def test_a_place_in_the_data_or_in_use_is_refused(data, tmp_path, directory, complaint):
    write(tmp_path, {"full/file": "mine", "store/x.jpg": jpeg(0), "elsewhere/y.jpg": jpeg(1)})
    (tmp_path / "link").symlink_to(data)
    (data / "a/x.jpg").symlink_to(tmp_path / "store/x.jpg")
    (data / "b/more").symlink_to(tmp_path / "elsewhere")
    before = snapshot(tmp_path)
    ran = run("scan", data, "--export", directory, "--workers", 1)
    assert ran.status == 2 and complaint in ran.err
    with pytest.raises(ValueError, match=complaint):
        scan(data).export(directory)
    assert snapshot(tmp_path) == before


def test_an_export_that_fails_half_way_leaves_nothing_and_one_without_links_copies(
    data, monkeypatch
):
    result = scan(data)
    (data / "b/5.png").rename("aside.png")
    with pytest.raises(ValueError, match=r"5\.png"):
        result.export("clean")
    assert os.listdir("clean") == []
    os.rename("aside.png", data / "b/5.png")
    monkeypatch.setattr(os, "symlink", lambda *_: open("/nowhere/link"))  # noqa: SIM115
    result.export("clean")
    assert Path("clean/b/5.png").read_bytes() == (data / "b/5.png").read_bytes()


def test_what_cannot_be_exported_says_why(tmp_path, data):
    same = {"data.yaml": "train: images/train\nval: images/train\nnames: [cat, dog]"}
    write(tmp_path, {"t.csv": "file,y\ndata/a/0.png,a\ndata/b/1.png,b", "bad/a/x.png": "text"})
    results = {
        "good_indices": scan(Troubled()),
        "for both train and val": scan(project(tmp_path / "pets", "Ultralytics", **same)),
        "every sample has an error": scan("bad"),
        "changed since the scan": scan("t.csv"),
    }
    write(tmp_path, {"t.csv": "file,y\ndata/b/1.png,b"})
    for complaint, result in results.items():
        with pytest.raises(ValueError, match=complaint):
            result.export("clean")
    assert not os.path.exists("clean")
