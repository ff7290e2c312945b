import json
import os

import numpy as np
import pytest
from support.cli import cut, encoded, paste, pixels, run, turned, write

pytestmark = pytest.mark.slow


def mask(shape=(24, 32), value=255):
    stored = np.zeros(shape, np.uint8)
    stored[4:12, 4:20] = value
    return stored


def test_a_table_s_rows_and_files_are_both_checked(tmp_path):
    rows = ["img_name,class", *(f"{n}.png,{'cat' if n % 2 else 'dog'}" for n in range(6))]
    rows += ["gone.png,cat", "cut.png,cat", "0.png,cat", "blank.png,"]
    images = {f"my images/{n}.png": pixels(n, (20 + n, 30), np.uint16, 4095) for n in range(6)}
    images["my images/cut.png"] = cut(encoded(pixels(7)))
    images["my images/blank.png"] = pixels(8, (20, 30), np.uint16, 4095)
    write(tmp_path, {"labels.csv": "\r\n".join(rows), **images})
    ran = run("scan", "labels.csv", "--root", "my images", "--json")
    found = ran.found(tmp_path / "my images")
    assert "line 8" in found["missing"]["gone.png"] and "line 11" in found["label"]["blank.png"]
    assert list(found["truncated"]) == ["cut.png"]
    assert "another label" in found["duplicate"]["0.png"]
    assert ran.json["tallies"]["classes"] == {"cat": 6, "dog": 3}
    assert ran.json["losses"] == [{"label": "cat", "lost": 2, "total": 6}]
    images, _ = paste(ran.json["code"].replace("shuffle=True", "max_bad=None, on_error='skip'"))
    assert images.shape == (7, 3, 224, 224) and images.max() > 200


def test_a_table_that_names_no_image_says_which_options_help(tmp_path):
    write(tmp_path, {"labels.csv": "a,b\n1,2\n"})
    ran = run("scan", "labels.csv")
    assert ran.status == 2 and "labels.csv" in ran.err and "--root" in ran.err


def test_masks_are_paired_measured_and_given_their_spec(tmp_path):
    files = {f"images/{n}.png": pixels(n) for n in range(7)}
    files |= {f"masks/{n}_mask.png": mask() for n in range(3)}
    files |= {
        "masks/3_mask.png": mask((48, 64)),
        "masks/4_mask.png": mask((32, 24)),
        "masks/5_mask.png": cut(encoded(pixels(0, (24, 32)))),
        "masks/lone_mask.png": mask(),
    }
    write(tmp_path, files)
    words = "scan", "images", "--masks", "masks", "--json", "--quarantine-dir", "q"
    ran = run(*words)
    assert {cause: set(names) for cause, names in ran.found(tmp_path).items()} == {
        "unpaired": {"images/6.png", "masks/lone_mask.png"},
        "repaired": {"masks/3_mask.png"},
        "label": {"masks/4_mask.png"},
        "truncated": {"masks/5_mask.png"},
    }
    first, second = ran.json, run(*words).json
    assert first["labels"] == "Mask([0, 255])"
    assert first["tallies"]["pixels_per_value"]["255"] == 5 * 8 * 16
    assert second.pop("counts")["read"] == 0 < first.pop("counts")["read"] and first == second
    _, masks = paste(first["code"].replace("shuffle=True", "max_bad=None, on_error='skip'"))
    assert masks.shape == (4, 24, 32) and masks.unique().tolist() == [0, 1]


def test_colour_masks_and_scaled_grids_keep_their_spec_through_a_rescan(tmp_path):
    grid = "\n".join(",".join(f"{v / 255:.6f}" for v in row) for row in mask(value=3))
    colour = np.dstack([mask(), mask(value=0), mask(value=128)])
    write(tmp_path, {"images/0.png": pixels(0), "grids/0.csv": grid, "colours/0.png": colour})
    for folder, part in {"grids": "scale=", "colours": "(255, 0, 128)"}.items():
        words = "scan", "images", "--masks", folder, "--json", "--quarantine-dir", "q"
        first, second = run(*words).json, run(*words).json
        assert part in first["labels"] == second["labels"] and second["counts"]["read"] == 0


def test_masks_that_pair_with_nothing_are_an_error(tmp_path):
    write(tmp_path, {"images/a.png": pixels(0), "masks/b.png": mask()})
    ran = run("scan", "images", "--masks", "masks", "--json")
    assert ran.status == 1 and set(ran.found(tmp_path)) == {"stopped", "unpaired"}


def kitti(name, *corners):
    return f"{name} 0 0 0 {' '.join(map(str, corners))} 0 0 0 0 0 0 0\n"


def test_bad_boxes_are_named_with_their_lines(tmp_path):
    files = {f"images/{n}.png": pixels(n) for n in range(5)}
    files |= {
        "labels/0.txt": kitti("Car", 1, 1, 9, 9) + kitti("Van", 2, 2, 8, 8),
        "labels/1.txt": kitti("Car", 1, 1, 9, 9) + kitti("Car", 5, 5, 99, 9),
        "labels/2.txt": kitti("Car", 9, 9, 1, 1),
        "labels/3.txt": "",
        "labels/lone.txt": kitti("Car", 1, 1, 9, 9),
    }
    write(tmp_path, files)
    ran = run("scan", "images", "--annotations", "labels", "--json")
    found = ran.found(tmp_path)
    assert "line 2" in found["repaired"]["labels/1.txt"] and len(found["repaired"]) == 1
    assert "negative width" in found["label"]["labels/2.txt"]
    assert set(found["unpaired"]) == {"images/4.png", "labels/lone.txt"}
    assert ran.json["tallies"]["boxes_per_class"] == {"Car": 3, "Van": 1}
    _, targets = paste(ran.json["code"].replace("shuffle=True", "max_bad=None, on_error='skip'"))
    assert [len(target["boxes"]) for target in targets] == [2, 2, 0]


@pytest.mark.parametrize(("width", "height"), [(32, 24), (24, 32)])
def test_boxes_fit_a_rotated_photo_whichever_way_they_were_drawn(tmp_path, width, height):
    coco = {
        "images": [{"id": 1, "file_name": "x.jpg", "width": width, "height": height}],
        "categories": [{"id": 7, "name": "cat"}],
        "annotations": [{"id": 1, "image_id": 1, "category_id": 7, "bbox": [0, 0, width, height]}],
    }
    write(tmp_path, {"images/x.jpg": turned(pixels(0)), "coco.json": json.dumps(coco)})
    ran = run("scan", "images", "--annotations", "coco.json", "--json")
    assert (ran.status, ran.json["tallies"]["boxes_per_class"]) == (0, {"cat": 1})


def test_a_pipe_among_the_annotations_does_not_stop_the_images_being_scanned(tmp_path):
    write(tmp_path, {"images/0.png": "text", "labels/1.txt": kitti("Car", 1, 1, 9, 9)})
    os.mkfifo("labels/0.txt")
    found = run("scan", "images", "--annotations", "labels", "--json").found(tmp_path)
    assert set(found) == {"not-an-image", "stopped", "left-out"}


def test_real_annotations_give_the_expected_counts(shared_data):
    root = shared_data / "annotations"
    for expected in json.loads((root / "expected.json").read_text()).values():
        kind, tally, counts = (
            ("masks", "pixels_per_value", expected["pixels"])
            if "masks" in expected
            else ("annotations", "boxes_per_class", expected["boxes"])
        )
        ran = run("scan", root / expected["images"], f"--{kind}", root / expected[kind], "--json")
        names = {name for image in counts.values() for name in image}
        totals = {name: sum(image.get(name, 0) for image in counts.values()) for name in names}
        assert ran.json["tallies"][tally] == totals and ran.json["counts"]["errors"] == 0


def test_a_user_s_dataset_is_loaded_sample_by_sample():
    ran = run("scan", "support.cli:Troubled", "--json")
    found = {cause: messages[""] for cause, messages in ran.found("").items()}
    assert set(found) == {"exception", "crash", "shapes", "generator"}
    assert found["exception"].startswith("sample 5: KeyError")
    assert found["crash"].startswith("sample 21: the worker died of SIGSEGV")
    assert found["crash"].endswith("in segfault: ctypes.string_at(0)")
    assert "(3, 9, 8) in 1" in found["shapes"] and "dataset.dice" in found["generator"]
    assert (ran.json["counts"]["samples"], ran.json["labels"]) == (40, "Classes([1, 2, 3])")


@pytest.mark.parametrize(("name", "ids"), [("sound", {0, 1, 2}), ("Stream", {0, 1})])
def test_a_sound_dataset_ends_with_a_loader_that_maps_its_labels(name, ids):
    ran = run("scan", f"support.cli:{name}", "--json")
    assert (ran.status, ran.json["findings"]) == (0, [])
    assert set(paste(ran.json["code"])[1].tolist()) == ids


def test_a_dataset_s_files_are_scanned_and_a_bad_one_is_named_once(data, tmp_path):
    code = "from torchvision.datasets import ImageFolder\nfolder = ImageFolder('data')"
    write(tmp_path, {"lib/my_folder.py": code, "data/a/bad.png": "text"})
    ran = run("scan", "lib/my_folder.py:folder", "--json")
    assert {cause: list(names) for cause, names in ran.found(data).items()} == {
        "not-an-image": ["a/bad.png"]
    }
    assert ran.json["tallies"]["classes"] == {"a": 4, "b": 3}
    assert "dataset = folder\n" in ran.json["code"]


def test_a_bug_in_the_dataset_is_reported_as_one():
    ran = run("scan", "support.cli:Hopeless", "--json")
    assert ran.status == 1 and "wrong key" in ran.found("")["stopped"][""]


@pytest.mark.parametrize(
    ("target", "complaint"),
    [
        ("no_such_module:make", "No module named"),
        ("support.cli:nothing", "has no attribute"),
        ("support.cli:Files", "missing 1 required"),
        ("os:getcwd", "gives a str"),
    ],
)
def test_a_target_that_gives_no_dataset_is_bad_usage(target, complaint):
    ran = run("scan", target)
    assert ran.status == 2 and complaint in ran.err
