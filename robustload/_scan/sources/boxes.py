"""Images with boxes. `DetectionDataset` fits the boxes to the sizes that the scan has measured."""

import os
from collections.abc import Iterator
from functools import partial

import torch

from robustload._datasets.annotations.fitting import fit
from robustload._datasets.annotations.yolo_settings import NAME_LISTS
from robustload._datasets.detection import DetectionDataset
from robustload._datasets.pixels.shapes import Shape
from robustload._datasets.splits import ROLE_OF_WORD
from robustload._faults.types import LabelError
from robustload._scan.catalog import DroppedBox, OpenPart, Sample
from robustload._scan.findings import Overlay, finding
from robustload._scan.layouts.model import Part, Places
from robustload._scan.listening import captured_repairs
from robustload._scan.paths import suffix
from robustload._scan.sources.drawn_boxes import drawn_boxes, quotes
from robustload._scan.sources.paired import PairedSource
from robustload._scan.sources.snippets import Code, call
from robustload._scan.terminal import progress

_TITLES = {"voc": "Pascal VOC", "labelme": "labelme"}


class _Canvas:
    """A reader whose image has the right size and no channels, so that nothing is decoded."""

    shape = (0, 0)

    def __call__(self, path: str) -> torch.Tensor:
        return torch.empty(0, *self.shape)


class BoxAnnotations(PairedSource):
    def open(self) -> list[OpenPart]:
        self._canvas = _Canvas()
        self._datasets = self._open_alike()
        files = {key: list(_files(dataset)) for key, dataset in self._datasets.items()}
        self._report_unpaired(files)
        formats = dict.fromkeys(dataset._found.format for dataset in self._datasets.values())
        titles = " and ".join(_TITLES.get(format, format.upper()) for format in formats)
        self.title = f"images with {titles} boxes" if titles else "images with annotations"
        return [
            self._open(part, files[part.places]) if part.places in files else self.only_images(part)
            for part in self.parts
        ]

    def check(self) -> None:
        parts = [opened for opened in self.opened if opened.usable]
        with progress("annotation", sum(len(opened.samples) for opened in parts)) as bar:
            for opened in parts:
                for position, sample in enumerate(opened.samples):
                    if sample.image in self.geometry:
                        self._check(opened, position)
                    bar.update()
                if not opened.part.listed:  # A list says which of the files are meant.
                    casualties = self._datasets[opened.part.places]._casualties
                    opened.usable = self.within_budget(opened.part.partner, casualties)

    def dataset(self, opened: OpenPart, code: Code) -> str:
        part = opened.part
        return call(
            "robustload.DetectionDataset",
            *map(repr, part.places),
            classes=self.classes_argument(code),
            format=part.format and repr(part.format),
            encoding=self.options.encoding and repr(self.options.encoding),
            reader=code.float_reader(),
            value_range=code.value_range,
            max_bad="None" if part.listed else None,
        )

    def loader_options(self, opened: OpenPart, code: Code) -> dict[str, str | None]:
        return {"collate_fn": "robustload.collate_detection"}

    def _open_alike(self) -> dict[Places, DetectionDataset]:
        """A dataset for each pair of images and annotations that opens, all with the same ids."""
        known, datasets = len(self.findings.items), self._open_each()
        lists = [dataset.classes[1:] for dataset in datasets.values()]
        # A YAML file that lies apart from its data is not found by the dataset itself.
        stated = list(self.parts[0].classes)
        unnamed = all(str(name).isdecimal() for names in lists for name in names)
        apart = unnamed and stated and len(set(stated)) == len(stated) and [stated] != lists[:1]
        self.classes = stated if apart else self.shared_classes(lists)
        # A split without a box opens only once it is told the classes.
        if lists and any(part.places not in datasets for part in self.parts):
            self.classes = self.classes or lists[0]
        if self.classes is None:
            return datasets
        del self.findings.items[known:]
        return self._open_each()

    def _open_each(self) -> dict[Places, DetectionDataset]:
        datasets = {}
        make = partial(DetectionDataset, reader=self._canvas, encoding=self.options.encoding)
        for places, part in {part.places: part for part in self.parts}.items():
            own = partial(make, *places, format=part.format, max_bad=None)
            if (dataset := self.attempted(part, partial(self.with_classes, own))) is not None:
                datasets[places] = dataset
        return datasets

    def _open(self, part: Part, files: list[tuple[str, str]]) -> OpenPart:
        dataset = self._datasets[part.places]
        self.findings.labels = self.findings.labels or repr(dataset.labels)
        found, samples = dataset._found, []
        for entry, (image, own) in enumerate(files):
            if part.has(image):
                samples.append(Sample(image, partner=own, entry=entry))
        document = found.sources if isinstance(found.sources, str) else ""
        opened = OpenPart(part, samples, format=found.format, document=document)
        opened.settings = found.settings
        if found.format == "cvat":  # a project's export has a folder for each subset
            inside = (os.path.relpath(sample.image, part.source) for sample in samples)
            opened.state_splits([name.partition(os.sep)[0] for name in inside])
        return opened

    def _report_unpaired(self, files: dict[Places, list[tuple[str, str]]]) -> None:
        """Several splits can share one folder of images, so all of them are looked at together."""
        used = {file for pairs in files.values() for pair in pairs for file in pair}
        for folder in dict.fromkeys(images for images, _ in files):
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

    def _check(self, opened: OpenPart, position: int) -> None:
        sample, dataset = opened.samples[position], self._datasets[opened.part.places]
        upright, target, stated = True, None, dataset._found.stated_size(sample.entry)
        try:
            upright = self.is_upright(sample.image, stated, lambda: dataset._witnesses)
            self._canvas.shape = self.shape(sample.image, upright)
            with captured_repairs() as repairs:
                target = dataset[sample.entry][1]
            problems = [finding("repaired", at and os.path.abspath(at), why) for at, why in repairs]
        except LabelError as error:
            problems = [finding("label", sample.partner or sample.image, str(error))]
        problems = list(map(sample.claim, problems))
        self.findings.items += problems
        names, shape = [], self.shape(sample.image, upright)
        if target is not None:
            opened.dropped_boxes += _dropped_boxes(dataset, sample, shape) if problems else ()
            names = [str(dataset.classes[label]) for label in target["labels"].tolist()]
            opened.classes.update(names)
            for name in names:
                self.findings.tallies["boxes_per_class"][name] += 1
            self.findings.tallies["boxes_per_image"][str(len(names))] += 1
        if (problems or names) and self.wants_drawing(opened, position, problems):
            boxes = drawn_boxes(dataset, sample.entry, shape, target is None)
            said = quotes(dataset, sample.entry)
            self.findings.overlays.append(
                Overlay(sample.image, upright, boxes=boxes, quotes=said, findings=tuple(problems))
            )


def _files(dataset: DetectionDataset) -> Iterator[tuple[str, str]]:
    """Each sample's image, and its own annotation file or `""`."""
    for found in map(dataset.sample_path, range(len(dataset))):
        image, own = (found, "") if isinstance(found, str) else found
        yield os.path.abspath(image), own and os.path.abspath(own)


def _dropped_boxes(dataset: DetectionDataset, sample: Sample, shape: Shape) -> list[DroppedBox]:
    """A CVAT or labelme box may stand for several shapes, so those are not given."""
    found, index = dataset._found, sample.entry
    _, keep, repairs = fit(found, index, found.stated_size(index) or shape, shape)
    places = found.places[found.span(index)].tolist()
    return [
        DroppedBox(sample, box if found.format == "voc" else places[box], message)
        for box, message in repairs.items()
        if not keep[box] and found.format not in ("cvat", "labelme")
    ]
