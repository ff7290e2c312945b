"""Find the images that occur twice: as duplicates, under two labels, or in two splits."""

import base64
import os
from array import array
from collections import defaultdict
from functools import partial
from itertools import combinations

from robustload._scan.catalog import Catalog, Sample
from robustload._scan.causes import CAUSES, TWO_LABELS, Cause
from robustload._scan.file_info import FileInfo
from robustload._scan.findings import Finding, Pair
from robustload._scan.layouts.names import rank_of
from robustload._scan.lookalikes import Lookalikes


class Copies:
    """Collects each image's digest and fingerprint, and then compares the samples."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._roles = defaultdict[str, "array[int]"](partial(array, "q"))
        """The numbers of the samples of each role."""
        self._labelled = array("q")
        for samples, numbers in catalog.spans():
            if samples.stated_splits:
                for position, number in enumerate(numbers):
                    self._roles[samples[position].role].append(number)
            elif samples:
                self._roles[samples[0].role].extend(numbers)
            self._labelled.extend(numbers if samples.labels or samples.targets else ())
        self._firsts: dict[int, str] = {}
        self._same_bytes: dict[int, list[str]] = {}
        self._lookalikes = Lookalikes()
        self._found: dict[tuple[Cause, int], Finding] = {}

    @property
    def has_splits(self) -> bool:
        return len(self._roles) > 1

    def add(self, info: FileInfo, path: str) -> None:
        digest = int(info.digest, 16)
        first = self._firsts.setdefault(digest, path)
        if first is not path or path in self._catalog.others_with:
            self._same_bytes.setdefault(digest, [first]).append(path)
        if info.fingerprint and (self.has_splits or self._labelled):
            number, fingerprint = self._catalog.first_with[path], base64.b64decode(info.fingerprint)
            self._lookalikes.add(number, fingerprint, info.orientation, info.width * info.height)

    def findings(self) -> list[Finding]:
        """Each finding is about the later of two samples, so a leak's is not a training sample."""
        groups: dict[int, int] = {}
        for paths in self._same_bytes.values():
            same = (number for path in set(paths) for number in self._catalog.numbers_with(path))
            first, *others = sorted(same, key=self._order)
            groups.update(dict.fromkeys([first, *others], first))
            for number in others:
                self._judge(number, first, exact=True)
        roles = sorted(self._roles.values(), key=lambda numbers: self._order(numbers[0]))
        for earlier, later in combinations(roles, 2):
            for number, twin in self._lookalikes.pairs(later, earlier, as_stored_too=True):
                self._judge(number, twin, exact=groups.get(number, -1) == groups.get(twin))
        for pair in self._lookalikes.pairs(self._labelled, self._labelled, as_stored_too=False):
            if groups.get(pair[0], -1) != groups.get(pair[1]):
                twin, number = sorted(pair, key=self._order)
                self._judge(number, twin, exact=False)
        return list(self._found.values())

    def _order(self, number: int) -> tuple[int, int]:
        """Sorts samples by their split, the training split first."""
        return rank_of(self._catalog[number].role), number

    def _judge(self, number: int, twin_number: int, exact: bool) -> None:
        sample, twin = self._catalog[number], self._catalog[twin_number]
        relabelled = None not in (sample.target, twin.target) and sample.target != twin.target
        holds = {CAUSES["leak"]: sample.role != twin.role, TWO_LABELS: relabelled}
        holds[CAUSES["duplicate"]] = exact and not any(holds.values())
        message = _likeness(sample, twin, exact) + (_other_label(twin) if relabelled else "")
        shared = sample.image in self._catalog.others_with or _leads_to(twin.image, sample.image)
        for cause in filter(holds.get, holds):
            finding = Finding(
                cause,
                sample.image,
                message,
                twin=twin.image,
                twin_row=twin.row,
                twin_split=twin.split or None,
                pair=Pair(_place(sample), _place(twin), exact, shared),
            )
            self._found.setdefault((cause, number), sample.claim(finding))


def _leads_to(path: str, file: str) -> bool:
    """Whether `path` is a way to `file` through links, which deleting `file` would break."""
    folder, name = os.path.split(file)
    return os.path.realpath(path) == os.path.join(os.path.realpath(folder), name)


def _place(sample: Sample) -> str:
    split, label = sample.stated_split or sample.split, sample.label
    return ", ".join(filter(None, [split and f"in {split}", label and f"class {label}"]))


def _likeness(sample: Sample, twin: Sample, exact: bool) -> str:
    own, other = (one.stated_split or one.split for one in (sample, twin))
    where = "" if other in (own, "") else f" (in {other})"
    if sample.image == twin.image:
        return f"it is also row {twin.row}{where}"
    if exact:
        return f"it has the same bytes as {twin.image}{where}"
    return f"it looks like a resized or re-encoded copy of {twin.image}{where}"


def _other_label(twin: Sample) -> str:
    return ", which has another label" + ("" if twin.label is None else f" ({twin.label})")
