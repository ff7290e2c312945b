"""Datasets that fail for real, and ways to compare loaders. Importable by spawned workers."""

import dataclasses
import errno
import gc
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections import namedtuple
from pathlib import Path

import numpy as np
import psutil
import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info

from robustload import _platform
from support import system
from support.system import start_python as start_python
from support.system import start_script as start_script

Pair = namedtuple("Pair", "values index")


def noise():
    """Draws on all three global generators, as augmentations do."""
    return torch.rand(()).item() + random.random() + np.random.normal()


STRUCTURES = {
    "tuple": lambda i: (torch.full((3, 4), noise()), i),
    "large": lambda i: (torch.full((3, 40, 40), noise()).permute(1, 2, 0), torch.tensor(i)),
    "record": lambda i: {
        "id": i,
        "name": f"n{i}",
        "weight": noise(),
        "flag": i % 2 == 0,
        "array": np.full((2, 3), i, np.int16),
        "big": np.full((70, 70), noise(), np.float32).T,
        "scalar": np.float32(i),
        "nested": [i, {"half": torch.full((2,), i, dtype=torch.bfloat16)}],
        "empty": torch.zeros(0, 4),
    },
    "named": lambda i: Pair(np.full(5, noise()), i),
}


class Clean(Dataset):
    def __init__(self, length, structure="tuple"):
        self.length, self.structure = length, structure

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return STRUCTURES[self.structure](index)


def shard(length):
    info = get_worker_info()
    return range(length) if info is None else range(info.id, length, info.num_workers)


class CleanStream(IterableDataset):
    def __init__(self, length, structure="tuple"):
        self.length, self.structure = length, structure

    def __iter__(self):
        for index in shard(self.length):
            yield STRUCTURES[self.structure](index)


def noisy_collate(samples):
    return {"batch": torch.utils.data.default_collate(samples), "mix": noise()}


def list_collate(samples):
    return samples


class Unpicklable(Exception):
    def __init__(self):
        super().__init__("holds a lock")
        self.lock = threading.Lock()


def _raise(error):
    raise error


def _segfault():
    os.write(2, b"decoder: last words\n")
    system.segfault()


def _hang_with_the_gil():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if not system.WINDOWS:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGABRT])
    system.hang_with_the_gil()


FAULTS = {
    "exception": lambda: _raise(ValueError("bad sample")),
    "unpicklable": lambda: _raise(Unpicklable()),
    "stop_iteration": lambda: next(iter(())),
    "sys_exit": lambda: sys.exit(0),
    "none": lambda: None,
    "shape": lambda: (torch.zeros(5, 5), -1),
    "none_field": lambda: (None, -1),
    "segv": _segfault,
    "bus": lambda: signal.raise_signal(signal.SIGBUS),
    "abort": os.abort,
    "exit0": lambda: os._exit(0),
    "kill": system.kill_this_process,
    "hang": lambda: time.sleep(600),
    "hang_gil": _hang_with_the_gil,
    "eio": lambda: _raise(OSError(errno.EIO, "Input/output error")),
    "reset": lambda: _raise(ConnectionResetError("by the peer")),
    "emfile": lambda: _raise(OSError(errno.EMFILE, "Too many open files")),
    "memory": lambda: _raise(MemoryError()),
    "enoent": lambda: open("/no/such/file.png"),  # noqa: SIM115
    "name_error": lambda: undefined_name,  # noqa: F821
}


@dataclasses.dataclass
class Trouble:
    """`fault` strikes at each of `bad`, always or only the first `times`, across processes."""

    fault: str
    bad: tuple = ()
    times: int | None = None
    folder: Path | None = None

    def strikes(self, index):
        if index not in self.bad:
            return False
        if self.folder is not None:
            with open(self.folder / f"tries-{index}", "ab") as tally:
                tally.write(b".")
        return self.times is None or self.tries(index) <= self.times

    def tries(self, index):
        tally = self.folder / f"tries-{index}"
        return tally.stat().st_size if tally.exists() else 0

    def sample(self, index):
        sample = STRUCTURES["tuple"](index)
        return FAULTS[self.fault]() if self.strikes(index) else sample


class Faulty(Dataset):
    def __init__(self, length, *trouble, **more):
        self.length, self.trouble = length, Trouble(*trouble, **more)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.trouble.sample(index)


class FaultyBatched(Faulty):
    def __getitems__(self, indices):
        return [self.trouble.sample(index) for index in indices]


class FaultyStream(IterableDataset):
    def __init__(self, length, *trouble, **more):
        self.length, self.trouble = length, Trouble(*trouble, **more)

    def __iter__(self):
        for index in shard(self.length):
            yield self.trouble.sample(index)


class Mapped(FaultyStream):
    """`map` goes on after an exception, where a generator is dead."""

    def __iter__(self):
        return map(self.trouble.sample, shard(self.length))


class Files(Dataset):
    """Each file holds its sample's number, or the name of the fault that reading it causes."""

    def __init__(self, paths, log=None):
        self.paths, self.log = list(paths), log

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        text = Path(self.paths[index]).read_text()
        if self.log is not None and text in FAULTS:
            with open(self.log, "a") as log:
                log.write(f"{text}\n")
        return FAULTS[text]() if text in FAULTS else (torch.zeros(2), int(text))


class NamedFiles(Files):
    def sample_path(self, index):
        return self.paths[index]


def write_files(folder, count, faults):
    folder.mkdir(exist_ok=True)
    paths = [folder / f"{number:03}.txt" for number in range(count)]
    for number, path in enumerate(paths):
        path.write_text(faults.get(number, str(number)))
    return paths


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(ours, torch.Tensor):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert torch.equal(ours, theirs)
        assert ours.is_contiguous() == theirs.is_contiguous()
    elif isinstance(ours, np.ndarray):
        np.testing.assert_array_equal(ours, theirs, strict=True)
    elif isinstance(ours, dict):
        assert_same(list(ours.items()), list(theirs.items()))
    elif isinstance(ours, list | tuple):
        for own, other in zip(ours, theirs, strict=True):
            assert_same(own, other)
    else:
        assert ours == theirs


def ids(batches):
    return [index for batch in batches for index in batch[1].tolist()]


def records(directory, kind):
    return [json.loads(file.read_text()) for file in sorted((directory / kind).glob("*.json"))]


def workers_alive():
    helpers = ("resource_tracker", "forkserver", "conhost")
    found = []
    for child in psutil.Process().children():
        try:
            if not any(word in " ".join(child.cmdline()) for word in helpers):
                found.append(child)
        except psutil.ZombieProcess:
            found.append(child)
        except psutil.NoSuchProcess:
            pass
    return found


def footprint():
    """This process's workers, descriptors and shared mappings."""
    if system.LINUX:
        mappings = Path("/proc/self/maps").read_text().count("memfd:robustload")
    else:
        mappings = sum(type(one) is _platform.SharedBuffer for one in gc.get_objects())
    return len(workers_alive()), system.handles(), mappings


def with_small_disk(folder, size):
    """A command's prefix that gives it alone a small file system at `folder`, where allowed."""
    mount = f'mount -t tmpfs -o size={size} tmpfs "$0" && exec "$@"'
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, str(folder)]
    if (
        shutil.which("unshare")
        and not subprocess.run([*prefix, "true"], capture_output=True).returncode
    ):
        return prefix
    return []
