"""Parse annotation files of plain text, JSON and XML, with errors that name the line.

XML entities are never expanded, so a file can neither read another nor fill the memory.
"""

import json
import math
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any
from xml.etree.ElementTree import Element, TreeBuilder, tostring
from xml.parsers import expat

from robustload._tables import TextDecoder, label_error, number

LINE = "source line"
"""The attribute that holds an element's line. No file can have an attribute of this name."""

_DECLARATION = re.compile(rb"""\s*<\?xml[^>]*encoding=["']([\w.-]+)""")


def as_number(value: object) -> float:
    """A number or its text as a number of a usable size, and anything else as NaN."""
    if isinstance(value, str):
        value = number(value)
    return value if isinstance(value, (float, int)) and -1e30 < value < 1e30 else math.nan


def finite(text: str, where: str) -> float:
    """The number in `text`, or an error that begins with `where`."""
    value = number(text)
    if value is None or not abs(value) < 1e30:
        raise label_error(f"{where}: {text[:40]!r} is not a finite number.")
    return value


def rows(text: str) -> Iterator[tuple[int, list[str]]]:
    """The number and the fields of each line that is neither blank nor a comment."""
    for position, line in enumerate(text.split("\n"), 1):
        fields = line.replace(";", " ").replace(", ", " ").split()
        if len(fields) < 5:
            fields = " ".join(fields).replace(",", " ").split()
        if fields and not fields[0].startswith("#"):
            yield position, fields


def parse_json(text: str, path: str) -> Any:
    try:
        return json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        near = text[max(error.pos - 20, 0) : error.pos + 20]
        cause = f"{error.msg}, near {near!r}" if text[error.pos :].strip() else "it ends too soon"
        raise label_error(
            f"{path}, line {error.lineno}, column {error.colno}: this is not valid JSON ({cause})."
        ) from None
    except (RecursionError, ValueError) as error:
        raise label_error(f"{path} cannot be read as JSON: {error}") from None


def as_written(element: Element) -> str:
    """The first of the innermost elements in `element`, on one line, for people to read."""
    leaves = islice((inner for inner in element.iter() if not len(inner)), 12)
    texts = (tostring(leaf, "unicode").strip() for leaf in leaves)
    return re.sub(rf' {LINE}="\d+"', "", " ".join(texts))


def parse_xml(data: bytes, path: str, decode: TextDecoder) -> Element:
    """The root element. Tags are in lower case and without a namespace prefix."""
    declaration = _DECLARATION.match(data)
    text = decode(data, path, declaration[1].decode() if declaration else None)
    body = text.lstrip()
    skipped = text.count("\n", 0, len(text) - len(body))
    builder, parser = TreeBuilder(), expat.ParserCreate()

    def start(tag: str, attributes: dict[str, str]) -> None:
        attributes[LINE] = str(parser.CurrentLineNumber + skipped)
        builder.start(tag.rpartition(":")[2].lower(), attributes)

    def refuse(name: str, *details: object) -> None:
        raise label_error(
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
        raise label_error(
            f"{path}, line {error.lineno + skipped}: this is not valid XML "
            f"({expat.ErrorString(error.code)})."
        ) from None
    return builder.close()
