"""What becomes of one epoch, in each loader, when one sample fails in each way."""

import ctypes
import errno
import os
import signal
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import _peers
import torch
from _measure import apart

SAMPLES, BAD = 256, 100
PATIENCE = 20

FAULTS = {
    "an exception": "exception",
    "`None`": "none",
    "a wrong shape": "shape",
    "a segfault": "segfault",
    "`os._exit(0)`": "exit",
    "a hang": "hang",
    "EIO, twice": "eio",
    "a segfault, once": "segfault",
    "SIGKILL, once": "kill",
}


class Failing(torch.utils.data.Dataset[Any]):
    def __init__(self, fault: str, times: int, folder: str) -> None:
        self.fault, self.times, self.tally = fault, times, Path(folder, "tries")

    def __len__(self) -> int:
        return SAMPLES

    def __getitem__(self, index: int) -> Any:
        if index == BAD:
            with self.tally.open("ab") as tally:
                tally.write(b".")
            if self.tally.stat().st_size <= self.times:
                return self._fail()
        return torch.zeros(4), index

    def _fail(self) -> Any:
        match self.fault:
            case "exception":
                raise ValueError("a damaged sample")
            case "eio":
                raise OSError(errno.EIO, os.strerror(errno.EIO))
            case "shape":
                return torch.zeros(5), BAD
            case "segfault":
                ctypes.string_at(0)
            case "exit":
                os._exit(0)
            case "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            case "hang":
                time.sleep(3600)
        return None


def _epoch(make: _peers.Make, dataset: Failing) -> str:
    try:
        delivered = {index for batch in make(dataset, 8) for index in batch[1].tolist()}
    except Exception:
        return "died"
    lost = SAMPLES - len(delivered)
    return f"finished, lost {lost}" if lost else "finished"


def fault_table() -> tuple[list[str], list[list[str]]]:
    loaders: dict[str, _peers.Make] = {"robustload": partial(_peers.ours, sample_timeout=2)}
    for name, settings in _peers.installed().items():
        loaders[name.removesuffix(", tuned")] = next(iter(settings.values()))
    rows = []
    for title, fault in FAULTS.items():
        times = 1 if "once" in title else 2 if "twice" in title else 1000
        rows.append([title])
        for make in loaders.values():
            with tempfile.TemporaryDirectory() as folder:
                work = partial(_epoch, make, Failing(fault, times, folder))
                rows[-1].append(apart(work, PATIENCE, quiet=True))
        print(*rows[-1], sep=" | ", flush=True)
    return ["one sample meets", *loaders], rows
