"""Ray Train."""

import copy
from typing import Any, TypeVar

import ray.train.torch
import torch

from robustload._loader.dataloader import DataLoader
from robustload.integrations._rebuild import rebuild

__all__ = ["prepare_data_loader"]

_T = TypeVar("_T")


def prepare_data_loader(
    data_loader: torch.utils.data.DataLoader[_T],
    add_dist_sampler: bool = True,
    move_to_device: bool = True,
    auto_transfer: bool = True,
) -> DataLoader[_T]:
    """Ray's `prepare_data_loader`, returning a `robustload.DataLoader`.

    Ray shards it, and its own `device=` moves the batches. That copy is always asynchronous, so
    `auto_transfer` changes nothing. A `robustload.DataLoader` keeps its options, and its `faults`
    go on filling. Any other loader gets the default options.
    """
    sharded: Any = ray.train.torch.prepare_data_loader(data_loader, add_dist_sampler, False)
    ours = isinstance(sharded, DataLoader)
    loader: DataLoader[_T] = copy.copy(sharded) if ours else rebuild(sharded, data_loader)
    if move_to_device:
        loader.device = ray.train.torch.get_device()
    return loader
