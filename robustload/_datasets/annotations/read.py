"""Recognise an annotation format from the files, and read it."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain, islice

from robustload._datasets.annotations import coco, cvat, kitti, labelme, other_formats, voc, yolo
from robustload._datasets.annotations.model import Annotations, Parsed, collect, rows
from robustload._datasets.annotations.yolo_settings import ANY_KEYPOINTS, NAME_LISTS, find_settings
from robustload._datasets.files import PathArray, is_image, walk
from robustload._datasets.matching.finder import Finder
from robustload._datasets.matching.pairing import Pairing, extension, pair
from robustload._datasets.notices import Casualties, notice, some
from robustload._faults.types import LabelError
from robustload._tables import TextDecoder, label_error, number

FORMATS = {
    "kitti": ".txt",
    "yolo": ".txt",
    "voc": ".xml",
    "coco": ".json",
    "labelme": ".json",
    "cvat": ".xml",
    "yolo-pose": ".txt",
    "yolo-seg": ".txt",
}
"""Each format, and the extension of its files."""

_ONE_FILE = {"coco": coco.read, "cvat": cvat.read}
_FILE_PER_IMAGE = {"kitti": kitti.parse, "voc": voc.parse, "labelme": labelme.parse}


def read_annotations(
    images: str, annotations: str, format: str | None = None, encoding: str | None = None
) -> Annotations:
    """Read a folder, or a COCO or CVAT file. Only input that is wrong throughout raises."""
    if format is not None and (format := format.lower()) not in FORMATS:
        raise ValueError(f"format must be None or one of {some(list(FORMATS))}, not {format!r}")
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
    files = walk(folder)

    def having(suffix: str) -> list[str]:
        return [
            name
            for name in files
            if extension(name) == suffix and os.path.basename(name).lower() not in NAME_LISTS
        ]

    def read_only(documents: list[str]) -> Annotations:
        if len(documents) != 1:
            what = (format or "coco").upper()
            raise label_error(f"Give one {what} file. {folder} has {some(documents) or 'none'}.")
        return _read_file(images, os.path.join(folder, documents[0]), format, decode)

    if format in _ONE_FILE:
        return read_only(having(FORMATS[format]))
    pictures = list(filter(is_image, files if images == folder else walk(images)))

    def paired(suffix: str) -> Pairing:
        return pair(images, pictures, folder, having(suffix))

    if format:
        return _read_pairs(format, paired(FORMATS[format]), decode)
    xml, text = paired(".xml"), paired(".txt")
    if not (xml.pairs or text.pairs):
        if documents := having(".json"):
            json = paired(".json")
            if json.pairs and not _is_coco(os.path.join(folder, json.pairs[0][1])):
                return _read_pairs("labelme", json, decode)
            return read_only(documents)
        if len(xml.lone_partners) == 1 and _is_cvat(os.path.join(folder, xml.lone_partners[0])):
            return read_only(xml.lone_partners)
        _refuse_other_formats([os.path.join(folder, n) for n in files if not is_image(n)][:5])
    if (len(xml.pairs), len(xml.lone_partners)) >= (len(text.pairs), len(text.lone_partners)):
        return _read_pairs("voc", xml, decode)
    lines = _first_lines(folder, [name for _, name in text.pairs], decode)
    votes = [kitti.looks_like(fields) for _, fields in lines]
    return _read_pairs("kitti" if 2 * sum(votes) > len(votes) else "yolo", text, decode)


def _read_bytes(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.read()


def _is_coco(path: str) -> bool:
    """Whether a JSON file that is named like one of the images is COCO, and not labelme."""
    return b'"images"' in (content := _content(path)) and b'"shapes"' not in content


def _is_cvat(path: str) -> bool:
    return b"<annotations" in _content(path)


def _content(path: str) -> bytes:
    """A file's bytes, in which ASCII can be found under any of the documented encodings."""
    with suppress(OSError):
        return _read_bytes(path).replace(b"\0", b"")
    return b""


def _refuse_other_formats(paths: list[str]) -> None:
    for problem in filter(None, map(other_formats.describe, paths)):
        raise label_error(problem)


def _first_lines(folder: str, names: list[str], decode: TextDecoder) -> list[tuple[str, list[str]]]:
    """The place and the fields of a few lines from each of the first files that hold any."""

    def lines(name: str) -> list[tuple[str, list[str]]]:
        path = os.path.join(folder, name)
        with suppress(OSError, LabelError):
            first = islice(rows(decode(_read_bytes(path), path)), 5)
            return [(f"{path}, line {line}", fields) for line, fields in first]
        return []

    files = islice(filter(None, map(lines, names)), 50)
    return list(chain.from_iterable(files))


def _read_pairs(format: str, pairing: Pairing, decode: TextDecoder) -> Annotations:
    """Read a format that has one file for each image."""
    if format in _FILE_PER_IMAGE:
        casualties = pairing.casualties("label file")
        parse = partial(_FILE_PER_IMAGE[format], decode=decode)
        return _parse_files(format, pairing, pairing.pairs, parse, casualties)
    backgrounds, casualties = _yolo_backgrounds(pairing, decode)
    settings = find_settings(pairing.partner_root, pairing.image_root, decode)
    if format != "yolo":
        settings = settings._replace(keypoint_values=ANY_KEYPOINTS * (format == "yolo-pose"))
    elif not settings.keypoint_values:
        lines = _first_lines(pairing.partner_root, [name for _, name in pairing.pairs], decode)
        settings = settings._replace(keypoint_values=yolo.keypoint_values(lines))
    samples = sorted(pairing.pairs + [(image, "") for image in backgrounds])
    parse = partial(yolo.parse, decode=decode, settings=settings)
    return yolo.with_ids(_parse_files("yolo", pairing, samples, parse, casualties), settings)


def _yolo_backgrounds(pairing: Pairing, decode: TextDecoder) -> tuple[list[str], list[Casualties]]:
    """The images that count as background, and the files that are left out.

    While a file of boxes has no image, any image without a label file may be the one it is for.
    """

    def has_boxes(name: str) -> bool:
        lines = _first_lines(pairing.partner_root, [name], decode)
        return any(len(fields) > 4 and number(fields[1]) is not None for _, fields in lines)

    strays = list(filter(has_boxes, pairing.lone_partners))
    if not pairing.pairs:
        return [], pairing.casualties("label file")
    if others := sorted(set(pairing.lone_partners).difference(strays)):
        notice(
            f"{len(others)} file(s) in {pairing.partner_root} are not used: {some(others)}",
            itemized=True,
        )
    if strays:
        images, *rest = replace(pairing, lone_partners=strays).casualties("label file")
        advice = f"They are background only once no label file is left over: {some(strays, 3)}."
        return [], [images._replace(advice=advice), *rest]
    if lone := pairing.lone_images:
        notice(
            f"{len(lone)} image(s) in {pairing.image_root} have no label file and count as "
            f"background, as is usual with YOLO: {some(lone)}",
            itemized=True,
        )
    return lone, replace(pairing, lone_images=[], lone_partners=[]).casualties("label file")


def _parse_files(
    format: str,
    pairing: Pairing,
    samples: list[tuple[str, str]],
    parse: Callable[[bytes, str], Parsed],
    casualties: list[Casualties],
) -> Annotations:
    """Parse each sample: an image's name and its annotation's, which may be empty."""
    sources = [name and os.path.join(pairing.partner_root, name) for _, name in samples]

    def parsed() -> Iterator[Parsed]:
        for path in sources:
            try:
                yield parse(_read_bytes(path), path) if path else Parsed([])
            except (LabelError, OSError) as error:
                yield Parsed([], problem=str(error))

    images = PathArray([image for image, _ in samples])
    found = collect(format, Finder(pairing.image_root), images, PathArray(sources), parsed())
    return replace(found, casualties=tuple(casualties))
