"""The last steps of a batch: pinned memory, then the device.

Pinning goes through torch's caching host allocator, which does not reuse a block until the copies
that read it are done. With workers it runs in a thread, one batch ahead of the user.
"""

import functools
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from robustload import _torch, _tree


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


class Stager:
    def __init__(
        self, device: torch.device | None, pin: bool, pin_device: str | None, threaded: bool
    ) -> None:
        self._device, self._pin, self._pin_device = device, pin, pin_device
        self._threaded = threaded
        self._thread: ThreadPoolExecutor | None = None
        self._stream: Any = None
        self._index: int | None = None
        if device is not None and device.type == "cuda":
            self._stream, self._index = _side_stream(device), device.index
        elif pin:
            self._index = torch.accelerator.current_device_index()

    def start(self, batch: Any) -> Any:
        """Begin on a batch. Pass the result to `finish`."""
        if not self._threaded:
            return self._stage(batch)
        if self._thread is None:
            self._thread = ThreadPoolExecutor(1, "robustload-pin", self._enter_thread)
        return self._thread.submit(self._stage, batch)

    def finish(self, started: Any) -> Any:
        batch, copied = started.result() if isinstance(started, Future) else started
        if copied is not None:
            stream = torch.cuda.current_stream(self._device)
            stream.wait_event(copied)
            for _, leaf in _tree.leaves(batch):
                if isinstance(leaf, torch.Tensor) and leaf.is_cuda:
                    leaf.record_stream(stream)  # or the side stream could reuse it too early
        if self._device is None:
            return batch
        return _tree.map_leaves(self._move_object, batch, whole=PackedSequence)

    def stop(self) -> None:
        if self._thread is not None:
            self._thread.shutdown(wait=False)
            self._thread = None

    def _enter_thread(self) -> None:
        torch.set_num_threads(1)  # as torch's pinning thread does, to leave the workers the cores
        if self._index is not None:  # or pinning would start a context on device 0
            torch.accelerator.set_device_index(self._index)

    def _stage(self, batch: Any) -> tuple[Any, Any]:
        if self._stream is None:
            return _torch.pin_memory(batch, self._pin_device) if self._pin else batch, None
        with torch.cuda.stream(self._stream):
            batch = _tree.map_leaves(self._copy, batch, whole=PackedSequence)
            return batch, self._stream.record_event()

    def _copy(self, _: _tree.Field, leaf: Any) -> Any:
        dense = isinstance(leaf, torch.Tensor) and leaf.is_cpu and leaf.layout is torch.strided
        if not dense or leaf.requires_grad or leaf.is_nested or leaf.is_quantized:
            return leaf
        # Always a block of our own: the user's pinned tensor could change during the copy.
        bare = leaf.as_subclass(torch.Tensor)
        pinned = torch.empty_like(bare, pin_memory=True).copy_(bare)
        moved = pinned.to(self._device, non_blocking=True)
        moved = moved if type(leaf) is torch.Tensor else moved.as_subclass(type(leaf))
        vars(moved).update(vars(leaf))
        return moved

    def _move_object(self, _: _tree.Field, leaf: Any) -> Any:
        """What has a `to` of its own moves on the user's stream, since its tensors are hidden."""
        return leaf.to(self._device) if callable(getattr(leaf, "to", None)) else leaf


def stager(
    device: str | int | torch.device | None, pin: bool, pin_device: str | None, threaded: bool
) -> Stager | None:
    if device is None and not pin:
        return None
    target = None if device is None else check(device)
    if target is not None and target.type == "cuda" and target.index is None:
        target = torch.device("cuda", torch.cuda.current_device())
    return Stager(target, pin, pin_device, threaded)
