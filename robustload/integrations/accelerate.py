"""Hugging Face Accelerate."""

from typing import Any

import accelerate

from robustload._frameworks.accelerate import wrap_methods
from robustload.integrations._rebuild import refit

__all__ = ["Accelerator"]

wrap_methods()  # before the program binds one of them


class Accelerator(accelerate.Accelerator):  # type: ignore[misc]
    """Accelerate's `Accelerator`, whose prepared loaders are protected.

    A `robustload.DataLoader` keeps its options, and its `faults` go on filling. Any other loader
    gets the default options.
    """

    def prepare_data_loader(self, data_loader: Any, *args: Any, **kwargs: Any) -> Any:
        return refit(super().prepare_data_loader(data_loader, *args, **kwargs), data_loader)

    def skip_first_batches(self, dataloader: Any, num_batches: int = 0) -> Any:
        return refit(super().skip_first_batches(dataloader, num_batches), dataloader)
