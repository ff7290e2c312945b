"""A batch as a small pickle plus spans of shared memory. Each tensor gets a storage of its own."""

import ctypes
import io
import pickle
from typing import Any

import numpy as np
import torch

from robustload import _torch
from robustload._batch.collate import NUMPY_TWINS, Unsent, as_tensor
from robustload._transport.buffers import INLINE_BYTES, Slabs
from robustload._transport.leases import Span

_Flat = tuple[list[str] | None, list[tuple[bytearray | None, int, tuple[int, ...] | None]]]
"""A list of plain tensors, or a dict and its keys. Each has its bytes, unless they are a span."""
PackedBatch = tuple[bytes | _Flat | None, list[Span]]
"""The pickle, and its buffers. A large pickle is `None` here, and is the last span."""

_DTYPES = sorted({kind for kind in vars(torch).values() if isinstance(kind, torch.dtype)}, key=str)
_CODES = {dtype: code for code, dtype in enumerate(_DTYPES)}
_IN_NUMPY = {_CODES[dtype]: twin for dtype, twin in NUMPY_TWINS.items()}
_LARGE_PICKLE = 2 * INLINE_BYTES
_IN_A_SLAB = bytearray(1)


def _tensor(buffer: Any, code: int, shape: Any = None, strides: Any = None) -> torch.Tensor:
    if shape is not None and strides is None and code in _IN_NUMPY:
        tensor = torch.from_numpy(np.ndarray(shape, _IN_NUMPY[code], buffer))
    else:
        tensor = torch.frombuffer(buffer, dtype=_DTYPES[code])
        if strides is not None:
            tensor = tensor.as_strided(shape, strides).detach()
        elif shape is not None:
            tensor.resize_(shape)
    # `share_memory_()` gives a storage other memory and lets go of the buffer, while arrays from
    # `numpy()` still point there. They do keep the storage alive, so the buffer is tied to that.
    tensor.untyped_storage()._robustload_buffer = buffer  # type: ignore[attr-defined]
    return tensor


def _expanded(tensor: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    return tensor.expand(shape)


def _dressed(tensor: torch.Tensor, kind: type, grad: bool, state: dict[str, Any]) -> torch.Tensor:
    if kind is not torch.Tensor:
        tensor = tensor.as_subclass(kind)
    vars(tensor).update(state)
    return tensor.requires_grad_(grad)


def _only_adds_attributes(kind: Any) -> bool:
    return not getattr(kind, "__slots__", ()) and all(
        getattr(kind, name, None) is getattr(torch.Tensor, name, None)
        for name in ("__reduce_ex__", "__getstate__", "__setstate__", "__torch_dispatch__")
    )


class _Packer(pickle.Pickler):
    def __init__(self, file: io.BytesIO, slabs: Slabs, spans: list[Span]) -> None:
        placed: list[Span] = []

        def in_band(buffer: pickle.PickleBuffer) -> bool:
            if placed:  # a tensor's, which is pickled straight after `reducer_override`
                spans.append(placed.pop())
                return False
            data = np.frombuffer(buffer.raw(), np.uint8)  # a numpy array's
            span = slabs.place(data.ctypes.data, data.size) if data.size else None
            if span is not None:
                spans.append(span)
            return span is None

        super().__init__(file, 5, buffer_callback=in_band)
        self._slabs, self._placed = slabs, placed

    def reducer_override(self, tensor: Any) -> Any:
        if type(tensor) is Unsent:
            tensor = as_tensor(tensor)
        if (reducer := _torch.users_reducer(type(tensor))) is not None:
            return reducer(tensor)
        if isinstance(tensor, np.ndarray) and not tensor.flags.writeable:
            return tensor.copy(order="K").__reduce_ex__(5)  # or it would arrive read-only too
        if isinstance(tensor, torch.UntypedStorage):  # as from the reducer of MONAI's tensors
            as_bytes = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor)
            return torch.Tensor.untyped_storage, (as_bytes,)
        if not isinstance(tensor, torch.Tensor):
            return NotImplemented
        if not tensor.is_cpu or (tensor.requires_grad and not tensor.is_leaf):
            return _torch.reduce_tensor(tensor)  # torch's handle to a GPU tensor, or its refusal
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
            return NotImplemented
        kind = type(tensor)
        if kind is not torch.Tensor or tensor.requires_grad or tensor.__dict__:
            if not _only_adds_attributes(kind):
                return NotImplemented
            bare = tensor.as_subclass(torch.Tensor).detach()
            return _dressed, (bare, kind, tensor.requires_grad, vars(tensor))
        size = tensor.nbytes
        if not size:
            return _empty, (tuple(tensor.shape), _CODES[tensor.dtype])
        if any(n > 1 and not step for n, step in zip(tensor.shape, tensor.stride(), strict=True)):
            once = tuple(slice(None if step else 1) for step in tensor.stride())
            return _expanded, (tensor[once], tuple(tensor.shape))
        form: tuple[Any, ...] = () if tensor.ndim == 1 else (tuple(tensor.shape),)
        if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
            tensor = torch.empty_like(tensor).copy_(tensor)  # without gaps, in the same order
            form = (tuple(tensor.shape), tensor.stride())
        address = tensor.data_ptr()
        span = self._slabs.place(address, size) if size >= INLINE_BYTES else None
        if span is None:
            return _tensor, (
                bytearray(ctypes.string_at(address, size)),
                _CODES[tensor.dtype],
                *form,
            )
        self._placed.append(span)
        return _tensor, (pickle.PickleBuffer(_IN_A_SLAB), _CODES[tensor.dtype], *form)


def _empty(shape: tuple[int, ...], code: int) -> torch.Tensor:
    return torch.empty(shape, dtype=_DTYPES[code])


def _is_plain(tensor: Any) -> bool:
    return (
        type(tensor) is torch.Tensor
        and tensor.dtype in NUMPY_TWINS
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.requires_grad or tensor.__dict__ or tensor.is_nested or tensor.is_neg())
        and tensor.is_contiguous()
    )


def _pack_flat(batch: Any, slabs: Slabs) -> PackedBatch | None:
    """What default collation mostly gives needs no pickle of its own, which halves the cost."""
    if type(batch) is list:
        keys, tensors = None, batch
    elif type(batch) is dict and set(map(type, batch)) == {str}:
        keys, tensors = list(batch), list(batch.values())
    else:
        return None
    plain = [one for one in tensors if type(one) is not Unsent]
    if not all(map(_is_plain, plain)) or len(set(map(id, plain))) < len(plain):
        return None
    sizes = [len(one[0]) if type(one) is Unsent else one.nbytes for one in tensors]
    if 0 in sizes or sum([size for size in sizes if size < INLINE_BYTES]) >= _LARGE_PICKLE:
        return None
    fields, spans = list[Any](), []
    for tensor, size in zip(tensors, sizes, strict=True):
        if type(tensor) is Unsent:
            data, dtype, shape = tensor
            fields.append((bytearray(data), _CODES[dtype], shape if shape[1:] else None))
            continue
        address, inline = tensor.data_ptr(), None
        if size >= INLINE_BYTES and (span := slabs.place(address, size)) is not None:
            spans.append(span)
        else:
            inline = bytearray(ctypes.string_at(address, size))
        fields.append((inline, _CODES[tensor.dtype], tuple(tensor.shape)))
    return (keys, fields), spans


def pack(batch: Any, slabs: Slabs) -> PackedBatch:
    """The spans are final once the batch has been dropped and they have been through `seal`."""
    if (packed := _pack_flat(batch, slabs)) is not None:
        return packed
    file, spans = io.BytesIO(), list[Span]()
    _Packer(file, slabs, spans).dump(batch)
    data = file.getvalue()
    if len(data) >= _LARGE_PICKLE:
        span = slabs.place(np.frombuffer(data, np.uint8).ctypes.data, len(data))
        if span is not None:
            return None, [*spans, span]
    return data, spans


def unpack(data: bytes | _Flat | None, buffers: list[Any]) -> Any:
    if isinstance(data, tuple):
        (keys, fields), placed = data, iter(buffers)
        tensors = [_tensor(inline or next(placed), code, shape) for inline, code, shape in fields]
        return tensors if keys is None else dict(zip(keys, tensors, strict=True))
    return pickle.loads(buffers.pop() if data is None else data, buffers=buffers)
