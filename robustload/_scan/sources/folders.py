"""Folders of images, with or without a folder for each class, as `ImageFolder` lists them."""

import os
import sys

from robustload._datasets import splits
from robustload._scan.catalog import Samples
from robustload._scan.causes import CAUSES, UNCHECKED_CASES
from robustload._scan.findings import Finding
from robustload._scan.layouts import names
from robustload._scan.layouts.model import Part
from robustload._scan.paths import suffix
from robustload._scan.snippets import Code, call
from robustload._scan.sources.base import Source, shared_classes

_UNLABELLED = '''\
class Unlabelled(robustload.ImageFolder):
    """All the images in a folder, as one class."""

    def find_classes(self, directory):
        return ["."], {".": 0}'''


class _Folders(Source):
    """What both kinds share. No dataset is opened, so that a rescan need not import torch."""

    def _images(self, folder: str, part: Part) -> list[str]:
        images = (image for image in self.tree.images(folder) if image not in self.tree.pipes)
        return [image for image in images if part.listed is None or image in part.listed]

    def _image_folder(self, function: str, samples: Samples, code: Code, **more: str | None) -> str:
        if not code.needs_function:
            code.imports.add("from torchvision.transforms import ToTensor")
        return call(
            function,
            repr(samples.part.source),
            transform=None if code.needs_function else "ToTensor()",
            loader=code.reader("open_image"),
            is_valid_file=self._filter(samples, code),
            size=code.size,
            value_range=code.value_range,
            **more,
        )

    def _filter(self, samples: Samples, code: Code) -> str | None:
        """`ImageFolder` would wait on a pipe, and go once round a link back to the root."""
        below = list(self.tree.below(samples.part.source))
        loops = tuple(path + os.sep for path, folder in below if folder.loop)
        if not loops and not self.tree.pipes:
            return None
        code.imports.add("import os")
        suffixes = tuple(sorted(set(map(suffix, samples.images))))
        tests = [f"path.lower().endswith({suffixes!r})"]
        tests += [f"not os.path.abspath(path).startswith({loops!r})"] * bool(loops)
        tests += ["(os.path.isfile(path) or not os.path.exists(path))"] * bool(self.tree.pipes)
        return "lambda path: " + "\nand ".join(tests)


class ClassFolders(_Folders):
    def open(self) -> list[Samples]:
        lists = [self._class_names(part) for part in self.parts]
        self._shared = shared_classes(lists)
        if len(lists) == 1:  # The dataset will look at the splits beside it.
            lists = [self._agreed(self.parts[0], lists[0])]
        self.findings.labels = f"Classes({self._shared or lists[0]!r})"
        self._samples = list(map(self._open, self.parts))
        return self._samples

    def describe(self) -> str:
        return "a folder for each class"

    def check(self) -> None:
        for samples in self._samples:
            self.count_classes(samples)
            part, cause = samples.part, CAUSES["empty-class"]
            usable = {
                s
                for s, i in zip(samples.labels, samples.images, strict=True)
                if i in self.scanner.sizes
            }
            for name in (name for name in self._class_names(part) if name not in usable):
                path, why = os.path.join(part.source, name), "no image in it can be read"
                self.findings.items.append(
                    Finding(cause, path, why, name, split=part.split or None)
                )

    def dataset(self, samples: Samples, code: Code) -> str:
        if self._shared:
            code.define(f"classes = {self._shared!r}")
            return self._image_folder("robustload.ImageFolder", samples, code, classes="classes")
        some_empty = len(set(samples.labels)) < len(self._class_names(samples.part))
        allow_empty = "True" if some_empty else None
        return self._image_folder("robustload.ImageFolder", samples, code, allow_empty=allow_empty)

    def _agreed(self, part: Part, own: list[str]) -> list[str]:
        try:
            return splits.folder_classes(part.source) if own else own
        except splits.SplitsDisagree as error:
            self.findings.add("missing-class", part.source, str(error))
            self._shared = error.classes
            return error.classes

    def _class_names(self, part: Part) -> list[str]:
        return list(map(os.path.basename, self.tree[part.source].folders))

    def _open(self, part: Part) -> Samples:
        images: list[str] = []
        labels: list[str] = []
        for folder in self.tree[part.source].folders:
            images += self._images(folder, part)
            labels += [sys.intern(os.path.basename(folder))] * (len(images) - len(labels))
        for path in self.tree[part.source].images:
            self.findings.add("left-out", path, "it is in no class's folder")
        return Samples(part, images, labels, opened=not self.tree.is_closed(part.source))


class PlainImages(_Folders):
    """Images without labels: folders of them, or single files."""

    def open(self) -> list[Samples]:
        return list(map(self._open, self.parts))

    def _open(self, part: Part) -> Samples:
        if os.path.isdir(part.source):
            closed = self.tree.is_closed(part.source)
            return Samples(part, self._images(part.source, part), opened=not closed)
        return Samples(part, [], opened=False) if part.listed else Samples(part, [part.source])

    def describe(self) -> str:
        one_file = len(self.parts) == 1 and not os.path.isdir(self.parts[0].source)
        return "one image" if one_file else "images without labels"

    def check(self) -> None:
        """There are no labels to check."""

    def dataset(self, samples: Samples, code: Code) -> str:
        if not os.path.isdir(samples.part.source):
            return f"[{self._read(samples, code)}]"
        code.define(_UNLABELLED)
        return self._image_folder("Unlabelled", samples, code)

    def single_image(self, samples: Samples, code: Code) -> str | None:
        alone = len(self.scanner.catalog.parts) == len(samples) == 1
        return f"image = {self._read(samples, code)}" if alone else None

    def _read(self, samples: Samples, code: Code) -> str:
        if code.needs_function:
            return call(code.reader("read_image") or "", repr(samples.images[0]))
        return call("robustload.read_image", repr(samples.images[0]), **code.arguments())


class SampleFolders(PlainImages):
    """A folder for each sample. Only the user's own dataset knows what its files are for."""

    def describe(self) -> str:
        return "a folder for each sample"

    def check(self) -> None:
        findings = self.findings
        for samples in (s for s in self.scanner.catalog.parts if s.part in self.parts):
            samples.opened = False
            why = "each file in it is decoded, but its labels are not checked"
            findings.items.append(Finding(UNCHECKED_CASES, samples.part.source, why))
        # Equal masks, such as blank ones, are no sign of a copy.
        findings.items = [f for f in findings.items if not (f.twin and _is_label(f.twin))]


def _is_label(path: str) -> bool:
    return any(map(names.holds_labels, (path, os.path.dirname(path))))
