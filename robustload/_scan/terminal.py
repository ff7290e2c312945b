"""Output for a terminal. File names and messages stay text: none can move the cursor."""

import sys


def printable(text: str) -> str:
    """`text` with control characters, and bytes that are not UTF-8, written as escapes."""
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() else _escape(letter) for letter in text)


def _escape(letter: str) -> str:
    if "\udc80" <= letter <= "\udcff":
        return f"\\x{ord(letter) - 0xDC00:02x}"
    return letter.encode("unicode_escape").decode()


def complain(message: str) -> None:
    print(printable(message), file=sys.stderr)


def say(*lines: str) -> None:
    for line in lines:
        print(printable(line))
