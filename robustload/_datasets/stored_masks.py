"""The values in mask files, and the one `Mask` that turns those of a whole dataset into ids."""

import os
from collections.abc import Sequence
from contextlib import suppress

import torch

from robustload._datasets import splits
from robustload._datasets.files import EachFile, is_image
from robustload._datasets.matching.pairing import pair_masks
from robustload._datasets.notices import muted
from robustload._images.masks import read_mask
from robustload._images.sniff import read_header
from robustload._images.types import Header
from robustload._labels.inference import Summary, fitting_mask
from robustload._labels.mask import Mask
from robustload._loader.infer_labels import summarise
from robustload._tables import label_error


def read_values(path: str, colours: bool = False) -> torch.Tensor:
    """`read_mask`, for a `Mask`. With `colours`, a palette gives its colours, not its indices."""
    mask = read_mask(path)
    if colours and mask.ndim == 2 and (header := _header(path)) and header.palette is not None:
        mask = torch.from_numpy(header.palette[:, :3].T.take(mask.numpy(), axis=1, mode="clip"))
    # The colours go last where a width of 1 would pass for their axis.
    return mask.permute(1, 2, 0) if mask.ndim == 3 and mask.shape[2] == 1 else mask


def summary_of(path: str, mask: torch.Tensor) -> Summary:
    """The summary of the mask that was read from `path`."""
    if (header := _header(path)) is None:
        return Summary.of(mask, path)
    return Summary.of(mask, path, header.palette, header.lossy)


def _header(path: str) -> Header | None:
    with suppress(OSError):  # An array or a grid may have any name.
        return read_header(path) if is_image(path) else None
    return None


def agreed_spec(own: Summary, images: str, masks: str) -> Mask:
    """The spec for the masks of two folders, with the ids of the training split beside them."""
    if (other := splits.reference_for(masks)) is None:
        return fitting_mask(own)
    try:
        with muted():
            pairs = pair_masks(splits.reference_for(images) or images, other).pairs
        theirs = summary_of_all([os.path.join(other, name) for _, name in pairs])
        reference = fitting_mask(theirs)
    except (OSError, ValueError):  # That split says so itself, when it is opened.
        return fitting_mask(own)
    if {"ids", "white"} <= {*own.styles, *theirs.styles}:
        alone = fitting_mask(own)
        if alone._for_output() == reference._for_output() == Mask(2):
            return alone  # The object is 1 in one split and white in the other.
    both, raws = fitting_mask(theirs.merge(own)), reference._raw_classes()
    if both._raw_classes()[: len(raws)] != raws or both._scale != reference._scale:
        raise label_error(
            f"the masks hold values that those in {other} lack, so the two splits would number "
            f"their classes differently. Give both labels={both!r}."
        )
    return both


def summary_of_all(paths: Sequence[str]) -> Summary:
    """Read every mask, in workers. Those that fail are logged and left out."""
    return summarise(EachFile(paths, _read_summary))


def _read_summary(path: str) -> Summary:
    return summary_of(path, read_values(path))
