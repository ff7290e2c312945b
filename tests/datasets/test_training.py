"""The datasets under real loaders, and the examples that train on them."""

import pickle
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support.datasets import BOX, FORMATS, SCENES, detection_files, flat_image, save, write
from torch.utils.data import ConcatDataset

from robustload import (
    CsvDataset,
    DataLoader,
    DetectionDataset,
    LabelError,
    Mask,
    SegmentationFolder,
    collate_detection,
)


def table(root, count=8, **options):
    for index in range(count):
        flat_image(root / f"{index}.png", index)
    rows = "".join(f"{index}.png,{index % 2 + 1}\n" for index in range(count))
    return CsvDataset(write(root / "t.csv", "image,label\n" + rows), classes=[1, 2], **options)


def masks(root, count=8, **options):
    for index in range(count):
        flat_image(root / "images" / f"{index}.png", index)
        save(root / "masks" / f"{index}.png", np.eye(4, 6, index % 3, np.uint8) * 255)
    return SegmentationFolder(root / "images", root / "masks", **options)


def boxes(root, format="coco", scenes=SCENES, **options):
    return DetectionDataset(*detection_files(root, format, scenes), **options)


def faults(loader):
    return [(fault.index, fault.action, Path(fault.path).name) for fault in loader.faults]


@pytest.mark.parametrize("make", [table, masks, boxes])
@pytest.mark.parametrize("workers", [0, 1])
def test_both_loaders_give_the_same_batches_and_map_no_label_twice(tmp_path, make, workers):
    dataset = make(tmp_path)
    options = {"num_workers": workers, "collate_fn": collate_detection if make is boxes else None}
    ours = DataLoader(dataset, 2, labels=dataset.labels, **options)
    theirs = torch.utils.data.DataLoader(dataset, 2, **options)
    torch.testing.assert_close(list(ours), list(theirs), rtol=0, atol=0)
    assert not ours.faults


@pytest.mark.slow
def test_a_spawned_worker_gets_the_same_samples(tmp_path):
    makers = table, masks, boxes
    dataset = ConcatDataset([make(tmp_path / make.__name__, size=3) for make in makers])
    loader = DataLoader(dataset, None, num_workers=1, multiprocessing_context="spawn")
    torch.testing.assert_close(list(loader), list(dataset), rtol=0, atol=0)


@pytest.mark.parametrize("make", [table, masks, boxes, "kitti", "yolo", "voc"])
def test_no_python_object_is_kept_for_each_sample(tmp_path, make):
    def objects(count):
        root = tmp_path / str(count)
        if make in (table, masks):
            dataset = make(root, count)
        else:
            scenes = {str(index): [("car", BOX)] for index in range(count)}
            dataset = boxes(root, make if make in FORMATS else "coco", scenes)
        seen = []

        class Counting(pickle.Pickler):
            def persistent_id(self, value):
                seen.append(value)

        with open(root / "pickle", "wb") as file:
            Counting(file).dump(dataset)
        return len(seen)

    assert objects(30) == objects(3)


def test_bad_rows_cost_their_samples_and_the_table_is_never_blamed(tmp_path):
    table(tmp_path, 12)
    csv = tmp_path / "t.csv"
    write(csv, csv.read_text().replace("3.png,2", "3.png,"))
    (tmp_path / "5.png").unlink()
    loader = DataLoader(CsvDataset(csv), 4, retries=0, num_workers=1, on_error="skip")
    assert sum(len(labels) for _, labels in loader) == 10
    assert faults(loader) == [(3, "skipped", "3.png"), (5, "skipped", "5.png")]
    assert ["t.csv, line" in fault.message for fault in loader.faults] == [True, True]


def test_a_damaged_mask_costs_its_sample_and_not_the_inference(tmp_path):
    masks(tmp_path)
    write(tmp_path / "masks" / "2.png", b"<html>Not found</html>")
    dataset = SegmentationFolder(tmp_path / "images", tmp_path / "masks")
    assert dataset.labels == Mask([0, 255])
    loader = DataLoader(dataset, 4, on_error="skip")
    assert sum(len(batch) for _, batch in loader) == 7
    assert Path(loader.faults[0].path) == tmp_path / "masks" / "2.png"


@pytest.mark.slow
def test_the_wrong_mask_spec_stops_the_run_with_the_right_one(tmp_path):
    with pytest.raises(LabelError, match=r"(?s)Mask\(\[0, 255\]\)") as raised:
        list(DataLoader(masks(tmp_path, 16, labels=Mask(2)), 4, num_workers=1))
    assert ".png" in "".join([str(raised.value), *getattr(raised.value, "__notes__", [])])


def test_box_repairs_and_bad_annotations_reach_the_loaders_count(tmp_path):
    scenes = {**SCENES, "d": [("car", (70, 4, 90, 20))], "e": [("car", (9, 4, 2, 20))]}
    dataset = boxes(tmp_path, "kitti", scenes)
    loader = DataLoader(dataset, 2, num_workers=1, collate_fn=collate_detection, on_error="skip")
    assert sum(len(images) for images, _ in loader) == 4
    assert [fault[:2] for fault in faults(loader)] == [(3, "repaired"), (4, "skipped")]
    assert ["txt, line 1" in fault.message for fault in loader.faults] == [True, True]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "lines"),
    [
        (
            "plankton.py",
            [
                "from 255 to 255",
                "pillow, import.* 180 .* 8 to 2",
                "vision, import.* 180",
                "90 .*uint8",
            ],
        ),
        ("no_boxes.py", ["by hand: 0 boxes", "'vehicle'.*'Car'", "4 boxes", r"\(3, 64, 128\)"]),
    ],
)
def test_the_example_shows_the_failure_and_then_learns(script, lines, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    path = Path(__file__).parents[2] / "examples" / script
    run = subprocess.run([sys.executable, path], capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr
    for line in lines:
        assert re.search(line, run.stdout), run.stdout
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", run.stdout)]
    assert losses[-1] < 0.8 * losses[0]
