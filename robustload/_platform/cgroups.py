"""The limits that Linux's control groups, of version 1 or 2, put on a container or a job."""

import functools
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

_PROC = Path("/proc")


class Limits(NamedTuple):
    """The memory of this process's container in bytes. `None` is unknown, or no limit."""

    cgroup_limit: int | None = None
    cgroup_used: int | None = None
    cgroup_oom_kills: int | None = None


def limits() -> Limits:
    """Of this process's own cgroup, or of the one above it that has the lowest limit."""
    if not (cgroups := _memory_cgroups()):
        return Limits()
    folder, limit = min(_limited_cgroups(), key=lambda one: one[1], default=(cgroups[0], None))
    events = read_table(cgroups[0] / "memory.events", cgroups[0] / "memory.oom_control")
    return Limits(limit, _used(folder), events.get("oom_kill"))


def memory_rooms() -> Iterator[tuple[int, int]]:
    """Each limit on this process's memory, and what is free of it. Cached files count as free."""
    for folder, limit in _limited_cgroups():
        if sizes := read_table(folder / "memory.stat"):
            names = "inactive_file", "active_file"
            cached = sum(sizes.get(f"total_{name}", sizes.get(name, 0)) for name in names)
            yield limit, max(limit - (_used(folder) or 0) + cached, 0)


def cpu_quota() -> float | None:
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):
            text = " ".join(Path("/sys/fs/cgroup", file).read_text() for file in files)
            quota, period = map(int, text.split())
            return quota / period if quota > 0 else None
    return None


def _limited_cgroups() -> Iterator[tuple[Path, int]]:
    for folder in _memory_cgroups():
        if (limit := _number(folder, "memory.max", "memory.limit_in_bytes")) is not None:
            yield folder, limit


def _used(cgroup: Path) -> int | None:
    return _number(cgroup, "memory.current", "memory.usage_in_bytes")


def _memory_cgroups() -> list[Path]:
    """The folder of this process's memory cgroup, and of each that can be seen above it."""
    if sys.platform == "linux":
        with suppress(OSError, ValueError):
            return _find_cgroups(_PROC, (_PROC / "self/cgroup").read_text())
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


def read_table(*files: Path) -> dict[str, int]:
    """The first of these files that exists, whose lines each have a name and a number."""
    for file in files:
        with suppress(OSError):
            rows = (line.split() for line in file.read_text().splitlines())
            return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdecimal()}
    return {}
