"""Paths as a scan takes and compares them. Two paths may lie on different drives."""

import os
from collections.abc import Iterable, Sequence
from itertools import takewhile

_FOREIGN = {
    "NIfTI": (".nii", ".nii.gz"),
    "DICOM": (".dcm", ".dicom", ".ima"),
    "volume": (".mha", ".mhd", ".nrrd", ".mgz"),
    "audio": (".wav", ".flac", ".mp3", ".ogg", ".opus", ".m4a", ".aif", ".aiff", ".sph"),
    "video": (".mp4", ".avi", ".mov", ".mkv", ".webm"),
    "array": (".npy", ".npz", ".h5", ".hdf5", ".mat", ".pt", ".fits"),
    "archive": (".parquet", ".arrow", ".tfrecord", ".tar"),
}

USE_FACTORY = (
    "To scan such data, name the Dataset that reads it: robustload scan module:factory, or "
    "robustload.scan(dataset)."
)


def foreign_kind(path: str) -> str | None:
    """`"NIfTI"`, `"audio"` and the like, for data that only the user's own code can read."""
    name = path.lower()
    return next((kind for kind, suffixes in _FOREIGN.items() if name.endswith(suffixes)), None)


def absolute(path: str | os.PathLike[str]) -> str:
    return os.path.abspath(os.path.expanduser(path))


def is_within(path: str, folder: str) -> bool:
    """Whether the absolute `path` is `folder` or lies below that folder."""
    inner, outer = (os.path.normcase(os.path.join(name, "")) for name in (path, folder))
    return inner.startswith(outer)


def common_folder(paths: Iterable[str]) -> str:
    """The longest path that all `paths` start with, or `""` if there is none."""
    try:
        return os.path.commonpath(list(paths))
    except ValueError:
        return ""


def shared_parts(paths: Iterable[Sequence[str]]) -> int:
    """How many leading parts all these split paths have in common."""
    return sum(1 for _ in takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False)))


def stem(path: str) -> str:
    return os.path.splitext(os.path.basename(path))[0]


def suffix(path: str) -> str:
    return os.path.splitext(path)[1].lower()
