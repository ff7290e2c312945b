"""Pair each image with its mask or annotation file, by name.

The strictest reading of the names is tried first. A pair is made only where one image and one
partner share a name, and every file that is left over is reported.
"""

import os
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from robustload._datasets.files import is_image, walk
from robustload._datasets.notices import notice, some
from robustload._faults.types import LabelError
from robustload._tables import fold


def _affix(words: str) -> re.Pattern[str]:
    """One of the words at either end of a path's last part."""
    return re.compile(rf"[-_. ]+(?:{words})$|(?<![^/])(?:{words})(?:[-_. ]+|(?=\d))(?=[^/]+$)")


_PARTNER_WORDS = _affix(
    r"gt(?:fine|coarse)_labelids|seg(?:mentation)?[-_]?mask|masks?|gt|ground[-_ ]?truth"
    r"|seg|segmentation|labels?|lbl|ann|anno|annotations?|target|manual1"
)
_GRIDS = (".npy", ".csv", ".tsv", ".txt")
_IMAGE_WORDS = _affix("images?|img|leftimg8bit|sat|rgb|input|raw|training|test")


@dataclass(frozen=True)
class Pairing:
    """Names relative to the two folders. `pairs` is in the images' sorted order."""

    image_root: str
    partner_root: str
    pairs: list[tuple[str, str]]
    lone_images: list[str]
    lone_partners: list[str]
    ambiguous: list[tuple[str, ...]]
    """Images and partners, more than two to a group, that all share one name."""

    def report(self, partner: str, fate: str = "are left out") -> None:
        """Name what has no partner; `fate` is that of the images. No pair at all is an error."""
        clashes = f"These share one name, so rename or remove the extras: {some(self.ambiguous)}."
        if not self.pairs:
            raise LabelError(
                f"No image in {self.image_root} has a {partner} of the same name in "
                f"{self.partner_root}. "
                + (
                    clashes
                    if self.ambiguous
                    else f"Images: {some(self.lone_images, 5) or 'none'}. "
                    f"{partner.capitalize()}s: {some(self.lone_partners, 5) or 'none'}."
                )
            )
        if lone := self.lone_images:
            notice(
                f"{len(lone)} image(s) in {self.image_root} have no {partner} and {fate}: "
                f"{some(lone)}"
            )
        if lone := self.lone_partners:
            notice(
                f"{len(lone)} {partner}(s) in {self.partner_root} have no image and are left out: "
                f"{some(lone)}"
            )
        if self.ambiguous:
            notice(f"{len(self.ambiguous)} sample(s) in {self.image_root} are left out. {clashes}")


def pair_masks(images: str, masks: str) -> Pairing:
    """Pair two folders. They may be one folder, if the masks' names say that they are masks."""
    image_names = list(filter(is_image, _outside(images, masks)))
    mask_names = [
        name for name in _outside(masks, images) if is_image(name) or extension(name) in _GRIDS
    ]
    if os.path.samefile(images, masks):
        mask_names = [name for name in mask_names if _PARTNER_WORDS.search(_folded(name))]
        image_names = sorted(set(image_names) - set(mask_names))
    return pair(images, image_names, masks, mask_names)


def _outside(root: str, other: str) -> list[str]:
    """The files of `root` that are not in `other`, which may lie within it."""
    inner = os.path.relpath(other, root).replace(os.sep, "/") + "/"
    return [name for name in walk(root) if not name.startswith(inner)]


def pair(image_root: str, images: list[str], partner_root: str, partners: list[str]) -> Pairing:
    """Pair two lists of relative names."""
    pairs: list[tuple[str, str]] = []
    ambiguous: list[tuple[str, ...]] = []
    for image_key, partner_key in _READINGS:
        # Folders are ignored only if they never agree: train/1.png is not val/1.png.
        if not (images and partners) or (image_key is _bare_image and pairs):
            break
        candidates = _grouped(partners, partner_key)
        taken_images: set[str] = set()
        taken_partners: set[str] = set()
        for key, group in _grouped(images, image_key).items():
            if others := candidates.get(key):
                if len(group) == len(others) == 1:
                    pairs.append((group[0], others[0]))
                else:
                    ambiguous.append((*group, *others))
                taken_images.update(group)
                taken_partners.update(others)
        images = [name for name in images if name not in taken_images]
        partners = [name for name in partners if name not in taken_partners]
    return Pairing(image_root, partner_root, sorted(pairs), images, partners, ambiguous)


def _grouped(names: list[str], key: Callable[[str], str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for name in names:
        groups[key(name)].append(name)
    return groups


def extension(name: str) -> str:
    return os.path.splitext(name)[1].lower()


def _stem(name: str) -> str:
    return name.rpartition(".")[0]


def _folded(name: str) -> str:
    return fold(_stem(name))


def _plain_image(name: str) -> str:
    return _IMAGE_WORDS.sub("", _folded(name), count=1)


def _plain_partner(name: str) -> str:
    return _PARTNER_WORDS.sub("", _folded(name), count=1)


def _bare_image(name: str) -> str:
    return _plain_image(os.path.basename(name))


def _bare_partner(name: str) -> str:
    return _bare_image(_plain_partner(name) + ".")


_READINGS: tuple[tuple[Callable[[str], str], Callable[[str], str]], ...] = (
    (fold, _folded),  # a.jpg, a.jpg.txt
    (_stem, _stem),  # a.jpg, a.png
    (_folded, _folded),  # a.jpg, A.PNG
    (_folded, _plain_partner),  # a.jpg, a_mask.png
    (_plain_image, _plain_partner),  # img_1.jpg, mask_1.png
    (_bare_image, _bare_partner),  # day/a.jpg, a.png
)
