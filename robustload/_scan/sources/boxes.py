"""Scan images with their boxes, by having `DetectionDataset` fit them to the images' sizes."""

import os
from typing import Any, Literal

import torch

from robustload._datasets.annotations.yolo import NAME_LISTS
from robustload._datasets.detection import DetectionDataset
from robustload._datasets.pairing import extension
from robustload._faults import trace
from robustload._faults.types import Cause, Kind, LabelError
from robustload._scan import snippet
from robustload._scan.engine import Scanner, progress
from robustload._scan.file_info import FileRef
from robustload._scan.findings import Findings, Overlay
from robustload._scan.sources.listing import Listing, list_folder
from robustload._scan.sources.opening import attempted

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


def scan(scanner: Scanner, images: str, annotations: str) -> None:
    findings, format, canvas = scanner.findings, scanner.options.format, _Canvas()
    folders = [images, *[annotations] * (os.path.isdir(annotations) and annotations != images)]
    findings.root = os.path.commonpath([images, annotations])
    scanner.protect([images, annotations])
    listings = [list_folder(folder, findings) for folder in folders]
    dataset = attempted(
        findings,
        annotations,
        listings,
        lambda: DetectionDataset(images, annotations, format=format, reader=canvas),
    )
    if dataset is None:
        scanner.files(map(FileRef, listings[0].images))
        return
    paths = [_paths(dataset, index) for index in range(len(dataset))]
    findings.counts["samples"], findings.labels = len(dataset), repr(dataset.labels)
    scanner.files(FileRef(own[0]) for own in paths)
    _report_unpaired(paths, listings, findings)
    with progress("annotation", len(paths)) as bar:
        for index, own in enumerate(paths):
            if own[0] in scanner.frames:
                _check(scanner, dataset, canvas, index)
            bar.update()
    call = snippet.call(
        "DetectionDataset",
        images,
        annotations,
        format=format and repr(format),
        reader=snippet.float_reader(scanner),
    )
    findings.code = snippet.program(scanner, call, collate_fn="robustload.collate_detection")


def _paths(dataset: DetectionDataset, index: int) -> tuple[str, ...]:
    found = dataset.sample_path(index)
    return tuple(map(os.path.abspath, (found,) if isinstance(found, str) else found))


def _report_unpaired(
    paths: list[tuple[str, ...]], listings: list[Listing], findings: Findings
) -> None:
    used = {path for own in paths for path in own}
    suffixes = {extension(own[1]) for own in paths if len(own) > 1}
    for path in listings[0].images:
        if path not in used:
            findings.add("unpaired", path, "it has no annotation, and is left out")
    for own in paths if suffixes else ():
        if len(own) == 1:
            findings.add("unpaired", own[0], "it has no label file, and counts as background")
    for path in listings[-1].others:
        listed = os.path.basename(path).lower() in NAME_LISTS
        if path not in used and extension(path) in suffixes and not listed:
            findings.add("unpaired", path, "it has no image")


def _check(scanner: Scanner, dataset: DetectionDataset, canvas: _Canvas, index: int) -> None:
    findings, own = scanner.findings, _paths(dataset, index)
    frame, errors = scanner.frames[own[0]], []
    # Boxes may have been drawn on the pixels as they are stored, before their EXIF rotation.
    for canvas.shape in dict.fromkeys(frame):
        try:
            target, repairs = _target(dataset, index)
            break
        except LabelError as error:
            errors.append(str(error))
    else:
        findings.add("label", own[-1], errors[0])
        return
    for path, message in repairs:
        findings.add("repaired", path, message)
    names = [str(dataset.classes[label]) for label in target["labels"].tolist()]
    for name in names:
        findings.tallies["boxes_per_class"][name] += 1
    findings.tallies["boxes_per_image"][str(len(names))] += 1
    if names and len(findings.overlays) < _KEPT_OVERLAYS:
        boxes = tuple(zip(names, map(tuple, target["boxes"].tolist()), strict=True))
        findings.overlays.append(Overlay(own[0], boxes=boxes, upright=not errors))


def _target(dataset: DetectionDataset, index: int) -> tuple[Any, list[tuple[str | None, str]]]:
    repairs = _Repairs()
    outer, trace.current.context = trace.current.context, repairs
    try:
        return dataset[index][1], repairs.heard
    finally:
        trace.current.context = outer
