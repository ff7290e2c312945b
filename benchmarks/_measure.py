"""One timed run of one loader, in a process of its own so that it leaves no thread behind."""

import logging
import multiprocessing
import os
import signal
import time
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import psutil
import torch


class Run(NamedTuple):
    rate: float
    """Samples a second, from the first batch on."""
    first_batch: float
    main_cpu: float
    """Seconds of CPU in the main process for each batch."""
    memory: int
    """The peak PSS of the main process and all its children."""


def touch(batch: Any) -> int:
    """Read a value from every page of a batch, and return its number of samples."""
    for field in batch.values() if isinstance(batch, dict) else batch:
        if field.nbytes > 4096:
            values = field.numpy() if isinstance(field, torch.Tensor) else field
            values.reshape(-1)[:: 4096 // values.itemsize].max()
    return len(field)


def pss() -> int:
    total = 0
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total


def timed(make: Callable[[], Iterable[Any]], seconds: float) -> Run:
    loader = make()
    start = time.perf_counter()
    batches = iter(loader)
    touch(next(batches))
    first, cpu = time.perf_counter(), time.process_time()
    samples = steps = 0
    for batch in batches:
        samples += touch(batch)
        steps += 1
        if (elapsed := time.perf_counter() - first) >= seconds and steps >= 20:
            break
    cpu = time.process_time() - cpu
    memory = max((pss() for _ in zip(range(3), batches, strict=False)), default=0)
    return Run(samples / elapsed, first - start, cpu / steps, memory)


def apart(work: Callable[[], Any], patience: float = 120, quiet: bool = False) -> Any:
    """What `work` returns in a forked process: "died" or "hung" if it returns nothing."""

    def child() -> None:
        os.setpgid(0, 0)
        torch.set_num_threads(1)
        warnings.simplefilter("ignore")
        logging.getLogger("robustload").addHandler(logging.NullHandler())
        if quiet:
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        writer.send(work())

    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)
    process = context.Process(target=child)
    process.start()
    end = time.monotonic() + patience
    while process.is_alive() and not reader.poll(0.05) and time.monotonic() < end:
        pass
    result = reader.recv() if reader.poll() else "hung" if process.is_alive() else "died"
    process.join(0 if result == "hung" else 3)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)  # the group that the child made for itself
    process.join()
    return result
