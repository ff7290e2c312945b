"""Pascal VOC: an XML file for each image.

Entities are never expanded, so a file can neither read another nor fill the memory. Corners are
taken as written: some tools count from 0 and some from 1, and no file says which.
"""

import re
from contextlib import suppress
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from robustload._datasets.annotations.model import Box, Parsed, finite
from robustload._faults.types import LabelError
from robustload._tables import decode, number, tidy

_DECLARED = re.compile(rb"""\s*<\?xml[^>]*encoding=["']([\w.-]+)""")


def parse(data: bytes, path: str) -> Parsed:
    root = _tree(_text(data, path), path)
    if root.tag != "annotation":
        raise LabelError(
            f"{path}, line {root.get('line')}: a Pascal VOC file starts with <annotation>, "
            f"not <{root.tag}>."
        )

    def child(parent: Element, tag: str) -> tuple[str, str]:
        """Its text and its place."""
        found = parent.find(tag)
        if found is None or not (text := tidy(found.text or "")):
            raise LabelError(f"{path}, line {parent.get('line')}: this object has no <{tag}>.")
        return text, f"{path}, line {found.get('line')}"

    boxes = [
        Box(
            child(item, "name")[0],
            [finite(*child(item, f"bndbox/{tag}")) for tag in ("xmin", "ymin", "xmax", "ymax")],
            int(item.attrib["line"]),
        )
        for item in root.iter("object")
    ]
    height, width = (number(root.findtext(f"size/{tag}", "")) or 0 for tag in ("height", "width"))
    return Parsed(boxes, (height, width))


def _text(data: bytes, path: str) -> str:
    """An editor that saves a file as UTF-8 leaves its declaration as it was."""
    with suppress(UnicodeDecodeError):
        if b"\0" not in data:
            data.decode()
            return decode(data, path)
    if declared := _DECLARED.match(data):
        encoding = declared[1].decode()
        with suppress(LookupError, UnicodeError):
            if not encoding.lower().startswith(("utf", "iso-8859-1")):
                data = data.decode(encoding).encode()
    return decode(data, path)


def _tree(text: str, path: str) -> Element:
    """Elements with plain lower-case tags, whose one attribute is their line."""
    body = text.lstrip()
    skipped = text.count("\n", 0, len(text) - len(body))
    builder, parser = TreeBuilder(), expat.ParserCreate()

    def start(tag: str, attributes: object) -> None:
        line = str(parser.CurrentLineNumber + skipped)
        builder.start(tag.rpartition(":")[2].lower(), {"line": line})

    def refuse(name: str, *details: object) -> None:
        raise LabelError(
            f"{path}, line {parser.CurrentLineNumber + skipped}: the XML entity {name!r} is not "
            "expanded, for safety. Write its text out instead."
        )

    parser.StartElementHandler = start
    parser.EndElementHandler = builder.end
    parser.CharacterDataHandler = builder.data
    parser.EntityDeclHandler = parser.SkippedEntityHandler = refuse
    try:
        parser.Parse(body, True)
    except expat.ExpatError as error:
        raise LabelError(
            f"{path}, line {error.lineno + skipped}: this is not valid XML "
            f"({expat.ErrorString(error.code)})."
        ) from None
    return builder.close()
