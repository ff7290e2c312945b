"""Class names as people type them.

Two spellings are one class if they differ only in letter case, spacing or a final full stop.
Single letters keep their case: in a dataset of characters, `a` is not `A`.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from robustload._datasets.notices import notice, some
from robustload._tables import fold, tidy


def _key(name: str) -> str:
    return name if len(name) == 1 else fold(name).removesuffix(".")


def spellings(counts: Mapping[str, int], source: str) -> dict[str, str]:
    """For each name, the commonest spelling of its class."""
    groups = defaultdict(list)
    for name in sorted(counts, key=lambda name: (-counts[name], name.swapcase())):
        groups[_key(tidy(name))].append(name)
    if merged := [group for group in groups.values() if len(set(map(tidy, group))) > 1]:
        notice(
            f"{source}: the spellings in each of {some(merged)} count as one class. "
            "To keep them apart, list both in classes=."
        )
    return {name: tidy(group[0]) for group in groups.values() for name in group}


def matches(names: Iterable[str], classes: Iterable[str]) -> dict[str, str]:
    """For each name that is among `classes`, its spelling there. An exact match comes first."""
    exact = {tidy(name): name for name in classes}
    loose = defaultdict(list)
    for name, given in exact.items():
        loose[_key(name)].append(given)
    found = {}
    for name in names:
        if tidy(name) in exact:
            found[name] = exact[tidy(name)]
        elif len(close := loose.get(_key(tidy(name)), [])) == 1:
            found[name] = close[0]
    return found
