"""All that is kept for a loader, of our class or of torch's, under the one attribute `_robustload`.

A keeper holds no reference to its loader, so each method that needs the loader is given it.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import torch
from torch.utils import data

from robustload._batch.dtypes import DtypeTracker
from robustload._epoch import gather
from robustload._epoch.batches import Batches
from robustload._epoch.checkpoint import Checkpoint, copied, settings_of
from robustload._epoch.epoch import Epoch
from robustload._epoch.stats import EpochStats
from robustload._faults.log import FaultLog
from robustload._frameworks import accelerate
from robustload._frameworks.callers import callers, programs_line
from robustload._frameworks.lightning import LightningFit
from robustload._loader import active, ledger
from robustload._loader.options import NAMES, LoadOptions
from robustload._sampling import samplers
from robustload._sampling.indices import SamplerPlace, Samplers
from robustload._transport.leases import HeldBuffers
from robustload._user import attributes, own_state
from robustload._workers.starter import Starter

if TYPE_CHECKING:
    from robustload._cache.opening import Cache

ATTRIBUTE = "_robustload"
_REBUILT = (
    "a framework iterates another loader in the place of this one, so this state is that of an "
    "epoch's start. Resume from the framework's own checkpoint."
)


@dataclass
class Keeper:
    log: FaultLog = field(default_factory=lambda: FaultLog(None))
    given: LoadOptions | None = None
    """The options of a `robustload.DataLoader`: this one, or the one that it was rebuilt from."""
    in_attributes: frozenset[str] | None = None
    """For our class: the options that are the loader's attributes of the same names."""
    made_at: str | None = None
    """The line of the program that made the loader."""
    name: str | None = None
    """For summaries, from the first iteration on."""
    offers_state: bool = True
    is_rebuilt: bool = False
    """A framework has made another loader from this one."""
    dtypes: DtypeTracker = field(default_factory=DtypeTracker)
    held: HeldBuffers = field(default_factory=HeldBuffers)
    starter: Starter = field(default_factory=Starter)
    batches: Batches = field(default_factory=Batches)
    epochs: int = 0
    """How many have been started."""
    epoch: Epoch | None = None
    """The latest."""
    latest: list[Epoch] = field(default_factory=list)
    """Holds the latest epoch of this loader, or of one that a framework has rebuilt from it."""
    to_resume: dict[str, Any] | None = None
    """A loaded state, until the first batch is asked for."""
    before_start: dict[str, Any] | None = None
    """While an epoch is being started, the state from before that."""
    one_back: dict[str, Any] | None = None
    """Where Lightning reads ahead, the state from before the latest batch."""
    cache: "Cache | None" = None
    dataset_signature: dict[str, object] | None = None
    """Of the dataset at the start of the latest epoch."""

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle or a deep copy of torch's loader holds `None` here, and nothing of ours."""
        if self.in_attributes is None:
            return type(None), ()
        left_out = dict.fromkeys(("epoch", "cache", "dataset_signature"))
        return Keeper, (), {**vars(self), **left_out, "latest": []}

    def own_options(self, loader: Any) -> LoadOptions | None:
        """As they are now: setting an attribute changes its option."""
        if self.given is None or not self.in_attributes:
            return self.given
        return replace(
            self.given,
            **{name: getattr(loader, name) for name in NAMES if name in self.in_attributes},
        )

    def options(self, loader: Any) -> LoadOptions:
        return active.options_for(self.own_options(loader), self.name)

    def follow_rebuilding(self, loader: Any) -> None:
        """Call this when a loader is made. If a framework is making it from another, its faults and
        batches show on that one, and torch's class takes over that one's options."""
        found, self.made_at = callers(), programs_line(loader)
        # Accelerate copies the state at every batch from a loader that has one, wanted or not.
        self.offers_state = found.rebuilt_by != "accelerate"
        if found.rebuilt_by == "accelerate":
            accelerate.wrap_methods()  # before the program binds one of them
        if (source := next((one for one in found.loaders if one is not loader), None)) is not None:
            self.report_to(keeper_of(source))
            self.given = self.given or keeper_of(source).own_options(source)

    def report_to(self, other: "Keeper") -> None:
        self.log.count_with(other.log)
        self.latest, other.is_rebuilt = other.latest, True
        self.batches, self.made_at = other.batches, other.made_at or self.made_at

    def take_name(self, loader: Any) -> None:
        """Before an iterator is made. A loader that is a copy has had no line to make it."""
        self.made_at = self.made_at or programs_line(loader)
        self.name = ledger.name_of(loader, self.made_at)
        self.log.said = active.said_about(self.name, self.log.said)

    def open_cache(self, options: LoadOptions) -> "Cache | None":
        """The cache for a new iterator."""
        if not options.cache:
            self.cache = None
            return None
        # Here, so that forked workers need not import them.
        from robustload._cache import batches, opening  # noqa: F401

        self.cache = opening.open_cache(options.cache, options.cache_bytes, self.cache)
        return self.cache

    def forget_indices_if_changed(self, dataset: Any) -> None:
        """Before an epoch. In a dataset that has changed, as by shuffling its own list, an index
        that was lost may now be a sound sample. Bad files are then known by their paths alone."""
        before, self.dataset_signature = self.dataset_signature, attributes.signature(dataset, "")
        if before and attributes.first_change(before, self.dataset_signature) is not None:
            self.log.known.forget_indices()

    def lightning_fit(self, loader: Any) -> LightningFit | None:
        found = callers()
        return found.lightning_fit and LightningFit(
            loader, self, found.lightning_fit, found.setting_up
        )

    def state_dict(self, loader: Any) -> dict[str, Any]:
        if (earlier := self.to_resume or self.before_start) is not None:
            return copied(earlier)
        if self.is_rebuilt and self.latest and self.epoch is None:
            self.log.warn("rebuilt", _REBUILT)
        return self.state(loader) if (fit := self.lightning_fit(loader)) is None else fit.state()

    def load_state_dict(self, loader: Any, state: dict[str, Any]) -> None:
        if (fit := self.lightning_fit(loader)) is None or fit.accepts(state):
            saved = Checkpoint.from_dict(state)
            saved.check_fits(loader)
            self.to_resume = copied(state)
            self.dtypes.fields.update(saved.dtypes)

    def state(self, loader: Any, finished: bool = False) -> dict[str, Any]:
        """With `finished`, the state after the latest epoch, even if that has batches left."""
        if (epoch := self.epoch) is None:
            sampler, place = SamplerPlace(own=Samplers(loader).states()), None
            random = samplers.random_states(loader).snapshot()
        else:
            sampler, place, random = epoch.place()
            place = replace(place, finished=place.finished or finished)
        dataset, in_main = [], not loader.num_workers and not self.options(loader).isolate
        if in_main and epoch and place and epoch.is_working:  # part of the way through a batch
            dataset = [state["dataset"] for state in place.states if "dataset" in state]
        elif in_main and own_state.gives_state(loader.dataset):
            dataset = [loader.dataset.state_dict()]
        if in_main and place and dataset and "count" not in place.states[0]:
            place = replace(place, states=[{}])  # the dataset's state now is the one that counts
        return Checkpoint(
            loader=settings_of(loader),
            rank=samplers.ranks(samplers.sampler_of(loader))[1],
            initial_seed=torch.initial_seed(),
            random=random,
            epoch=epoch.number if epoch and place and not place.finished else self.epochs,
            dtypes=list(self.dtypes.fields.items()),
            sampler=sampler,
            place=place,
            dataset=dataset,
        ).to_dict()

    def stats(self, loader: Any) -> EpochStats | None:
        if not self.latest:
            return None
        (epoch,) = self.latest
        dataset = None if isinstance(loader.dataset, data.IterableDataset) else loader.dataset
        faults, memory = epoch.delivery.log.counts, epoch.runner.memory()
        return epoch.delivery.clock.stats(epoch.number, dataset, loader.num_workers, memory, faults)

    def gather(self, loader: Any, outputs: Iterable[Any]) -> gather.Gathered:
        batched = loader.batch_sampler is not None
        outputs = list(outputs)  # a generator may run the epoch only now
        return gather.gather(outputs, self.batches, loader.dataset, batched)


def keeper_of(loader: Any) -> Keeper:
    keeper: Keeper | None = vars(loader).get(ATTRIBUTE)
    if keeper is None:
        keeper = vars(loader)[ATTRIBUTE] = Keeper()
    return keeper
