"""Scan images with their masks, as `SegmentationFolder` pairs and reads them."""

import os
from collections import Counter

from robustload._datasets.pairing import Pairing, pair_masks
from robustload._datasets.pictures import is_scaled, is_turned, mismatch
from robustload._faults.types import LabelError
from robustload._labels.inference import Summary, fitting_mask
from robustload._scan import snippet, summaries
from robustload._scan.engine import MOST_VALUES, Scanner
from robustload._scan.file_info import FileInfo, FileRef
from robustload._scan.findings import Findings, Overlay
from robustload._scan.sources.listing import list_folder
from robustload._scan.sources.opening import attempted


def scan(scanner: Scanner, images: str, masks: str) -> None:
    findings = scanner.findings
    findings.root = os.path.commonpath([images, masks])
    scanner.protect([images, masks])
    listings = [list_folder(folder, findings) for folder in dict.fromkeys((images, masks))]
    pairing = attempted(findings, masks, listings, lambda: pair_masks(images, masks))
    if pairing is None:
        scanner.files(map(FileRef, listings[0].images))
        return
    pairs = [(os.path.join(images, a), os.path.join(masks, b)) for a, b in pairing.pairs]
    lone = _report_unpaired(pairing, findings)
    summary, presence = Summary(), Counter[object]()

    def add_mask(info: FileInfo) -> None:
        assert info.values is not None
        part = summaries.decode(info.values)
        summary.merge(part)
        if len(presence) < MOST_VALUES:
            presence.update(part.values.keys())

    scanner.on_mask, findings.counts["samples"] = add_mask, len(pairs)
    paired = (item for image, mask in pairs for item in (FileRef(image), FileRef(mask, mask=True)))
    scanner.files([*paired, *map(FileRef, lone)])
    for value, pixels in summary.values.most_common(MOST_VALUES):
        if value in presence:
            findings.tallies["masks_per_value"][str(value)] = presence[value]
        findings.tallies["pixels_per_value"][str(value)] = pixels
    for image, mask in pairs:
        if image in scanner.frames and mask in scanner.frames:
            findings.overlays.append(Overlay(image, mask))
            _compare_sizes(scanner, image, mask)
    if not pairs:
        findings.add("stopped", masks, "no image has a mask of the same name")
        return
    try:
        findings.labels = repr(fitting_mask(summary))
    except LabelError as error:
        findings.add("label", masks, str(error))
        return
    dataset = snippet.call(
        "SegmentationFolder",
        images,
        masks,
        labels=f"robustload.{findings.labels}",
        size=snippet.size(scanner),
        reader=snippet.float_reader(scanner),
    )
    findings.code = snippet.program(scanner, dataset)


def _report_unpaired(pairing: Pairing, findings: Findings) -> list[str]:
    """Returns the images among them."""
    lone = [os.path.join(pairing.image_root, name) for name in pairing.lone_images]
    for path in lone:
        findings.add("unpaired", path, "it has no mask")
    for name in pairing.lone_partners:
        findings.add("unpaired", os.path.join(pairing.partner_root, name), "it has no image")
    for first, *others in pairing.ambiguous:
        path = os.path.join(pairing.image_root, first)
        findings.add("unpaired", path, f"it shares its name with {', '.join(others)}")
    return lone


def _compare_sizes(scanner: Scanner, image: str, mask: str) -> None:
    frame, stated = scanner.frames[image], scanner.frames[mask].upright
    shape = frame.stored if is_turned(stated, frame.upright) else frame.upright
    if stated == shape:
        return
    problem = mismatch("the mask", stated, image, shape)
    if is_turned(stated, shape):
        scanner.findings.add("label", mask, f"{problem}, so one of them is rotated")
    elif is_scaled(stated, shape):
        scanner.findings.add("repaired", mask, f"{problem}, so the mask is resized to fit")
    else:
        scanner.findings.add("label", mask, f"{problem}; if both show the same area, pass size=")
