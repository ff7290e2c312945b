"""Everything that knows the operating system. No descriptor or signal number leaves this package.

Each system's subpackage gives the same names:

| name | job |
| --- | --- |
| `WorkerLink`, `connect` | The two ends of a worker's tie to its parent: a `Channel`, shared memory for its progress, its captured output and stack, and its death with that parent. |
| `wait` | Block until channels can be read or written. |
| `SharedBuffer` | Memory that is created in one process, and attached in another by a token. |
| `SharedFile`, `STATS_SHOW_EDITS`, `times_asleep` | For the cache: a file that processes read and write at once, whether `os.stat` shows every edit, and whether a thread has waited. |
| `stop`, `has_vanished`, `classify_exit`, `crash_quietly` | End a process, say whether and how one ended, and let one crash without a core file or a dialog. |
| `limits`, `machine`, `peak_memory`, `cores`, `fork_count` | What a process may use, and has used. |
| `memory_room`, `memory_use`, `faulted_memory` | How much memory can still be had, and how much a worker has taken. Without fork, `faulted_memory` may be 0. |
| `handing_over`, `taking_over` | Pickle locks, queues and shared tensors for a process that is already running. |
| `CAN_FORK`, `in_fork` | Run code where its effects are thrown away. |
| `FilePositions` | Give a forked process its own position in each open file. Without fork, it does nothing. |
| `keep_freed_memory`, `prefer_huge_pages`, `yield_core` | Hints to the system, which may do nothing. |
| `path_key`, `mode_for_copy`, `version_of`, `when_free`, `quote` | How files are named, and shared between processes. |
| `system_cause`, `is_broken_pipe`, `KILL_REASON`, `MEMORY_ADVICE` | What the system's own errors mean. |
"""  # noqa: E501

import sys

from robustload._platform.channel import Channel
from robustload._platform.forks import after_each_fork, between_forks, between_steps
from robustload._platform.types import Exit, Limits, MemoryRoom, MemoryUse

if sys.platform == "win32":
    from robustload._platform.windows.channel import wait
    from robustload._platform.windows.errors import (
        KILL_REASON,
        MEMORY_ADVICE,
        is_broken_pipe,
        system_cause,
    )
    from robustload._platform.windows.files import (
        FilePositions,
        handing_over,
        taking_over,
    )
    from robustload._platform.windows.limits import (
        cores,
        faulted_memory,
        limits,
        machine,
        memory_room,
        memory_use,
        peak_memory,
    )
    from robustload._platform.windows.link import WorkerLink, connect, stop
    from robustload._platform.windows.memory import (
        SharedBuffer,
        keep_freed_memory,
        prefer_huge_pages,
    )
    from robustload._platform.windows.paths import (
        mode_for_copy,
        path_key,
        quote,
        version_of,
        when_free,
    )
    from robustload._platform.windows.process import (
        CAN_FORK,
        classify_exit,
        crash_quietly,
        fork_count,
        has_vanished,
        in_fork,
        yield_core,
    )
    from robustload._platform.windows.shared_file import STATS_SHOW_EDITS, SharedFile, times_asleep
else:
    from robustload._platform.posix.errors import (
        KILL_REASON,
        MEMORY_ADVICE,
        is_broken_pipe,
        system_cause,
    )
    from robustload._platform.posix.files import (
        FilePositions,
        handing_over,
        taking_over,
    )
    from robustload._platform.posix.limits import (
        cores,
        faulted_memory,
        limits,
        memory_room,
        memory_use,
        peak_memory,
    )
    from robustload._platform.posix.link import WorkerLink, connect, wait
    from robustload._platform.posix.machine import machine
    from robustload._platform.posix.memory import SharedBuffer, keep_freed_memory, prefer_huge_pages
    from robustload._platform.posix.paths import (
        mode_for_copy,
        path_key,
        quote,
        version_of,
        when_free,
    )
    from robustload._platform.posix.process import (
        classify_exit,
        crash_quietly,
        fork_count,
        has_vanished,
        stop,
        yield_core,
    )
    from robustload._platform.posix.shared_file import STATS_SHOW_EDITS, SharedFile, times_asleep
    from robustload._platform.posix.throwaway import CAN_FORK, in_fork

__all__ = [
    "CAN_FORK",
    "KILL_REASON",
    "MEMORY_ADVICE",
    "STATS_SHOW_EDITS",
    "Channel",
    "Exit",
    "FilePositions",
    "Limits",
    "MemoryRoom",
    "MemoryUse",
    "SharedBuffer",
    "SharedFile",
    "WorkerLink",
    "after_each_fork",
    "between_forks",
    "between_steps",
    "classify_exit",
    "connect",
    "cores",
    "crash_quietly",
    "faulted_memory",
    "fork_count",
    "handing_over",
    "has_vanished",
    "in_fork",
    "is_broken_pipe",
    "keep_freed_memory",
    "limits",
    "machine",
    "memory_room",
    "memory_use",
    "mode_for_copy",
    "path_key",
    "peak_memory",
    "prefer_huge_pages",
    "quote",
    "stop",
    "system_cause",
    "taking_over",
    "times_asleep",
    "version_of",
    "wait",
    "when_free",
    "yield_core",
]
