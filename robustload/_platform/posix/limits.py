"""What a process may use, and what it has used."""

import os
import resource
import sys
from contextlib import suppress
from pathlib import Path

from robustload._platform.types import Limits, ReadCount


def cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def peak_memory() -> int:
    """The most bytes that this process has had resident."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def read_count(since: ReadCount | None = None) -> ReadCount | None:
    """`None` where the system does not count. With `since`, the reads after that earlier count."""
    try:
        descriptor = os.open("/proc/thread-self/io", os.O_RDONLY)
        try:
            text = os.read(descriptor, 512)
        finally:
            os.close(descriptor)
    except OSError:
        return None
    words = text.split()
    calls, size = int(words[words.index(b"syscr:") + 1]), int(words[words.index(b"rchar:") + 1])
    if since is None:  # the kernel has yet to count the read above
        return ReadCount(calls + 1, size + len(text))
    return ReadCount(calls - since.calls, size - since.size)


def limits() -> Limits:
    def number(*files: str, key: str = "") -> int | None:
        for file in files:
            with suppress(OSError, ValueError):
                words = Path("/sys/fs/cgroup", file).read_text().split()
                value = int(words[words.index(key) + 1 if key else 0])
                return value if value < 2**60 else None  # version 1 writes "no limit" as a number
        return None

    return Limits(
        number("memory.max", "memory/memory.limit_in_bytes"),
        number("memory.current", "memory/memory.usage_in_bytes"),
        number("memory.events", "memory/memory.oom_control", key="oom_kill"),
    )
