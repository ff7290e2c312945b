"""The boxes that the page draws on one image, with those that are wrong or repaired flagged."""

import numpy as np

from robustload._datasets.annotations.fitting import fit
from robustload._datasets.annotations.model import Parsed
from robustload._datasets.detection import DetectionDataset
from robustload._datasets.pixels.shapes import is_scaled
from robustload._scan.findings import DrawnBox

_LONGEST_QUOTE, _MOST_QUOTES = 300, 5


def drawn_boxes(
    dataset: DetectionDataset, index: int, shape: tuple[int, int], lost: bool
) -> tuple[DrawnBox, ...]:
    """`shape` is the image's height and width, and `lost` says that the sample does not load."""
    found = dataset._found
    unread = found.unread.get(index, Parsed([]))
    stated = found.stated_size(index) or (unread.size if all(s > 0 for s in unread.size) else None)
    height, width = stated if stated and is_scaled(stated, shape) else shape
    span = found.span(index)
    names = [found.names[code] for code in found.codes[span]]
    boxes = [*zip(names, found.boxes[span].tolist(), strict=True)]
    ids = dataset._ids[found.codes[span]].tolist()
    known = dict(zip(map(str, found.ids or found.names), dataset._ids.tolist(), strict=True))
    boxes += [(box.name, box.corners) for box in unread.boxes]
    ids += [known.get(box.name, 0) for box in unread.boxes]
    flagged = {at for at, (_, box) in enumerate(boxes) if box[2] < box[0] or box[3] < box[1]}
    if not lost:
        flagged.update(fit(found, index, (height, width), shape).repairs)
        flagged.update(at for at, id_ in enumerate(ids) if not id_)  # not in `classes`
    elif not (flagged or found.problems[index]):  # The stated size is wrong, so all may be.
        flagged.update(range(len(boxes)))
    for bad in (bad for bad in unread.bad if bad.corners):
        flagged.add(len(boxes))
        boxes.append((bad.name, bad.corners))
        ids.append(0)
    sides = 1 if found.format == "yolo" else [width, height]
    return tuple(
        DrawnBox(
            str(dataset.classes[id_]) if id_ else name,
            id_,
            tuple((np.sort(np.reshape(box, (2, 2)), axis=0) / sides).clip(0, 1).ravel().tolist()),
            at in flagged,
        )
        for at, ((name, box), id_) in enumerate(zip(boxes, ids, strict=True))
    )


def quotes(dataset: DetectionDataset, index: int) -> tuple[str, ...]:
    """The first few bad boxes of an image, as its annotation spells them."""
    bad = dataset._found.unread.get(index, Parsed([])).bad
    return tuple(box.text[:_LONGEST_QUOTE] for box in bad[:_MOST_QUOTES])
