"""The settings of a scan, and the error for settings that cannot work."""

from dataclasses import dataclass


class UsageError(ValueError):
    """A command or a scan cannot run as it was asked to. The message has the cause and the fix."""


@dataclass(frozen=True)
class ScanOptions:
    """The options of `robustload scan`, under the names of its flags."""

    masks: str | None
    annotations: str | None
    format: str | None
    root: str | None
    image_column: str | None
    label_column: list[str] | None
    quarantine_dir: str | None
    fresh: bool
    thorough: bool
    workers: int
    ray: bool
    timeout: float
    html: str | None
