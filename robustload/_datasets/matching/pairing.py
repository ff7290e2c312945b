"""Pair each image with its mask or annotation file, by name.

The strictest rule for names is tried first. A pair is made only where one image and one
partner share a name, and every file that is left over is reported.
"""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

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
    by_affix: bool = False
    """The names differ by an affix that is not among the usual ones, and was learnt from them."""

    def casualties(self, partner: str) -> list[Casualties]:
        """The files without a partner, or an error if there is no pair at all.

        `partner` is the word for a mask or a label file.
        """
        clashes = f"These share one name, so rename or remove the extras: {some(self.ambiguous)}"
        if not self.pairs:
            raise label_error(
                f"No image in {self.image_root} has a {partner} of the same name in "
                f"{self.partner_root}. "
                + (
                    clashes
                    if self.ambiguous
                    else f"Images: {some(self.lone_images, 5) or 'none'}. "
                    f"{partner.capitalize()}s: {some(self.lone_partners, 5) or 'none'}."
                )
            )
        if self.by_affix:
            image, other = self.pairs[0]
            notice(f"files in {self.partner_root} are paired as {other!r} is with {image!r}")
        images, partners = self.lone_images, self._stray_partners()
        samples = len(self.pairs) + len(self.ambiguous)
        return [
            Casualties(
                len(images),
                samples + len(images),
                f"{len(images)} of the images in {self.image_root} have no {partner} and are left "
                f"out: {some(images)}",
            ),
            Casualties(
                len(partners),
                samples + len(partners),
                f"{len(partners)} of the {partner}s in {self.partner_root} have no image and are "
                f"left out: {some(partners)}",
            ),
            Casualties(
                len(self.ambiguous),
                samples,
                f"{len(self.ambiguous)} sample(s) in {self.image_root} are left out. {clashes}",
            ),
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
            other = _pair_by_affixes(found, image_names, mask_names, stem, learnt)
            if len(other.pairs) + len(other.ambiguous) > len(found.pairs) + len(found.ambiguous):
                return other
    return found


def _pair_by_affixes(
    roots: Pairing,
    images: list[str],
    masks: list[str],
    stem: Callable[[str], str],
    learnt: list[tuple[affixes.Affix, affixes.Affix]],
) -> Pairing:
    """Pair files that are named alike but for an affix. Files under rival affixes are ambiguous."""

    def grouped(names: list[str], own: Iterable[affixes.Affix]) -> dict[str, list[str]]:
        groups = defaultdict(list)
        for name in names:
            for key in {affix.remove(stem(name)) for affix in own}:
                if key:
                    groups[key].append(name)
        return groups

    ours = grouped(images, {affix for affix, _ in learnt})
    theirs = grouped(masks, {affix for _, affix in learnt})
    groups = [(*ours[key], *theirs[key]) for key in ours if key in theirs]
    taken_images = {name for key in theirs for name in ours.get(key, ())}
    taken_masks = {name for key in ours for name in theirs.get(key, ())}
    if os.path.samefile(roots.image_root, roots.partner_root):
        taken_images, taken_masks = taken_images | taken_masks, set(masks)
    return replace(
        roots,
        pairs=sorted((group[0], group[1]) for group in groups if len(group) == 2),
        lone_images=[name for name in images if name not in taken_images],
        lone_partners=[name for name in masks if name not in taken_masks],
        ambiguous=[group for group in groups if len(group) > 2],
        by_affix=True,
    )


def _outside(root: str, other: str) -> list[str]:
    """The files of `root` that are not in `other`, which may lie within it."""
    outer, inner = (os.path.normcase(os.path.join(path, "")) for path in (root, other))
    if inner == outer or not inner.startswith(outer):
        return walk(root)
    prefix = inner[len(outer) :]
    return [name for name in walk(root) if not os.path.normcase(name).startswith(prefix)]


def pair(image_root: str, images: list[str], partner_root: str, partners: list[str]) -> Pairing:
    """Pair two lists of relative names."""
    pairs: list[tuple[str, str]] = []
    ambiguous: list[tuple[str, ...]] = []
    for image_key, partner_key in _NAME_RULES:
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


def _bare_stem(name: str) -> str:
    return _folded(name.rpartition("/")[2])


def _plain_image(name: str) -> str:
    return _IMAGE_WORDS.sub("", _folded(name), count=1)


def _plain_partner(name: str) -> str:
    return _PARTNER_WORDS.sub("", _folded(name), count=1)


def _bare_image(name: str) -> str:
    return _plain_image(os.path.basename(name))


def _bare_partner(name: str) -> str:
    return _bare_image(_plain_partner(name) + ".")


_NAME_RULES: tuple[tuple[Callable[[str], str], Callable[[str], str]], ...] = (
    (fold, _folded),  # a.jpg, a.jpg.txt
    (_stem, _stem),  # a.jpg, a.png
    (_folded, _folded),  # a.jpg, A.PNG
    (_folded, _plain_partner),  # a.jpg, a_mask.png
    (_plain_image, _plain_partner),  # img_1.jpg, mask_1.png
    (_bare_image, _bare_partner),  # day/a.jpg, a.png
)
