"""The plain records that a scan gives to Python, and that `--json` prints."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from robustload._scan.causes import Severity
from robustload._scan.terminal import printable, with_path

FORMAT = 1
"""That of `--json`."""
NO_SAMPLE = "In no sample"
_MOST_STRAYS = 20


@dataclass(frozen=True)
class ScanFinding:
    """One finding, as `ScanResult.findings` and `--json` give it."""

    cause: str
    severity: Severity
    """`"error"` (costs a sample), `"warning"` or `"note"`."""
    path: str | None
    message: str
    label: str | None
    row: int | None = None
    """The sample's position in its table or dataset, from 0."""
    split: str | None = None
    twin: str | None = None
    """The other file of a duplicate or a leak, whose place is `twin_row` in `twin_split`."""
    twin_row: int | None = None
    twin_split: str | None = None
    partner: str | None = None
    """The sample's other file: the mask or annotation of an image, or the image of those."""


@dataclass(frozen=True)
class LeftOut:
    """A sample, a box or a file that an export does not have."""

    path: str | None
    reason: str
    """The title of the finding, such as `Truncated`."""
    message: str
    split: str | None = None
    row: int | None = None


@dataclass(frozen=True)
class Export:
    """What an export has made, and what it has left out."""

    directory: str
    paths: list[str]
    """What stands in the export for each path that was scanned, or for each DataFrame."""
    samples: int
    left_out: list[LeftOut]
    notes: list[str]

    def lines(self, short: Callable[[str | None], str], everything: bool) -> Iterator[str]:
        """This is the only record, so each sample is named. `short` shortens the paths."""
        yield f"Exported {self.samples:,} sample{'s' * (self.samples != 1)} to {self.directory}"
        yield from (f"  {path}" for path in self.paths if path != self.directory)
        groups = defaultdict[str, list[LeftOut]](list)
        for one in self.left_out:
            groups[one.reason].append(one)
        for reason, group in groups.items():
            shown = group if everything or reason != NO_SAMPLE else group[:_MOST_STRAYS]
            yield f"Left out: {reason} ({len(group):,})"
            for one in shown:
                path, message = short(one.path), short(one.message.partition("\n")[0])
                yield f"  {with_path(path, message)}"
            if len(shown) < len(group):
                yield f"  ... and {len(group) - len(shown):,} more; --all lists them"
        yield from self.notes

    def __repr__(self) -> str:
        return "\n".join(map(printable, self.lines(lambda text: text or "", everything=False)))
