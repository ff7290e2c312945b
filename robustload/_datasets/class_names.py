"""Class names as people type them.

Two spellings are one class if they differ only in spacing or a final full stop, or in letter case
where one is a rare slip. Single letters keep their case: among characters, `a` is not `A`.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from robustload._datasets.notices import notice, some
from robustload._tables import fold, label_error, tidy

_RECURRING = 3
_SLIPS = 0.2
"""A spelling that has this share of the commonest one's uses is no slip."""


def _key(name: str) -> str:
    return name if len(name) == 1 else fold(name).removesuffix(".")


def spellings(counts: Mapping[str, int], source: str) -> dict[str, str]:
    """For each name, the commonest spelling of its class."""
    groups = defaultdict(list)
    for name in sorted(counts, key=lambda name: (-counts[name], name.swapcase())):
        groups[_key(tidy(name))].append(name)
    several = [group for group in groups.values() if len(set(map(tidy, group))) > 1]
    if meant := [group for group in several if _differ_on_purpose(group, counts)]:
        merged, apart = [tidy(group[0]) for group in groups.values()], set(map(tidy, counts))
        choices = f"classes={sorted(apart)}", f"classes={sorted(merged)}"
        if len(apart) > 100:
            choices = "all the spellings in classes=", "one spelling of each class in classes="
        raise label_error(
            f"{source}: the labels {some(meant[0])} differ only in letter case, and are too common "
            f"to be slips. To keep them apart, pass {choices[0]}; to merge them, {choices[1]}."
        )
    if several:
        notice(
            f"{source}: the spellings in each of {some(several)} count as one class. "
            "To keep them apart, list both in classes=."
        )
    return {name: tidy(group[0]) for group in groups.values() for name in group}


def _differ_on_purpose(group: list[str], counts: Mapping[str, int]) -> bool:
    """Whether a second letter case is common or, in a code such as `Aa`, recurs at all."""
    uses = Counter[str]()
    for name in group:
        uses[tidy(name).removesuffix(".")] += counts[name]
    (name, most), *others = uses.most_common(2)
    return any(count >= max(_RECURRING, _SLIPS * most * (len(name) > 2)) for _, count in others)


def matches(names: Iterable[Any], classes: Iterable[Any]) -> dict[str, str]:
    """For each name that is among `classes`, its spelling there. An exact match comes first."""
    exact = {tidy(name): name for name in classes if isinstance(name, str)}
    loose = defaultdict(list)
    for name, given in exact.items():
        loose[_key(name)].append(given)
    found = {}
    for name in (name for name in names if isinstance(name, str)):
        if tidy(name) in exact:
            found[name] = exact[tidy(name)]
        elif len(close := loose.get(_key(tidy(name)), [])) == 1:
            found[name] = close[0]
    return found


def spelt_as(names: list[Any], classes: list[Any]) -> list[Any]:
    """The names, each in the spelling that `classes` has for it, if any."""
    found = matches(names, classes)
    return [found.get(name, name) for name in names]
