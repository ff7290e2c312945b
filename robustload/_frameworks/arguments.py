"""Read a loader's arguments back from its attributes, as frameworks do to rebuild it."""

from typing import Any

from torch.utils.data import IterableDataset

_NAMES = (
    *("dataset", "num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn"),
    *("multiprocessing_context", "generator", "prefetch_factor", "persistent_workers"),
    *("pin_memory_device", "in_order"),
)


def arguments_of(loader: Any) -> dict[str, Any]:
    """Those of torch's arguments that make the same loader again."""
    others = {name: getattr(loader, name) for name in _NAMES if hasattr(loader, name)}
    if loader.batch_size is None and loader.batch_sampler is not None:
        return {"batch_sampler": loader.batch_sampler, **others}
    sampler = None if isinstance(loader.dataset, IterableDataset) else loader.sampler
    sampling = {"batch_size": loader.batch_size, "sampler": sampler, "drop_last": loader.drop_last}
    return sampling | others
