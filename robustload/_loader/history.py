"""What a loader keeps from one epoch to the next. It holds no reference to that loader."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import torch

from robustload._faults.log import FaultLog
from robustload._fetch import attributes, own_state
from robustload._fetch.dtypes import DtypeTracker
from robustload._loader import loader_info
from robustload._loader.checkpoint import Checkpoint, settings_of
from robustload._loader.epoch import Epoch
from robustload._loader.options import LoadOptions
from robustload._loader.recent import RecentBatches
from robustload._loader.sampling import SamplerPlace, Samplers
from robustload._loader.stats import EpochStats
from robustload._workers.leases import HeldBuffers
from robustload._workers.starter import Starter

if TYPE_CHECKING:
    from robustload._cache.opening import Cache


@dataclass
class History:
    log: FaultLog
    dtypes: DtypeTracker = field(default_factory=DtypeTracker)
    held: HeldBuffers = field(default_factory=HeldBuffers)
    starter: Starter = field(default_factory=Starter)
    recent: RecentBatches = field(default_factory=RecentBatches)
    epochs: int = 0
    """How many have been started."""
    epoch: Epoch | None = None
    """The latest."""
    to_resume: dict[str, Any] | None = None
    """A loaded state, until the first batch is asked for."""
    before_start: dict[str, Any] | None = None
    """While an epoch is being started, the state from before that."""
    cache: "Cache | None" = None
    dataset_signature: dict[str, object] | None = None
    """Of the dataset at the start of the latest epoch."""

    def open_cache(self, options: LoadOptions) -> "Cache | None":
        """The cache for a new iterator."""
        if not options.cache:
            self.cache = None
            return None
        from robustload._cache import batches, opening  # noqa: F401

        self.cache = opening.open_cache(options.cache, options.cache_bytes, self.cache)
        return self.cache

    def forget_indices_if_changed(self, dataset: Any) -> None:
        """Before an epoch. In a dataset that has changed, as by shuffling its own list, an index
        that was lost may now be a sound sample. Bad files are then known by their paths alone."""
        before, self.dataset_signature = self.dataset_signature, attributes.signature(dataset, "")
        if before and attributes.first_change(before, self.dataset_signature) is not None:
            self.log.known.forget_indices()

    def report_to(self, other: "History") -> None:
        """Show this loader's faults and batches on the loader that a framework rebuilt it from."""
        self.log.count_with(other.log)
        self.recent = other.recent

    def checkpoint(self, loader: Any, in_main: bool, finished: bool = False) -> Checkpoint:
        """`in_main` says that samples load in this process. With `finished`, the state is the one
        after the latest epoch, even if its iterator has not been run to its end."""
        if (epoch := self.epoch) is None:
            sampler, place = SamplerPlace(own=Samplers(loader).states()), None
            random = loader_info.random_states(loader).snapshot()
        else:
            sampler, place, random = epoch.place()
            place = replace(place, finished=place.finished or finished)
        dataset = []
        if in_main and epoch and place and epoch.is_working:  # part of the way through a batch
            dataset = [state["dataset"] for state in place.states if "dataset" in state]
        elif in_main and own_state.gives_state(loader.dataset):
            dataset = [loader.dataset.state_dict()]
        if in_main and place and dataset and "count" not in place.states[0]:
            place = replace(place, states=[{}])  # the dataset's state now is the one that counts
        return Checkpoint(
            loader=settings_of(loader),
            rank=loader_info.ranks(loader_info.sampler_of(loader))[1],
            initial_seed=torch.initial_seed(),
            random=random,
            epoch=epoch.number if epoch and place and not place.finished else self.epochs,
            dtypes=list(self.dtypes.fields.items()),
            sampler=sampler,
            place=place,
            dataset=dataset,
        )

    def stats(self, loader: Any, stream: bool) -> EpochStats | None:
        if (epoch := self.epoch) is None:
            return None
        dataset, memory = None if stream else loader.dataset, epoch.runner.memory()
        return epoch.delivery.clock.stats(epoch.number, dataset, loader.num_workers, memory)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "epoch": None, "cache": None, "dataset_signature": None}
