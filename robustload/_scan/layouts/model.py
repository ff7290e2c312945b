"""What a recognised layout is: the parts that a scan opens, each as one dataset."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from robustload._scan.findings import Finding
from robustload._scan.paths import stem

Kind = Literal["classes", "images", "cases", "table", "masks", "boxes", "dataset"]
"""`"cases"` has a folder for each sample, with several files in it."""
Places = tuple[str, str]
"""Where the images lie, and where their masks or annotations do."""


@dataclass(frozen=True)
class ImageList:
    """A text file that names the images of one split, one to a line."""

    file: str
    lines: Mapping[int, str]
    """Under each line's number, the key of its image: the absolute path, or else the stem."""
    folder: str = ""
    """In a list of paths: the folder that all the images lie in."""
    written: str = ""
    """That folder, as the list spells it."""

    @cached_property
    def _keys(self) -> set[str]:
        return set(self.lines.values())

    def key_of(self, image: str) -> str:
        return image if self.folder else stem(image)

    def __contains__(self, image: str) -> bool:
        return self.key_of(image) in self._keys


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

    @property
    def places(self) -> Places:
        return self.source, self.partner

    def has(self, image: str) -> bool:
        """Whether one of the folder's images belongs to this part."""
        return self.listed is None or image in self.listed


@dataclass
class Layout:
    parts: list[Part]
    project: str = ""
    """The convention that the project follows, such as `an Ultralytics project`."""
    findings: list[Finding] = field(default_factory=list)
    """What the project names and lacks."""
