"""What a recognised layout is: the parts that a scan opens, each as one dataset."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import PurePath
from typing import Any, Literal

from robustload._scan.findings import Finding

Kind = Literal["classes", "images", "table", "masks", "boxes", "dataset"]


@dataclass(frozen=True)
class ImageList:
    """A text file that names the images of one split, one to a line."""

    file: str
    lines: tuple[str, ...]
    depth: int = 0
    """How many of a path's last parts identify an image. 0: a line is a name without extension."""

    @cached_property
    def keys(self) -> Mapping[object, str]:
        """Each line, under the key of the image that the line names."""
        return {self.key_of(line) if self.depth else line: line for line in self.lines}

    def key_of(self, image: str) -> object:
        path = PurePath(image.replace("\\", "/"))
        return path.parts[-self.depth :] if self.depth else path.stem

    def __contains__(self, image: str) -> bool:
        return self.key_of(image) in self.keys


@dataclass(frozen=True)
class Part:
    kind: Kind
    source: Any
    """A folder of images, one image, a table's file, a DataFrame, or a maker of a dataset."""
    partner: str = ""
    """The folder of masks, or the folder or file of annotations."""
    split: str = ""
    """The name of the split, as the project spells it."""
    format: str | None = None
    """The annotations' format, where the layout or the user states it."""
    classes: tuple[str, ...] = ()
    """The names in an Ultralytics project's YAML file."""
    listed: ImageList | None = None
    """Where the split is only some of the folder's images."""


@dataclass
class Layout:
    parts: list[Part]
    project: str = ""
    """The convention that the project follows, such as `an Ultralytics project`."""
    findings: list[Finding] = field(default_factory=list)
    """What the project names and lacks."""
