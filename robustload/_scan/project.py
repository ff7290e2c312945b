"""All that one scan knows, and the places that it has read and so never writes in."""

import os
from collections.abc import Iterable

from robustload._faults.file_state import stamp_of
from robustload._scan.catalog import Catalog
from robustload._scan.findings import Findings
from robustload._scan.layouts.tree import Tree
from robustload._scan.options import PathLike, ScanOptions, UsageError
from robustload._scan.paths import is_within


class Project:
    def __init__(self, findings: Findings, options: ScanOptions) -> None:
        self.findings, self.options = findings, options
        self.tree, self.catalog = Tree(findings), Catalog([])
        self.given: list[str] = []
        """The files and folders that the user has named."""
        self.folders: list[str] = []
        """The folders that were given, and those of the images and labels."""
        self._real_places: set[str] = set()
        self._stamps: dict[str, object] = {}

    def protect(self, places: Iterable[str]) -> None:
        """Refuse to go on if the quarantine, the page or the export would lie in these places."""
        self._real_places.update(map(os.path.realpath, places))
        for name in ("quarantine_dir", "html", "export"):
            if (path := getattr(self.options, name)) is not None:
                self.keep_outside(f"--{name.replace('_', '-')}", path)

    def keep_outside(self, flag: str, path: PathLike, more: Iterable[str] = ()) -> None:
        if folder := self.data_around(path, more):
            raise UsageError(
                f"{flag} {path} lies inside the data in {folder}, and a scan never writes there. "
                "Name a place outside it."
            )

    def data_around(self, path: PathLike, more: Iterable[str] = ()) -> str | None:
        """The outermost folder of the data, or among `more`, that `path` lies in."""
        real = os.path.realpath(os.path.expanduser(path))
        around = (place for place in (*self._real_places, *more) if is_within(real, place))
        return min(around, key=len, default=None)

    def watch(self, files: Iterable[str]) -> None:
        """Note the state of the files whose entries an export will pick by their positions."""
        self._stamps.update({file: stamp_of(file) for file in files})

    def check_unchanged(self) -> None:
        for file in (file for file, stamp in self._stamps.items() if stamp_of(file) != stamp):
            raise UsageError(f"{file} has changed since the scan. Scan again, and export that.")
