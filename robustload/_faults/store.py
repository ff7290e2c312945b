"""JSON records that many processes write and read without locks.

A record is written under a name of its own and then renamed, which is atomic on NFS too: a reader
sees a whole record or none.
"""

import json
import os
import uuid
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from robustload._faults.text import masked
from robustload._platform import mode_for_copy, when_free

_Record = TypeVar("_Record")
_LARGEST_RECORD = 16 * 2**20


class UnreadableRecord(ValueError):
    """A record is damaged, or a later version of the library wrote it."""


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


def plain_index(index: Any) -> Any:
    """An index as JSON can hold it."""
    if hasattr(index, "tolist"):
        return index.tolist()
    if isinstance(index, list | tuple):
        return [plain_index(part) for part in index]
    return index if index is None or isinstance(index, int | str) else repr(index)


def write_record(file: Path, record: dict[str, Any], sources: Iterable[str] = ()) -> None:
    """The record holds no secret, and is no more readable than the files that it is about."""
    file.parent.mkdir(parents=True, exist_ok=True)
    draft = file.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        opener = partial(os.open, mode=mode_for_copy(sources, file.parent))
        with open(draft, "x", encoding="ascii", opener=opener) as stream:
            stream.write(json.dumps(_masked(record), indent=2, default=str) + "\n")
        when_free(lambda: os.replace(draft, file))
    except BaseException:
        with suppress(OSError):
            draft.unlink()
        raise


def _masked(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _masked(part) for key, part in value.items()}
    if isinstance(value, list):
        return list(map(_masked, value))
    if not isinstance(value, str) or (safe := masked(value)) == value:
        return value
    return value if os.path.lexists(value) else safe  # a file's name, whatever it looks like


def converted(record: dict[str, Any], kind: type[_Record]) -> _Record:
    """The record as an instance of the class that declares its fields."""
    import msgspec

    try:
        return msgspec.convert(record, kind)
    except (msgspec.ValidationError, ValueError) as error:  # the latter for text that is not UTF-8
        raise UnreadableRecord(f"it is damaged ({error})") from error


def read_record(file: Path, newest_format: int) -> dict[str, Any]:
    try:
        if not file.is_file():
            raise UnreadableRecord("it is missing, or is no regular file")
        if file.stat().st_size > _LARGEST_RECORD:
            raise UnreadableRecord(f"it is larger than {_LARGEST_RECORD // 2**20} MB")
        record = json.loads(when_free(file.read_bytes))
    except UnreadableRecord:
        raise
    except (OSError, ValueError, RecursionError) as error:
        raise UnreadableRecord(f"it is damaged ({error})") from error
    if not isinstance(record, dict) or not isinstance(record.get("format"), int):
        raise UnreadableRecord("it has no format number")
    if record["format"] > newest_format:
        raise UnreadableRecord(f"it has format {record['format']}; upgrade robustload to read it")
    return record


def record_files(folder: Path) -> list[Path]:
    try:
        names = os.listdir(folder)
    except OSError:
        return []
    return [folder / name for name in sorted(names) if is_record(name)]


def is_record(name: str) -> bool:
    """Whether a file's name is that of a finished record."""
    return name.endswith(".json") and name[0] != "."
