"""What a process that runs on the CUDA stand-in can ask of it, and batches to try there."""

import ctypes
import threading
import time
from contextlib import contextmanager

import torch

COUNTED = ("pinned copies", "pageable copies", "side copies", "host waits", "kernels")
"""Copies are those to a device. Side copies are those of them that are not on a default stream."""


def count(name):
    function = ctypes.CDLL(None).stand_in_count
    function.restype = ctypes.c_long
    return function(name.encode())


@contextmanager
def counting():
    """Gives a dict, and fills it with what has happened inside the block."""
    before, happened = {name: count(name) for name in COUNTED}, {}
    yield happened
    happened.update({name: n for name in COUNTED if (n := count(name) - before[name])})


def contexts():
    return [device for device in (0, 1) if ctypes.CDLL(None).stand_in_has_context(device)]


def pin_threads():
    return [thread for thread in threading.enumerate() if thread.name == "robustload-pin"]


def until(condition):
    end = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < end, "it never came to that"
        time.sleep(0.002)


def grid():
    return torch.arange(6.0).view(2, 3)


def only_batch(kind, make, **options):
    (batch,) = kind([0], collate_fn=lambda _: make(), **options)
    return batch


class Pins:
    """The custom batch of torch's manual."""

    def __init__(self, x):
        self.x, self.pinned = x, 0

    def pin_memory(self):
        self.x = self.x.pin_memory()
        self.pinned += 1
        return self


class Moves(Pins):
    def to(self, device, non_blocking=False):
        self.x = self.x.to(device, non_blocking=non_blocking)
        return self
