"""What every kind of source does for a scan: open its parts, check its labels, and write code."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from robustload._datasets.notices import MAX_BAD, Casualties, charge, muted
from robustload._datasets.splits import SplitsDisagree
from robustload._faults.types import LabelError
from robustload._scan.catalog import OpenPart
from robustload._scan.files.info import FileInfo
from robustload._scan.layouts.model import Part
from robustload._scan.listening import captured_log
from robustload._scan.project import Project
from robustload._scan.sources.snippets import Code

_Made = TypeVar("_Made")
MOST_VALUES = 4096
"""Distinct label values that a tally lists."""


class Source(ABC):
    """All the parts of one kind in a scan. They are opened together, so that class ids agree."""

    title: str
    """What the parts were taken to be, such as `images with YOLO boxes`."""

    def __init__(self, project: Project, parts: list[Part]) -> None:
        self.project, self.parts = project, parts
        self.findings, self.options, self.tree = project.findings, project.options, project.tree
        self.classes: list[Any] | None = None
        """The `classes=` that every part needs, where their ids would differ without."""
        self.asked: list[Any] | None = None
        """The classes that a part has asked for, to agree with a split that lies beside it."""
        self.opened = self.open()

    def __str__(self) -> str:
        splits = list(dict.fromkeys(part.split for part in self.parts if part.split))
        where = f", in the split{'s' * (len(splits) > 1)} {', '.join(splits)}" if splits else ""
        return self.title + where

    @abstractmethod
    def open(self) -> list[OpenPart]:
        """The samples of each part. No image is decoded yet."""

    def see(self, info: FileInfo) -> None:  # noqa: B027
        """Take note of an image or a mask that has been read."""

    def check(self) -> None:  # noqa: B027
        """Check the labels, now that the files are read. Each finding has its sample's row."""

    @abstractmethod
    def dataset(self, opened: OpenPart, code: Code) -> str:
        """The expression that makes a part's dataset."""

    def loader_options(self, opened: OpenPart, code: Code) -> dict[str, str | None]:
        """The arguments that the part's `DataLoader` needs, as code."""
        return {}

    def single_image(self, opened: OpenPart, code: Code) -> str | None:
        """The statement that reads the image, if that is all there is."""
        return None

    def noting(self, make: Callable[[], _Made]) -> _Made:
        """Make a dataset. What the dataset logs as it opens becomes notes."""
        with captured_log() as notices:
            result = make()
        said = {finding.message for finding in self.findings.items if finding.path is None}
        for notice in notices:
            if notice not in said:
                self.findings.add("notice", None, notice)
        return result

    def with_classes(self, make: Callable[..., _Made]) -> _Made:
        """Make a dataset with `self.classes`, or else with those that it asks for."""
        try:
            return make(classes=self.classes)
        except SplitsDisagree as error:
            self.asked = error.classes
            return make(classes=error.classes)

    def shared_classes(self, lists: Iterable[Sequence[Any]]) -> list[Any] | None:
        """One list for all the splits, or `None` if they need none. The first split's ids stay."""
        distinct = list(dict.fromkeys(map(tuple, lists)))
        union = list(dict.fromkeys(name for names in distinct for name in names))
        return union if distinct[1:] else self.asked

    def classes_argument(self, code: Code) -> str | None:
        if not self.classes:
            return None
        code.define(f"classes = {self.classes!r}")
        return "classes"

    def within_budget(self, place: str | None, casualties: Iterable[Casualties]) -> bool:
        """Whether a dataset opens with these casualties by default. If not, that is a finding."""
        try:
            with muted():
                charge(casualties, MAX_BAD)
        except LabelError as error:
            self.findings.add("stopped", place, str(error))
            return False
        return True

    def count_classes(self, opened: OpenPart) -> None:
        """Count the classes of the samples that load, where each sample has one class."""
        lost = self.findings.lost_rows()[opened.part.split]
        opened.classes.update(s.label for s in opened.samples if s.label and s.row not in lost)
