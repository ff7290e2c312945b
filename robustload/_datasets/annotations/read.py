"""Recognise an annotation format from the files, and read it."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from pathlib import Path

from robustload._datasets.annotations import coco, cvat, kitti, labelme, other_formats, voc, yolo
from robustload._datasets.annotations.documents import rows
from robustload._datasets.annotations.model import Annotations, Parsed
from robustload._datasets.annotations.yolo_settings import ANY_KEYPOINTS, NAME_LISTS, find_settings
from robustload._datasets.files import is_image, walk
from robustload._datasets.matching.pairing import Pairing, extension, pair
from robustload._datasets.notices import notice, some
from robustload._faults.types import LabelError
from robustload._tables import TextDecoder, label_error, number

FORMATS = ("kitti", "yolo", "voc", "coco", "labelme", "cvat", "yolo-pose", "yolo-seg")
_EXTENSIONS = {"voc": ".xml", "cvat": ".xml", "coco": ".json", "labelme": ".json"}
"""The other formats' files end in `.txt`."""
_ONE_FILE = {"coco": coco.read, "cvat": cvat.read}
_FILE_PER_IMAGE = {"kitti": kitti.parse, "voc": voc.parse, "labelme": labelme.parse}


def read_annotations(
    images: str, annotations: str, format: str | None = None, encoding: str | None = None
) -> Annotations:
    """Read a folder, or a COCO or CVAT file. Only input that is wrong throughout raises."""
    if format is not None and (format := format.lower()) not in FORMATS:
        raise ValueError(f"format must be None or one of {some(FORMATS)}, not {format!r}")
    read = _read_file if os.path.isfile(annotations) else _read_folder
    decode = TextDecoder(encoding)
    with decode.suspected():
        found = read(images, annotations, format, decode)
    listed = found.images if found.format in _ONE_FILE else ()
    decode.confirm(chain(found.names, listed) if len(found.boxes) else None)
    if failed := [index for index, problem in enumerate(found.problems) if problem]:
        problem = found.problems[failed[0]]
        if not len(found.boxes):
            problem = other_formats.describe(found.own_source(failed[0])) or problem
            raise label_error(f"No box can be read from {annotations}. {problem}")
        notice(
            f"{len(failed)} image(s) have a bad annotation and will fail. {problem}", itemized=True
        )
    if found.format != "yolo" and len(found.boxes) and 0 < found.boxes.max() <= 1:
        raise label_error(
            f"The boxes in {annotations} all lie within one pixel. {found.format.upper()} boxes "
            "are in pixels: multiply them by the image's width and height."
        )
    return found


def has_same_names(found: Annotations, images: str, annotations: str, encoding: str | None) -> bool:
    """Whether a glance shows that other annotations number their classes as `found` does."""
    if found.format == "coco":
        return coco.category_names(annotations) == found.names
    if found.format != "yolo":
        return False
    theirs = find_settings(annotations, images, TextDecoder(encoding))
    ours = [name for name in found.names if not name.startswith(yolo.UNNAMED)]
    return ours == list(filter(None, theirs.names or map(str, range(theirs.class_count))))


def _read_file(images: str, path: str, format: str | None, decode: TextDecoder) -> Annotations:
    format = format or {".xml": "cvat", ".txt": "yolo"}.get(extension(path), "coco")
    try:
        if format not in _ONE_FILE:
            raise label_error(f"{path} is one file. Give the folder of annotation files.")
        return _ONE_FILE[format](images, path, decode)
    except LabelError as error:
        if other := other_formats.describe(path):
            raise label_error(f"{other} ({error})") from None
        raise


def _read_folder(images: str, folder: str, format: str | None, decode: TextDecoder) -> Annotations:
    files = [name for name in walk(folder) if os.path.basename(name).lower() not in NAME_LISTS]

    def having(suffix: str) -> list[str]:
        return [name for name in files if extension(name) == suffix]

    def read_only(documents: list[str]) -> Annotations:
        if len(documents) != 1:
            what = (format or "coco").upper()
            raise label_error(f"Give one {what} file. {folder} has {some(documents) or 'none'}.")
        return _read_file(images, os.path.join(folder, documents[0]), format, decode)

    if format in _ONE_FILE:
        return read_only(having(_EXTENSIONS[format]))
    pictures = list(filter(is_image, files if images == folder else walk(images)))
    paired = partial(pair, images, pictures, folder)
    if format:
        return _read_pairs(format, paired(having(_EXTENSIONS.get(format, ".txt"))), decode)
    xml, text = paired(having(".xml")), paired(having(".txt"))
    if not (xml.pairs or text.pairs):
        if documents := having(".json"):
            json = paired(documents)
            first = _content(folder, json.pairs[0][1]) if json.pairs else b""
            if json.pairs and (b'"shapes"' in first or b'"images"' not in first):
                return _read_pairs("labelme", json, decode)
            return read_only(documents)
        if len(xml.lone_partners) == 1 and b"<annotations" in _content(folder, *xml.lone_partners):
            return read_only(xml.lone_partners)
        for name in [name for name in files if not is_image(name)][:5]:
            if problem := other_formats.describe(os.path.join(folder, name)):
                raise label_error(problem)
    if (len(xml.pairs), len(xml.lone_partners)) >= (len(text.pairs), len(text.lone_partners)):
        return _read_pairs("voc", xml, decode)
    lines = _first_lines(folder, (name for _, name in text.pairs), decode)
    votes = [kitti.looks_like(fields) for _, fields in lines]
    return _read_pairs("kitti" if 2 * sum(votes) > len(votes) else "yolo", text, decode)


def _content(folder: str, name: str) -> bytes:
    """A file's bytes, in which ASCII can be found under any of the documented encodings."""
    with suppress(OSError):
        return Path(folder, name).read_bytes().replace(b"\0", b"")
    return b""


def _first_lines(
    folder: str, names: Iterable[str], decode: TextDecoder
) -> list[tuple[str, list[str]]]:
    """The place and the fields of a few lines from each of the first files that hold any."""

    def lines(name: str) -> list[tuple[str, list[str]]]:
        with suppress(OSError, LabelError):
            first = islice(rows(decode.read(path := os.path.join(folder, name))), 5)
            return [(f"{path}, line {line}", fields) for line, fields in first]
        return []

    return list(chain.from_iterable(islice(filter(None, map(lines, names)), 50)))


def _read_pairs(format: str, pairing: Pairing, decode: TextDecoder) -> Annotations:
    """Read a format that has one file for each image."""
    if format in _FILE_PER_IMAGE:
        return _parse_files(format, pairing, partial(_FILE_PER_IMAGE[format], decode=decode))
    settings = find_settings(pairing.partner_root, pairing.image_root, decode)
    if format != "yolo":
        settings = settings._replace(keypoint_values=ANY_KEYPOINTS * (format == "yolo-pose"))
    elif not settings.keypoint_values:
        lines = _first_lines(pairing.partner_root, (name for _, name in pairing.pairs), decode)
        settings = settings._replace(keypoint_values=yolo.keypoint_values(lines))
    if pairing.pairs:
        _add_backgrounds(pairing, decode)
    found = _parse_files("yolo", pairing, partial(yolo.parse, decode=decode, settings=settings))
    yolo.name_ids(found, settings)
    return found


def _add_backgrounds(pairing: Pairing, decode: TextDecoder) -> None:
    """Pair the images that lack a YOLO file with none, so that they count as background.

    While a file of boxes has no image, any image without a label file may be the one it is for.
    """

    def has_boxes(name: str) -> bool:
        lines = _first_lines(pairing.partner_root, [name], decode)
        return any(len(fields) > 4 and number(fields[1]) is not None for _, fields in lines)

    strays = list(filter(has_boxes, pairing.lone_partners))
    if others := sorted(set(pairing.lone_partners).difference(strays)):
        unused = f"{len(others)} file(s) in {pairing.partner_root} are not used: {some(others)}"
        notice(unused, itemized=True)
    pairing.lone_partners = strays
    pairing.advice = f"They are background only once no label file is left over: {some(strays, 3)}."
    if not strays and (lone := pairing.lone_images):
        notice(
            f"{len(lone)} image(s) in {pairing.image_root} have no label file and count as "
            f"background, as is usual with YOLO: {some(lone)}",
            itemized=True,
        )
        pairing.pairs = sorted(pairing.pairs + [(image, "") for image in lone])
        pairing.lone_images = []


def _parse_files(format: str, pairing: Pairing, parse: Callable[[str], Parsed]) -> Annotations:
    def parsed(path: str) -> Parsed:
        try:
            return parse(path) if path else Parsed([])
        except (LabelError, OSError) as error:
            return Parsed([], problem=str(error))

    casualties = pairing.casualties("label file")
    images = [image for image, _ in pairing.pairs]
    sources = [name and os.path.join(pairing.partner_root, name) for _, name in pairing.pairs]
    found = Annotations(format, pairing.image_root, images, sources, map(parsed, sources))
    found.casualties = casualties
    return found
