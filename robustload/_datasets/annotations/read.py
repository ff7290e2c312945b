"""Recognise an annotation format from the files, and read it."""

import os
from array import array
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from robustload._datasets.annotations import coco, kitti, voc, yolo
from robustload._datasets.annotations.model import Annotations, Parsed, rows
from robustload._datasets.files import PathArray, is_image, walk
from robustload._datasets.finder import Finder
from robustload._datasets.notices import notice, some
from robustload._datasets.pairing import Pairing, extension, pair
from robustload._faults.types import LabelError

_EXTENSIONS = {"kitti": ".txt", "yolo": ".txt", "voc": ".xml", "coco": ".json"}


def read_annotations(images: str, annotations: str, format: str | None = None) -> Annotations:
    """`annotations` is a folder or a COCO file. Only input that is wrong throughout raises."""
    if format is not None and (format := format.lower()) not in _EXTENSIONS:
        raise ValueError(f"format must be None or one of {some(list(_EXTENSIONS))}, not {format!r}")
    if not os.path.isfile(annotations):
        found = _read_folder(images, annotations, format)
    elif format == "coco" or (not format and extension(annotations) not in (".txt", ".xml")):
        found = coco.read(images, annotations)
    else:
        raise LabelError(f"{annotations} is one file. Give the folder of annotation files.")
    if problems := list(filter(None, found.problems)):
        if not len(found.boxes):
            raise LabelError(f"No box can be read from {annotations}. {problems[0]}")
        notice(f"{len(problems)} image(s) have a bad annotation and will fail. {problems[0]}")
    if found.format != "yolo" and len(found.boxes) and 0 < found.boxes.max() <= 1:
        raise LabelError(
            f"The boxes in {annotations} all lie within one pixel. {found.format.upper()} boxes "
            "are in pixels: multiply them by the image's width and height."
        )
    return found


def _read_folder(images: str, folder: str, format: str | None) -> Annotations:
    files = walk(folder)
    pictures = list(filter(is_image, files if images == folder else walk(images)))

    def having(suffix: str) -> list[str]:
        return [
            name
            for name in files
            if extension(name) == suffix and os.path.basename(name).lower() not in yolo.NAME_LISTS
        ]

    suffixes = [_EXTENSIONS[format]] if format else [".xml", ".txt"]
    pairings = {
        suffix: pair(images, pictures, folder, having(suffix))
        for suffix in suffixes
        if suffix != ".json"
    }
    if not any(pairing.pairs for pairing in pairings.values()) and format in (None, "coco"):
        documents = having(".json")
        if len(documents) == 1:
            return coco.read(images, os.path.join(folder, documents[0]))
        if documents or format:
            raise LabelError(f"Give one COCO file. {folder} has {some(documents) or 'none'}.")
    suffix = max(pairings, key=lambda s: (len(pairings[s].pairs), len(pairings[s].lone_partners)))
    pairing = pairings[suffix]
    format = format or ("voc" if suffix == ".xml" else _text_format(pairing))
    if format != "yolo":
        pairing.report("label file")
        return _gather(
            format, pairing, pairing.pairs, voc.parse if format == "voc" else kitti.parse
        )
    pairing.report("label file", "count as background, as is usual with YOLO")
    samples = sorted(pairing.pairs + [(image, "") for image in pairing.lone_images])
    legend = yolo.find_legend(folder, images)
    return _gather(format, pairing, samples, partial(yolo.parse, legend=legend), legend.names)


def _text_format(pairing: Pairing) -> str:
    """KITTI or YOLO, by a vote among the first files that hold anything."""

    def vote(name: str) -> list[bool]:
        with suppress(OSError, LabelError):
            lines = rows(Path(pairing.partner_root, name).read_bytes(), name)
            return [kitti.looks_like(fields) for _, fields in islice(lines, 5)]
        return []

    ballots = islice(filter(None, (vote(name) for _, name in pairing.pairs)), 50)
    votes = [choice for ballot in ballots for choice in ballot]
    return "kitti" if 2 * sum(votes) > len(votes) else "yolo"


def _gather(
    format: str,
    pairing: Pairing,
    samples: list[tuple[str, str]],
    parse: Callable[[bytes, str], Parsed],
    legend: tuple[str, ...] = (),
) -> Annotations:
    """Parse one file for each image."""
    sources = [name and os.path.join(pairing.partner_root, name) for _, name in samples]
    problems = [""] * len(sources)
    sizes, corners, codes, lines, starts = array("f"), array("f"), array("q"), array("q"), [0]
    seen: dict[str, int] = {}
    for index, path in enumerate(sources):
        parsed = Parsed([])
        try:
            if path:
                with open(path, "rb") as file:
                    parsed = parse(file.read(), path)
        except (LabelError, OSError) as error:
            problems[index] = str(error)
        for box in parsed.boxes:
            corners.extend(box.corners)
            codes.append(
                int(box.name) if format == "yolo" else seen.setdefault(box.name, len(seen))
            )
            lines.append(box.line)
        sizes.extend(parsed.size)
        starts.append(len(codes))
    ids = list(range(len(legend) or max(codes, default=-1) + 1)) if format == "yolo" else []
    return Annotations(
        format=format,
        finder=Finder(pairing.image_root),
        images=PathArray([image for image, _ in samples]),
        sources=PathArray(sources),
        problems=PathArray(problems),
        sizes=np.array(sizes, np.float32).reshape(-1, 2),
        starts=np.array(starts, np.int64),
        boxes=np.array(corners, np.float32).reshape(-1, 4),
        codes=np.array(codes, np.int64),
        places=np.array(lines, np.int64),
        names=list(legend or seen or map(str, ids)),
        ids=ids,
        pairing=pairing,
    )
