"""Scan a folder of images, with or without a folder per class, or a single file."""

import os
import sys

from robustload._cli.scan import snippet
from robustload._cli.scan.listing import list_folder
from robustload._cli.scan.seen import Item
from robustload._cli.scan.survey import Survey
from robustload._cli.terminal import UsageError


def scan(survey: Survey, path: str) -> None:
    if os.path.isdir(path):
        _scan_folder(survey, path)
        return
    survey.outcome.root = os.path.dirname(path)
    survey.protect([path])
    survey.files([Item(path)])
    _read_one(survey)


def _scan_folder(survey: Survey, root: str) -> None:
    outcome = survey.outcome
    outcome.root = root
    listing = list_folder(root, outcome)
    survey.protect([root, *listing.folders])
    if not listing.images and listing.safe:
        raise UsageError(f"there is no file with an image's extension in {root}.")
    for path in listing.others:
        outcome.add("left-out", path, "it has no image's extension")
    start = len(os.path.join(root, ""))

    def label_of(path: str) -> str | None:
        folder, slash, _ = path[start:].partition(os.sep)
        return sys.intern(folder) if slash else None

    loose = [path for path in listing.images if label_of(path) is None]
    if 2 * len(loose) >= len(listing.images):
        survey.files(map(Item, listing.images))
        _read_one(survey)
        return
    survey.files(map(Item, listing.images), label_of)
    for path in loose:
        outcome.add("left-out", path, "it is in no class's folder")
    usable = set(map(label_of, survey.frames))
    classes = sorted(map(os.path.basename, listing.folders))
    for name in classes:
        if name not in usable:
            outcome.add("empty-class", os.path.join(root, name), "no image in it can be read", name)
    outcome.labels = f"Classes({classes!r})"
    dataset = snippet.call(
        "ImageFolder",
        root,
        transform="ToTensor()",
        loader=snippet.reader(survey, "open_image"),
        allow_empty="True" if len(outcome.tallies["classes"]) < len(classes) else None,
        size=snippet.size(survey),
    )
    outcome.code = snippet.program(survey, dataset, "from torchvision.transforms import ToTensor")


def _read_one(survey: Survey) -> None:
    """Without classes there is no dataset to suggest, only the way to read an image."""
    if survey.frames:
        call = snippet.call("read_image", min(survey.frames), **snippet.needs(survey))
        survey.outcome.code = f"import robustload\n\nimage = {call}"
