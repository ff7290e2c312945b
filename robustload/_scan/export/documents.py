"""Copies of tables, lists and annotations without some of their entries. The rest is kept."""

import io
import json
import os
from bisect import bisect_right
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import yaml
from yaml.representer import SafeRepresenter

from robustload._datasets.annotations import coco, cvat
from robustload._datasets.annotations.documents import LINE, parse_json, parse_xml
from robustload._scan.layouts.ultralytics import SPLITS
from robustload._tables import TextDecoder
from robustload._tables.text import find_encoding

_SOURCE_ONLY = ("path", "download")
"""A `download` script would fetch or convert the source again."""


def without_lines(file: str, dropped: Collection[int], encoding: str | None) -> bytes:
    return _lines(file, lambda line: line not in dropped, encoding)


def table(file: str, starts: Sequence[int], kept: Collection[int], encoding: str | None) -> bytes:
    """Keep the header and the rows at the positions `kept`. `starts` has each row's first line."""
    wanted = {-1, *kept}
    return _lines(file, lambda line: bisect_right(starts, line) - 1 in wanted, encoding)


def _lines(file: str, is_kept: Callable[[int], bool], encoding: str | None) -> bytes:
    """Some of a text file's lines, chosen by number, in the file's own encoding and line ends."""
    data = Path(file).read_bytes()
    # Latin-1 leaves every byte as it is. Only UTF-16 and UTF-32 spell a line end otherwise.
    codec = (encoding or find_encoding(data)) if b"\0" in data else "latin-1"
    lines = enumerate(io.StringIO(data.decode(codec), newline=""), 1)
    return "".join(line for number, line in lines if is_kept(number)).encode(codec)


def frame(rows: Any) -> bytes:
    """A DataFrame as CSV. An index is written where it could be the column of file names."""
    named = rows.index.name is not None or isinstance(rows.index[0], str)
    return str(rows.to_csv(index=named)).encode("utf-8", "surrogateescape")


def stems(file: str, kept: Collection[str]) -> bytes:
    """One of VOC's lists, in which each line starts with an image's stem. A flag may follow."""
    lines = Path(file).read_bytes().splitlines(keepends=True)
    texts = (line.decode("utf-8-sig", "surrogateescape").strip().strip('"') for line in lines)
    return b"".join(
        line
        for line, text in zip(lines, texts, strict=True)
        if text and (text in kept or text.rsplit(None, 1)[0] in kept)
    )


def coco_file(
    file: str, images: Collection[int], dropped: Collection[int], encoding: str | None
) -> tuple[bytes, int]:
    """Keep the images at these positions and their annotations, but for those at `dropped`.

    Also returns the number of annotations that belonged to no image.
    """
    document = parse_json(TextDecoder(encoding)(Path(file).read_bytes(), file), file)
    is_kept = {
        coco.id_key(one.get("id")): at in images for at, one in enumerate(document["images"])
    }
    document["images"] = [one for at, one in enumerate(document["images"]) if at in images]
    records = document.get("annotations") or []
    fates = [is_kept.get(coco.id_key(record.get("image_id"))) for record in records]
    if records:
        document["annotations"] = [
            r for at, r in enumerate(records) if fates[at] and at not in dropped
        ]
    return json.dumps(document).encode(), fates.count(None)


def cvat_file(file: str, kept: Mapping[str, Collection[int]], encoding: str | None) -> bytes:
    """`kept` has, for each folder of images, their positions in that folder's dataset."""
    root = parse_xml(Path(file).read_bytes(), file, TextDecoder(encoding))
    images = root.findall("image")
    wanted = {
        image
        for folder, positions in kept.items()
        for at, (_, image) in enumerate(cvat.named_images(images, folder, file))
        if at in positions
    }
    root[:] = [child for child in root if child.tag != "image" or child in wanted]
    return _xml(root)


def voc_file(file: str, dropped: Collection[int], encoding: str | None) -> bytes:
    """Without the objects at these positions."""
    root = parse_xml(Path(file).read_bytes(), file, TextDecoder(encoding))
    unwanted = {item for at, item in enumerate(root.iter("object")) if at in dropped}
    for parent in list(root.iter()):
        parent[:] = [child for child in parent if child not in unwanted]
    return _xml(root)


def project_yaml(file: str, root: str, entries: Mapping[str, list[str]]) -> bytes:
    """An Ultralytics file with these folders or lists for its splits, which lie below `root`.

    Its nodes are edited, not its values, so that the others keep their quotes and their types.
    """
    text = TextDecoder()(Path(file).read_bytes(), file)
    top: Any = yaml.compose(text.replace("\xa0", " ").expandtabs(2), yaml.SafeLoader)
    own: dict[str, Any] = {"path": root}
    for split, places in entries.items():
        names = [Path(os.path.relpath(place, root)).as_posix() for place in places]
        own[split] = names if names[1:] else names[0]
    others = [pair for pair in top.value if pair[0].value not in (*SPLITS, *_SOURCE_ONLY)]
    top.value = SafeRepresenter(sort_keys=False).represent_data(own).value + others
    return str(yaml.serialize(top, allow_unicode=True)).encode()


def _xml(root: ElementTree.Element) -> bytes:
    for element in root.iter():
        del element.attrib[LINE]
    return ElementTree.tostring(root, "unicode").encode()
