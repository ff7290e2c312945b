"""The datasets and specs that `fixtures/datasets-0.1.0.pickle` holds, and the files they read.

The fixture is `pickle.dumps(build())` under release 0.1.0, run in a folder filled by
`write_files`, with `os.path.abspath` turned off so that the datasets hold relative paths.
"""

from functools import partial

import numpy as np
import torch

import robustload
from robustload import Binary, Boxes, Classes, CsvDataset, Mask, Values
from support.datasets import detection_files, flat_image, save, write

FORMATS = ("kitti", "yolo", "voc", "coco")


def write_files(root):
    for level, name in enumerate(("cat/1.png", "dog/2.png")):
        flat_image(root / "pets" / name, level)
        save(root / "masks" / name, np.eye(4, 6, level, np.uint8) * 255)
    write(root / "pets.csv", "image,label,a,b\ncat/1,cat,0,1\nDOG/2.png,dog,1,\n")
    for format in FORMATS:
        detection_files(root / format, format)


def build():
    """The datasets by name, and the specs."""
    floats = partial(robustload.read_image, dtype=torch.float32, size=3)
    datasets = {
        "folder": robustload.ImageFolder("pets", loader=robustload.read_image, size=2),
        "names": CsvDataset("pets.csv"),
        "flags": CsvDataset("pets.csv", label_column=["a", "b"], missing=0, size=2, reader=floats),
        "masks": robustload.SegmentationFolder("pets", "masks", size=8),
    }
    for format in FORMATS:
        labels = "coco/coco.json" if format == "coco" else f"{format}/labels"
        datasets[format] = robustload.DetectionDataset(f"{format}/images", labels, size=20)
    specs = [
        Classes(["a", "b"], ignore_index=-1),
        Mask([0, 255], scale=255, tolerance=9),
        Binary(missing=0),
        Values(torch.float64),
        Boxes(3, background=False),
    ]
    return datasets, specs
