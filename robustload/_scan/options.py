"""The settings of a scan, and the error for settings that cannot work."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field

from robustload._platform import cores

QUARANTINE_VARIABLE = "ROBUSTLOAD_QUARANTINE_DIR"
FORMATS = ("kitti", "yolo", "voc", "coco", "labelme", "cvat", "yolo-pose", "yolo-seg")
MOST_WORKERS = 1024

PathLike = str | os.PathLike[str]


class UsageError(ValueError):
    """A command or a scan cannot run as it was asked to. The message has the cause and the fix."""


@dataclass(frozen=True, kw_only=True)
class ScanOptions:
    """The options of `robustload scan`, under the names of its flags."""

    masks: PathLike | None = None
    annotations: PathLike | None = None
    format: str | None = None
    root: PathLike | None = None
    image_column: str | int | None = None
    label_column: str | int | Sequence[str | int] | None = None
    label_separator: str | None = None
    encoding: str | None = None
    quarantine_dir: PathLike | None = field(
        default_factory=lambda: os.environ.get(QUARANTINE_VARIABLE) or None
    )
    fresh: bool = False
    thorough: bool = False
    workers: int = field(default_factory=lambda: min(cores(), 32))
    ray: bool = False
    timeout: float = 60.0
    html: PathLike | None = None
    export: PathLike | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.workers, int) or not 0 < self.workers <= MOST_WORKERS:
            raise UsageError(
                f"workers={self.workers!r} is no whole number from 1 to {MOST_WORKERS}."
            )
        if not 0 < self.timeout < 1e6:
            raise UsageError(f"timeout={self.timeout!r} is no number of seconds above 0.")
        if self.masks is not None and self.annotations is not None:
            raise UsageError("give masks or annotations, not both.")
        if self.format is not None and self.annotations is None:
            raise UsageError("--format goes with --annotations.")
        if self.format not in (None, *FORMATS):
            raise UsageError(f"format={self.format!r} is none of {', '.join(FORMATS)}.")


def check_page_file(file: PathLike | None) -> None:
    """Refuse a page that cannot be written before the work, not after it."""
    if file is None:
        return
    if not os.fspath(file).lower().endswith((".html", ".htm")) and os.path.exists(file):
        raise UsageError(f"--html would replace {file}. Name a file that ends in .html.")
    folder = os.path.dirname(os.path.abspath(file))
    if not (os.path.isdir(folder) and os.access(folder, os.W_OK)):
        raise UsageError(f"--html cannot write to the folder {folder}. Make it, or name another.")
