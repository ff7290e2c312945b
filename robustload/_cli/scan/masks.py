"""Scan images with their masks, as `SegmentationFolder` pairs and reads them."""

import os
from collections import Counter

from robustload._cli.outcome import Outcome, Overlay
from robustload._cli.scan import snippet, summaries
from robustload._cli.scan.listing import list_folder
from robustload._cli.scan.opening import attempted
from robustload._cli.scan.seen import Item, Seen
from robustload._cli.scan.survey import MOST_VALUES, Survey
from robustload._datasets.pairing import Pairing, pair_masks
from robustload._datasets.pictures import is_scaled, is_turned, mismatch
from robustload._faults.types import LabelError
from robustload._labels.inference import Summary, fitting_mask


def scan(survey: Survey, images: str, masks: str) -> None:
    outcome = survey.outcome
    outcome.root = os.path.commonpath([images, masks])
    survey.protect([images, masks])
    listings = [list_folder(folder, outcome) for folder in dict.fromkeys((images, masks))]
    pairing = attempted(outcome, masks, listings, lambda: pair_masks(images, masks))
    if pairing is None:
        survey.files(map(Item, listings[0].images))
        return
    pairs = [(os.path.join(images, a), os.path.join(masks, b)) for a, b in pairing.pairs]
    lone = _report_unpaired(pairing, outcome)
    summary, presence = Summary(), Counter[object]()

    def add_mask(seen: Seen) -> None:
        assert seen.values is not None
        part = summaries.decode(seen.values)
        summary.merge(part)
        if len(presence) < MOST_VALUES:
            presence.update(part.values.keys())

    survey.on_mask, outcome.counts["samples"] = add_mask, len(pairs)
    paired = (item for image, mask in pairs for item in (Item(image), Item(mask, mask=True)))
    survey.files([*paired, *map(Item, lone)])
    for value, pixels in summary.values.most_common(MOST_VALUES):
        if value in presence:
            outcome.tallies["masks_per_value"][str(value)] = presence[value]
        outcome.tallies["pixels_per_value"][str(value)] = pixels
    for image, mask in pairs:
        if image in survey.frames and mask in survey.frames:
            outcome.overlays.append(Overlay(image, mask))
            _compare_sizes(survey, image, mask)
    if not pairs:
        outcome.add("stopped", masks, "no image has a mask of the same name")
        return
    try:
        outcome.labels = repr(fitting_mask(summary))
    except LabelError as error:
        outcome.add("label", masks, str(error))
        return
    dataset = snippet.call(
        "SegmentationFolder",
        images,
        masks,
        labels=f"robustload.{outcome.labels}",
        size=snippet.size(survey),
        reader=snippet.float_reader(survey),
    )
    outcome.code = snippet.program(survey, dataset)


def _report_unpaired(pairing: Pairing, outcome: Outcome) -> list[str]:
    """Returns the images among them."""
    lone = [os.path.join(pairing.image_root, name) for name in pairing.lone_images]
    for path in lone:
        outcome.add("unpaired", path, "it has no mask")
    for name in pairing.lone_partners:
        outcome.add("unpaired", os.path.join(pairing.partner_root, name), "it has no image")
    for first, *others in pairing.ambiguous:
        path = os.path.join(pairing.image_root, first)
        outcome.add("unpaired", path, f"it shares its name with {', '.join(others)}")
    return lone


def _compare_sizes(survey: Survey, image: str, mask: str) -> None:
    frame, stated = survey.frames[image], survey.frames[mask].upright
    shape = frame.stored if is_turned(stated, frame.upright) else frame.upright
    if stated == shape:
        return
    problem = mismatch("the mask", stated, image, shape)
    if is_turned(stated, shape):
        survey.outcome.add("label", mask, f"{problem}, so one of them is rotated")
    elif is_scaled(stated, shape):
        survey.outcome.add("repaired", mask, f"{problem}, so the mask is resized to fit")
    else:
        survey.outcome.add("label", mask, f"{problem}; if both show the same area, pass size=")
