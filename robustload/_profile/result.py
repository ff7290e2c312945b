"""All that one profile has measured."""

from dataclasses import dataclass, field

from robustload._epoch.stats import Slowest
from robustload._faults.types import Fault
from robustload._profile.split import Split
from robustload._profile.target import Target
from robustload._profile.trial import Trial


@dataclass
class Profile:
    """It is filled in as the measuring goes on, so that may be broken off at any trial."""

    target: Target
    cores: int
    busy_share: float
    """Of the machine's processors, what other programs used just before."""
    fuse: str | None
    """The route that the dataset's `Compose` takes in workers, if it has one."""
    split: Split
    trials: list[Trial] = field(default_factory=list)
    """The first has the settings that were given."""
    best: Trial | None = None
    slow_sample: Slowest | None = None
    """One that took far longer than the others, and did so again when it was loaded alone."""
    lost: list[Fault] = field(default_factory=list)
    recovered: list[Fault] = field(default_factory=list)
    is_complete: bool = False
    """The time sufficed for every trial."""
