"""Everything that knows the operating system. No descriptor or signal number leaves this package.

Each system's subpackage gives the same names:

| name | job |
| --- | --- |
| `WorkerLink`, `connect` | The two ends of a worker's tie to its parent: a `Channel`, shared memory for its progress, its captured output and stack, and its death with that parent. |
| `wait` | Block until channels can be read or written. |
| `SharedBuffer` | Memory that is created in one process, and attached in another by a token. |
| `stop`, `classify_exit` | End a process, and say how one ended. |
| `limits`, `peak_memory`, `read_count`, `cores`, `fork_count` | What a process may use, and has used. |
| `memory_room`, `memory_use`, `faulted_memory` | How much memory can still be had, and how much a worker has taken. Without fork, `faulted_memory` may be 0. |
| `handing_over`, `taking_over` | Pickle locks, queues and shared tensors for a process that is already running. On Windows, the process's own `Popen` can be the spawning one. |
| `FilePositions` | Give a forked process its own position in each open file. Without fork, it does nothing. |
| `keep_freed_memory`, `prefer_huge_pages` | Hints to the allocator, which may do nothing. |
"""  # noqa: E501

from robustload._platform.channel import Channel
from robustload._platform.forks import between_forks, between_steps
from robustload._platform.posix.files import FilePositions, handing_over, taking_over
from robustload._platform.posix.limits import (
    cores,
    faulted_memory,
    limits,
    memory_room,
    memory_use,
    peak_memory,
    read_count,
)
from robustload._platform.posix.link import WorkerLink, connect, wait
from robustload._platform.posix.memory import SharedBuffer, keep_freed_memory, prefer_huge_pages
from robustload._platform.posix.process import classify_exit, fork_count, stop
from robustload._platform.types import Exit, Limits, MemoryRoom, MemoryUse, ReadCount

__all__ = [
    "Channel",
    "Exit",
    "FilePositions",
    "Limits",
    "MemoryRoom",
    "MemoryUse",
    "ReadCount",
    "SharedBuffer",
    "WorkerLink",
    "between_forks",
    "between_steps",
    "classify_exit",
    "connect",
    "cores",
    "faulted_memory",
    "fork_count",
    "handing_over",
    "keep_freed_memory",
    "limits",
    "memory_room",
    "memory_use",
    "peak_memory",
    "prefer_huge_pages",
    "read_count",
    "stop",
    "taking_over",
    "wait",
]
