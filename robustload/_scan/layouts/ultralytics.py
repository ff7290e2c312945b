"""An Ultralytics or Roboflow project: a YAML file that says where each split's images lie.

The file's `download` script is never run.
"""

import os
import posixpath
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from robustload._faults.types import LabelError
from robustload._scan.findings import finding
from robustload._scan.layouts import names
from robustload._scan.layouts.lists import read_lines
from robustload._scan.layouts.model import ImageList, Layout, Part
from robustload._scan.layouts.tree import Tree
from robustload._scan.options import UsageError
from robustload._scan.paths import shared_parts, stem, suffix

SUFFIXES = (".yaml", ".yml")
_SPLITS = ("train", "val", "valid", "validation", "test")
_LARGEST = 1 << 20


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
    home, root = os.path.dirname(file), keys.get("path")
    roots = [*_places(root, [home, os.getcwd()]), home] if isinstance(root, str) else [home]
    owners: dict[str, str] = {}
    for split, entry in _entries(keys):
        if (place := next(_places(entry, roots), None)) is None:
            why = f"it gives {entry!r} for {split}, and there is no such folder or list"
            # Roboflow writes a test split into the file whether or not there is one.
            layout.findings.append(
                finding("left-out" if split == "test" else "no-split", file, why)
            )
        elif (owner := owners.setdefault(place, split)) != split:
            why = f"{os.path.basename(file)} gives these images for both {owner} and {split}"
            layout.findings.append(finding("leak", place, why)._replace(twin=place))
        elif parts := _parts(tree, place, roots, parts_in):
            layout.parts += [replace(part, split=split, classes=_classes(keys)) for part in parts]
        else:
            layout.findings.append(finding("no-split", place, f"no image of {split} is there"))
    return layout


def _read(file: str) -> dict[str, Any]:
    # These are slow to import, and most scans have no YAML file.
    from robustload._datasets.annotations.yolo_settings import load_yaml
    from robustload._tables import TextDecoder

    try:
        if os.path.getsize(file) > _LARGEST:
            raise UsageError(f"{file} is over 1 MB, too large for a dataset's YAML file.")
        document = load_yaml(TextDecoder(warn=False)(Path(file).read_bytes(), file))
    except (OSError, LabelError, yaml.YAMLError, RecursionError) as error:
        raise UsageError(f"{file} cannot be read as YAML: {' '.join(str(error).split())}") from None
    if not isinstance(document, dict) or not any(_entries(document)):
        raise UsageError(f"{file} does not say where the images lie: it has no `train` or `val`.")
    return document


def _entries(keys: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for split in _SPLITS:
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


def _places(entry: str, roots: list[str]) -> Iterator[str]:
    """What exists of a path: as written, and then without more and more of its leading folders.

    Roboflow writes `../train/images` for `train/images`, and a project that was moved still has
    the absolute paths of its old home. The folder that names the split is never dropped.
    """
    parts = PurePosixPath(entry.replace("\\", "/")).parts
    last = max((at for at, part in enumerate(parts) if names.role_of(part)), default=len(parts) - 1)
    for start in range(max(last, 0) + 1):
        for root in roots:
            if os.path.exists(place := os.path.abspath(os.path.join(root, *parts[start:]))):
                yield place


def _parts(
    tree: Tree, place: str, roots: list[str], parts_in: Callable[[str], list[Part]]
) -> list[Part]:
    folder, listed = (place, None) if os.path.isdir(place) else _listed_images(place, roots)
    if folder is None or not tree.has_images(folder):
        return []
    before, found, after = os.path.join(folder, "").rpartition(f"{os.sep}images{os.sep}")
    labels = os.path.abspath(os.path.join(before, "labels", after))
    if found and os.path.isdir(labels) and ".txt" in map(suffix, tree.others(labels)):
        return [Part("boxes", folder, labels, format="yolo", listed=listed)]
    return [replace(part, listed=listed) for part in parts_in(folder)]


def _listed_images(file: str, roots: list[str]) -> tuple[str | None, ImageList | None]:
    """The folder that all the images in a list lie in, and the list."""
    lines = read_lines(file) if os.path.isfile(file) else ()
    paths = [PurePosixPath(line.replace("\\", "/")) for line in lines]
    if not paths:
        return None, None
    common = paths[0].parts[: shared_parts(path.parts[:-1] for path in paths)]
    folder = next(_places(posixpath.join("", *common), [os.path.dirname(file), *roots]), None)
    depth = min(len(path.parts) for path in paths) - len(common)
    return folder, ImageList(file, lines, depth)
