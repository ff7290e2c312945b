"""From bytes to text, and from text to names and numbers. No result depends on the locale."""

import codecs
import logging
import re
import unicodedata

import chardet
from chardet.registry import lookup_encoding

from robustload._faults.types import LabelError

_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16le", "utf-16be", "utf-32", "cp1252")
_NOT_TEXT = {
    b"PK\x03\x04": "a spreadsheet or a zip archive; save it as CSV, or unpack it",
    b"\xd0\xcf\x11\xe0": "an Excel workbook; save it as CSV",
    b"\x1f\x8b": "compressed with gzip; unpack it",
    b"PAR1\x15": "a Parquet file; save it as CSV",
    b"{\\rtf": "rich text; save it as plain text",
    b"version https://git-lfs": "a Git LFS pointer; run `git lfs pull`",
}
_NOT_ASCII = re.compile(r"[^\0-\x7f]")
_WORD = re.compile(r"[A-Za-z]*[^\0-\x7f][^\0-@]*")
_CODE_FENCE = re.compile(r"^```\w*$", re.MULTILINE)
_GROUPED = re.compile(r"([+-]?\d{1,3}([,. '])\d{3}(?:\2\d{3})*)(?!\2)[.,](\d+)")
_PADDING = re.compile(r"\0|\x1b\[[\d;]*m")
"""The NULs of a fixed-width field, and a terminal's colour codes."""
_INVISIBLE = dict.fromkeys(map(ord, "\u200b\u200e\u200f\u2060"))


class TextDecoder:
    """Turns the files of one dataset into text, with `\\n` for line ends.

    Without an `encoding`, each file may be in UTF-8, UTF-16, UTF-32 or Windows-1252. Any other
    code page passes for Windows-1252, so under `warn` the first file read that way gets a warning.
    """

    def __init__(self, encoding: str | None = None, *, warn: bool = True) -> None:
        try:
            "".encode(encoding or "utf-8")
        except LookupError:
            raise ValueError(
                f"encoding must name a text encoding, such as 'cp1250' or 'gbk', not {encoding!r}"
            ) from None
        self._encoding, self._warn = encoding, warn and not encoding

    def __call__(self, data: bytes, name: str, declared: str | None = None) -> str:
        """The text of the file called `name`. `declared` is an encoding that the file states."""
        for start, what in _NOT_TEXT.items():
            if data.startswith(start):
                raise LabelError(f"{name} is {what}.")
        encoding = self._encoding or find_encoding(data, declared)
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError as error:
            line = data[: error.start].decode(encoding, "replace").count("\n") + 1
            raise LabelError(
                f"{name}, line {line}: the file is damaged or cut off, or is not in {encoding}. "
                'Pass its encoding as encoding=, or save it as UTF-8 (in Excel, "CSV UTF-8").'
            ) from None
        if "\r" in text:
            text = text.replace("\r\n", "\n").replace("\r", "\n")
        # Files that were joined end to end have a byte-order mark in the middle.
        text = text.replace("\ufeff", "").rstrip("\x1a")
        if (at := text.find("\0")) >= 0:
            line = text.count("\n", 0, at) + 1
            raise LabelError(
                f"{name}, line {line}: a NUL byte. The file is damaged, or is not text."
            )
        guessed = self._warn and encoding == "cp1252" != lookup_encoding(declared or "")
        if guessed and (first := _NOT_ASCII.search(text)):
            self._warn = False
            word = _WORD.findall(text, max(first.start() - 20, 0), first.end() + 20)[0]
            logging.getLogger("robustload").warning(
                "robustload: %s is not in UTF-8, so it was read as Windows-1252, which gives %r. "
                "If that is misspelt, pass the file's encoding, as in encoding='cp1250'.",
                name,
                word,
            )
        return _CODE_FENCE.sub("", text) if "```" in text else text


def find_encoding(data: bytes, declared: str | None = None) -> str:
    """Python's name for the encoding of `data`: one of the documented ones, or `declared`."""
    known = declared and lookup_encoding(declared)
    allowed = (*_ENCODINGS, known) if known else _ENCODINGS
    found = chardet.detect(data, include_encodings=allowed, max_bytes=len(data) + 1)
    return codecs.lookup(found["encoding"] or "utf-8").name


def tidy(text: str) -> str:
    """A name without the differences that nobody sees: spacing, and how accents are stored."""
    if not text.isprintable():
        text = _PADDING.sub("", text)
    if not text.isascii():
        text = unicodedata.normalize("NFC", text.translate(_INVISIBLE))
    return " ".join(text.split())


def fold(text: str) -> str:
    """The form in which names are compared: tidy, in one letter case and one width."""
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text.translate(_INVISIBLE))
    return " ".join(text.casefold().split())


def number(text: str) -> float | None:
    """The number that `text` spells, with a decimal point or comma, or `None`."""
    if not text.isascii():
        text = fold(text).replace("\u2212", "-")
    try:
        return None if "_" in text else float(text.replace(",", "."))
    except ValueError:
        grouped = _GROUPED.fullmatch(text.strip())  # 1,234.5 or 1.234,5
        return grouped and float(f"{grouped[1].replace(grouped[2], '')}.{grouped[3]}")
