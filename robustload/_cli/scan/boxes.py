"""Scan images with their boxes, by having `DetectionDataset` fit them to the images' sizes."""

import os
from typing import Any, Literal

import torch

from robustload._cli.outcome import Outcome, Overlay
from robustload._cli.scan import snippet
from robustload._cli.scan.listing import Listing, list_folder
from robustload._cli.scan.opening import attempted
from robustload._cli.scan.seen import Item
from robustload._cli.scan.survey import Survey, progress
from robustload._datasets.annotations.yolo import NAME_LISTS
from robustload._datasets.detection import DetectionDataset
from robustload._datasets.pairing import extension
from robustload._faults import trace
from robustload._faults.types import Cause, Kind, LabelError

_KEPT_OVERLAYS = 200


class _Canvas:
    """A reader whose image has the right size and no channels, so that nothing is decoded."""

    shape = (0, 0)

    def __call__(self, path: str) -> torch.Tensor:
        return torch.empty(0, *self.shape)


class _Repairs:
    """Listens in a loader's place."""

    fallback = rescue = False

    def __init__(self) -> None:
        self.heard: list[tuple[str | None, str]] = []

    def note(
        self,
        action: Literal["rescued", "repaired"],
        kind: Kind,
        message: str,
        path: str | None,
        cause: Cause,
    ) -> None:
        self.heard.append((path, message))

    def warn(self, topic: str, message: str) -> None:
        self.heard.append((None, message))

    def reading(self, path: str | None, decoder: str | None) -> None:
        pass

    def failed(self, path: str | None) -> None:
        pass

    def banned(self, path: str | None) -> frozenset[str]:
        return frozenset()


def scan(survey: Survey, images: str, annotations: str) -> None:
    outcome, format, canvas = survey.outcome, survey.args.format, _Canvas()
    folders = [images, *[annotations] * (os.path.isdir(annotations) and annotations != images)]
    outcome.root = os.path.commonpath([images, annotations])
    survey.protect([images, annotations])
    listings = [list_folder(folder, outcome) for folder in folders]
    dataset = attempted(
        outcome,
        annotations,
        listings,
        lambda: DetectionDataset(images, annotations, format=format, reader=canvas),
    )
    if dataset is None:
        survey.files(map(Item, listings[0].images))
        return
    paths = [_paths(dataset, index) for index in range(len(dataset))]
    outcome.counts["samples"], outcome.labels = len(dataset), repr(dataset.labels)
    survey.files(Item(own[0]) for own in paths)
    _report_unpaired(paths, listings, outcome)
    with progress("annotation", len(paths)) as bar:
        for index, own in enumerate(paths):
            if own[0] in survey.frames:
                _check(survey, dataset, canvas, index)
            bar.update()
    call = snippet.call(
        "DetectionDataset",
        images,
        annotations,
        format=format and repr(format),
        reader=snippet.float_reader(survey),
    )
    outcome.code = snippet.program(survey, call, collate_fn="robustload.collate_detection")


def _paths(dataset: DetectionDataset, index: int) -> tuple[str, ...]:
    found = dataset.sample_path(index)
    return tuple(map(os.path.abspath, (found,) if isinstance(found, str) else found))


def _report_unpaired(
    paths: list[tuple[str, ...]], listings: list[Listing], outcome: Outcome
) -> None:
    used = {path for own in paths for path in own}
    suffixes = {extension(own[1]) for own in paths if len(own) > 1}
    for path in listings[0].images:
        if path not in used:
            outcome.add("unpaired", path, "it has no annotation, and is left out")
    for own in paths if suffixes else ():
        if len(own) == 1:
            outcome.add("unpaired", own[0], "it has no label file, and counts as background")
    for path in listings[-1].others:
        listed = os.path.basename(path).lower() in NAME_LISTS
        if path not in used and extension(path) in suffixes and not listed:
            outcome.add("unpaired", path, "it has no image")


def _check(survey: Survey, dataset: DetectionDataset, canvas: _Canvas, index: int) -> None:
    outcome, own = survey.outcome, _paths(dataset, index)
    frame, errors = survey.frames[own[0]], []
    # Boxes may have been drawn on the pixels as they are stored, before their EXIF rotation.
    for canvas.shape in dict.fromkeys(frame):
        try:
            target, repairs = _target(dataset, index)
            break
        except LabelError as error:
            errors.append(str(error))
    else:
        outcome.add("label", own[-1], errors[0])
        return
    for path, message in repairs:
        outcome.add("repaired", path, message)
    names = [str(dataset.classes[label]) for label in target["labels"].tolist()]
    for name in names:
        outcome.tallies["boxes_per_class"][name] += 1
    outcome.tallies["boxes_per_image"][str(len(names))] += 1
    if names and len(outcome.overlays) < _KEPT_OVERLAYS:
        boxes = tuple(zip(names, map(tuple, target["boxes"].tolist()), strict=True))
        outcome.overlays.append(Overlay(own[0], boxes=boxes, upright=not errors))


def _target(dataset: DetectionDataset, index: int) -> tuple[Any, list[tuple[str | None, str]]]:
    repairs = _Repairs()
    outer, trace.current.context = trace.current.context, repairs
    try:
        return dataset[index][1], repairs.heard
    finally:
        trace.current.context = outer
