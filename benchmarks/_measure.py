"""Measure a loader in a process of its own, so that it leaves no thread behind."""

import logging
import multiprocessing
import os
import signal
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import islice
from typing import Any

import psutil
import torch


def touch(batch: Any) -> int:
    """Read a value from every page of a batch, and return its number of samples."""
    for field in batch.values() if isinstance(batch, dict) else batch:
        if field.nbytes > 4096:
            values = field.numpy() if isinstance(field, torch.Tensor) else field
            values.reshape(-1)[:: 4096 // values.itemsize].max()
    return len(field)


def pss() -> int:
    """In a `Child`: with its workers, and with the parent whose pages it shares."""
    total, own = 0, psutil.Process()
    for process in (own.parent(), own, *own.children(recursive=True)):
        with suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total


def peak_memory(make: Callable[[], Iterable[Any]]) -> int:
    """The largest `pss` over the first batches."""
    return max(touch(batch) and pss() for batch in islice(make(), 12))


class Child:
    """Does `work` in a forked process, which leads a process group of its own."""

    def __init__(self, work: Callable[[], Any], quiet: bool = False) -> None:
        def main() -> None:
            os.setpgid(0, 0)
            tempfile.tempdir = self._scratch.name
            torch.set_num_threads(1)
            warnings.simplefilter("ignore")
            logging.getLogger("robustload").addHandler(logging.NullHandler())
            if quiet:
                os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
            writer.send(work())

        self._scratch = tempfile.TemporaryDirectory()
        context = multiprocessing.get_context("fork")
        self._reader, writer = context.Pipe(duplex=False)
        self._process = context.Process(target=main)
        self._process.start()
        self._writer = writer  # held open, or a death would read as an answer
        self.pid = self._process.pid

    def wait(self, seconds: float) -> bool:
        """Whether it has answered or died."""
        return self._reader.poll(seconds) or not self._process.is_alive()

    def result(self) -> Any:
        if self._reader.poll():
            return self._reader.recv()
        return "hung" if self._process.is_alive() else "died"

    def kill(self, patience: float = 0) -> None:
        """SIGTERM first: the resource tracker outlives it, and frees a peer's shared memory."""
        self._process.join(patience)
        with suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGTERM)
            os.killpg(self.pid, signal.SIGCONT)
            end = time.monotonic() + 1
            while time.monotonic() < end and self._has_processes():
                time.sleep(0.02)
            os.killpg(self.pid, signal.SIGKILL)
        self._process.kill()  # in case it has not made its group yet
        self._process.join()
        self._scratch.cleanup()

    def _has_processes(self) -> bool:
        for process in psutil.process_iter():
            with suppress(ProcessLookupError, psutil.Error):
                if os.getpgid(process.pid) == self.pid and process.status() != psutil.STATUS_ZOMBIE:
                    return True
        return False


def apart(work: Callable[[], Any], patience: float = 120, quiet: bool = False) -> Any:
    """What `work` returns in a forked process: "died" or "hung" if it returns nothing."""
    child, end = Child(work, quiet), time.monotonic() + patience
    result = "hung"
    try:
        while not child.wait(0.05) and time.monotonic() < end:
            pass
        result = child.result()
    finally:
        child.kill(0 if result == "hung" else 3)
    return result
