"""What an error means on a POSIX system, beyond what its `errno` says."""

from typing import Literal

KILL_REASON = "A kill usually comes from the out-of-memory killer"
MEMORY_ADVICE = ""
"""What a user of this system should know besides, when memory runs out."""


def system_cause(text: str) -> Literal["memory", "storage"] | None:
    """The cause that an error's message shows, where only this system can tell."""
    return None


def is_broken_pipe(error: OSError) -> bool:
    """Whether a write failed because its reader has gone."""
    return isinstance(error, BrokenPipeError)
