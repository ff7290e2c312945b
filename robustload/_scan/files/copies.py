"""Find the images that occur twice: as duplicates, under two labels, or in two splits."""

import os
from base64 import b64decode
from itertools import combinations

from robustload._images.types import Array
from robustload._scan.catalog import Catalog, Sample
from robustload._scan.causes import CAUSES, TWO_LABELS, Cause
from robustload._scan.files.info import FileInfo
from robustload._scan.files.lookalikes import Lookalikes
from robustload._scan.findings import Finding, Pair
from robustload._scan.layouts.names import rank_of


class Copies:
    """Collects each image's digest and fingerprint, and then compares the samples."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._roles = sorted(dict.fromkeys(s.role for s in catalog.samples()), key=rank_of)
        labelled = any(sample.target is not None for sample in catalog.samples())
        self._wants_lookalikes = labelled or len(self._roles) > 1
        self._first_read: dict[int, str] = {}
        self._repeated: dict[str, int] = {}
        """The digest of each image whose bytes several samples have."""
        self._lookalikes = Lookalikes[Sample]()
        self._found: dict[tuple[Cause, Sample], Finding] = {}

    def add(self, info: FileInfo) -> None:
        digest = int(info.digest, 16)
        first = self._first_read.setdefault(digest, info.path)
        if first != info.path or first in self._catalog.shared:
            self._repeated[first] = self._repeated[info.path] = digest
        if info.fingerprint and self._wants_lookalikes:
            sample, pixels = self._catalog.first_with[info.path], info.width * info.height
            self._lookalikes.add(sample, b64decode(info.fingerprint), info.orientation, pixels)

    def findings(self) -> list[Finding]:
        """Each finding is about the later of two samples, so a leak's is not a training sample."""
        firsts: dict[int, Sample] = {}
        repeated = (sample for sample in self._catalog.samples() if sample.image in self._repeated)
        for sample in sorted(repeated, key=self._order):
            if (twin := firsts.setdefault(self._repeated[sample.image], sample)) is not sample:
                self._judge(sample, twin)
        of_role = [self._with_role(role) for role in self._roles]
        for earlier, later in combinations(of_role, 2):
            for sample, twin in self._lookalikes.pairs(later, earlier):
                self._judge(sample, twin)
        labelled = self._lookalikes.select(lambda s: s.target is not None, only_upright=True)
        for pair in self._lookalikes.pairs(labelled, labelled):
            twin, sample = sorted(pair, key=self._order)
            if not self._same_bytes(sample, twin):
                self._judge(sample, twin)
        return list(self._found.values())

    def _with_role(self, role: str) -> Array:
        return self._lookalikes.select(lambda sample: sample.role == role)

    def _order(self, sample: Sample) -> tuple[int, int, int]:
        """Sorts samples by their split, the training split first."""
        return rank_of(sample.role), list(self._catalog.sizes).index(sample.split), sample.row

    def _same_bytes(self, sample: Sample, twin: Sample) -> bool:
        return self._repeated.get(sample.image, -1) == self._repeated.get(twin.image)

    def _judge(self, sample: Sample, twin: Sample) -> None:
        exact = self._same_bytes(sample, twin)
        relabelled = None not in (sample.target, twin.target) and sample.target != twin.target
        holds = {CAUSES["leak"]: sample.role != twin.role, TWO_LABELS: relabelled}
        holds[CAUSES["duplicate"]] = exact and not any(holds.values())
        message = _likeness(sample, twin, exact)
        if relabelled:
            message += ", which has another label" + (f" ({twin.label})" if twin.label else "")
        shared = sample.image in self._catalog.shared or _leads_to(twin.image, sample.image)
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
            self._found.setdefault((cause, sample), sample.claim(finding))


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
