"""What the operating system reports, in the same form on every system."""

from typing import NamedTuple


class Exit(NamedTuple):
    """How a process ended."""

    signal: str | None
    """Such as `"SIGSEGV"` or `"access violation"`. `None` for a plain exit."""
    code: int | None
    """The exit code. A process that a POSIX signal has ended has none."""
    words: str
    """What follows "the worker" in a message, such as "died of SIGSEGV"."""
    from_outside: bool
    """Another program or the kernel ended the process, rather than the process's own code."""


class Limits(NamedTuple):
    """The memory of this process's container in bytes. `None` is unknown, or no limit."""

    cgroup_limit: int | None = None
    cgroup_used: int | None = None
    cgroup_oom_kills: int | None = None


class MemoryRoom(NamedTuple):
    """A limit on memory, and the bytes that can still be had under it."""

    total: int
    free: int


class MemoryUse(NamedTuple):
    """One process's memory in bytes, apart from mapped files and shared buffers."""

    private: int
    inherited: int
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
