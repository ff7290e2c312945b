"""List a folder as the datasets do, but go on past what would stop them, and say what that was."""

import os
from dataclasses import dataclass, field

from robustload._datasets.files import is_image, is_litter
from robustload._scan.findings import Findings


@dataclass
class Listing:
    images: list[str] = field(default_factory=list)
    others: list[str] = field(default_factory=list)
    folders: list[str] = field(default_factory=list)
    """Those right below the root."""
    safe: bool = True
    """Every folder could be listed, and nothing but an image is a pipe that blocks its reader."""


def list_folder(root: str, findings: Findings) -> Listing:
    listing = Listing()
    pending = [(root, frozenset[str]())]
    while pending:
        folder, above = pending.pop()
        if (real := os.path.realpath(folder)) in above:
            findings.add("left-out", folder, "it links back to a folder that it lies in")
            continue
        try:
            with os.scandir(folder) as found:
                entries = [entry for entry in found if not is_litter(entry.name)]
        except OSError as error:
            findings.add("inaccessible", folder, f"the folder cannot be listed: {error.strerror}")
            listing.safe = False
            continue
        for entry in entries:
            # Unlike an entry's own tests, those of os.path never raise on a link to itself.
            linked = entry.is_symlink()
            if os.path.isdir(entry) if linked else entry.is_dir():
                pending.append((entry.path, above | {real}))
                if folder == root:
                    listing.folders.append(entry.path)
            elif is_image(entry.name):
                listing.images.append(entry.path)
            elif os.path.isfile(entry) if linked else entry.is_file():
                listing.others.append(entry.path)
            else:
                findings.add("left-out", entry.path, "it is a pipe, a device or a broken link")
                listing.safe &= not entry.name.lower().endswith((".txt", ".xml", ".json"))
    listing.images.sort()
    return listing
