"""Name the well-known annotation formats that are not read, for a file that has been refused."""

import re

_EXPORT = "Export or convert the annotations to COCO, YOLO, Pascal VOC, KITTI, labelme or CVAT XML."
_HEAD = 1 << 16
_NUMBER = r"-?[\d.]+"

# Each format is known by patterns that all occur near the start of a file. The first match wins.
_FORMATS = {
    "CVAT for video (export the task as CVAT for images)": (r"<annotations>", r"<track\b"),
    "MIT LabelMe XML": (r"<annotation>", r"<polygon>", r"<pt\b"),
    "roLabelImg XML": (r"<robndbox>",),
    "dlib XML": (r"<dataset>", r"<image file="),
    "PAGE XML": (r"<PcGts\b",),
    "Label Studio JSON": (r'"(rectanglelabels|polygonlabels|from_name)"',),
    "VGG Image Annotator (VIA)": (r"_via_img_metadata|region_shape_attributes|shape_attributes",),
    "Supervisely JSON": (r'"classTitle"',),
    "Cityscapes polygon JSON": (r'"imgHeight"', r'"objects"'),
    "Create ML JSON": (r"\A\s*\[", r'"annotations?"', r'"coordinates"'),
    "BDD100K (Scalabel) JSON": (r'"box2d"',),
    "Datumaro JSON": (r'"items"', r'"label_id"|"dm_format_version"'),
    "VoTT JSON": (r'"asset"', r'"regions"'),
    "Darwin JSON": (r'"bounding_box"', r'"slots"|"slot_names"'),
    "Labelbox JSON": (r'"data_row"|"Labeled Data"',),
    "a SageMaker Ground Truth manifest": (r'"source-ref"',),
    "GeoJSON": (r'"FeatureCollection"',),
    "COCO results, which list neither images nor categories": (
        r"\A\s*\[",
        r'"image_id"',
        r'"bbox"',
    ),
    "Open Images CSV": (r"\A.{0,3}ImageID,", r"XMin"),
    "a CSV table of boxes": (r"(?i)\A[^\n<{]*\bx_?min\b",),
    "TFRecord": (r"image/encoded",),
    "DOTA text": (rf"(?m)^imagesource:|^({_NUMBER} ){{8}}[a-zA-Z]",),
    "MOT or VisDrone text": (rf"\A(\d+,)({_NUMBER},){{6,8}}{_NUMBER},?\s",),
    "WIDER FACE text": (r"\A\S+\.jpg\s+\d+\s+(\d+ ){9}",),
}


def describe(path: str) -> str | None:
    """A message that names the file's format, if the format is among those above."""
    try:
        with open(path, "rb") as file:
            head = file.read(_HEAD).decode("latin-1")
    except OSError:
        return None
    for name, patterns in _FORMATS.items():
        if all(re.search(pattern, head) for pattern in patterns):
            return f"{path} looks like {name}. That format is not supported. {_EXPORT}"
    return None
