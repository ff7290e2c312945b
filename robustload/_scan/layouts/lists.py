"""Text files that list the images of a split: by path, as Darknet's do, or by stem, as VOC's do."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from robustload._datasets.files import is_image
from robustload._scan.layouts import names
from robustload._scan.layouts.model import ImageList
from robustload._scan.options import UsageError
from robustload._scan.paths import shared_parts

ENCODING = "utf-8-sig"
"""The suggested code reads a list again, so both read it in this one way."""
IMAGE_FOLDERS = ("images", "JPEGImages")
"""YOLO's programs find an image's label file by putting `labels` in the place of one of these."""

_GLANCE = 1 << 14
_CELLS = re.compile(r"^[^/]*[ ,;|\t]")


def of_stems(file: str) -> ImageList:
    return ImageList(file, _read(file))


def of_paths(file: str, roots: list[str]) -> list[ImageList]:
    """The list, in one piece for each folder of images. Its paths start from one of `roots`."""
    groups = defaultdict[tuple[str, ...], dict[int, tuple[str, ...]]](dict)
    paths = {number: PurePosixPath(line).parts for number, line in _read(file).items()}
    ends = {n: max(map(_after_images, enumerate(p[:-1])), default=0) for n, p in paths.items()}
    apart = all(ends.values())
    for number, parts in paths.items():
        groups[parts[: ends[number] if apart else parts[:1] == ("/",)]][number] = parts
    pieces = []
    for group in groups.values():
        start = shared_parts(parts[:-1] for parts in group.values())
        written = str(PurePosixPath(*next(iter(group.values()))[:start]))
        absent = os.path.abspath(os.path.join(roots[0], written))
        tried = [
            ImageList(file, {n: _join(at, p[start:]) for n, p in group.items()}, at, written)
            for at in dict.fromkeys([*places(written, roots), absent])
        ]
        pieces.append(next((one for one in tried if is_found(one)), tried[-1]))
    return pieces


def is_found(listed: ImageList) -> bool:
    return any(map(os.path.lexists, listed.lines.values()))


def has_paths(file: str, roots: list[str]) -> bool:
    """Whether a file starts with an image's path on most lines, and with no label beside it."""
    try:
        with open(file, "rb") as opened:
            start = opened.read(_GLANCE).replace(b"\0", b"").decode(ENCODING, "ignore")
    except OSError:
        return False
    lines = list(filter(None, map(_tidy, start.splitlines())))
    paths = [
        line
        for line in filter(is_image, lines)
        if not _CELLS.match(line) or any(os.path.exists(os.path.join(r, line)) for r in roots)
    ]
    return 2 * len(paths) > len(lines)


def places(entry: str, roots: list[str]) -> Iterator[str]:
    """What exists of a path: as written, and then without more and more of its leading folders.

    Roboflow writes `../train/images` for `train/images`, and a project that was moved still has
    the absolute paths of its old home. The folder that names the split is never dropped.
    """
    parts = PurePosixPath(entry.replace("\\", "/")).parts
    last = max((at for at, part in enumerate(parts) if names.role_of(part)), default=len(parts) - 1)
    for start in range(max(last, 0) + 1):
        for root in roots:
            if os.path.exists(place := _join(root, parts[start:])):
                yield place


def _after_images(step: tuple[int, str]) -> int:
    return step[0] + 1 if step[1] in IMAGE_FOLDERS else 0


def _join(folder: str, parts: tuple[str, ...]) -> str:
    return os.path.abspath(os.path.join(folder, PurePosixPath(*parts)))


def _tidy(line: str) -> str:
    return line.strip().strip('"').replace("\\", "/")


def _read(file: str) -> dict[int, str]:
    """Each line that is not blank, under its number."""
    try:
        text = Path(file).read_text(ENCODING)
    except OSError as error:
        raise UsageError(f"cannot read the list of images {file}: {error.strerror}.") from None
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise UsageError(f"the list of images {file} is not UTF-8. Save it as UTF-8.")
    return {n: line for n, line in enumerate(map(_tidy, text.split("\n")), 1) if line}
