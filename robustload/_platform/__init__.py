"""Everything that knows the operating system. No descriptor or signal number leaves this package.

Each system's subpackage gives the same names:

| name | job |
| --- | --- |
| `WorkerLink`, `connect` | The two ends of a worker's tie to its parent: a `Channel`, shared memory for its progress, its captured output and stack, and its death with that parent. |
| `wait` | Block until channels can be read or written. |
| `SharedBuffer` | Memory that is created in one process, and attached in another by a token. |
| `stop`, `classify_exit` | End a process, and say how one ended. |
| `limits`, `peak_memory`, `read_count`, `cores`, `fork_count` | What a process may use, and has used. |
| `keep_freed_memory`, `prefer_huge_pages` | Hints to the allocator, which may do nothing. |
"""  # noqa: E501

from robustload._platform.channel import Channel
from robustload._platform.forks import between_forks, between_steps
from robustload._platform.posix.limits import cores, limits, peak_memory, read_count
from robustload._platform.posix.link import WorkerLink, connect, wait
from robustload._platform.posix.memory import SharedBuffer, keep_freed_memory, prefer_huge_pages
from robustload._platform.posix.process import classify_exit, fork_count, stop
from robustload._platform.types import Exit, Limits, ReadCount

__all__ = [
    "Channel",
    "Exit",
    "Limits",
    "ReadCount",
    "SharedBuffer",
    "WorkerLink",
    "between_forks",
    "between_steps",
    "classify_exit",
    "connect",
    "cores",
    "fork_count",
    "keep_freed_memory",
    "limits",
    "peak_memory",
    "prefer_huge_pages",
    "read_count",
    "stop",
    "wait",
]
