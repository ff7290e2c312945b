"""Plain lists of images, and folders that are no classes."""

import os

import pytest
from support.cli import cut, run, write
from support.projects import by_cause, jpeg, keeps_its_promise, mask, project, yolo

import robustload

pytestmark = pytest.mark.slow


@pytest.fixture
def darknet(tmp_path):
    files = {f"my images/{n}.jpg": jpeg(n) for n in range(6)}
    return write(tmp_path / "data", files | {f"my images/{n}.txt": yolo(n % 2) for n in range(6)})


@pytest.mark.parametrize(
    "line",
    [
        "my images/{n}.jpg\n",
        "./my images/{n}.jpg \r\n\r\n",
        "data/my images/{n}.jpg\n",
        "{root}/my images/{n}.jpg\n",
        "/home/old/data/my images/{n}.jpg\n",
        '"D:\\old home\\my images\\{n}.jpg"\n',
    ],
)
def test_a_list_gives_its_images_and_names_the_absent_one_with_its_line(darknet, line):
    text = "".join(line.format(n=n, root=darknet) for n in (0, 1, 2, 3, 9))
    result = robustload.scan(write(darknet, {"train.txt": text}) / "train.txt", workers=1)
    assert by_cause(result, darknet) == {"missing": {"my images/9.jpg"}}
    assert f"line {1 + 4 * line.count(chr(10))}:" in result.findings[0].message
    (loader,) = keeps_its_promise(result, lost=0)
    assert len(loader.dataset) == 4 and "YOLO" in repr(result)


def test_lists_are_splits_whether_they_or_their_folder_are_named(darknet):
    lines = [f"my images/{n}.jpg\n" for n in range(6)]
    write(darknet, {"train.txt": "".join(lines[:4]), "valid.txt": "".join(lines[3:])})
    for source in (darknet, [darknet / "valid.txt", darknet / "train.txt"]):
        result = robustload.scan(source, workers=1)
        assert by_cause(result, darknet) == {"leak": {"my images/3.jpg"}}
        assert [len(loader.dataset) for loader in keeps_its_promise(result, lost=0)] == [4, 3]


def test_a_list_among_the_label_files_is_none_of_them(darknet):
    write(darknet / "my images", {"train.txt": "".join(f"{n}.jpg\n" for n in range(6))})
    assert robustload.scan(darknet / "my images", workers=1).findings == []


def test_a_list_takes_no_namesake_from_another_folder(tmp_path):
    names = ("a/images/1", "a/images/more/1", "b/images/1", "b/images/2")
    files = {f"{name}.jpg": jpeg(n) for n, name in enumerate(names)}
    files |= {f"{name.replace('images', 'labels')}.txt": yolo(0) for name in names}
    write(tmp_path, files | {"train.txt": "a/images/1.jpg\nb/images/2.jpg\nc/images/1.jpg"})
    result = robustload.scan("train.txt", workers=1)
    assert by_cause(result, tmp_path) == {"missing": {"c/images/1.jpg"}}
    (loader,) = keeps_its_promise(result, lost=0)
    assert len(loader.dataset) == 2


def test_a_list_that_leads_nowhere_asks_for_its_root(darknet):
    write(darknet, {"lists/all.txt": "0.jpg\n1.jpg"})
    ran = run("scan", "data/lists/all.txt")
    assert ran.status == 2 and "--root" in ran.err
    ran = run("scan", "data/lists/all.txt", "--root", "data/my images", "--json")
    assert (ran.status, ran.json["counts"]["samples"]) == (0, 2)


@pytest.mark.parametrize("line", ["{y} images/{n}.jpg\n", "images/{n}.jpg {y}\n"])
def test_a_text_file_with_labels_stays_a_table(tmp_path, line):
    write(tmp_path, {f"images/{n}.jpg": jpeg(n) for n in range(4)})
    write(tmp_path, {"t.txt": "".join(line.format(n=n, y=n % 2) for n in range(4))})
    assert run("scan", "t.txt", "--json").json["tallies"]["classes"] == {"0": 2, "1": 2}


@pytest.mark.parametrize(
    "names",
    [("images/{}.jpg", "masks/a.png"), ("image.jpg", "mask.png"), ("left.jpg", "right.png")],
)
def test_a_folder_for_each_sample_is_no_class(tmp_path, names):
    for n in range(10):
        other = mask() if "mask" in names[1] else jpeg(50 + n)
        write(tmp_path / f"data/case{n}", {names[0].format(n): jpeg(n), names[1]: other})
    bad = write(tmp_path / "data/case3", {names[1]: cut(jpeg(0))}) / names[1]
    document = run("scan", "data", "--json").json
    assert [
        (f["severity"], f["path"]) for f in document["findings"] if f["cause"] != "extension"
    ] == [
        ("error", str(bad)),
        ("note", os.path.abspath("data")),
    ]
    assert document["layout"] == "a folder for each sample"
    assert "classes" not in document["tallies"] and document["code"] is None


def test_folders_of_one_image_are_classes_only_beside_a_split_with_those_classes(tmp_path):
    root = write(tmp_path / "data", {f"val/c{n}/0.jpg": jpeg(n) for n in range(10)})
    assert run("scan", root / "val", "--json").json["layout"] == "images without labels"
    write(root, {f"train/c{n // 2}/{n % 2}.jpg": jpeg(20 + n) for n in range(20)})
    assert run("scan", root, "--json").json["tallies"]["classes"] == {f"c{n}": 3 for n in range(10)}


def test_a_list_that_cannot_be_read_is_named(tmp_path):
    text = "images/p0.jpg\n".encode("utf-16")
    root = project(tmp_path / "pets", "Ultralytics, with lists", **{"train.txt": text})
    (root / "data.yaml").unlink()
    assert (
        "not UTF-8" in run("scan", root).out and "not UTF-8" in run("scan", root / "train.txt").err
    )
