"""From bytes to text, and from text to names and numbers.

The result never depends on the locale. An encoding that cannot be told is refused, not guessed.
"""

import codecs
import re
import unicodedata

from robustload._faults.types import LabelError

# UTF-32 comes first, because its little-endian mark begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_NOT_TEXT = {
    b"PK\x03\x04": "a spreadsheet or a zip archive; save it as CSV, or unpack it",
    b"\xd0\xcf\x11\xe0": "an Excel workbook; save it as CSV",
    b"\x1f\x8b": "compressed with gzip; unpack it",
    b"PAR1\x15": "a Parquet file; save it as CSV",
    b"{\\rtf": "rich text; save it as plain text",
    b"version https://git-lfs": "a Git LFS pointer; run `git lfs pull`",
}
# Western text has accents among plain letters. Whole words of high bytes are another script.
_OTHER_SCRIPT = re.compile(rb"[\x80-\xff]{4}|(?<![A-Za-z\x80-\xff])[\x80-\xff]{2,}(?![A-Za-z])")
_CODE_FENCE = re.compile(r"^```\w*$", re.MULTILINE)
_GROUPED = re.compile(r"([+-]?\d{1,3}([,. '])\d{3}(?:\2\d{3})*)(?!\2)[.,](\d+)")
_INVISIBLE = dict.fromkeys(map(ord, "\u200b\u200e\u200f\u2060"))


def decode(data: bytes, name: str) -> str:
    """The text of a file in UTF-8, UTF-16, UTF-32 or Windows-1252, with `\\n` for line ends."""
    for start, what in _NOT_TEXT.items():
        if data.startswith(start):
            raise LabelError(f"{name} is {what}.")
    encoding = _wide_encoding(data)
    try:
        text = data.decode(encoding or "utf-8")
    except UnicodeDecodeError as error:
        if encoding:
            raise LabelError(f"{name} is damaged or cut off: {error}.") from None
        lines = enumerate(data.splitlines(), 1)
        text = "\n".join(_decode_line(line, name, position) for position, line in lines)
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    # Files that were joined end to end have a byte-order mark in the middle.
    text = text.replace("\ufeff", "").rstrip("\x1a")
    if (at := text.find("\0")) >= 0:
        line = text.count("\n", 0, at) + 1
        raise LabelError(f"{name}, line {line}: a NUL byte. The file is damaged, or is not text.")
    return _CODE_FENCE.sub("", text) if "```" in text else text


def _wide_encoding(data: bytes) -> str | None:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    even, odd = data[:512:2].count(0), data[1:512:2].count(0)
    if abs(even - odd) > min(len(data), 512) // 4:
        return "utf-16-be" if even > odd else "utf-16-le"
    return None


def _decode_line(line: bytes, name: str, position: int) -> str:
    """One line at a time, since two programs may have appended to the same file."""
    try:
        return line.decode()
    except UnicodeDecodeError:
        text = line.decode("cp1252", "replace")
    if "\ufffd" in text or _OTHER_SCRIPT.search(line):
        raise LabelError(
            f"{name}, line {position}: the encoding is neither UTF-8, UTF-16 nor Windows-1252. "
            'Save the file as UTF-8 (in Excel, "CSV UTF-8").'
        )
    return text


def tidy(text: str) -> str:
    """A name without the differences that nobody sees: spacing, and how accents are stored."""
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
