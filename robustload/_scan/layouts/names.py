"""What the name of a folder or file says: which split it holds, and whether images or labels."""

import os
import re
from functools import cache

from robustload._datasets.splits import ROLE_OF_WORD, words
from robustload._datasets.splits import role_of as role_of

_IMAGE_WORDS = {
    *("image", "images", "img", "imgs", "jpegimages", "pngimages", "leftimg", "photos"),
    *("pictures", "frames", "rgb", "input", "inputs", "data"),
}
_LABEL_WORDS = {
    *("label", "labels", "annotation", "annotations", "annot", "anno", "ann", "anns"),
    *("xml", "xmls", "json", "jsons", "labelme"),
    *("mask", "masks", "gt", "groundtruth", "truth", "seg", "segmentation", "segmentations"),
    *("target", "targets", "trimaps"),
}
_FILLERS = {"set", "dataset", "split", "dir", "folder", *_IMAGE_WORDS}


@cache
def rank_of(split: str) -> int:
    """Sorts splits: training, those of no known role, validation, test."""
    return ("train", None, "val", "test").index(role_of(split))


def other_words(path: str) -> tuple[str, ...]:
    """What a name says beside its split. `cars_train` and `cars_test` say the same."""
    return tuple(w for w in words(path) if w not in ROLE_OF_WORD and w not in _FILLERS)


def split_in(path: str) -> str:
    """The split that a file is named for: `train2017` for `instances_train2017.json`."""
    name = os.path.splitext(os.path.basename(path))[0]
    return next(filter(role_of, re.split(r"[_. ]+", name)), "")


def holds_images(path: str) -> bool:
    return not _IMAGE_WORDS.isdisjoint(words(path)) and not holds_labels(path)


def holds_labels(path: str) -> bool:
    return not _LABEL_WORDS.isdisjoint(words(path))


def without_union(names: list[str]) -> list[str]:
    """Without `trainval`, where `train` and `val` are there as well."""
    apart = [name for name in names if "trainval" not in words(name)]
    return apart if {"train", "val"} <= set(map(role_of, apart)) else names
