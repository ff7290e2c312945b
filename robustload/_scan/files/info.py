"""What decoding one file has shown, in plain values that the scan's cache stores as JSON."""

from typing import Any, NamedTuple

from msgspec import Struct


class FileRef(NamedTuple):
    """A file to be read, as an image or as a mask."""

    path: str
    mask: bool = False


class FileInfo(Struct, omit_defaults=True):
    """The names of the fields are the keys of a cached record. Only add fields, with defaults."""

    path: str
    mask: bool
    size: int = 0
    mtime_ns: int = 0
    digest: str = ""
    """Of the file's bytes, in hexadecimal."""
    fingerprint: str = ""
    """Of the picture, in base64."""
    planes: int = 0
    """The number of channels that `read_image` gives."""
    bands: bool = False
    """The channels are not colours, so the image has no RGB form."""
    format: str = ""
    depth: str = ""
    """Such as `8-bit` or `32-bit float`."""
    channels: str = ""
    width: int = 0
    height: int = 0
    """As stored, before the orientation is applied."""
    orientation: int = 1
    low: int | float | None = None
    high: int | float | None = None
    """The extremes, for an image of more than 8 bits or with signed samples."""
    deep: tuple[int | float, int | float, float, int, int] | None = None
    """For an image of more than 8 bits, the fields of its `DeepImage` after the path."""
    notes: list[tuple[str, str]] = []
    """The name of a cause, and a message."""
    loss: str | None = None
    """Why no loader can read the file, in a loader's words."""
    keep_out: bool = False
    crashed_in: list[str] = []
    deaths: list[dict[str, Any]] = []
    """The crash reports of the workers that the file ended."""
    values: dict[str, Any] | None = None
    """A mask's `Summary`."""
    lasting: bool = True
    """Another look at the same bytes would show the same."""
