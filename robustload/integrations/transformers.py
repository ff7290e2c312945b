"""The Hugging Face Trainer."""

import functools
from collections import Counter
from dataclasses import replace
from typing import Any

import transformers

from robustload._epoch.stats import EpochStats
from robustload._faults.log import FaultLog
from robustload._faults.types import Fault, FaultList
from robustload._loader.dataloader import DataLoader, options_of
from robustload._loader.keeper import keeper_of
from robustload._loader.options import NAMES, LoadOptions
from robustload.integrations._rebuild import refit

__all__ = ["Trainer"]


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """The `Trainer` of transformers, whose loaders are all protected.

    It also takes the keyword arguments that `robustload.DataLoader` adds to torch's, such as
    `quarantine_dir`. To protect another trainer, derive from both, with this one first.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        options = {name: kwargs.pop(name) for name in NAMES if name in kwargs}
        LoadOptions(**options)
        self._loader_options, self._fault_log = options, FaultLog(None)
        super().__init__(*args, **kwargs)

    @property
    def faults(self) -> list[Fault]:
        """The latest 10,000 faults of this process, in training and evaluation, oldest first."""
        return FaultList(self._fault_log.faults)

    @property
    def fault_counts(self) -> Counter[str]:
        """How many faults there have been in this process, by action."""
        return self._fault_log.counts.copy()

    def create_accelerator_and_postprocess(self) -> None:
        """Every loader passes through the accelerator, also those that a subclass builds."""
        super().create_accelerator_and_postprocess()
        prepare = self.accelerator.prepare_data_loader
        self.accelerator.prepare_data_loader = functools.partial(self._protected, prepare)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        return self._protected(super().get_resumed_dataloader, dataloader, num_batches)

    def _protected(self, make: Any, data_loader: Any, *args: Any, **kwargs: Any) -> Any:
        source = data_loader
        if not isinstance(data_loader, DataLoader):
            source = DataLoader([], **self._loader_options)  # type: ignore[arg-type]
            keeper = keeper_of(source)
            keeper.given = replace(options_of(source), caller="Trainer")
            keeper.log.count_with(self._fault_log)
        return refit(make(data_loader, *args, **kwargs), source)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        """The training loader's `stats` go with the loss, to whatever `report_to` names."""
        stats = getattr(self.callback_handler.train_dataloader, "stats", None)
        numbers = {}
        if isinstance(stats, EpochStats) and logs.keys() & {"loss", "train_loss"}:
            numbers = {f"robustload/{name}": value for name, value in stats.as_dict().items()}
        super().log(longer := logs | numbers, *args, **kwargs)
        logs.clear()  # the caller returns these, as the callbacks have left them
        logs.update({name: longer[name] for name in longer if name not in numbers})
