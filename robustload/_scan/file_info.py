"""What one look at one file shows, in plain values that travel as JSON."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple


class FileRef(NamedTuple):
    path: str
    mask: bool = False


@dataclass
class FileInfo:
    path: str
    mask: bool
    size: int = 0
    mtime_ns: int = 0
    digest: str = ""
    format: str = ""
    depth: str = ""
    """Such as `8-bit` or `32-bit float`."""
    channels: str = ""
    width: int = 0
    height: int = 0
    """As stored, before the orientation is applied."""
    orientation: int = 1
    low: float | None = None
    high: float | None = None
    """The extremes, for an image of more than 8 bits or with signed samples."""
    notes: list[tuple[str, str]] = field(default_factory=list)
    """The name of a cause, and a message."""
    loss: str | None = None
    """Why no loader can read the file, in a loader's words."""
    keep_out: bool = False
    crashed_in: list[str] = field(default_factory=list)
    deaths: list[dict[str, Any]] = field(default_factory=list)
    """The crash reports of the workers that it ended."""
    values: dict[str, Any] | None = None
    """A mask's `Summary`."""
    lasting: bool = True
    """Another look at the same bytes would show the same."""

    def upright_size(self) -> tuple[int, int]:
        return (self.width, self.height) if self.orientation > 4 else (self.height, self.width)
