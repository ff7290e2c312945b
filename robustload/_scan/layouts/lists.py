"""Text files that list the images of a split."""

from pathlib import Path

from robustload._scan.options import UsageError

ENCODING = "utf-8-sig"
"""The suggested code reads a list again, so both read it in this one way."""


def read_lines(file: str) -> tuple[str, ...]:
    try:
        text = Path(file).read_text(ENCODING)
    except OSError as error:
        raise UsageError(f"cannot read the list of images {file}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UsageError(f"the list of images {file} is not UTF-8. Save it as UTF-8.") from None
    return tuple(filter(None, map(str.strip, text.splitlines())))
