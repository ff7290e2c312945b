"""Messages in which no name of a file, folder or class can send commands to a terminal."""

from robustload._faults.types import LabelError


def printable(text: str) -> str:
    """The text with each control character spelt as its escape sequence."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def label_error(message: str) -> LabelError:
    """The error that a dataset raises for its input."""
    return LabelError(printable(message))
