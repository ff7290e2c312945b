"""An Ultralytics or Roboflow project: a YAML file that says where each split's images lie.

The file's `download` script is never run.
"""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from robustload._faults.types import LabelError
from robustload._scan.layouts import lists
from robustload._scan.options import UsageError
from robustload._scan.paths import stem, suffix

SUFFIXES = (".yaml", ".yml")
SPLITS = ("train", "val", "valid", "validation", "test")
_LARGEST = 1 << 20


class Entry(NamedTuple):
    split: str
    text: str
    place: str | None
    """The folder or list that `text` leads to."""


class DataFile(NamedTuple):
    project: str
    """Whose convention the file follows."""
    roots: list[str]
    """The folders that its paths may start from."""
    entries: list[Entry]
    classes: tuple[str, ...]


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


def read(file: str) -> DataFile:
    """What a YAML file says. Raises `UsageError` unless it gives the images of some split."""
    keys = _read(file)
    home, root = os.path.dirname(file), keys.get("path")
    roots = [*lists.places(root, [home, os.getcwd()]), home] if isinstance(root, str) else [home]
    entries = [Entry(s, text, next(lists.places(text, roots), None)) for s, text in _entries(keys)]
    project = "a Roboflow project" if "roboflow" in keys else "an Ultralytics project"
    return DataFile(project, roots, entries, _classes(keys))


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
