"""Images with masks, as `SegmentationFolder` pairs and reads them."""

import os
from collections.abc import Callable
from functools import cache, partial

from robustload._datasets.matching.pairing import Pairing, pair_masks
from robustload._datasets.notices import muted
from robustload._datasets.pixels.orientation import Witnesses
from robustload._datasets.pixels.shapes import Shape, is_scaled, is_turned, mismatch
from robustload._datasets.segmentation import witnesses_among
from robustload._datasets.stored_masks import agreed_spec
from robustload._faults.types import LabelError
from robustload._labels.inference import Summary, fitting_mask
from robustload._labels.mask import Mask
from robustload._scan.catalog import OpenPart, Sample
from robustload._scan.files import summaries
from robustload._scan.files.info import FileInfo
from robustload._scan.findings import Finding, Overlay, finding
from robustload._scan.layouts.model import Part
from robustload._scan.sources.mask_values import MaskValues
from robustload._scan.sources.paired import PairedSource
from robustload._scan.sources.snippets import Code, call


class MaskPairs(PairedSource):
    title = "images with masks"

    def open(self) -> list[OpenPart]:
        self._values = MaskValues()
        self._misfits = False
        """Some mask has other proportions than its image, and `size=` would stretch it."""
        distinct = {part.places: part for part in self.parts}
        self._pairings = {places: self._pair(part) for places, part in distinct.items()}
        return list(map(self._open, self.parts))

    def see(self, info: FileInfo) -> None:
        super().see(info)
        if info.values is not None:
            self._values.add(info.path, summaries.decode(info.values))

    def check(self) -> None:
        findings, parts = self.findings, [opened for opened in self.opened if opened.usable]
        self._values.tally(findings)
        try:
            findings.mask_spec = self._values.choose_spec(self._agreed_spec)
            findings.labels = repr(findings.mask_spec)
        except LabelError as error:
            for opened in parts:
                findings.add("label", opened.part.partner, str(error))
                opened.usable = False
        for opened in parts:
            images, masks = [s.image for s in opened.samples], [s.partner for s in opened.samples]
            witnesses = cache(partial(witnesses_among, images, masks))
            for position in range(len(masks)):
                self._check(opened, position, witnesses)
            pairing = self._pairings[opened.part.places]
            # A list says which of the files are meant.
            if pairing and opened.usable and not opened.part.listed:
                with muted():
                    casualties = pairing.casualties("mask")
                opened.usable = self.within_budget(opened.part.partner, casualties)
            findings.masks |= {finding.path or "" for finding in findings.items}.intersection(masks)

    def dataset(self, opened: OpenPart, code: Code) -> str:
        resize = {"size": code.size}
        if code.size and self._misfits:
            code.imports.add("from torchvision.transforms import v2")
            resize = {"transforms": f"v2.Resize({code.size})"}
        return call(
            "robustload.SegmentationFolder",
            *map(repr, opened.part.places),
            labels=f"robustload.{self.findings.labels}",
            **resize,
            reader=code.float_reader(),
            value_range=code.value_range,
            max_bad="None" if opened.part.listed else None,
        )

    def _agreed_spec(self, summary: Summary) -> Mask:
        """One split alone has the ids of the training split beside it, as in the dataset."""
        if len(self.parts) > 1:
            return fitting_mask(summary)
        return agreed_spec(summary, *self.parts[0].places)

    def _open(self, part: Part) -> OpenPart:
        if (pairing := self._pairings[part.places]) is None or not pairing.pairs:
            return self.only_images(part)
        pairs = ((_joined(part.source, a), _joined(part.partner, b)) for a, b in pairing.pairs)
        return OpenPart(part, [Sample(one, partner=mask) for one, mask in pairs if part.has(one)])

    def _pair(self, part: Part) -> Pairing | None:
        """Pair a part's two folders, and report the files that are left over."""
        images, masks = part.places
        if (pairing := self.attempted(part, partial(pair_masks, images, masks))) is None:
            return None
        lone = [_joined(images, name) for name in pairing.lone_images]
        self.report_unpaired(images, lone, "it has no mask")
        for path in (_joined(masks, name) for name in pairing.lone_partners):
            self.findings.add("unpaired", path, "it has no image")
            self.findings.masks.add(path)
        for first, *others in pairing.ambiguous:
            why = f"it shares its name with {', '.join(others)}"
            self.report_unpaired(images, [_joined(images, first)], why)
        if pairing.by_affix:
            image, mask = pairing.pairs[0] if pairing.pairs else pairing.ambiguous[0][:2]
            self.findings.add("notice", None, f"files are paired as {mask!r} is with {image!r}")
        if not pairing.pairs:
            self.findings.add("stopped", masks, "no image has a mask of the same name")
        return pairing

    def _check(self, opened: OpenPart, position: int, witnesses: Callable[[], Witnesses]) -> None:
        sample = opened.samples[position]
        image, mask = sample.image, sample.partner
        if image not in self.geometry or mask not in self.geometry:
            return
        upright, undecided, stated = True, [], self.shape(mask)
        try:
            turns_itself = self.geometry[mask][2] != 1
            upright = self.is_upright(image, stated, dict if turns_itself else witnesses)
        except LabelError as error:
            undecided = [finding("label", image, str(error))]
        problems = _size_problems(mask, stated, image, self.shape(image, upright))
        if not any(problem.is_error for problem in problems):
            problems = undecided or problems
        fits = not any(problem.is_error for problem in problems)
        self._misfits |= not fits
        classes = self._values.classes_of(mask)
        if isinstance(classes, LabelError):
            problems.insert(0, finding("label", mask, str(classes)))
        elif fits:
            opened.classes.update(classes)
        problems = list(map(sample.claim, problems))
        self.findings.items += problems
        if self.wants_drawing(opened, position, problems):
            overlay = Overlay(image, upright, mask, fits, findings=tuple(problems))
            self.findings.overlays.append(overlay)


def _joined(folder: str, name: str) -> str:
    return os.path.normpath(os.path.join(folder, name))


def _size_problems(mask: str, stated: Shape, image: str, shape: Shape) -> list[Finding]:
    if stated == shape:
        return []
    problem = mismatch("the mask", stated, image, shape)
    if is_turned(stated, shape):
        return [finding("label", mask, f"{problem}, so one of them is rotated")]
    if is_scaled(stated, shape):
        return [finding("repaired", mask, f"{problem}, so the mask is resized to fit")]
    fix = "if both show the same area, pass size= to SegmentationFolder"
    return [finding("label", mask, f"{problem}; {fix}")]
