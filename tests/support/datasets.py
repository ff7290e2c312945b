"""Small datasets on disk, for the tests of the dataset classes."""

import json

import numpy as np
from PIL import Image

HEIGHT, WIDTH = 40, 80
BOX = (8, 4, 40, 20)
SCENES = {
    "a": [("car", BOX), ("person", (48, 10, 64, 36))],
    "b": [],
    "c": [("person", (0, 0, 80, 40))],
}
FORMATS = ("kitti", "yolo", "voc", "coco", "labelme", "cvat")


def save(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)
    return path


def flat_image(path, level=0, shape=(4, 6)):
    """An image that can be told from the others by its one grey level."""
    return save(path, np.full(shape, level, np.uint8), format="PNG")


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def exif(orientation):
    tags = Image.Exif()
    tags[274] = orientation
    return tags


def kitti_line(name, box):
    return f"{name} 0.00 0 -1.57 {' '.join(map(str, box))} 1.5 1.6 3.9 0.4 1.4 60.1 -1.5\n"


def yolo_line(id_, box):
    left, top, right, bottom = np.divide(box, (WIDTH, HEIGHT) * 2)
    values = (left + right) / 2, (top + bottom) / 2, right - left, bottom - top
    return f"{id_} {' '.join(f'{value:.6f}' for value in values)}\n"


def voc_text(objects, size=(HEIGHT, WIDTH)):
    lines = ["<annotation>", f"<size><width>{size[1]}</width><height>{size[0]}</height></size>"]
    for name, box in objects:
        corners = zip(("xmin", "ymin", "xmax", "ymax"), box, strict=True)
        bndbox = "".join(f"<{tag}>{value}</{tag}>" for tag, value in corners)
        lines.append(f"<object><name>{name}</name><bndbox>{bndbox}</bndbox></object>")
    return "\n".join([*lines, "</annotation>\n"])


def coco_document(scenes):
    """Its category ids have gaps: 0, 7, 14..."""
    names = sorted({name for objects in scenes.values() for name, _ in objects})
    return {
        "images": [
            {"id": 100 + n, "file_name": f"{stem}.png", "height": HEIGHT, "width": WIDTH}
            for n, stem in enumerate(scenes)
        ],
        "categories": [{"id": 7 * n, "name": name} for n, name in enumerate(names)],
        "annotations": [
            {
                "image_id": 100 + n,
                "category_id": 7 * names.index(name),
                "bbox": [left, top, right - left, bottom - top],
            }
            for n, objects in enumerate(scenes.values())
            for name, (left, top, right, bottom) in objects
        ],
    }


def labelme_text(shapes):
    return json.dumps({"shapes": shapes, "imageHeight": HEIGHT, "imageWidth": WIDTH}, indent=1)


def labelme_shape(name, kind, *coordinates, **others):
    points = np.reshape(coordinates, (-1, 2)).tolist()
    return {"label": name, "shape_type": kind, "points": points, "group_id": None, **others}


def cvat_text(images, meta=""):
    """`images` has the shapes' XML by each image's attributes."""
    size = f'width="{WIDTH}" height="{HEIGHT}"'
    lines = [f"<image {own} {size}>\n{shapes}</image>" for own, shapes in images.items()]
    return "\n".join([f"<annotations><meta>{meta}</meta>", *lines, "</annotations>\n"])


def cvat_box(name, box, more=""):
    return '<box label="{}" xtl="{}" ytl="{}" xbr="{}" ybr="{}" {}/>\n'.format(name, *box, more)


def detection_files(root, format, scenes=SCENES):
    """The images' folder and the annotations. Each object is white on black."""
    images, labels = root / "images", root / "labels"
    names = sorted({name for objects in scenes.values() for name, _ in objects})
    for stem, objects in scenes.items():
        pixels = np.zeros((HEIGHT, WIDTH), np.uint8)
        for left, top, right, bottom in np.clip([box for _, box in objects], 0, None).astype(int):
            pixels[top:bottom, left:right] = 255
        save(images / f"{stem}.png", pixels)
        if format == "voc":
            write(labels / f"{stem}.xml", voc_text(objects))
        elif format == "labelme":
            shapes = [labelme_shape(name, "rectangle", *box) for name, box in objects]
            write(labels / f"{stem}.json", labelme_text(shapes))
        elif format == "kitti":
            write(labels / f"{stem}.txt", "".join(kitti_line(*item) for item in objects))
        elif format == "yolo":
            lines = [yolo_line(names.index(name), box) for name, box in objects]
            write(labels / f"{stem}.txt", "".join(lines))
            write(labels / "classes.txt", "\n".join(names))
    if format == "coco":
        labels = write(root / "coco.json", json.dumps(coco_document(scenes), indent=1))
    if format == "cvat":
        shapes = {
            f'name="{stem}.png"': "".join(cvat_box(*item) for item in objects)
            for stem, objects in scenes.items()
        }
        labels = write(root / "annotations.xml", cvat_text(shapes))
    return images, labels


def objects_of(dataset, index):
    target = dataset[index][1]
    boxes = [tuple(round(value, 2) for value in box) for box in target["boxes"].tolist()]
    return [(dataset.classes[id_], box) for id_, box in zip(target["labels"], boxes, strict=True)]


def scenes_of(dataset):
    return [objects_of(dataset, index) for index in range(len(dataset))]
