"""Images with masks, as `SegmentationFolder` pairs and reads them."""

import os
from collections.abc import Callable
from functools import cache, partial

from robustload._datasets.matching.pairing import Pairing, pair_masks
from robustload._datasets.notices import muted
from robustload._datasets.pixels.orientation import Witnesses
from robustload._datasets.pixels.shapes import is_scaled, is_turned, mismatch
from robustload._datasets.segmentation import witnesses_among
from robustload._datasets.stored_masks import agreed_spec
from robustload._faults.types import LabelError
from robustload._labels.inference import Summary, fitting_mask
from robustload._labels.mask import Mask
from robustload._scan.catalog import Samples
from robustload._scan.findings import Finding, Overlay, finding
from robustload._scan.layouts.model import Part
from robustload._scan.snippets import Code, call
from robustload._scan.sources.mask_values import MaskValues
from robustload._scan.sources.paired import PairedSource


class MaskPairs(PairedSource):
    def open(self) -> list[Samples]:
        self._values = MaskValues()
        self.scanner.on_mask = self._values.add
        self._pairings: dict[tuple[str, str], Pairing | None] = {}
        self._misfits = False
        """Some mask has other proportions than its image, and `size=` would stretch it."""
        self._samples = list(map(self._open, self.parts))
        return self._samples

    def describe(self) -> str:
        return "images with masks"

    def check(self) -> None:
        findings = self.findings
        self._values.tally(findings)
        try:
            findings.mask_spec = self._values.choose_spec(self._agreed_spec)
        except LabelError as error:
            for samples in (samples for samples in self._samples if samples.opened):
                findings.add("label", samples.part.partner, str(error))
                samples.opened = False
        else:
            findings.labels = repr(findings.mask_spec)
        for samples in self._samples:
            witnesses = cache(partial(witnesses_among, samples.images, samples.partners))
            for position in range(len(samples.partners)):
                self._check(samples, position, witnesses)
            part = samples.part
            if samples.opened and not part.listed:  # A list says which of the files are meant.
                pairing = self._pairings[part.source, part.partner]
                with muted():
                    casualties = pairing.casualties("mask") if pairing else []
                samples.opened = self.within_budget(part.partner, casualties)
        flagged = {finding.path for finding in findings.items}
        findings.masks.update(
            m for samples in self._samples for m in samples.partners if m in flagged
        )

    def dataset(self, samples: Samples, code: Code) -> str:
        resize = {"size": code.size}
        if code.size and self._misfits:
            code.imports.add("from torchvision.transforms import v2")
            resize = {"transforms": f"v2.Resize({code.size})"}
        return call(
            "robustload.SegmentationFolder",
            repr(samples.part.source),
            repr(samples.part.partner),
            labels=f"robustload.{self.findings.labels}",
            **resize,
            reader=code.float_reader(),
            value_range=code.value_range,
            max_bad="None" if samples.part.listed else None,
        )

    def _agreed_spec(self, summary: Summary) -> Mask:
        """One split alone has the ids of the training split beside it, as in the dataset."""
        if len(self.parts) > 1:
            return fitting_mask(summary)
        return agreed_spec(summary, self.parts[0].source, self.parts[0].partner)

    def _open(self, part: Part) -> Samples:
        folders = part.source, part.partner
        if folders not in self._pairings:
            self._pairings[folders] = self.attempted(part, partial(pair_masks, *folders))
            self._report_pairing(self._pairings[folders])
        if (pairing := self._pairings[folders]) is None or not pairing.pairs:
            return self.only_images(part)
        pairs = [(_joined(part.source, a), _joined(part.partner, b)) for a, b in pairing.pairs]
        pairs = [pair for pair in pairs if part.listed is None or pair[0] in part.listed]
        return Samples(part, [image for image, _ in pairs], partners=[mask for _, mask in pairs])

    def _report_pairing(self, pairing: Pairing | None) -> None:
        if pairing is None:
            return
        images, masks = pairing.image_root, pairing.partner_root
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

    def _check(self, samples: Samples, position: int, witnesses: Callable[[], Witnesses]) -> None:
        sample, mask, sizes = samples[position], samples.partners[position], self.scanner.sizes
        if sample.image not in sizes or mask not in sizes:
            return
        size, stated = sizes[sample.image], sizes[mask].upright
        try:
            turns_itself = mask in self._rotated
            upright = self.is_upright(sample.image, stated, dict if turns_itself else witnesses)
            shape = size.upright if upright else size.stored
            problems = _size_problems(mask, stated, sample.image, shape)
        except LabelError as error:
            upright, problems = True, _size_problems(mask, stated, sample.image, size.upright)
            if not any(problem.is_error for problem in problems):
                problems = [finding("label", sample.image, str(error))]
        fits = not any(problem.is_error for problem in problems)
        self._misfits |= not fits
        classes = self._values.classes_of(mask)
        if isinstance(classes, LabelError):
            problems.insert(0, finding("label", mask, str(classes)))
        elif fits:
            samples.classes.update(classes)
        problems = list(map(sample.claim, problems))
        self.findings.items += problems
        if self.wants_overlay(problems[0].cause if problems else None, position, samples):
            overlay = Overlay(sample.image, upright, mask, fits, findings=tuple(problems))
            self.keep_overlay(overlay, samples)


def _joined(folder: str, name: str) -> str:
    return os.path.normpath(os.path.join(folder, name))


def _size_problems(
    mask: str, stated: tuple[int, int], image: str, shape: tuple[int, int]
) -> list[Finding]:
    if stated == shape:
        return []
    problem = mismatch("the mask", stated, image, shape)
    if is_turned(stated, shape):
        return [finding("label", mask, f"{problem}, so one of them is rotated")]
    if is_scaled(stated, shape):
        return [finding("repaired", mask, f"{problem}, so the mask is resized to fit")]
    fix = "if both show the same area, pass size= to SegmentationFolder"
    return [finding("label", mask, f"{problem}; {fix}")]
