"""Pair each image with its mask or annotation file, by name.

The strictest rule for names is tried first. A pair is made only where one image and one
partner share a name, and every file that is left over is reported.
"""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from robustload._datasets.files import is_image, walk
from robustload._datasets.matching import affixes
from robustload._datasets.notices import Casualties, notice, some
from robustload._tables import fold, label_error


def _affix(words: str) -> re.Pattern[str]:
    """A pattern for one of the words at either end of a path's last part."""
    return re.compile(rf"[-_. ]+(?:{words})$|(?<![^/])(?:{words})(?:[-_. ]+|(?=\d))(?=[^/]+$)")


_PARTNER_WORDS = _affix(
    r"gt(?:fine|coarse)_labelids|seg(?:mentation)?[-_]?mask|masks?|gt|ground[-_ ]?truth"
    r"|seg|segmentation|labels?|lbl|ann|anno|annotations?|target|manual1"
)
_NEXT_WORD = re.compile(r"[-_. ]+(?=[^\W\d])")
_GRIDS = (".npy", ".csv", ".tsv", ".txt")
_IMAGE_WORDS = _affix("images?|img|leftimg8bit|sat|rgb|input|raw|training|test")
_Key = Callable[[str], str | None]


@dataclass
class Pairing:
    """Names relative to the two folders. Every file is lone until `match` finds it a partner."""

    image_root: str
    lone_images: list[str]
    partner_root: str
    lone_partners: list[str]
    pairs: list[tuple[str, str]] = field(default_factory=list)
    """In the images' sorted order."""
    ambiguous: list[tuple[str, ...]] = field(default_factory=list)
    """Images and partners, more than two to a group, that all share one name."""
    by_affix: bool = False
    """The names differ by an affix that is not among the usual ones, and was learnt from them."""
    advice: str = ""
    """What to do about the lone images."""

    def match(self, image_keys: list[_Key], partner_keys: list[_Key]) -> None:
        """Group the lone files for which these functions give the same key."""
        ours = _grouped(self.lone_images, image_keys)
        theirs = _grouped(self.lone_partners, partner_keys)
        shared = [key for key in ours if key in theirs]
        groups = [(*ours[key], *theirs[key]) for key in shared]
        self.pairs = sorted(self.pairs + [group for group in groups if len(group) == 2])
        self.ambiguous += [group for group in groups if len(group) > 2]
        images = {name for key in shared for name in ours[key]}
        partners = {name for key in shared for name in theirs[key]}
        self.lone_images = [name for name in self.lone_images if name not in images]
        self.lone_partners = [name for name in self.lone_partners if name not in partners]

    def casualties(self, partner: str) -> list[Casualties]:
        """The files without a partner, or an error if there is no pair at all.

        `partner` is the word for a mask or a label file.
        """
        clashes = f"These share one name, so rename or remove the extras: {some(self.ambiguous)}"
        if not self.pairs:
            names = (some(lone, 5) or "none" for lone in (self.lone_images, self.lone_partners))
            examples = "Images: {}. {kind}s: {}.".format(*names, kind=partner.capitalize())
            raise label_error(
                f"No image in {self.image_root} has a {partner} of the same name in "
                f"{self.partner_root}. {clashes if self.ambiguous else examples}"
            )
        if self.by_affix:
            image, other = self.pairs[0]
            notice(f"files in {self.partner_root} are paired as {other!r} is with {image!r}")
        samples = len(self.pairs) + len(self.ambiguous)

        def lone(names: list[str], kind: str, root: str, lacks: str) -> Casualties:
            message = f"{len(names)} of the {kind}s in {root} have no {lacks} and are left out"
            return Casualties(len(names), samples + len(names), f"{message}: {some(names)}")

        unclear = f"{len(self.ambiguous)} sample(s) in {self.image_root} are left out. {clashes}"
        return [
            lone(self.lone_images, "image", self.image_root, partner)._replace(advice=self.advice),
            lone(self._stray_partners(), partner, self.partner_root, "image"),
            Casualties(len(self.ambiguous), samples, unclear),
        ]

    def _stray_partners(self) -> list[str]:
        """The lone partners, less the further files of a paired image, such as `1_color.png`."""
        if not self.lone_partners:
            return []
        stems = (list(map(_folded, pair)) for pair in self.pairs)
        shared = map(os.path.commonprefix, stems)
        counts = Counter(name.rstrip("-_. ") for name in shared)

        def is_further(stem: str) -> bool:
            return any(counts[stem[: cut.start()]] == 1 for cut in _NEXT_WORD.finditer(stem, 1))

        if further := [name for name in self.lone_partners if is_further(_folded(name))]:
            notice(f"{len(further)} file(s) in {self.partner_root} are not used: {some(further)}")
        return sorted(set(self.lone_partners).difference(further))


def pair_masks(images: str, masks: str) -> Pairing:
    """Pair two folders. They may be one folder, if an affix tells the masks from the images."""
    image_names = list(filter(is_image, _outside(images, masks)))
    mask_names = [
        name for name in _outside(masks, images) if is_image(name) or extension(name) in _GRIDS
    ]
    if one_folder := os.path.samefile(images, masks):
        marked = [name for name in mask_names if _PARTNER_WORDS.search(_folded(name))]
        found = pair(images, sorted(set(image_names) - set(marked)), masks, marked)
    else:
        found = pair(images, image_names, masks, mask_names)
    left = min(len(found.lone_images), len(mask_names if one_folder else found.lone_partners))
    if 100 * left <= len(found.pairs):  # A few strays are not worth seconds of searching.
        return found
    # Folders are ignored only if they never agree, as in `pair`.
    for stem in (_folded, _bare_stem)[: 1 if found.pairs else 2]:
        stems = list(map(stem, image_names)), list(map(stem, mask_names))
        if learnt := affixes.learn(*stems, one_folder):
            other = Pairing(images, image_names, masks, mask_names, by_affix=True)
            ours, theirs = (dict.fromkeys(side) for side in zip(*learnt, strict=True))
            other.match([a.remover(stem) for a in ours], [a.remover(stem) for a in theirs])
            if one_folder:  # Each file was a candidate for both sides.
                unused = set(other.lone_partners)
                other.lone_images = [name for name in other.lone_images if name in unused]
                other.lone_partners = []
            if len(other.pairs) + len(other.ambiguous) > len(found.pairs) + len(found.ambiguous):
                return other
    return found


def _outside(root: str, other: str) -> list[str]:
    """The files of `root` that are not in `other`, which may lie within it."""
    outer, inner = (os.path.normcase(os.path.join(path, "")) for path in (root, other))
    if inner == outer or not inner.startswith(outer):
        return walk(root)
    prefix = inner[len(outer) :]
    return [name for name in walk(root) if not os.path.normcase(name).startswith(prefix)]


def pair(image_root: str, images: list[str], partner_root: str, partners: list[str]) -> Pairing:
    """Pair two lists of relative names."""
    found = Pairing(image_root, images, partner_root, partners)
    for image_key, partner_key in _NAME_RULES:
        # Folders are ignored only if they never agree: train/1.png is not val/1.png.
        if found.lone_images and found.lone_partners and not (image_key is _bare and found.pairs):
            found.match([image_key], [partner_key])
    return found


def _grouped(names: list[str], keys: list[_Key]) -> dict[str, list[str]]:
    groups = defaultdict[str, list[str]](list)
    for name in names:
        for key_of in keys:
            if (key := key_of(name)) is not None and name not in groups[key][-1:]:
                groups[key].append(name)
    return groups


def extension(name: str) -> str:
    return os.path.splitext(name)[1].lower()


def _stem(name: str) -> str:
    return name.rpartition(".")[0]


def _folded(name: str) -> str:
    return fold(_stem(name))


def _bare_stem(name: str) -> str:
    return _folded(name.rpartition("/")[2])


def _plain_image(name: str) -> str:
    return _IMAGE_WORDS.sub("", _folded(name), count=1)


def _plain_partner(name: str) -> str:
    return _PARTNER_WORDS.sub("", _folded(name), count=1)


def _bare(name: str) -> str:
    return _plain_image(os.path.basename(name))


_NAME_RULES: tuple[tuple[_Key, _Key], ...] = (
    (fold, _folded),  # a.jpg, a.jpg.txt
    (_stem, _stem),  # a.jpg, a.png
    (_folded, _folded),  # a.jpg, A.PNG
    (_folded, _plain_partner),  # a.jpg, a_mask.png
    (_plain_image, _plain_partner),  # img_1.jpg, mask_1.png
    (_bare, lambda name: _bare(_plain_partner(name) + ".")),  # day/a.jpg, a.png
)
