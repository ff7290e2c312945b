"""What a YOLO dataset says about itself: its class names, and whether its lines hold keypoints.

That is in a list of names or in Ultralytics' YAML file, near the labels.
"""

import os
import re
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from robustload._datasets.files import is_litter
from robustload._datasets.notices import notice, some
from robustload._faults.types import LabelError
from robustload._labels.table import parse_whole
from robustload._tables import TextDecoder, label_error, tidy

NAME_LISTS = frozenset({"classes.txt", "_classes.txt", "labels.txt", "obj.names.txt"})
_TYPES = (".names", ".yaml", ".yml")
MOST_CLASSES = 100_000
ANY_KEYPOINTS = -1
_KEYS = re.compile(r"""(?:^|[{,])[ \t\xa0"']*+(?:names|nc|kpt_shape)\b""", re.I | re.M)
_MODEL = re.compile(r"^backbone:", re.M)
"""A model's YAML file has an `nc` too, which says nothing about the data."""


class Settings(NamedTuple):
    path: str = ""
    """The file that gives the classes."""
    class_count: int = 0
    """The number of classes, or 0 if that is not known."""
    names: tuple[str, ...] = ()
    """In a list of names an id is the number of a line, so a blank line is an empty name."""
    keypoint_values: int = 0
    """How many numbers follow each box, or `ANY_KEYPOINTS`."""


def find_settings(annotations: str, images: str, decode: TextDecoder) -> Settings:
    """Search with the labels, above them (`labels/train`, `train/labels`) and with the images.

    The nearest file that names the classes wins, or else the nearest that counts them.
    """
    folder = Path(annotations)
    depth = 2 if "labels" in (folder.name.lower(), folder.parent.name.lower()) else 1
    found: list[Settings] = []
    named: list[Settings] = []
    for place in dict.fromkeys((folder, *folder.parents[:depth], Path(images))):
        here = [_read(path, decode, strict=not named) for path in _candidates(place)]
        found += here
        named = named or [settings for settings in here if settings.names]
    keypoint_values = next((s.keypoint_values for s in found if s.keypoint_values), 0)
    best = named or [settings for settings in found if settings.class_count]
    if len({(settings.class_count, settings.names) for settings in best}) > 1:
        paths = some([settings.path for settings in best])
        notice(f"{paths} disagree on the class names, so none is used. Pass classes=[...].")
        best = []
    return (best[0] if best else Settings())._replace(keypoint_values=keypoint_values)


def _candidates(folder: Path) -> list[Path]:
    names = sorted(os.listdir(folder) if os.access(folder, os.R_OK) else [])
    names = [name for name in names if name.lower() in NAME_LISTS or name.lower().endswith(_TYPES)]
    paths = [folder / name for name in names if not is_litter(name)]
    return [path for path in paths if os.path.isfile(path) and os.access(path, os.R_OK)]


def _read(path: Path, decode: TextDecoder, strict: bool) -> Settings:
    """What one file says. Unless `strict`, a file that cannot be read says nothing."""
    try:
        text = decode.read(str(path))
        if strict and not text.strip():
            notice(f"{path} is empty, so it gives no class names")
        if path.suffix.lower() in (".yaml", ".yml"):
            return _from_yaml(text, path)
    except LabelError:
        if strict:
            raise
        return Settings()
    names = tuple(map(tidy, text.split("\n")))
    names = names[: max((line for line, name in enumerate(names, 1) if name), default=0)]
    if not any(name and following for name, following in pairwise(names)) and all(names[:1]):
        names = tuple(filter(None, names))  # The whole file is double-spaced.
    return Settings(str(path), len(names), names)


def load_yaml(text: str) -> Any:
    """The base loader builds no objects, and keeps a class called "no" or "null" as text."""
    return yaml.load(text.replace("\xa0", " ").expandtabs(2), yaml.BaseLoader)


def _from_yaml(text: str, path: Path) -> Settings:
    if not _KEYS.search(text) or _MODEL.search(text):
        return Settings()
    try:
        document = load_yaml(text)
    except (yaml.YAMLError, RecursionError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
        problem = " ".join(f"is not valid YAML: {cause}".split())
        raise label_error(f"{path} has the class names, but {problem}") from None
    items = document.items() if isinstance(document, dict) else ()
    keys = {key.lower(): value for key, value in items if value not in ("", "null", "~")}
    names, count = _names(keys.get("names", []), path), parse_whole(keys.get("nc"))
    if names and count not in (None, len(names)):
        notice(f"{path}: `nc` is not the number of `names`. The {len(names)} names are used.")
    if not names and count is not None and not (type(count) is int and 0 < count <= MOST_CLASSES):
        raise label_error(f"{path}: `nc` must be a whole number from 1 to {MOST_CLASSES}.")
    keypoint_values = _keypoint_values(keys["kpt_shape"], path) if "kpt_shape" in keys else 0
    return Settings(str(path), len(names) or count or 0, names, keypoint_values)


def _names(names: Any, path: Path) -> tuple[str, ...]:
    if isinstance(names, dict):
        names = [names.get(str(index)) for index in range(len(names))]
    if not isinstance(names, list) or not all(isinstance(name, str) and name for name in names):
        raise label_error(f"{path}: `names` must list the class names, or number them from 0.")
    return tuple(map(tidy, names))


def _keypoint_values(shape: Any, path: Path) -> int:
    match list(map(parse_whole, shape)) if isinstance(shape, list) else None:
        case [int(count), 2 | 3 as each] if count > 0:
            return count * int(each)
    raise label_error(f"{path}: `kpt_shape` must be [the number of keypoints, 2 or 3].")
