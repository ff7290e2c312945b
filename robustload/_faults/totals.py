"""What each loader of a process has delivered and lost so far, as a stored record.

`robustload run` sums these records up by loader, and `robustload report` by rank.
"""

import os
import socket
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path

from robustload._faults import store
from robustload._faults.quarantine import entry_name

FORMAT = 1
KEEPS_UP = 0.1
"""The loader is no bottleneck where the loop waits for less than this share of its time."""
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
