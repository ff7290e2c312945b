"""Write to the terminal. No file name or message can move the cursor, or reorder what follows."""

import re
import sys
from typing import Any

_UNSAFE = re.compile("[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
"""Control characters, line separators, changes of direction, and bytes that are not UTF-8.

Other spaces and the joiners are parts of ordinary names, and are left as they are.
"""


def printable(text: str) -> str:
    """`text`, with what is unsafe to show written as escapes."""
    return _UNSAFE.sub(_escape, text)


def _escape(found: re.Match[str]) -> str:
    letter = found[0]
    if "\udc80" <= letter <= "\udcff":
        return f"\\x{ord(letter) - 0xDC00:02x}"
    return letter.encode("unicode_escape").decode()


def with_path(path: str, message: str) -> str:
    """A message after the path that it is about, unless it begins with that path."""
    named = message.startswith((f"{path}, ", f"{path}: "))
    return message if named else ": ".join(filter(None, [path, message]))


def complain(message: str) -> None:
    if sys.stderr is not None:  # a daemon may have closed it
        print(printable(message), file=sys.stderr)


def say(*lines: str) -> None:
    for line in lines:
        print(printable(line))


def progress(unit: str, total: int | None) -> Any:
    """A tqdm bar that shows on a terminal only."""
    from robustload._loader.infer_labels import _Bar

    return _Bar(total=total, desc=f"Checking {unit}s", unit=unit, leave=False, disable=None)
