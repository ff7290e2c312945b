"""The last steps of a batch: pinned memory, then the device.

Pinning goes through torch's caching host allocator, which does not reuse a block until the copies
that read it are done. The copy to a CUDA device runs on a side stream, beside the user's work.
"""

import functools
import threading
from typing import Any, NamedTuple

import torch

from robustload import _torch, _tree
from robustload._device import movable
from robustload._user.boundary import call_user_code
from robustload._workers.task import Task


def check(device: str | int | torch.device) -> torch.device:
    """The device, or an error that says why there is none. This does not start CUDA."""
    target = torch.device(f"cuda:{device}" if isinstance(device, int) else device)
    if target.type in ("cpu", "meta"):
        return target
    backend: Any = getattr(torch, target.type, None)
    count = backend.device_count() if hasattr(backend, "device_count") else 0
    if (target.index or 0) >= count:
        raise RuntimeError(
            f"robustload: device={str(target)!r} is not available: torch sees {count} "
            f'{target.type} devices here. Check the driver and torch\'s build, or use device="cpu".'
        )
    return target


@functools.cache
def _side_stream(device: torch.device) -> Any:
    """One for all epochs and loaders, since torch's allocator keeps freed memory per stream."""
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


class _Copy(NamedTuple):
    """A batch whose tensors the side stream has been told to copy."""

    batch: Any
    tensors: list[torch.Tensor]
    done: Any
    """The event that follows the copies."""
    whole: bool
    """No part of the batch is left to be moved by its own `to`."""


class Staged:
    """A batch on its way to the user. One thread at a time works on it."""

    pinned = False
    ready = False
    """Nothing more will be done ahead of the batch's turn."""
    copy: _Copy | None = None
    error: BaseException | None = None

    def __init__(self, batch: Any) -> None:
        self.batch = batch
        self._copier = threading.Lock()

    def claim_copy(self) -> bool:
        """True for one caller only, who sees to the copy of this pinned batch."""
        return self._copier.acquire(blocking=False)

    def fail(self, error: BaseException) -> None:
        """Keep an error for the batch's own turn."""
        self.batch, self.error = None, error
        self.pinned = self.ready = True


def staged_batch(task: Task) -> Staged:
    """Unpack an answered task's batch, once. Its result then holds the `Staged` in its place."""
    assert task.result is not None
    if isinstance(task.result.batch, Staged):
        return task.result.batch
    batch, error = call_user_code(task.batch)
    staged = Staged(batch)
    if error is not None:
        staged.fail(error)
    task.result = task.result._replace(batch=staged)
    return staged


class Stager:
    """Pins as torch does, if `pin`, and moves to any device but CUDA with a plain `to`."""

    def __init__(self, device: torch.device | None, pin: bool, pin_device: str | None) -> None:
        self._device, self._pin, self._pin_device = device, pin, pin_device
        self.pins = pin
        """Whether batches are pinned, be it for the user or for the copy to the device."""

    def device_index(self) -> int:
        """The device that a pinning thread must select, lest it open a context on device 0."""
        return torch.accelerator.current_device_index()

    def advance(self, staged: Staged) -> None:
        """Take one step with a batch that is not ready, in a thread that has `device_index`."""
        if (error := call_user_code(self._advance, staged)[1]) is not None:
            staged.fail(error)

    def on_host(self, staged: Staged) -> Any:
        """The pinned batch, or the error that there has been."""
        if not staged.pinned:
            self._advance(staged)
        try:
            if staged.error is not None:
                raise staged.error
        finally:
            staged.error = None  # or the error and its frames would keep each other
        return staged.batch

    def finish(self, staged: Staged, batch: Any) -> Any:
        """What the user gets. `batch` is that of `on_host`, in which some tensors may be cast."""
        if batch is not staged.batch and self._pin:
            batch = _pinned_like(staged.batch, batch)
        return batch if self._device is None else movable.map_parts(self._move, batch)

    def _advance(self, staged: Staged) -> None:
        if self._pin:
            staged.batch = _torch.pin_memory(staged.batch, self._pin_device)
        staged.pinned = staged.ready = True

    def _move(self, part: Any) -> Any:
        on_mps = self._device is not None and self._device.type == "mps"
        if on_mps and isinstance(part, torch.Tensor) and part.dtype is torch.float64:
            part = part.float()  # MPS has no float64, which collation makes of a Python float
        return _moved(part, self._device) if movable.has_to(part) else part


class CudaStager(Stager):
    """Pins, and then copies on the side stream. No step makes the host wait for the device."""

    _device: torch.device

    def __init__(self, device: torch.device, pin: bool) -> None:
        if device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        super().__init__(device, pin, None)
        self._stream, self.pins = _side_stream(device), True

    def device_index(self) -> int:
        return self._device.index

    def finish(self, staged: Staged, batch: Any) -> Any:
        with torch.cuda.device(self._device):
            copy = staged.copy
            if copy is None or batch is not staged.batch:
                copy = self._copy(batch)
            stream = torch.cuda.current_stream()
            stream.wait_event(copy.done)
            for tensor in copy.tensors:
                tensor.record_stream(stream)  # or the side stream could reuse it too early
            return copy.batch if copy.whole else movable.map_parts(self._move, copy.batch)

    def _advance(self, staged: Staged) -> None:
        if staged.pinned:
            staged.copy = self._copy(staged.batch)
            staged.ready = True
        else:
            staged.batch = movable.map_parts(self._pinned, staged.batch, movable.pins_itself)
            staged.pinned = True

    def _pinned(self, part: Any) -> Any:
        if movable.is_dense(part):
            return movable.map_dense(_in_pinned_block, part)
        if not movable.pins_itself(part):
            return part
        if isinstance(part, torch.Tensor) and not movable.is_jagged(part):
            return part
        if self._pin:
            return part.pin_memory()
        pinned, error = call_user_code(part.pin_memory)
        return pinned if error is None else part  # pageable memory reaches the device too

    def _copy(self, batch: Any) -> _Copy:
        """The device must be the current one: leaving the side stream selects the device that was
        current before, which opens a context there."""
        tensors: list[torch.Tensor] = []
        shared: dict[Any, torch.Tensor] = {}
        whole = True

        def send(tensor: torch.Tensor) -> torch.Tensor:
            tensors.append(tensor.pin_memory().to(self._device, non_blocking=True))
            return tensors[-1]

        def copy_part(part: Any) -> Any:
            nonlocal whole
            if movable.is_dense(part):
                return movable.map_dense(send, part)
            if movable.is_jagged(part):
                return movable.map_jagged(send, part, shared)
            whole = whole and not movable.has_to(part)
            return part

        with torch.cuda.stream(self._stream):
            batch = movable.map_parts(copy_part, batch)
        return _Copy(batch, tensors, self._stream.record_event(), whole)

    def _move(self, part: Any) -> Any:
        """An object's tensors are hidden from `record_stream`, so they go on the user's stream."""
        if isinstance(part, torch.Tensor):
            return part if part.device == self._device else part.to(self._device)
        if not movable.has_to(part):
            return part
        try:
            return _moved(part, self._device, non_blocking=True)
        except TypeError:  # this `to` takes a device alone, or calls one that does
            return _moved(part, self._device)


def _moved(part: Any, device: torch.device | None, **options: bool) -> Any:
    """A `to` that works in place may return nothing."""
    moved = part.to(device, **options)
    return part if moved is None else moved


def _in_pinned_block(tensor: torch.Tensor) -> torch.Tensor:
    """Always a new block: a pinned tensor of the user's could change during the copy."""
    return torch.empty_like(tensor, pin_memory=True).copy_(tensor)


def _pinned_like(before: Any, batch: Any) -> Any:
    """`batch`, with the casts of `before`'s pinned tensors pinned again."""
    originals = dict(_tree.leaves(before))

    def pin(field: _tree.Field, leaf: Any) -> Any:
        cast = isinstance(leaf, torch.Tensor) and leaf.dtype != originals[field].dtype
        return leaf.pin_memory() if cast and originals[field].is_pinned() else leaf

    return _tree.map_leaves(pin, batch)


def for_device(
    device: str | int | torch.device | None, pin: bool, pin_device: str | None
) -> Stager | None:
    if device is None:
        return Stager(None, pin, pin_device) if pin else None
    target = check(device)
    return CudaStager(target, pin) if target.type == "cuda" else Stager(target, pin, pin_device)
