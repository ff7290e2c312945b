"""Learn from the names how masks are named after their images, as `a_L.png` is after `a.jpg`.

An affix is used only if it pairs nearly all the files, so that a coincidence pairs none.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import product
from typing import Literal, NamedTuple

_TOKEN = re.compile(r"\d+|[^\W\d_]+|.")
_SPLITS = re.compile(r"train|val|test")
_MOST_CANDIDATES = 12
_MOST_SAMPLES = 500
_NEARLY_ALL = 0.8


class Affix(NamedTuple):
    """Text at the start of a file's stem, at its end, or inside it."""

    text: str = ""
    place: Literal["prefix", "suffix", "infix"] = "suffix"

    def remove(self, stem: str) -> str | None:
        """The stem, which may have folders, without the affix; `None` if the stem lacks it."""
        if self.place == "suffix":
            return stem.removesuffix(self.text) if stem.endswith(self.text) else None
        folder, slash, name = stem.rpartition("/")
        has = name.startswith(self.text) if self.place == "prefix" else self.text in name
        return folder + slash + name.replace(self.text, "", 1) if has else None

    def remover(self, stem_of: Callable[[str], str]) -> Callable[[str], str | None]:
        """The function from a file's name to what is left of its stem, if anything is."""
        return lambda name: self.remove(stem_of(name)) or None


def learn(images: list[str], masks: list[str], one_folder: bool) -> list[tuple[Affix, Affix]]:
    """The image affix and the mask affix that pair most stems, followed by any rival pairs."""
    image_keys = _keys(_candidates([] if one_folder else images), images)
    mask_keys = _keys(_candidates(masks), masks)
    shared = {
        (ours, theirs): image_keys[ours] & mask_keys[theirs]
        for ours, theirs in product(image_keys, mask_keys)
        if _is_plausible(ours, theirs)
    }
    ranked = sorted(shared, key=lambda both: (-len(shared[both]), sum(len(a.text) for a in both)))
    files = len(masks) / 2 if one_folder else min(len(images), len(masks))
    if not ranked or (count := len(shared[best := ranked[0]])) < _NEARLY_ALL * files:
        return []
    if count == 1 and not any(re.search(r"[\W_]", affix.text) for affix in best):
        return []
    rivals = (both for both in ranked[1:] if both[0] == best[0] or both[1] == best[1])
    return [best, *(both for both in rivals if 2 * len(shared[both] & shared[best]) >= count)]


def _keys(candidates: list[Affix], stems: list[str]) -> dict[Affix, set[str]]:
    return {affix: set(filter(None, map(affix.remove, stems))) for affix in candidates}


def _is_plausible(ours: Affix, theirs: Affix) -> bool:
    """`train_1` and `val_1` are two images, and so are `p1_5` and `p2_5`."""
    if not (ours.text and theirs.text):
        return bool(ours.text or theirs.text)
    words = [re.sub(r"[\W\d_]", "", affix.text) for affix in (ours, theirs)]
    return words[0] != words[1] and not all(map(_SPLITS.search, words))


def _candidates(stems: list[str]) -> list[Affix]:
    """The empty affix, and the affixes that most names have."""
    names = [stem.rpartition("/")[2] for stem in stems[:: len(stems) // _MOST_SAMPLES + 1]]
    counts = Counter(affix for name in names for affix in dict.fromkeys(_affixes(name)))
    common = [a for a, count in counts.most_common() if 10 * count >= len(names)]
    found = [Affix(), *_within_words(names)]
    for place in ("suffix", "prefix", "infix"):
        found += [affix for affix in common if affix.place == place][:_MOST_CANDIDATES]
    return found


def _affixes(name: str) -> Iterator[Affix]:
    """Each start and end of a name that splits no word or number, and each inner word."""
    cuts = [token.start() for token in _TOKEN.finditer(name)][1:]
    yield from (Affix(name[cut:], "suffix") for cut in reversed(cuts))
    yield from (Affix(name[:cut], "prefix") for cut in cuts)
    yield from (Affix(word, "infix") for word in re.findall(r"[-_. ][^\W\d_]+(?=[-_. ])", name))


def _within_words(names: list[str]) -> Iterator[Affix]:
    """The longest runs of letters that half the names start or end with, as in `catmask`."""
    for step in (1, -1):
        ends = Counter(name[::step][:n] for name in names for n in range(1, len(name)))
        least = max(len(names) / 2, 2)
        if common := [text for text, count in ends.items() if count >= least and text.isalpha()]:
            yield Affix(max(common, key=len)[::step], "prefix" if step == 1 else "suffix")
