"""What every kind of source does for a scan: open its parts, check its labels, and write code."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from robustload._datasets.notices import MAX_BAD, Casualties, charge, muted
from robustload._faults.types import LabelError
from robustload._scan.catalog import Samples
from robustload._scan.engine import Scanner
from robustload._scan.layouts.model import Part
from robustload._scan.listening import captured_log
from robustload._scan.snippets import Code

_Opened = TypeVar("_Opened")


class Source(ABC):
    """All the parts of one kind in a scan. They are opened together, so that class ids agree."""

    def __init__(self, scanner: Scanner, parts: list[Part]) -> None:
        self.scanner, self.parts = scanner, parts
        self.findings, self.options, self.tree = scanner.findings, scanner.options, scanner.tree

    @abstractmethod
    def open(self) -> list[Samples]:
        """The samples of each part. No image is decoded yet."""

    @abstractmethod
    def describe(self) -> str:
        """What the parts were taken to be, such as `images with YOLO boxes`."""

    @abstractmethod
    def check(self) -> None:
        """Check the labels, now that the files are read. Each finding has its sample's row."""

    @abstractmethod
    def dataset(self, samples: Samples, code: Code) -> str:
        """The expression that makes a part's dataset."""

    def loader_options(self, samples: Samples, code: Code) -> dict[str, str | None]:
        """The arguments that the part's `DataLoader` needs, as code."""
        return {}

    def single_image(self, samples: Samples, code: Code) -> str | None:
        """The statement that reads the image, if that is all there is."""
        return None

    def opened(self, make: Callable[[], _Opened]) -> _Opened:
        """Make a dataset. What the dataset logs as it opens becomes notes."""
        with captured_log() as notices:
            result = make()
        said = {finding.message for finding in self.findings.items if finding.path is None}
        for notice in notices:
            if notice not in said:
                self.findings.add("notice", None, notice)
        return result

    def within_budget(self, place: str | None, casualties: Iterable[Casualties]) -> bool:
        """Whether a dataset opens with these casualties by default. If not, that is a finding."""
        try:
            with muted():
                charge(casualties, MAX_BAD)
        except LabelError as error:
            self.findings.add("stopped", place, str(error))
            return False
        return True

    def count_classes(self, samples: Samples) -> None:
        """Count the classes of the samples that load, where each sample has one class."""
        lost = self.findings.lost_rows()[samples.part.split]
        rows = enumerate(samples.labels, samples.first_row)
        samples.classes.update(label for row, label in rows if label and row not in lost)


def shared_classes(lists: Iterable[Sequence[Any]]) -> list[Any] | None:
    """One list for all the splits, or `None` if theirs agree. The first split's ids stay."""
    distinct = list(dict.fromkeys(map(tuple, lists)))
    return list(dict.fromkeys(n for names in distinct for n in names)) if distinct[1:] else None
