"""The cores and the memory that a process may use, and what it has used."""

import os
import shutil
import sys
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

import psutil

from robustload._platform import cgroups

if sys.platform == "win32":
    from robustload._platform.windows import api
else:
    import resource

    from robustload._platform.posix.memory import has_memfd

yield_core = getattr(os, "sched_yield", partial(time.sleep, 0))


class MemoryRoom(NamedTuple):
    """A limit on memory, and the bytes that can still be had under it."""

    total: int
    free: int


class MemoryUse(NamedTuple):
    """One process's memory in bytes, apart from mapped files and shared buffers."""

    private: int
    inherited: int = 0
    """Still shared with the process that it was forked from."""


class Machine(NamedTuple):
    """What limits a loader here, beyond cores and memory. `None` is no limit, or no such thing."""

    cgroup_cores: float | None = None
    dev_shm_free: int | None = None
    memfd: bool = False
    open_files: int | None = None
    open_files_hard: int | None = None
    commit_free: int | None = None
    """On Windows, the bytes of memory and paging file that no process has been promised."""


def machine() -> Machine:
    if sys.platform == "win32":
        return Machine(commit_free=MemoryRoom(*api.commit_room()).free)
    else:  # noqa: RET505
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        soft, hard = (None if limit == resource.RLIM_INFINITY else limit for limit in limits)
        shm_free = shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else None
        return Machine(cgroups.cpu_quota(), shm_free, has_memfd(), soft, hard)


def cores() -> int:
    total = os.cpu_count() or 1
    if sys.platform == "win32" and total <= 64:  # an affinity covers one group of up to 64 cores
        return len(psutil.Process().cpu_affinity()) or total
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else total


def memory_room() -> MemoryRoom:
    """Under the limit that is nearest: the machine's, a cgroup's, or Windows' commit limit."""
    physical = psutil.virtual_memory()
    rooms = [(physical.total, physical.available), *cgroups.memory_rooms()]
    if sys.platform == "win32":
        rooms.append(api.commit_room())
    return min(map(MemoryRoom._make, rooms), key=lambda room: room.free)


def memory_use() -> MemoryUse:
    """This walks the process's page tables, which takes milliseconds for each gigabyte."""
    try:
        if sys.platform == "win32":
            # The commit size, as in psutil's `private`, which Wine leaves unset.
            return MemoryUse(psutil.Process().memory_info().vms)
        sizes = cgroups.read_table(Path("/proc/self/smaps_rollup"))
        if not {"Private_Dirty:", "Anonymous:"} <= sizes.keys():
            return MemoryUse(psutil.Process().memory_full_info().uss)
        # A mapped file's pages do not count: the kernel can drop them.
        private = min(sizes["Private_Dirty:"], sizes["Anonymous:"])
        return MemoryUse(1024 * private, 1024 * (sizes["Anonymous:"] - private))
    except psutil.Error:
        return MemoryUse(0)


def peak_memory() -> int:
    """The most bytes that this process has had resident."""
    if sys.platform != "win32":
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return peak if sys.platform == "darwin" else peak * 1024
    return int(psutil.Process().memory_info().peak_wset)


def faulted_memory() -> int:
    """The bytes of all pages that this process has faulted in. It is quick to read, and also rises
    when a page from before a fork is copied, which the resident size does not show."""
    if sys.platform != "win32":
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt * resource.getpagesize()
    return 0


def times_asleep() -> int | None:
    """How often this thread has had to wait. To be put off the core for another does not count."""
    if sys.platform != "win32":
        whose = getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)
        return resource.getrusage(whose).ru_nvcsw
    return None  # Windows does not tell the two apart
