"""An Ultralytics or Roboflow project: a YAML file that says where each split's images lie.

The file's `download` script is never run.
"""

import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from robustload._faults.types import LabelError
from robustload._scan.findings import finding
from robustload._scan.layouts import lists
from robustload._scan.layouts.model import ImageList, Layout, Part
from robustload._scan.layouts.tree import Tree
from robustload._scan.options import UsageError
from robustload._scan.paths import stem, suffix

SUFFIXES = (".yaml", ".yml")
SPLITS = ("train", "val", "valid", "validation", "test")
_LARGEST = 1 << 20


class _Entry(NamedTuple):
    split: str
    text: str
    place: str | None
    """The folder or list that `text` leads to."""


def find_yaml(files: list[str]) -> str | None:
    """The file among these that describes a dataset. `data.yaml` comes first."""
    candidates = [file for file in files if suffix(file) in SUFFIXES]
    for file in sorted(candidates, key=lambda file: stem(file) not in ("data", "dataset")):
        try:
            if not _read(file).keys().isdisjoint(("names", "nc")):
                return file
        except UsageError:
            continue
    return None


def read_project(tree: Tree, file: str, parts_in: Callable[[str], list[Part]]) -> Layout:
    """`parts_in` recognises a split's folder that has no `labels` where Ultralytics looks."""
    keys = _read(file)
    layout = Layout([], "a Roboflow project" if "roboflow" in keys else "an Ultralytics project")
    roots, entries = _places_of(file, keys)
    owners: dict[str, str] = {}

    def parts_at(place: str) -> list[Part]:
        if not os.path.isfile(place):
            return _parts(tree, place, parts_in)
        pieces = lists.of_paths(place, [os.path.dirname(place), *roots])
        return parts_of_list(tree, pieces, parts_in) if any(map(lists.is_found, pieces)) else []

    for split, entry, place in entries:
        if place is None:
            why = f"it gives {entry!r} for {split}, and there is no such folder or list"
            # Roboflow writes a test split into the file whether or not there is one.
            layout.findings.append(
                finding("left-out" if split == "test" else "no-split", file, why)
            )
        elif (owner := owners.setdefault(place, split)) != split:
            why = f"{os.path.basename(file)} gives these images for both {owner} and {split}"
            layout.findings.append(finding("leak", place, why)._replace(twin=place))
        elif parts := parts_at(place):
            layout.parts += [replace(part, split=split, classes=_classes(keys)) for part in parts]
        else:
            layout.findings.append(finding("no-split", place, f"no image of {split} is there"))
    return layout


def split_places(file: str) -> list[tuple[str, str]]:
    """Each split in a YAML file, with each folder or list that it has for its images."""
    return [(split, at) for split, _, at in _places_of(file, _read(file))[1] if at is not None]


def _read(file: str) -> dict[str, Any]:
    # These are slow to import, and most scans have no YAML file.
    from robustload._datasets.annotations.yolo_settings import load_yaml
    from robustload._tables import TextDecoder

    try:
        if os.path.getsize(file) > _LARGEST:
            raise UsageError(f"{file} is over 1 MB, too large for a dataset's YAML file.")
        document = load_yaml(TextDecoder()(Path(file).read_bytes(), file))
    except (OSError, LabelError, yaml.YAMLError, RecursionError) as error:
        raise UsageError(f"{file} cannot be read as YAML: {' '.join(str(error).split())}") from None
    if not isinstance(document, dict) or not any(_entries(document)):
        raise UsageError(f"{file} does not say where the images lie: it has no `train` or `val`.")
    return document


def _entries(keys: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for split in SPLITS:
        value = keys.get(split)
        for entry in value if isinstance(value, list) else [value]:
            if isinstance(entry, str) and entry not in ("", "null", "~"):
                yield split, entry


def _classes(keys: dict[str, Any]) -> tuple[str, ...]:
    found = keys.get("names")
    if isinstance(found, dict):
        found = [found.get(str(number)) for number in range(len(found))]
    usable = isinstance(found, list) and all(isinstance(name, str) and name for name in found)
    return tuple(found or ()) if usable else ()


def _places_of(file: str, keys: dict[str, Any]) -> tuple[list[str], list[_Entry]]:
    """The folders that the file's paths may start from, and where each of its entries leads."""
    home, root = os.path.dirname(file), keys.get("path")
    roots = [*lists.places(root, [home, os.getcwd()]), home] if isinstance(root, str) else [home]
    entries = _entries(keys)
    return roots, [_Entry(s, text, next(lists.places(text, roots), None)) for s, text in entries]


def parts_of_list(
    tree: Tree, pieces: list[ImageList], parts_in: Callable[[str], list[Part]]
) -> list[Part]:
    """The parts for a list of paths. A piece whose folder is absent gives one without samples."""
    return [
        replace(part, listed=listed)
        for listed in pieces
        for part in _parts(tree, listed.folder, parts_in) or [Part("images", listed.folder)]
    ]


def _parts(tree: Tree, folder: str, parts_in: Callable[[str], list[Part]]) -> list[Part]:
    if not (os.path.isdir(folder) and tree.has_images(folder)):
        return []
    for name in lists.IMAGE_FOLDERS:
        before, found, after = os.path.join(folder, "").rpartition(f"{os.sep}{name}{os.sep}")
        labels = os.path.abspath(os.path.join(before, "labels", after))
        if found and os.path.isdir(labels) and ".txt" in map(suffix, tree.others(labels)):
            return [Part("boxes", folder, labels, format="yolo")]
    return parts_in(folder)
