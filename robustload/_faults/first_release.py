"""The cause code for a fault that the first release stored, which wrote only a message.

That release's messages no longer change, so they can be matched here.
"""

import re

_REFUSAL = re.compile(r"""DecodeError: cannot read (?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"): """)


def cause_of(kind: str, message: str) -> str:
    if refusal := _REFUSAL.search(message):
        problem = message[refusal.end() :]
        if found := re.match(r"this \S+ is (truncated|damaged)", problem):
            return found[1]
        foreign = re.match(r"it (is|starts) (?!u?int\d|float\d)", problem)
        return "not-an-image" if foreign else "unsupported"
    if kind != "error":
        return "killed" if "SIGKILL" in message else kind
    return "missing" if "FileNotFoundError" in message else "exception"
