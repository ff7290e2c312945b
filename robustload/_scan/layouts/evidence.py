"""Tell labels from other files by a glance at their content. The datasets do the real reading."""

import os
import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice

from robustload._scan.layouts import names
from robustload._scan.layouts.model import Kind
from robustload._scan.layouts.tree import Tree
from robustload._scan.paths import stem, suffix

_GLANCE = 1 << 16
_TRIED = 20
_FEW = 8
"""A sample has no more files than this, and a dataset no fewer samples."""
_OF_ONE_IMAGE = {
    ".txt": re.compile(rb"^[^\s]+(?:[ \t,;]+-?[\d.,]+(?:[eE][-+]?\d+)?){4}", re.M),
    ".xml": re.compile(rb"<annotation[\s>]"),
    ".json": re.compile(rb'"shapes"\s*:'),
}
_OF_ALL_IMAGES = {
    ".json": re.compile(rb'"(?:file_name|coco_url|category_id)"\s*:'),
    ".xml": re.compile(rb"<annotations[\s>].*<image\s", re.S),
}
_MASK_WORD = re.compile(r"[-_.](?:mask|gt|seg|segmentation|label)$|^(?:mask|gt)[-_]", re.I)
_GRIDS = (".npy", ".csv", ".tsv", ".txt")


def _shows(path: str, patterns: dict[str, re.Pattern[bytes]]) -> bool:
    """Whether the start or the end of a file has the pattern for its extension, in any encoding."""
    if (pattern := patterns.get(suffix(path))) is not None:
        with suppress(OSError), open(path, "rb") as file:
            ends = file.read(_GLANCE)
            file.seek(max(file.seek(0, os.SEEK_END) - _GLANCE, len(ends)))
            return pattern.search((ends + file.read()).replace(b"\0", b"")) is not None
    return False


def is_document(path: str) -> bool:
    """Whether a file annotates many images, as a COCO or a CVAT file does."""
    return _shows(path, _OF_ALL_IMAGES)


def _any_boxes(files: list[str]) -> bool:
    files = [file for file in files if suffix(file) in _OF_ONE_IMAGE]
    for step in (len(files) // _TRIED + 1, 1):  # many files may be empty, for background images
        filled = (file for file in files[::step] if os.path.isfile(file) and os.path.getsize(file))
        if any(_shows(file, _OF_ONE_IMAGE) for file in islice(filled, _TRIED)):
            return True
    return False


def labels_in(tree: Tree, folder: str) -> Kind | None:
    """Whether a folder whose name promises labels holds boxes, masks or neither."""
    images, others = tree.images(folder), tree.others(folder)
    grids = [path for path in others if suffix(path) in _GRIDS]
    named_masks = "mask" in os.path.basename(folder).lower()
    if len(others) >= len(images) / 2 and not (named_masks and grids) and _any_boxes(others):
        return "boxes" if not images or len(others) >= len(images) - 1 else "masks"
    return "masks" if images or any(named_masks or suffix(g) == ".npy" for g in grids) else None


def folders_hold(tree: Tree, root: str) -> Kind:
    """Whether each folder in `root` is a class, one image, or one sample of several files."""
    folders = tree.filled(root)
    held = [tuple(map(stem, tree[folder].folders + tree[folder].images)) for folder in folders]

    def in_most(found: Iterable[bool]) -> bool:
        return sum(found) >= 0.9 * len(folders)

    def has_image_and_label(own: tuple[str, ...]) -> bool:
        return len(own) <= _FEW and len(set(map(names.holds_labels, own))) == 2

    if len(folders) > 1 and in_most(map(has_image_and_label, held)):
        return "cases"
    if len(folders) < _FEW:
        return "classes"
    if in_most(len(tree.images(folder)) == 1 for folder in folders):
        return "images"
    # `left.png` and `right.png` in every folder. The images of a class are merely numbered.
    usual = Counter(held).most_common(1)[0][0]
    roles = {re.sub(r"\d+", "", name) for name in usual if not names.role_of(name)}
    alike = 1 < len(roles) <= _FEW and in_most(own == usual for own in held)
    return "cases" if alike else "classes"


def labels_among_images(tree: Tree, folder: str) -> Kind | None:
    """Whether the images in a folder have their boxes or their masks right beside them."""
    images, others = tree.images(folder), tree.others(folder)
    masks = [image for image in images if _MASK_WORD.search(stem(image))]
    if not (others or masks):
        return None
    stems = {os.path.splitext(image)[0] for image in images}
    beside = [other for other in others if os.path.splitext(other)[0] in stems]
    flat = not tree[folder].folders
    if (flat or 2 * len(beside) >= len(images)) and _any_boxes(beside):
        return "boxes"
    owners = (os.path.join(os.path.dirname(m), _MASK_WORD.sub("", stem(m))) for m in masks)
    return "masks" if 3 * sum(owner in stems for owner in owners) >= len(images) > 0 else None
