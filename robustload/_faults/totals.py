"""What each loader of a process has delivered and lost so far, as a stored record.

`robustload run` sums these records up by loader, and `robustload report` by rank.
"""

import os
import socket
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from statistics import median
from typing import Literal, NamedTuple

from robustload._faults import store
from robustload._faults.quarantine import entry_name

FORMAT = 1
KEEPS_UP = 0.1
"""The loader is no bottleneck where the loop waits for less than this share of its time."""
_NOTICEABLE_SECONDS, _NOTICEABLE_LOSSES = 1.0, 3
_NAMES_THE_JOB = (
    "MASTER_ADDR",
    "MASTER_PORT",
    "TORCHELASTIC_RUN_ID",
    "TORCHELASTIC_RESTART_COUNT",
    "SLURM_JOB_ID",
)


@dataclass
class Totals:
    """Of all the epochs of one loader."""

    epochs: int = 0
    used: int = 0
    """Samples that were delivered, without substitutes."""
    lost: int = 0
    seconds: float = 0.0
    waited: float = 0.0
    """The part of `seconds` in which the loop waited for a batch."""
    start_seconds: float = 0.0
    """The part of `waited` before each epoch's first batch."""
    cache_hits: int = 0
    cache_misses: int = 0
    cache_full: int = 0
    """Misses whose image found no room."""

    @property
    def wait_share(self) -> float:
        return self.waited / self.seconds if self.seconds else 0.0

    def in_words(self, ranks: int) -> Iterator[str]:
        """Where these are the sum of so many ranks."""
        epochs, lost = -(-self.epochs // ranks), f"{self.lost:,}" if self.lost else "none"
        yield (
            f"Used {self.used:,} samples and lost {lost}, in {epochs:,} epoch{'s' * (epochs != 1)}"
            + (f" on {ranks:,} ranks." if ranks > 1 else ".")
        )
        yield (
            f"The loop waited for batches {self.wait_share:.0%} of the time "
            f"({self.waited / ranks:,.1f} of {self.seconds / ranks:,.1f} s)."
        )
        if reads := self.cache_hits + self.cache_misses:
            share = self.cache_hits / reads
            yield f"The cache answered {self.cache_hits:,} of {reads:,} image reads ({share:.0%})."

    @classmethod
    def sum_of(cls, parts: Iterable["Totals"]) -> "Totals":
        parts = list(parts)
        return cls(*(sum(getattr(part, one.name) for part in parts) for one in fields(cls)))


@dataclass(frozen=True)
class RankRecord:
    """The totals of one process, by the names of its loaders."""

    loaders: dict[str, Totals]
    rank: int
    ranks: int
    job: str = field(default_factory=lambda: _this_job())
    """The same in all ranks of a job."""
    host: str = field(default_factory=socket.gethostname)
    time: str = field(default_factory=store.now)

    def write(self, file: Path) -> None:
        store.write_record(file, {"format": FORMAT, **asdict(self)})


def _this_job() -> str:
    return entry_name(ascii([os.environ.get(name) for name in _NAMES_THE_JOB]))[:12]


def read_ranks(folder: Path, passed_over: Callable[[Path, str], object]) -> Iterator[RankRecord]:
    for file in store.record_files(folder):
        try:
            yield store.converted(store.read_record(file, FORMAT), RankRecord)
        except store.UnreadableRecord as error:
            passed_over(file, str(error))


class OddRank(NamedTuple):
    rank: int
    trouble: Literal["slow", "loses"]
    message: str


def odd_ranks(parts: Iterable[tuple[int, Totals]]) -> Iterator[OddRank]:
    """The ranks that stand out from the median of the others, given one loader's totals on each.

    Ranks that exchange gradients all take equally long, and there the slow one is the one that
    waits for its batches. Ranks that do not may also be slow in their steps.
    """
    by_rank = defaultdict[int, list[Totals]](list)
    for rank, totals in parts:
        by_rank[rank].append(totals)
    ranks = {rank: Totals.sum_of(by_rank[rank]) for rank in sorted(by_rank)}
    for rank, own in ranks.items():
        others = [one for other, one in ranks.items() if other != rank and one.epochs]
        if not (others and own.epochs):
            continue
        scales = [(own.used + own.lost) / max(one.used + one.lost, 1) for one in others]
        waited, seconds = (
            median(getattr(one, name) * scale for one, scale in zip(others, scales, strict=True))
            for name in ("waited", "seconds")
        )
        least = max(KEEPS_UP * own.seconds, _NOTICEABLE_SECONDS)
        for verb, has, usual in (
            ("waited {} for batches", own.waited, waited),
            ("took {}", own.seconds, seconds),
        ):
            if usual and has > max(1.5 * usual, usual + least):
                words = f"it {verb.format(f'{has:,.1f} s')}, and the others {usual:,.1f} s"
                yield OddRank(rank, "slow", f"Rank {rank} is slow: {words} for as many samples.")
                break
        lost, usual = own.lost / own.epochs, median(one.lost / one.epochs for one in others)
        if lost >= 2 * usual + _NOTICEABLE_LOSSES:
            words = f"{lost:,.0f} samples an epoch, and the others {usual:,.0f}"
            yield OddRank(rank, "loses", f"Rank {rank} loses more: {words}.")
