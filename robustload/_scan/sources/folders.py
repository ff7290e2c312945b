"""Folders of images, with or without a folder for each class, as `ImageFolder` lists them."""

import os

from robustload._datasets import splits
from robustload._scan.catalog import OpenPart, Sample
from robustload._scan.causes import UNCHECKED_CASES
from robustload._scan.findings import Finding
from robustload._scan.layouts import names
from robustload._scan.layouts.model import Part
from robustload._scan.paths import suffix
from robustload._scan.sources.base import Source
from robustload._scan.sources.snippets import Code, call

_UNLABELLED = '''\
class Unlabelled(robustload.ImageFolder):
    """All the images in a folder, as one class."""

    def find_classes(self, directory):
        return ["."], {".": 0}'''


class _Folders(Source):
    """What both kinds share. No dataset is opened, so that a rescan need not import torch."""

    def _images(self, folder: str, part: Part) -> list[str]:
        return [i for i in self.tree.images(folder) if i not in self.tree.pipes and part.has(i)]

    def _image_folder(self, function: str, opened: OpenPart, code: Code, **more: str | None) -> str:
        if not code.reading.needs_function:
            code.imports.add("from torchvision.transforms import ToTensor")
        return call(
            function,
            repr(opened.part.source),
            transform=None if code.reading.needs_function else "ToTensor()",
            loader=code.reader("open_image"),
            is_valid_file=self._filter(opened, code),
            size=code.size,
            value_range=code.value_range,
            **more,
        )

    def _filter(self, opened: OpenPart, code: Code) -> str | None:
        """`ImageFolder` would wait on a pipe, and go once round a link back to the root."""
        below = list(self.tree.below(opened.part.source))
        loops = tuple(path + os.sep for path, folder in below if folder.loop)
        if not loops and not self.tree.pipes:
            return None
        code.imports.add("import os")
        suffixes = tuple(sorted({suffix(sample.image) for sample in opened.samples}))
        tests = [f"path.lower().endswith({suffixes!r})"]
        tests += [f"not os.path.abspath(path).startswith({loops!r})"] * bool(loops)
        tests += ["(os.path.isfile(path) or not os.path.exists(path))"] * bool(self.tree.pipes)
        return "lambda path: " + "\nand ".join(tests)


class ClassFolders(_Folders):
    title = "a folder for each class"

    def open(self) -> list[OpenPart]:
        lists = [self._class_names(part) for part in self.parts]
        if len(lists) == 1 and lists[0]:  # The dataset will look at the splits beside it.
            try:
                lists = [splits.folder_classes(self.parts[0].source)]
            except splits.SplitsDisagree as error:
                self.findings.add("missing-class", self.parts[0].source, str(error))
                self.asked = error.classes
        self.classes = self.shared_classes(lists)
        self.findings.labels = f"Classes({self.classes or lists[0]!r})"
        return list(map(self._open, self.parts))

    def check(self) -> None:
        for opened in self.opened:
            self.count_classes(opened)
            part = opened.part
            for name in (name for name in self._class_names(part) if name not in opened.classes):
                path, why = os.path.join(part.source, name), "no image in it can be used"
                self.findings.add("empty-class", path, why, label=name, split=part.split or None)

    def dataset(self, opened: OpenPart, code: Code) -> str:
        classes = self.classes_argument(code)
        some_empty = len({s.label for s in opened.samples}) < len(self._class_names(opened.part))
        allow_empty = "True" if some_empty and not classes else None
        options = {"classes": classes, "allow_empty": allow_empty}
        return self._image_folder("robustload.ImageFolder", opened, code, **options)

    def _class_names(self, part: Part) -> list[str]:
        return list(map(os.path.basename, self.tree[part.source].folders))

    def _open(self, part: Part) -> OpenPart:
        samples = []
        for folder in self.tree[part.source].folders:
            name = os.path.basename(folder)
            samples += [Sample(image, name) for image in self._images(folder, part)]
        for path in self.tree[part.source].images:
            self.findings.add("left-out", path, "it is in no class's folder")
        return OpenPart(part, samples, usable=not self.tree.is_closed(part.source))


class PlainImages(_Folders):
    """Images without labels: folders of them, or single files."""

    title = "images without labels"

    def open(self) -> list[OpenPart]:
        if len(self.parts) == 1 and not os.path.isdir(self.parts[0].source):
            self.title = "one image"
        return list(map(self._open, self.parts))

    def _open(self, part: Part) -> OpenPart:
        if os.path.isdir(part.source):
            samples = list(map(Sample, self._images(part.source, part)))
            return OpenPart(part, samples, usable=not self.tree.is_closed(part.source))
        return OpenPart(part, [] if part.listed else [Sample(part.source)], usable=not part.listed)

    def dataset(self, opened: OpenPart, code: Code) -> str:
        if not os.path.isdir(opened.part.source):
            return f"[{self._read(opened, code)}]"
        code.define(_UNLABELLED)
        return self._image_folder("Unlabelled", opened, code)

    def single_image(self, opened: OpenPart, code: Code) -> str | None:
        alone = len(self.project.catalog.parts) == len(opened.samples) == 1
        return f"image = {self._read(opened, code)}" if alone else None

    def _read(self, opened: OpenPart, code: Code) -> str:
        if code.reading.needs_function:
            return call(code.reader("read_image") or "", repr(opened.samples[0].image))
        return call("robustload.read_image", repr(opened.samples[0].image), **code.arguments())


class SampleFolders(PlainImages):
    """A folder for each sample. Only the user's own dataset knows what its files are for."""

    title = "a folder for each sample"

    def check(self) -> None:
        findings = self.findings
        for opened in self.opened:
            opened.usable = False
            why = "each file in it is decoded, but its labels are not checked"
            findings.items.append(Finding(UNCHECKED_CASES, opened.part.source, why))
        # Equal masks, such as blank ones, are no sign of a copy.
        findings.items = [f for f in findings.items if not (f.twin and _is_label(f.twin))]


def _is_label(path: str) -> bool:
    return any(map(names.holds_labels, (path, os.path.dirname(path))))
