"""Pascal VOC: an XML file for each image.

Corners are taken as written: some tools count from 0 and some from 1, and no file says which.
"""

from xml.etree.ElementTree import Element

from robustload._datasets.annotations.documents import LINE, parse_xml
from robustload._datasets.annotations.model import Box, Parsed, as_number, finite
from robustload._faults.types import LabelError
from robustload._tables import TextDecoder, tidy


def parse(data: bytes, path: str, decode: TextDecoder) -> Parsed:
    root = parse_xml(data, path, decode)
    if root.tag != "annotation":
        raise LabelError(
            f"{path}, line {root.get(LINE)}: a Pascal VOC file starts with <annotation>, "
            f"not <{root.tag}>."
        )

    def child(parent: Element, tag: str) -> tuple[str, str]:
        """The text of an element below `parent`, and that element's place for a message."""
        found = parent.find(tag)
        if found is None or not (text := tidy(found.text or "")):
            raise LabelError(f"{path}, line {parent.get(LINE)}: this object has no <{tag}>.")
        return text, f"{path}, line {found.get(LINE)}"

    boxes = [
        Box(
            child(item, "name")[0],
            [finite(*child(item, f"bndbox/{tag}")) for tag in ("xmin", "ymin", "xmax", "ymax")],
            int(item.attrib[LINE]),
        )
        for item in root.iter("object")
    ]
    height, width = (as_number(root.findtext(f"size/{tag}")) for tag in ("height", "width"))
    return Parsed(boxes, (height, width))
