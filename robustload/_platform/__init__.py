"""Everything that knows the operating system. No descriptor or signal number leaves this package.

Where the systems differ by a few lines, one module here serves them all. Where they differ in kind,
`posix` and `windows` each have a module, and give the same names.

| module | job |
| --- | --- |
| `link` | A worker's tie to its parent: a channel, its progress, its output, and its end. |
| `channel`, `handover` | Messages between two processes; locks and shared tensors in those. |
| `memory`, `mapping` | Memory that one process creates and another attaches; hints to the system. |
| `shared_file` | A file that processes read and write at once, for the cache. |
| `forks`, `positions` | What a fork must wait for; a child's own position in each open file. |
| `throwaway`, `sealing` | Run code where its effects are thrown away. |
| `resources`, `cgroups` | What a process may use, and has used. |
| `exits`, `errors` | What the system's exit codes and errors mean. |
| `paths` | How files are named, and shared between processes. |
| `program` | Run another program in this one's place. |
"""

import sys

from robustload._platform.cgroups import limits
from robustload._platform.channel import Channel, wait
from robustload._platform.errors import KILL_REASON, MEMORY_ADVICE, is_broken_pipe, system_cause
from robustload._platform.exits import Exit, classify_exit, crash_quietly, has_vanished
from robustload._platform.forks import (
    CAN_FORK,
    after_each_fork,
    between_forks,
    between_steps,
    fork_count,
)
from robustload._platform.handover import handing_over, taking_over
from robustload._platform.link import await_message
from robustload._platform.paths import (
    STATS_SHOW_EDITS,
    mode_for_copy,
    path_key,
    quote,
    version_of,
    when_free,
)
from robustload._platform.resources import (
    MemoryRoom,
    MemoryUse,
    cores,
    faulted_memory,
    machine,
    memory_room,
    memory_use,
    peak_memory,
    times_asleep,
    yield_core,
)

if sys.platform == "win32":
    from robustload._platform.windows.link import WorkerLink, connect
    from robustload._platform.windows.memory import (
        SharedBuffer,
        keep_freed_memory,
        prefer_huge_pages,
    )
    from robustload._platform.windows.no_fork import FilePositions, in_fork
    from robustload._platform.windows.shared_file import SharedFile
else:
    from robustload._platform.posix.link import WorkerLink, connect
    from robustload._platform.posix.memory import SharedBuffer, keep_freed_memory, prefer_huge_pages
    from robustload._platform.posix.positions import FilePositions
    from robustload._platform.posix.shared_file import SharedFile
    from robustload._platform.posix.throwaway import in_fork
