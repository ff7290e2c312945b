"""Small projects, laid out as their tools write them, and a way to run a scan's suggested code.

Every project has a truncated image in its training split, and a resized copy of a training image,
called `leak`, in its validation split.
"""

import json
import logging

import numpy as np
import torch
from PIL import Image

import robustload
from support.cli import cut, encoded, write

WIDTH, HEIGHT = 64, 48
NAMES = ["cat", "dog"]


def picture(seed, size=(WIDTH, HEIGHT)):
    """Smooth like a photo, so that a resized copy still looks the same."""
    coarse = np.random.default_rng(seed).integers(0, 256, (5, 6, 3), np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def jpeg(seed, size=(WIDTH, HEIGHT)):
    return encoded(picture(seed, size), "JPEG")


def mask(size=(WIDTH, HEIGHT), value=1):
    stored = np.zeros(size[::-1], np.uint8)
    stored[4:24, 8:32] = value
    return stored


def samples():
    """The split, name, JPEG, size and class of each sample."""
    size, large = (WIDTH, HEIGHT), (2 * WIDTH, 2 * HEIGHT)
    for number in range(7):
        yield "train" if number < 5 else "val", f"p{number}", jpeg(number), size, number % 2
    yield "train", "cut", cut(jpeg(20, large)), large, 0
    yield "val", "leak", jpeg(0, large), large, 0


def yolo(label):
    return f"{label} 0.5 0.5 0.25 0.25\n"


def voc(name, size, label, corners=(8, 4, 32, 24)):
    tags = zip(("xmin", "ymin", "xmax", "ymax"), corners, strict=True)
    box = "".join(f"<{tag}>{value}</{tag}>" for tag, value in tags)
    return (
        f"<annotation><filename>{name}.jpg</filename><size><width>{size[0]}</width>"
        f"<height>{size[1]}</height></size><object><name>{label}</name><bndbox>{box}</bndbox>"
        "</object></annotation>"
    )


def coco(split, first_id=1, parent=()):
    own = [sample[1:] for sample in samples() if sample[0] == split]
    images = [
        {"id": at, "file_name": f"{name}.jpg", "width": size[0], "height": size[1]}
        for at, (name, _, size, _) in enumerate(own)
    ]
    boxes = [
        {"id": at, "image_id": at, "category_id": first_id + label, "bbox": [8, 4, 24, 20]}
        for at, (*_, label) in enumerate(own)
    ]
    kinds = [{"id": at, "name": n, "supercategory": "pets"} for at, n in enumerate(NAMES, first_id)]
    return json.dumps({"images": images, "annotations": boxes, "categories": [*parent, *kinds]})


def cvat(split):
    images = "".join(
        f'<image id="{at}" name="{name}.jpg" width="{size[0]}" height="{size[1]}">'
        f'<box label="{NAMES[label]}" xtl="8" ytl="4" xbr="32" ybr="24"/></image>'
        for at, (own, name, _, size, label) in enumerate(samples())
        if own == split
    )
    return f'<?xml version="1.0"?><annotations><version>1.1</version>{images}</annotations>'


def labelme(name, size, label):
    shape = {"label": label, "points": [[8, 4], [32, 24]], "shape_type": "rectangle"}
    sizes = {"imageWidth": size[0], "imageHeight": size[1]}
    return json.dumps({"shapes": [shape], "imagePath": f"{name}.jpg", **sizes})


def listing(split, line):
    return "".join(line.format(name) + "\n" for own, name, *_ in samples() if own == split)


def files(image, partner=None, content=None, val="val"):
    """`image` and `partner` are patterns for each sample's files."""
    found = {}
    for split, name, data, size, label in samples():
        words = {"split": val if split == "val" else split, "name": name, "kind": NAMES[label]}
        found[image.format(**words)] = data
        if partner:
            found[partner.format(**words)] = {
                "yolo": yolo(label),
                "voc": voc(name, size, NAMES[label]),
                "labelme": labelme(name, size, NAMES[label]),
                "mask": mask(size, label + 1),
            }[content]
    return found


_BOTH = ("train", "val")
_PARENT = [{"id": 0, "name": "pets", "supercategory": "none"}]
_NAMES_YAML = "names:\n  0: cat\n  1: dog\n"
LAYOUTS = {
    "class folders": lambda: files("{split}/{kind}/{name}.jpg", val="validation"),
    "class folders, unzipped": lambda: files("archive/seg_{split}/seg_{split}/{kind}/{name}.jpg"),
    "no labels": lambda: files("{split}_images/{name}.jpg"),
    "Ultralytics": lambda: {
        **files("images/{split}/{name}.jpg", "labels/{split}/{name}.txt", "yolo"),
        "data.yaml": "path: ../datasets/pets\ntrain: images/train\nval: images/val\ntest:\n"
        + _NAMES_YAML,
        "labels/train.cache": "not read",
    },
    "Ultralytics, with lists": lambda: {
        **files("images/{name}.jpg", "labels/{name}.txt", "yolo"),
        **{f"{split}.txt": listing(split, "./images/{}.jpg") for split in _BOTH},
        "data.yaml": "train: train.txt\nval: val.txt\n" + _NAMES_YAML,
    },
    "Roboflow YOLO": lambda: {
        **files("{split}/images/{name}.jpg", "{split}/labels/{name}.txt", "yolo", "valid"),
        "data.yaml": "train: ../train/images\nval: ../valid/images\ntest: ../test/images\n\n"
        "nc: 2\nnames: ['cat', 'dog']\n\nroboflow:\n  version: 1\n",
        "README.roboflow.txt": "pets - v1",
    },
    "Roboflow COCO": lambda: {
        **files("{split}/{name}.jpg", val="valid"),
        "train/_annotations.coco.json": coco("train", parent=_PARENT),
        "valid/_annotations.coco.json": coco("val", parent=_PARENT),
    },
    "Roboflow VOC": lambda: files("{split}/{name}.jpg", "{split}/{name}.xml", "voc", "valid"),
    "Roboflow masks": lambda: {
        **files("{split}/{name}.jpg", "{split}/{name}_mask.png", "mask", "valid"),
        "train/_classes.csv": "Pixel Value, Class\n0, background\n1, cat\n2, dog",
    },
    "YOLO without a YAML file": lambda: files(
        "{split}/images/{name}.jpg", "{split}/labels/{name}.txt", "yolo"
    ),
    "COCO": lambda: {
        **files("{split}2017/{name}.jpg"),
        **{f"annotations/instances_{split}2017.json": coco(split, 17) for split in _BOTH},
        "annotations/captions_train2017.json": '{"images": [{"file_name": "p0.jpg"}]}',
    },
    "COCO, one folder": lambda: {
        **files("images/{name}.jpg"),
        **{f"{split}.json": coco(split) for split in _BOTH},
    },
    "VOC": lambda: {
        f"VOCdevkit/VOC2012/{name}": content
        for name, content in {
            **files("JPEGImages/{name}.jpg", "Annotations/{name}.xml", "voc"),
            **{f"ImageSets/Main/{split}.txt": listing(split, "{}") for split in _BOTH},
            "ImageSets/Main/trainval.txt": listing("train", "{}") + listing("val", "{}"),
            "ImageSets/Main/cat_train.txt": listing("train", "{} 1"),
        }.items()
    },
    "VOC masks": lambda: {
        **files("JPEGImages/{name}.jpg", "SegmentationClass/{name}.png", "mask"),
        **{f"ImageSets/Segmentation/{split}.txt": listing(split, "{}") for split in _BOTH},
        "JPEGImages/only_boxes.jpg": jpeg(30),
    },
    "labelme": lambda: files("{split}/{name}.jpg", "{split}/{name}.json", "labelme"),
    "CVAT": lambda: {
        **files("{split}/images/{name}.jpg"),
        **{f"{split}/annotations.xml": cvat(split) for split in _BOTH},
    },
    "masks by split": lambda: files(
        "images/{split}/{name}.jpg", "masks/{split}/{name}.png", "mask"
    ),
    "masks in splits": lambda: files("{split}/img/{name}.jpg", "{split}/gt/{name}.png", "mask"),
    "CamVid": lambda: files("{split}/{name}.jpg", "{split}annot/{name}.png", "mask"),
}


def project(root, layout, **changes):
    return write(root, {**LAYOUTS[layout](), **changes})


def run_epochs(code, workers=0, **variables):
    """Run suggested code, and an epoch of each loader. Gives the loaders and the lost positions."""
    exec(code.replace("num_workers=4", f"num_workers={workers}"), variables)
    loaders = [one for one in variables.values() if isinstance(one, robustload.DataLoader)]
    lost, start = [], 0
    logging.disable(logging.WARNING)
    try:
        for loader in loaders:
            assert list(loader)
            rows = {f.index for f in loader.faults if f.action in ("replaced", "skipped")}
            lost += sorted(start + row for row in rows)
            if not isinstance(loader.dataset, torch.utils.data.IterableDataset):
                start += len(loader.dataset)
    finally:
        logging.disable(logging.NOTSET)
    return loaders, lost


def keeps_its_promise(result, lost, **options):
    """The code runs, and loses the scan's bad rows, of which there are `lost`."""
    loaders, rows = run_epochs(result.code, **options)
    assert rows == result.bad_indices and len(rows) == lost
    return loaders


def by_cause(result, root):
    """The files of each cause that is more than a note, relative to `root`."""
    found = {}
    for finding in (finding for finding in result.findings if finding.severity != "note"):
        name = (finding.path or "").removeprefix(str(root)).replace("\\", "/").lstrip("/")
        found.setdefault(finding.cause, set()).add(name)
    return found
