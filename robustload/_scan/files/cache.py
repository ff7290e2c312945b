"""What earlier scans saw, so that a file with the same size and mtime is not read again.

A file per source, with a checksummed line per image. Lines are added as the scan goes, so one that
is killed keeps its work, and a line that was torn or damaged costs one more look at its file.
"""

import hashlib
import json
import os
import uuid
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, TypeVar

import msgspec

from robustload._faults.crash_report import versions
from robustload._faults.file_state import stamp_of
from robustload._scan.files.info import FileInfo
from robustload._scan.findings import Findings

FORMAT = 1
_Record = TypeVar("_Record")


class _Heading(msgspec.Struct):
    """The first line. The records under any other heading than this scan's are not used."""

    format: int
    thorough: bool
    versions: dict[str, str]
    """Another version of robustload or of a decoder may see a file otherwise."""


class Cache:
    def __init__(self, directory: Path, findings: Findings, thorough: bool) -> None:
        name = hashlib.sha256(os.fsencode(findings.source)).hexdigest()[:24]
        self._file, self._findings = directory / "scans" / f"{name}.jsonl", findings
        packages = {name: version for name, version in versions().items() if name != "platform"}
        self._heading = _Heading(FORMAT, thorough, packages)
        self._appending: BinaryIO | None = None

    def recall(self, is_wanted: Callable[[FileInfo], bool], fresh: bool) -> Iterator[FileInfo]:
        """The wanted records of unchanged files, unless `fresh`. All others leave the cache."""
        self._file.parent.mkdir(parents=True, exist_ok=True)
        draft = self._file.with_name(f".{uuid.uuid4().hex}.tmp")
        try:
            with draft.open("wb") as kept:
                kept.write(_line(self._heading))
                for line, info in self._read() if self._file.is_file() and not fresh else ():
                    if is_wanted(info) and stamp_of(info.path) == (info.size, info.mtime_ns):
                        kept.write(line)
                        yield info
            with suppress(PermissionError):  # on Windows, while another scan has the file open
                os.replace(draft, self._file)
        finally:
            draft.unlink(missing_ok=True)
        self._appending = self._file.open("ab", buffering=0)

    def _read(self) -> Iterator[tuple[bytes, FileInfo]]:
        damaged, pass_over = 0, self._findings.pass_over
        with self._file.open("rb") as lines:
            heading = _parsed(lines.readline(), _Heading)
            if heading is None or heading.format != FORMAT:
                pass_over(self._file, "it is damaged or has a newer format; all is read again")
            for line in lines if heading == self._heading else ():
                if _with_checksum(line[9:]) == line and (info := _parsed(line[9:], FileInfo)):
                    yield line, info
                else:
                    damaged += 1
        if damaged:
            pass_over(self._file, f"{damaged} line(s) are damaged; their files are read again")

    def keep(self, info: FileInfo) -> None:
        if self._appending is not None and info.lasting:
            self._appending.write(_with_checksum(_line(info)))

    def close(self) -> None:
        if self._appending is not None:
            self._appending.close()


def _line(record: msgspec.Struct) -> bytes:
    """By `json`, since msgspec's own JSON has no place for a file name that is not UTF-8."""
    return json.dumps(msgspec.to_builtins(record)).encode() + b"\n"


def _parsed(line: bytes, kind: type[_Record]) -> _Record | None:
    try:
        return msgspec.convert(json.loads(line), kind)
    except (msgspec.ValidationError, ValueError, RecursionError):
        return None


def _with_checksum(text: bytes) -> bytes:
    return b"%08x %b" % (zlib.crc32(text), text)
