"""What an error means on this system, where Python's `errno` for it does not say."""

import errno
import re
import sys
from typing import Literal

KILL_REASON = "A kill usually comes from the out-of-memory killer"
MEMORY_ADVICE = ""
"""What a user of this system should know besides, when memory runs out."""
if sys.platform == "win32":
    KILL_REASON = "Another program ended the worker, or Windows ran out of memory"
    MEMORY_ADVICE = (
        'Error 1455, "the paging file is too small", means that Windows has promised all of its '
        "memory and paging file, even if little is in use. Each worker is promised much for "
        "torch's DLLs, above all in a CUDA build. Use fewer workers, or enlarge the paging file "
        "under System Properties > Advanced > Performance > Advanced > Virtual memory."
    )

_MEMORY = {8, 14, 1450, 1455}
_STORAGE = {
    *(21, 23, 31, 1117, 1167),  # a drive that is not ready, fails, or has been unplugged
    *(32, 33),  # another program has the file open or locked
    *(51, 53, 54, 55, 59, 64, 121, 1231, 1232),  # a network share that cannot be reached
    *(362, 388, 426),  # a file that OneDrive or the like has yet to download
}
# As Python writes the code, and as torch does. torch's allocator gives none.
_CODE_IN_TEXT = re.compile(r"(?:\[WinError |error code: <)(\d+)")
_NO_MEMORY = "DefaultCPUAllocator: not enough memory"


def system_cause(text: str) -> Literal["memory", "storage"] | None:
    """The cause that an error's message shows, going by Windows' own codes."""
    if sys.platform != "win32":
        return None
    code = int(found[1]) if (found := _CODE_IN_TEXT.search(text)) else None
    if code in _MEMORY or _NO_MEMORY in text:
        return "memory"
    return "storage" if code in _STORAGE else None


def is_broken_pipe(error: OSError) -> bool:
    """Whether a write failed because its reader has gone. Windows' C library calls that EINVAL."""
    if sys.platform == "win32" and error.errno == errno.EINVAL:
        return error.filename is None and error.winerror is None
    return isinstance(error, BrokenPipeError)
