"""All that one profile has measured."""

from dataclasses import dataclass

from robustload._epoch.stats import Slowest
from robustload._faults.types import Fault
from robustload._profile.split import Split
from robustload._profile.target import Target
from robustload._profile.trial import Training, Trial


@dataclass(frozen=True)
class Profile:
    target: Target
    training: Training
    cores: int
    busy_share: float
    """Of the machine's processors, what other programs used just before."""
    split: Split
    trials: list[Trial]
    """The first has the settings that were given. There is none if the time ran out before it."""
    best: Trial | None
    keeps_up: bool
    """Under `best`, the loop hardly waits."""
    slow_sample: Slowest | None
    """One that took far longer than the others, and did so again when it was loaded alone."""
    lost: list[Fault]
    recovered: list[Fault]
    is_complete: bool
    """The time sufficed for every trial."""
    fuse: str | None = None
    """The route that the dataset's `Compose` takes in workers, if it has one."""
