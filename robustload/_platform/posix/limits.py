"""What a process may use, and what it has used."""

import functools
import os
import resource
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

from robustload._platform.types import Limits, MemoryRoom, MemoryUse

_PROC = Path("/proc")


def cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def peak_memory() -> int:
    """The most bytes that this process has had resident."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def memory_use() -> MemoryUse:
    """This walks the process's page tables, which takes milliseconds for each gigabyte."""
    try:
        sizes = _table(_PROC / "self" / "smaps_rollup")
        # A mapped file's pages do not count: the kernel can drop them.
        private = min(sizes["Private_Dirty:"], sizes["Anonymous:"])
        return MemoryUse(1024 * private, 1024 * (sizes["Anonymous:"] - private))
    except (OSError, KeyError):
        import psutil

        with suppress(psutil.Error):
            return MemoryUse(psutil.Process().memory_full_info().uss, 0)
        return MemoryUse(0, 0)


def faulted_memory() -> int:
    """The bytes of all pages that this process has faulted in. It is quick to read, and also rises
    when a page from before a fork is copied, which the resident size does not show."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt * resource.getpagesize()


def memory_room() -> MemoryRoom:
    """Under the limit that is nearest: the machine's, or that of one of this process's cgroups."""
    import psutil

    machine = psutil.virtual_memory()
    rooms = [MemoryRoom(machine.total, machine.available)]
    for folder, limit in _limited_cgroups():
        with suppress(OSError):
            sizes = _table(folder / "memory.stat")
            cached = sum(
                sizes.get(f"total_{name}", sizes.get(name, 0))
                for name in ("inactive_file", "active_file")
            )
            rooms.append(MemoryRoom(limit, max(limit - (_used(folder) or 0) + cached, 0)))
    return min(rooms, key=lambda room: room.free)


def limits() -> Limits:
    """Of this process's own cgroup, or of the one above it that has the lowest limit."""
    if not (cgroups := _memory_cgroups()):
        return Limits()
    folder, limit = min(_limited_cgroups(), key=lambda one: one[1], default=(cgroups[0], None))
    for name in ("memory.events", "memory.oom_control"):
        with suppress(OSError, KeyError):
            return Limits(limit, _used(folder), _table(cgroups[0] / name)["oom_kill"])
    return Limits(limit, _used(folder))


def _limited_cgroups() -> Iterator[tuple[Path, int]]:
    for folder in _memory_cgroups():
        if (limit := _number(folder, "memory.max", "memory.limit_in_bytes")) is not None:
            yield folder, limit


def _used(cgroup: Path) -> int | None:
    return _number(cgroup, "memory.current", "memory.usage_in_bytes")


def _memory_cgroups() -> list[Path]:
    """The folder of this process's memory cgroup, and of each that can be seen above it."""
    try:
        return _find_cgroups(_PROC, (_PROC / "self/cgroup").read_text())
    except (OSError, ValueError):
        return []


@functools.lru_cache(1)
def _find_cgroups(proc: Path, memberships: str) -> list[Path]:
    paths = {
        controller: PurePosixPath(path)
        for _, controllers, path in (line.split(":", 2) for line in memberships.splitlines())
        for controller in controllers.split(",")
    }
    version_1 = "memory" in paths
    own = paths.get("memory" if version_1 else "", PurePosixPath("/"))
    for line in reversed((proc / "self/mountinfo").read_text(errors="replace").splitlines()):
        fields = line.split(" ")
        root, place, kind, options = fields[3], fields[4], fields[-3], fields[-1].split(",")
        if (kind == "cgroup" and "memory" in options) if version_1 else kind == "cgroup2":
            # A container's mount may begin part of the way down the hierarchy.
            inner = own.relative_to(root) if own.is_relative_to(root) else PurePosixPath()
            return [Path(place, part) for part in (inner, *inner.parents)]
    return []


def _number(folder: Path, *names: str) -> int | None:
    for name in names:
        with suppress(OSError, ValueError):
            value = int((folder / name).read_bytes())
            return value if value < 2**60 else None  # version 1 writes "no limit" as a number
    return None


def _table(file: Path) -> dict[str, int]:
    """A file whose lines each have a name and a number."""
    rows = (line.split() for line in file.read_text().splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdecimal()}
