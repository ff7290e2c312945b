"""What a process may use, and what it has used."""

import ctypes
import os

import psutil

from robustload._platform.types import Limits, Machine, MemoryRoom, MemoryUse
from robustload._platform.windows import api


class _MemoryStatus(ctypes.Structure):
    """MEMORYSTATUSEX. Each pair is a total, and what is free of it."""

    _fields_ = (
        ("size", ctypes.c_uint32),
        ("load", ctypes.c_uint32),
        ("physical", ctypes.c_uint64 * 2),
        ("commit", ctypes.c_uint64 * 2),
        ("others", ctypes.c_uint64 * 3),
    )


def cores() -> int:
    """An affinity covers one processor group, of which a machine with over 64 cores has several."""
    total = os.cpu_count() or 1
    return total if total > 64 else len(psutil.Process().cpu_affinity()) or total


def peak_memory() -> int:
    """The most bytes that this process has had resident."""
    return int(psutil.Process().memory_info().peak_wset)


def memory_use() -> MemoryUse:
    """What the Task Manager calls the commit size: it counts against the paging file.
    psutil's `private` is the same on Windows, but Wine leaves that field unset."""
    try:
        return MemoryUse(psutil.Process().memory_info().vms, 0)
    except psutil.Error:
        return MemoryUse(0, 0)


def faulted_memory() -> int:
    return 0


def memory_room() -> MemoryRoom:
    """Under the limit that is nearest: the machine's memory, or the commit limit, past which
    Windows gives error 1455."""
    status = _memory_status()
    return min(MemoryRoom(*status.physical), MemoryRoom(*status.commit), key=lambda room: room.free)


def limits() -> Limits:
    """Windows has no cgroups."""
    return Limits()


def machine() -> Machine:
    return Machine(commit_free=_memory_status().commit[1])


def _memory_status() -> _MemoryStatus:
    status = _MemoryStatus(size=ctypes.sizeof(_MemoryStatus))
    api.GlobalMemoryStatusEx(ctypes.byref(status))
    return status
