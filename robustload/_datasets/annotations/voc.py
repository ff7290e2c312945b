"""Pascal VOC: an XML file for each image.

Corners are taken as written: some tools count from 0 and some from 1, and no file says which.
"""

import math
from pathlib import Path
from xml.etree.ElementTree import Element

from robustload._datasets.annotations import documents
from robustload._datasets.annotations.documents import LINE, as_number, finite
from robustload._datasets.annotations.geometry import Box, turned
from robustload._datasets.annotations.model import BadBox, Parsed
from robustload._faults.types import LabelError
from robustload._tables import TextDecoder, label_error, tidy

_CORNERS = ("xmin", "ymin", "xmax", "ymax")


def parse(path: str, decode: TextDecoder) -> Parsed:
    root = documents.parse_xml(Path(path).read_bytes(), path, decode)
    if root.tag != "annotation":
        raise label_error(
            f"{path}, line {root.get(LINE)}: a Pascal VOC file starts with <annotation>, "
            f"not <{root.tag}>."
        )

    def child(parent: Element, tag: str) -> tuple[str, str]:
        """The text of an element below `parent`, and that element's place for a message."""
        found = parent.find(tag)
        if found is None or not (text := tidy(found.text or "")):
            raise label_error(f"{path}, line {parent.get(LINE)}: this object has no <{tag}>.")
        return text, f"{path}, line {found.get(LINE)}"

    def box(item: Element) -> Box:
        name, line = child(item, "name")[0], int(item.attrib[LINE])
        found = Box(name, [finite(*child(item, f"bndbox/{tag}")) for tag in _CORNERS], line)
        for attribute in item.iterfind("attributes/attribute"):
            if tidy(attribute.findtext("name", "")) == "rotation":
                return turned(found, as_number(attribute.findtext("value")))
        return found

    boxes, bad = [], []
    for item in root.iter("object"):
        try:
            boxes.append(box(item))
        except LabelError as error:
            corners = [as_number(item.findtext(f"bndbox/{tag}")) for tag in _CORNERS]
            drawable = () if any(map(math.isnan, corners)) else corners
            bad.append(BadBox(str(error), documents.as_written(item), corners=drawable))
    height, width = (as_number(root.findtext(f"size/{tag}")) for tag in ("height", "width"))
    return Parsed(boxes, (height, width), bad=bad)
