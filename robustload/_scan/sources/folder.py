"""Scan a folder of images, with or without a folder per class, or a single file."""

import os
import sys

from robustload._scan import snippet
from robustload._scan.engine import Scanner
from robustload._scan.file_info import FileRef
from robustload._scan.options import UsageError
from robustload._scan.sources.listing import list_folder


def scan(scanner: Scanner, path: str) -> None:
    if os.path.isdir(path):
        _scan_folder(scanner, path)
        return
    scanner.findings.root = os.path.dirname(path)
    scanner.protect([path])
    scanner.files([FileRef(path)])
    _read_one(scanner)


def _scan_folder(scanner: Scanner, root: str) -> None:
    findings = scanner.findings
    findings.root = root
    listing = list_folder(root, findings)
    scanner.protect([root, *listing.folders])
    if not listing.images and listing.safe:
        raise UsageError(f"there is no file with an image's extension in {root}.")
    for path in listing.others:
        findings.add("left-out", path, "it has no image's extension")
    start = len(os.path.join(root, ""))

    def label_of(path: str) -> str | None:
        folder, slash, _ = path[start:].partition(os.sep)
        return sys.intern(folder) if slash else None

    loose = [path for path in listing.images if label_of(path) is None]
    if 2 * len(loose) >= len(listing.images):
        scanner.files(map(FileRef, listing.images))
        _read_one(scanner)
        return
    scanner.files(map(FileRef, listing.images), label_of)
    for path in loose:
        findings.add("left-out", path, "it is in no class's folder")
    usable = set(map(label_of, scanner.frames))
    classes = sorted(map(os.path.basename, listing.folders))
    for name in classes:
        if name not in usable:
            findings.add(
                "empty-class", os.path.join(root, name), "no image in it can be read", name
            )
    findings.labels = f"Classes({classes!r})"
    dataset = snippet.call(
        "ImageFolder",
        root,
        transform="ToTensor()",
        loader=snippet.reader(scanner, "open_image"),
        allow_empty="True" if len(findings.tallies["classes"]) < len(classes) else None,
        size=snippet.size(scanner),
    )
    findings.code = snippet.program(scanner, dataset, "from torchvision.transforms import ToTensor")


def _read_one(scanner: Scanner) -> None:
    """Without classes there is no dataset to suggest, only the way to read an image."""
    if scanner.frames:
        call = snippet.call("read_image", min(scanner.frames), **snippet.needs(scanner))
        scanner.findings.code = f"import robustload\n\nimage = {call}"
