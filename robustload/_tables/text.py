"""From bytes to text, and from text to names and numbers. No result depends on the locale."""

import codecs
import re
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import chardet
from chardet.registry import lookup_encoding

from robustload._faults.types import LabelError
from robustload._tables.messages import label_error

_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16le", "utf-16be", "utf-32", "cp1252")
_NOT_TEXT = {
    b"PK\x03\x04": "a spreadsheet or a zip archive; save it as CSV, or unpack it",
    b"\xd0\xcf\x11\xe0": "an Excel workbook; save it as CSV",
    b"\x1f\x8b": "compressed with gzip; unpack it",
    b"PAR1\x15": "a Parquet file; save it as CSV",
    b"{\\rtf": "rich text; save it as plain text",
    b"version https://git-lfs": "a Git LFS pointer; run `git lfs pull`",
}
_WORD = re.compile(rb"[A-Za-z\x80-\xff]+")
_MOST_WORDS = 2000
_NOT_WESTERN = {
    "utf-8": re.compile(rb"[\xc2-\xc5][\x80-\xbf]|\xe2\x80"),
    "cp932": re.compile(rb" (?:[\x81-\x9f][^ ])+ "),
    "gbk": re.compile(rb" (?:[\xa1-\xfe]{2})+ "),
    "cp1254": re.compile(rb"\A(?!.*[\xe1\xe6\xe9\xed\xf3\xfa]).*[\xd0\xdd\xde\xf0\xfd\xfe]"),
}
"""What chardet passes as Windows-1252 in a text of a few words: lines in UTF-8 among the others, a
word of two-byte characters, or Turkish letters without the vowels of Icelandic, as which they read.
"""
_CODE_FENCE = re.compile(r"^```\w*$", re.MULTILINE)
_GROUPED = re.compile(r"([+-]?\d{1,3}([,. '])\d{3}(?:\2\d{3})*)(?!\2)[.,](\d+)")
_PADDING = re.compile(r"\0|\x1b\[[\d;]*m")
"""The NULs of a fixed-width field, and a terminal's colour codes."""
_INVISIBLE = dict.fromkeys(map(ord, "\u200b\u200e\u200f\u2060"))


class TextDecoder:
    """Turns the files of one dataset into text, with `\\n` for line ends.

    Without an `encoding`, a file that is not in Unicode is read as Windows-1252. Any code page
    passes for that, so the dataset calls `confirm` with the text that it is going to use.
    """

    def __init__(self, encoding: str | None = None) -> None:
        try:
            "".encode(encoding or "utf-8")
        except LookupError:
            raise ValueError(
                f"encoding must name a text encoding, such as 'cp1250' or 'gbk', not {encoding!r}"
            ) from None
        self._encoding = encoding
        self._unconfirmed = ""
        """The first file that was taken to be in Windows-1252."""
        self._words: dict[bytes, None] = {}
        """The distinct words of all such files. Numbers and repeats would mislead chardet."""

    def __call__(self, data: bytes, name: str, declared: str | None = None) -> str:
        """The text of the file called `name`. `declared` is an encoding that the file states."""
        for start, what in _NOT_TEXT.items():
            if data.startswith(start):
                raise label_error(f"{name} is {what}.")
        encoding = self._encoding or find_encoding(data, declared)
        guessed = encoding == "cp1252" and not self._encoding
        guessed = guessed and lookup_encoding(declared or "") != "cp1252"
        try:
            text = data.decode(encoding, "replace" if guessed else "strict")
        except UnicodeDecodeError as error:
            line = data[: error.start].decode(encoding, "replace").count("\n") + 1
            raise label_error(
                f"{name}, line {line}: the file is damaged or cut off, or is not in {encoding}. "
                'Pass its encoding as encoding=, or save it as UTF-8 (in Excel, "CSV UTF-8").'
            ) from None
        if "\r" in text:
            text = text.replace("\r\n", "\n").replace("\r", "\n")
        # Files that were joined end to end have a byte-order mark in the middle.
        text = text.replace("\ufeff", "").rstrip("\x1a")
        if (at := text.find("\0")) >= 0:
            line = text.count("\n", 0, at) + 1
            raise label_error(
                f"{name}, line {line}: a NUL byte. The file is damaged, or is not text."
            )
        if guessed:
            self._unconfirmed = self._unconfirmed or name
            self._words.update(dict.fromkeys(_WORD.findall(data)))
        return _CODE_FENCE.sub("", text) if "```" in text else text

    def read(self, path: str) -> str:
        with open(path, "rb", buffering=0) as file:
            return self(file.read(), path)

    @contextmanager
    def suspected(self) -> Iterator[None]:
        """Let a wrong encoding take the blame for a `LabelError`, which garbled text can cause."""
        try:
            yield
        except LabelError:
            self.confirm()
            raise

    def confirm(self, used: Iterable[str] | None = None) -> None:
        """Raise if the files are in another code page, unless all the `used` text is ASCII."""
        if not self._unconfirmed or (used is not None and all(map(str.isascii, used))):
            return
        foreign = [word for word in self._words if not word.isascii()][:_MOST_WORDS]
        plain = [word for word in self._words if word.isascii()][: len(foreign) + 2]
        sample = b" ".join([b"", *plain, *foreign, b""])
        found = chardet.detect(sample, encoding_era=chardet.EncodingEra.MODERN_WEB)["encoding"]
        others = (name for name, pattern in _NOT_WESTERN.items() if pattern.search(sample))
        for likely in (codecs.lookup(found or "utf-8").name, *others):
            for word in foreign:
                western, other = word.decode("cp1252", "replace"), word.decode(likely, "replace")
                if "\ufffd" in western or western != other:
                    raise label_error(
                        f"{self._unconfirmed} is not in UTF-8 throughout. It looks like {likely}, "
                        f"in which one word is {other[:40]!r}; in Windows-1252 that is "
                        f"{western[:40]!r}. Pass its encoding, as in encoding={likely!r}, or save "
                        'it as UTF-8 (in Excel, "CSV UTF-8").'
                    ) from None


def find_encoding(data: bytes, declared: str | None = None) -> str:
    """Python's name for the encoding of `data`: a form of Unicode, Windows-1252 or `declared`."""
    if data.isascii() and b"\0" not in data:  # chardet takes longer than parsing a label file
        return "ascii"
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
