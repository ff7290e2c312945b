"""The Hugging Face Trainer."""

import functools
from collections import Counter
from typing import Any

import transformers

from robustload._faults.types import Fault
from robustload._loader.dataloader import DataLoader
from robustload.integrations import _rebuild

__all__ = ["Trainer"]


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """The `Trainer` of transformers, whose loaders are all protected.

    It also takes the keyword arguments that `robustload.DataLoader` adds to torch's, such as
    `quarantine_dir`. To protect another trainer, derive from both, with this one first.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        options = {name: kwargs.pop(name) for name in _rebuild.OPTIONS if name in kwargs}
        self._loader_options: DataLoader[Any] = DataLoader([], **options)  # type: ignore[arg-type]
        super().__init__(*args, **kwargs)

    @property
    def faults(self) -> list[Fault]:
        """The latest 10,000 faults of this process, in training and evaluation, oldest first."""
        return self._loader_options.faults

    @property
    def fault_counts(self) -> Counter[str]:
        """How many faults there have been in this process, by action."""
        return self._loader_options.fault_counts

    def create_accelerator_and_postprocess(self) -> None:
        """Every loader passes through the accelerator, also those that a subclass builds."""
        super().create_accelerator_and_postprocess()
        prepare = self.accelerator.prepare_data_loader
        self.accelerator.prepare_data_loader = functools.partial(self._protected, prepare)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        return self._protected(super().get_resumed_dataloader, dataloader, num_batches)

    def _protected(self, make: Any, data_loader: Any, *args: Any, **kwargs: Any) -> Any:
        source = data_loader if isinstance(data_loader, DataLoader) else self._loader_options
        return _rebuild.refit(make(data_loader, *args, **kwargs), source)
