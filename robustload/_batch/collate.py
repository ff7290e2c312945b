"""torch's `default_collate`, with the same results, faster, and writing where the caller says.

Whatever is unusual goes to torch's own functions. Beyond them it takes arrays that torch refuses
(negative strides, big-endian), and levels a field that is bool in only some samples of a batch.
"""

import ctypes
import struct
from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter, itemgetter
from typing import Any

import numpy as np
import torch

from robustload import _platform, _torch

Allocate = Callable[[tuple[int, ...], torch.dtype, int], torch.Tensor | None]
"""Gives a tensor of a shape, dtype and size in bytes to stack into, or `None` for any memory."""

NUMPY_TWINS = {
    getattr(torch, name): np.dtype(name)
    for name in ("float32", "float64", "float16", "int64", "int32", "uint8", "bool")
}
"""The quickest way from memory to a tensor of some shape leads through numpy."""
_TORCH_TWINS = {twin: dtype for dtype, twin in NUMPY_TWINS.items()}
_dtype = attrgetter("dtype")
_MODELS = {dtype: torch.empty(0, dtype=dtype, device="cpu") for dtype in NUMPY_TWINS}
_SMALL = 16384
_NUMBERS = {float: ("d", torch.float64), int: ("q", torch.int64), bool: ("?", torch.bool)}
_LARGE = 1 << 22
"""From this size on, most of the time of stacking into fresh memory goes to its page faults."""
_STOCK_TYPES = {torch.Tensor, np.ndarray, (np.bool_, np.number, np.object_), float, int, str, bytes}


def dtype_name(leaf: Any) -> str | None:
    """The dtype that a leaf has once it is collated, or `None` for what is no number."""
    if isinstance(leaf, torch.Tensor):
        return str(leaf.dtype).removeprefix("torch.")
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.name if leaf.dtype.kind in "biufc" else None
    if isinstance(leaf, bool):
        return "bool"
    return "int64" if isinstance(leaf, int) else "float64" if isinstance(leaf, float) else None


def _like(model: Any, flag: Any) -> Any:
    if isinstance(model, torch.Tensor):
        return torch.as_tensor(flag).to(model.dtype)
    if isinstance(model, np.ndarray | np.generic):
        cast = np.asarray(flag).astype(model.dtype)
        return cast if isinstance(model, np.ndarray) else cast[()]
    return type(model)(flag)


def _native(values: Any) -> Any:
    if isinstance(values, np.ndarray) and (
        not values.dtype.isnative or any(stride < 0 for stride in values.strides)
    ):
        return np.array(values, values.dtype.newbyteorder("="), order="C")
    return values


_Field = tuple[bytes, torch.dtype, tuple[int, ...]]
"""The bytes of a small field, its dtype and its shape."""


class Unsent(_Field):
    """A small field of a worker's batch. It becomes a tensor only in the main process."""


def as_tensor(field: _Field) -> torch.Tensor:
    """It has memory of its own, so that it can be resized as torch's batches can."""
    data, dtype, shape = field
    tensor = _MODELS[dtype].new_empty(*shape)
    ctypes.memmove(tensor.data_ptr(), data, len(data))
    return tensor


def _small_field(batch: Sequence[Any]) -> _Field | None:
    """A few numbers or small arrays of one type, collated quicker than by torch. `None` for any
    others, whose errors are then in torch's words."""
    kind = type(first := batch[0])
    if len(set(map(type, batch))) > 1:
        return None
    try:
        if kind in _NUMBERS:
            code, dtype = _NUMBERS[kind]
            return struct.pack(f"{len(batch)}{code}", *batch), dtype, (len(batch),)
        plain = kind is np.ndarray or issubclass(kind, np.generic)
        small = plain and first.dtype in _TORCH_TWINS and 0 < first.nbytes * len(batch) < _SMALL
        if small and _one_dtype(batch):
            values = np.array(batch)
            return values.tobytes(), _TORCH_TWINS[values.dtype], values.shape
    except (struct.error, ValueError, TypeError):
        pass
    return None


class Collator:
    """With `allocate` it collates as torch does in a worker, and without as torch does outside."""

    def __init__(self, allocate: Allocate | None = None) -> None:
        self.mixed = False
        """Set when a field's dtype differs within a batch. The caller clears it."""
        self._allocate = allocate
        ours: dict[Any, Callable[..., Any]] = {
            _torch.collate_tensors: self._tensors,
            _torch.collate_arrays: self._arrays,
        }
        for theirs in (_torch.collate_numpy_scalars, _torch.collate_floats, _torch.collate_ints):
            ours[theirs] = partial(self._numbers, theirs)
        self.map = {kind: ours.get(fn, fn) for kind, fn in _torch.collate_map.items()}
        self._stock = self.map.keys() == _STOCK_TYPES
        untouched = self._stock and all(
            _torch.collate_map[kind] in ours for kind in (int, float, np.ndarray)
        )
        self._small = {*_NUMBERS, np.ndarray} if untouched else set()

    def __call__(self, batch: Sequence[Any]) -> Any:
        first = batch[0]
        kind = type(first)
        if (handler := self.map.get(kind)) is not None:
            return handler(batch, collate_fn_map=self.map)
        if self._stock and not _torch.has_modes():
            if kind is tuple and len(set(map(len, batch))) == 1:
                return list(map(self._field, zip(*batch, strict=False)))
            if kind is dict and len(first) > 1:
                columns = map(list, zip(*map(itemgetter(*first), batch), strict=False))
                return dict(zip(first, map(self._field, columns), strict=False))
        return _torch.collate(batch, collate_fn_map=self.map)

    def _field(self, column: Sequence[Any]) -> Any:
        """Of a plain tuple or dict, which none of the user's code sees in a worker."""
        if type(column[0]) not in self._small or (small := _small_field(column)) is None:
            return self(column)
        return Unsent(small) if self._allocate else as_tensor(small)

    def _levelled(self, batch: Sequence[Any]) -> Any:
        """For a field of unlike types or dtypes: its collation if bools had to be cast."""
        names = [dtype_name(leaf) for leaf in batch]
        if None in names or len(set(names)) == 1:
            return None
        self.mixed = True
        if "bool" not in names:
            return None
        pairs = list(zip(batch, names, strict=True))
        model = next(leaf for leaf, name in pairs if name != "bool")
        return self([_like(model, leaf) if name == "bool" else leaf for leaf, name in pairs])

    def _tensors(self, batch: Sequence[Any], *, collate_fn_map: Any = None) -> Any:
        first = batch[0]
        if first.is_nested or first.layout is not torch.strided:
            return _torch.collate_tensors(batch)
        uniform = _one_dtype(batch)
        if not uniform and (levelled := self._levelled(batch)) is not None:
            return levelled
        size = len(batch) * first.nbytes
        if self._allocate is None:
            if size < _LARGE or not (uniform and all(map(_is_bare, batch))):
                return torch.stack(batch)  # type: ignore[arg-type]
            fresh = torch.empty((len(batch), *first.shape), dtype=first.dtype, device="cpu")
            _platform.prefer_huge_pages(fresh.data_ptr(), size)
            return torch.stack(batch, out=fresh)  # type: ignore[arg-type]
        if not _is_plain(first):
            return torch.stack(batch)  # type: ignore[arg-type]
        shape = (len(batch), *first.shape)
        out = self._allocate(shape, first.dtype, size)
        if out is None and uniform and type(first) is torch.Tensor:
            return torch.stack(batch).contiguous()  # type: ignore[arg-type]
        if out is None:
            out = torch.empty(shape, dtype=first.dtype)
        elif uniform and _are_strided_bytes(batch):  # numpy copies these nearly twice as fast
            np.stack([sample.numpy() for sample in batch], out=out.numpy())
            return out
        try:
            return torch.stack(batch, out=out)  # type: ignore[arg-type]
        except RuntimeError:  # a later sample has a wider kind of dtype, or needs gradients
            return torch.stack(batch)  # type: ignore[arg-type]

    def _arrays(self, batch: Sequence[Any], *, collate_fn_map: Any = None) -> Any:
        first = batch[0]
        if first.dtype.kind not in "biufc":
            return _torch.collate_arrays(batch, collate_fn_map=self.map)
        if not _torch.has_modes() and (small := _small_field(batch)) is not None:
            return as_tensor(small)
        if not _one_dtype(batch) and (levelled := self._levelled(batch)) is not None:
            return levelled
        return self([torch.as_tensor(_native(values)) for values in batch])

    def _numbers(self, theirs: Any, batch: Sequence[Any], *, collate_fn_map: Any = None) -> Any:
        if not _torch.has_modes() and (small := _small_field(batch)) is not None:
            return as_tensor(small)
        levelled = self._levelled(batch)
        return theirs(batch) if levelled is None else levelled


def _one_dtype(batch: Sequence[Any]) -> bool:
    try:
        return len(set(map(_dtype, batch))) == 1
    except AttributeError:
        return False


def _are_strided_bytes(batch: Sequence[Any]) -> bool:
    """Whether these are uint8 tensors of one shape that lie as a decoded image or a crop does."""
    first = batch[0]
    return (
        first.dtype is torch.uint8
        and not first.is_contiguous()
        and all(
            type(one) is torch.Tensor
            and one.is_cpu
            and one.layout is torch.strided
            and not one.is_nested
            and one.shape == first.shape
            for one in batch
        )
    )


def _is_bare(tensor: torch.Tensor) -> bool:
    """With or without `out=`, `torch.stack` gives the same layout and type for such tensors."""
    return (
        type(tensor) is torch.Tensor
        and _is_plain(tensor)
        and not tensor.requires_grad
        and (tensor.ndim <= 3 or tensor.is_contiguous())
    )


def _is_plain(tensor: torch.Tensor) -> bool:
    """Other subclasses may carry metadata through `torch.stack`, which `out=` would drop."""
    kind = type(tensor)
    return (
        (kind is torch.Tensor or kind.__module__.startswith("torchvision.tv_tensors"))
        and tensor.is_cpu
        and not tensor.is_quantized
    )
