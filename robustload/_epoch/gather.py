"""`loader.gather`: an epoch's outputs, with one row for each sample of the dataset."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from robustload import _tree
from robustload._epoch import ranks
from robustload._epoch.batches import Batches, Fields
from robustload._user import dataset_info

_Part = tuple[torch.Tensor, Any]
"""One rank's indices, and its outputs for them."""


@dataclass(frozen=True)
class Gathered:
    """`values` has a row for each index of the dataset, in a tensor or in a dict or tuple of them,
    on the CPU. `ok` is false where the sample was lost or never drawn; such a row is NaN, or 0."""

    values: Any
    ok: torch.Tensor
    _dataset: Any = field(default=None, repr=False, compare=False)

    @cached_property
    def paths(self) -> list[str | None]:
        """Each sample's first file, or `None` where the dataset does not name it."""
        return [dataset_info.path_of(self._dataset, index) for index in range(len(self.ok))]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "paths": self.paths, "_dataset": None}


def gather(outputs: Iterable[Any], batches: Batches, dataset: Any, batched: bool) -> Gathered:
    own: _Part | Exception | None
    try:
        own = _own_rows(list(outputs), batches.given(), dataset, batched)
    except (TypeError, ValueError, RuntimeError) as error:
        own = error  # which every rank must hear of, or the others would wait for ever
    parts = [own]
    if batches.sharded and (group := ranks.group()) is not None:
        parts *= dist.get_world_size()
        dist.all_gather_object(parts, own, group=group)
    for part in (own, *parts):
        if isinstance(part, Exception):
            raise part
    if not (found := [part for part in parts if isinstance(part, tuple)]):
        raise ValueError("gather: the epoch has delivered no batch")
    length, indices = len(dataset), torch.cat([indices for indices, _ in found])
    # A sampler's padding gives some samples twice. The first of them counts.
    rows = torch.full((length,), len(indices), device="cpu")
    rows.scatter_reduce_(0, indices, torch.arange(len(indices), device="cpu"), "amin")
    ok = rows < len(indices)

    def in_order(_: _tree.Field, values: torch.Tensor) -> torch.Tensor:
        missing = torch.nan if values.is_floating_point() or values.is_complex() else 0
        return torch.cat([values, values.new_full((1, *values.shape[1:]), missing)])[rows]

    joined = _joined([values for _, values in found])
    return Gathered(_tree.map_leaves(in_order, joined), ok, dataset)


def _own_rows(
    outputs: list[Any], batches: Sequence[Fields] | None, dataset: Any, batched: bool
) -> _Part | None:
    if batches is None or (length := dataset_info.length_of(dataset)) is None:
        raise TypeError(
            "gather needs an epoch of a dataset that has a length and numbered samples. For a "
            "stream, return a name with each sample, and keep it with the output."
        )
    if len(outputs) != len(batches):
        raise ValueError(
            f"gather needs one output for each batch of the last epoch: {len(batches)} batches "
            f"were delivered, and there are {len(outputs)} outputs"
        )
    indices, kept = list[int](), []
    for output, (_, number, members, _, repeats, _) in zip(outputs, batches, strict=True):
        one = not batched and not (isinstance(members[0], Sequence) or np.ndim(members[0]))
        members = members if batched or one else members[0]
        rows = [row for row in range(len(members)) if (row if batched else 0) not in repeats]
        indices += (range(length)[operator.index(members[row])] for row in rows)
        kept.append(_rows_of(output, rows, len(members), number, one))
    return (torch.tensor(indices, dtype=torch.int64, device="cpu"), _joined(kept)) if kept else None


def _rows_of(output: Any, rows: list[int], size: int, number: int, unbatched: bool) -> Any:
    def select(_: _tree.Field, leaf: Any) -> torch.Tensor:
        values = torch.as_tensor(leaf).detach().cpu()
        values = values[None] if unbatched else values
        if values.shape[:1] != (size,):
            raise ValueError(
                f"gather needs one row for each sample: batch {number} has {size} samples, and its "
                f"output has the shape {tuple(values.shape)}"
            )
        return values[rows]

    return _tree.map_leaves(select, dict(output) if isinstance(output, Mapping) else output)


def _joined(parts: list[Any]) -> Any:
    leaves = [dict(_tree.leaves(part)) for part in parts]
    if any(one.keys() != leaves[0].keys() for one in leaves):
        raise ValueError("gather needs the same fields in every output")
    return _tree.map_leaves(lambda field, _: torch.cat([one[field] for one in leaves]), parts[0])
