"""The folders of a scan, each listed once. What would stop a dataset's own walk is a finding."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field

from robustload._datasets.files import is_image, walk_entries
from robustload._scan.findings import Findings


@dataclass
class Folder:
    """The absolute paths of what lies right in one folder, sorted and without litter."""

    folders: list[str] = field(default_factory=list)
    images: list[str] = field(default_factory=list)
    others: list[str] = field(default_factory=list)
    closed: bool = False
    """The folder cannot be listed."""
    loop: bool = False
    """The folder is a link back to a folder that it lies in, and is not followed."""


class Tree:
    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self._folders: dict[str, Folder] = {}
        self.pipes: set[str] = set()
        """The pipes and devices that have an image's name."""

    def __getitem__(self, path: str) -> Folder:
        if path not in self._folders:
            self._list(path)
        return self._folders[path]

    def below(self, root: str) -> Iterator[tuple[str, Folder]]:
        """`root` and every folder in it, at any depth."""
        pending = [root]
        while pending:
            yield (path := pending.pop()), (folder := self[path])
            pending += reversed(folder.folders)

    def images(self, root: str) -> list[str]:
        """The images at any depth, in `ImageFolder`'s order: by folder, then by name."""
        folders = sorted(self.below(root), key=lambda found: found[0].replace(os.sep, "/"))
        return [image for _, folder in folders for image in folder.images]

    def others(self, root: str) -> list[str]:
        return [other for _, folder in self.below(root) for other in folder.others]

    def has_images(self, root: str) -> bool:
        return any(folder.images for _, folder in self.below(root))

    def filled(self, root: str) -> list[str]:
        """The folders right in `root` that have images, at any depth."""
        return list(filter(self.has_images, self[root].folders))

    def is_closed(self, root: str) -> bool:
        """Whether any folder in `root` cannot be listed, which stops a dataset from opening."""
        return any(folder.closed for _, folder in self.below(root))

    def _list(self, root: str) -> None:
        listed = {root: Folder()}
        skipped: list[tuple[str, OSError | None]] = []
        odd: list[tuple[str, str]] = []
        homes = {"": root}
        for name, entry, is_folder in walk_entries(root, lambda *why: skipped.append(why)):
            folder = listed[home := homes[name.rpartition("/")[0]]]
            if is_folder:
                folder.folders.append(entry.path)
                listed[entry.path], homes[name] = Folder(), entry.path
                continue
            # Unlike an entry's own tests, those of os.path never raise on a link to itself.
            regular = os.path.isfile(entry) if entry.is_symlink() else entry.is_file()
            if is_image(entry.name):
                folder.images.append(entry.path)
                if not regular and os.path.exists(entry):
                    self.pipes.add(entry.path)
            elif regular:
                folder.others.append(entry.path)
            else:
                odd.append((home, entry.path))
        new = {path: folder for path, folder in listed.items() if path not in self._folders}
        for path, error in (why for why in skipped if why[0] in new):
            if error is None:
                new[path].loop = True
                self._findings.add("left-out", path, "it links back to a folder that it lies in")
            else:
                new[path].closed = True
                why = f"the folder cannot be listed: {error.strerror}"
                self._findings.add("inaccessible", path, why)
        for path in (path for home, path in odd if home in new):
            self._findings.add("left-out", path, "it is a pipe, a device or a broken link")
        for folder in new.values():
            for paths in (folder.folders, folder.images, folder.others):
                paths.sort()
        self._folders.update(new)
