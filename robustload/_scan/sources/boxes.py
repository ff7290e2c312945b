"""Images with boxes. `DetectionDataset` fits the boxes to the sizes that the scan has measured."""

import os
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch

from robustload._datasets.annotations.fitting import fit
from robustload._datasets.annotations.yolo_settings import NAME_LISTS
from robustload._datasets.detection import DetectionDataset
from robustload._datasets.splits import ROLE_OF_WORD, SplitsDisagree
from robustload._faults.types import LabelError
from robustload._scan.catalog import DroppedBox, Samples
from robustload._scan.engine import progress
from robustload._scan.findings import Overlay, finding
from robustload._scan.layouts.model import Part
from robustload._scan.layouts.names import if_splits
from robustload._scan.listening import captured_repairs
from robustload._scan.paths import suffix
from robustload._scan.snippets import Code, call
from robustload._scan.sources.base import shared_classes
from robustload._scan.sources.drawn_boxes import drawn_boxes, quotes
from robustload._scan.sources.paired import PairedSource

_TITLES = {"voc": "Pascal VOC", "labelme": "labelme"}


class _Canvas:
    """A reader whose image has the right size and no channels, so that nothing is decoded."""

    shape = (0, 0)

    def __call__(self, path: str) -> torch.Tensor:
        return torch.empty(0, *self.shape)


class _Opened(NamedTuple):
    samples: Samples
    dataset: DetectionDataset
    indices: Sequence[int]
    """The position in `dataset` of each of the samples."""


class BoxAnnotations(PairedSource):
    def open(self) -> list[Samples]:
        self._canvas = _Canvas()
        datasets = self._open_all()
        self._opened: list[_Opened] = []
        result = []
        for part in self.parts:
            if (dataset := datasets[part.source, part.partner]) is None:
                result.append(self.only_images(part))
                continue
            files = [_files(dataset, index) for index in range(len(dataset))]
            kept = [
                at for at, own in enumerate(files) if part.listed is None or own[0] in part.listed
            ]
            samples = Samples(
                part, [files[at][0] for at in kept], partners=[files[at][1] for at in kept]
            )
            samples.format, samples.entries = dataset._found.format, kept
            samples.settings, sources = dataset._found.settings, dataset._found.sources
            samples.document = sources if isinstance(sources, str) else ""
            if samples.format == "cvat":  # a project's export has a folder for each subset
                inside = (os.path.relpath(image, part.source) for image in samples.images)
                samples.stated_splits = if_splits([name.partition(os.sep)[0] for name in inside])
            self._opened.append(_Opened(samples, dataset, kept))
            self.findings.labels = self.findings.labels or repr(dataset.labels)
            result.append(samples)
        self._report_unpaired({key: found for key, found in datasets.items() if found is not None})
        return result

    def describe(self) -> str:
        formats = dict.fromkeys(opened.dataset._found.format for opened in self._opened)
        titles = " and ".join(_TITLES.get(format, format.upper()) for format in formats)
        return f"images with {titles} boxes" if titles else "images with annotations"

    def check(self) -> None:
        with progress("annotation", sum(len(opened.samples) for opened in self._opened)) as bar:
            for opened in self._opened:
                for position, image in enumerate(opened.samples.images):
                    if image in self.scanner.sizes:
                        self._check(opened, position)
                    bar.update()
        for samples, dataset, _ in self._opened:
            if not samples.part.listed:  # A list says which of the files are meant.
                samples.opened = self.within_budget(samples.part.partner, dataset._casualties)

    def dataset(self, samples: Samples, code: Code) -> str:
        part = samples.part
        if self._classes:
            code.define(f"classes = {self._classes!r}")
        return call(
            "robustload.DetectionDataset",
            repr(part.source),
            repr(part.partner),
            classes="classes" if self._classes else None,
            format=part.format and repr(part.format),
            encoding=self.options.encoding and repr(self.options.encoding),
            reader=code.float_reader(),
            value_range=code.value_range,
            max_bad="None" if part.listed else None,
        )

    def loader_options(self, samples: Samples, code: Code) -> dict[str, str | None]:
        return {"collate_fn": "robustload.collate_detection"}

    def _open_all(self) -> dict[tuple[str, str], DetectionDataset | None]:
        """A dataset for each pair of images and annotations, all with the same class ids."""
        parts = {(part.source, part.partner): part for part in self.parts}
        known = len(self.findings.items)
        self._classes: list[str] | None = None
        self._unshared: list[list[str]] = []
        """The classes that a split needs beside its reference, and has asked for."""
        datasets = {key: self.attempted(p, partial(self._make, p)) for key, p in parts.items()}
        lists = [dataset.classes[1:] for dataset in datasets.values() if dataset is not None]
        # A YAML file that lies apart from its data is not found by the dataset itself.
        stated = list(self.parts[0].classes)
        unnamed = all(str(name).isdecimal() for names in lists for name in names)
        apart = unnamed and stated and len(set(stated)) == len(stated) and [stated] != lists[:1]
        self._classes = stated if apart else shared_classes(lists)
        self._classes = self._classes or next(iter(self._unshared), None)
        # A split without a box opens only once it is told the classes.
        if lists and None in datasets.values():
            self._classes = self._classes or lists[0]
        if self._classes is None:
            return datasets
        del self.findings.items[known:]
        return {key: self.attempted(p, partial(self._make, p)) for key, p in parts.items()}

    def _make(self, part: Part) -> DetectionDataset:
        make = partial(
            DetectionDataset,
            part.source,
            part.partner,
            format=part.format,
            reader=self._canvas,
            encoding=self.options.encoding,
            max_bad=None,
        )
        try:
            return make(classes=self._classes)
        except SplitsDisagree as error:
            self._unshared.append(error.classes)
            return make(classes=error.classes)

    def _report_unpaired(self, datasets: dict[tuple[str, str], DetectionDataset]) -> None:
        """Several splits can share one folder of images, so all of them are looked at together."""
        files = {
            key: [_files(found, at) for at in range(len(found))] for key, found in datasets.items()
        }
        used = {file for pairs in files.values() for pair in pairs for file in pair}
        for folder in dict.fromkeys(images for images, _ in datasets):
            lone = [image for image in self.tree.images(folder) if image not in used]
            self.report_unpaired(folder, lone, "it has no annotation, and is left out")
        for (images, annotations), pairs in files.items():
            if not (suffixes := {suffix(own) for _, own in pairs if own}):
                continue
            empty = [image for image, own in pairs if not own]
            self.report_unpaired(images, empty, "it has no label file, and counts as background")
            for path in self.tree.others(annotations):
                name = os.path.basename(path).lower()
                is_list = name in NAME_LISTS or name.removesuffix(".txt") in ROLE_OF_WORD
                if path not in used and suffix(path) in suffixes and not is_list:
                    self.findings.add("unpaired", path, "it has no image")

    def _check(self, opened: _Opened, position: int) -> None:
        samples, dataset, indices = opened
        sample, index = samples[position], indices[position]
        size, stated = self.scanner.sizes[sample.image], dataset._found.stated_size(index)
        upright, shape, target = True, size.upright, None
        try:
            upright = self.is_upright(sample.image, stated, lambda: dataset._witnesses)
            shape = self._canvas.shape = size.upright if upright else size.stored
            with captured_repairs() as repairs:
                target = dataset[index][1]
            problems = [
                finding("repaired", path and os.path.abspath(path), why) for path, why in repairs
            ]
        except LabelError as error:
            problems = [finding("label", samples.partners[position] or sample.image, str(error))]
        problems = list(map(sample.claim, problems))
        self.findings.items += problems
        names = []
        if target is not None:
            if problems:
                samples.dropped_boxes += _dropped_boxes(dataset, index, position, shape)
            names = [str(dataset.classes[label]) for label in target["labels"].tolist()]
            samples.classes.update(names)
            for name in names:
                self.findings.tallies["boxes_per_class"][name] += 1
            self.findings.tallies["boxes_per_image"][str(len(names))] += 1
        cause = problems[0].cause if problems else None
        if (problems or names) and self.wants_overlay(cause, position, samples):
            boxes, said = drawn_boxes(dataset, index, shape, target is None), quotes(dataset, index)
            overlay = Overlay(
                sample.image, upright, boxes=boxes, quotes=said, findings=tuple(problems)
            )
            self.keep_overlay(overlay, samples)


def _files(dataset: DetectionDataset, index: int) -> tuple[str, str]:
    """A sample's image, and its own annotation file or `""`."""
    found = dataset.sample_path(index)
    image, own = (found, "") if isinstance(found, str) else found
    return os.path.abspath(image), own and os.path.abspath(own)


def _dropped_boxes(
    dataset: DetectionDataset, index: int, position: int, shape: tuple[int, int]
) -> list[DroppedBox]:
    """A CVAT or labelme box may stand for several shapes, so those are not given."""
    found = dataset._found
    _, keep, repairs = fit(found, index, found.stated_size(index) or shape, shape)
    places = found.places[found.span(index)].tolist()
    return [
        DroppedBox(position, box if found.format == "voc" else places[box], message)
        for box, message in repairs.items()
        if not keep[box] and found.format not in ("cvat", "labelme")
    ]
