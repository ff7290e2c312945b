"""JSON records that many processes write and read without locks.

A record is written under a name of its own and then renamed, which is atomic on NFS too: a reader
sees a whole record or none.
"""

import json
import os
import uuid
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from robustload._platform import when_free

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


def write_record(file: Path, record: dict[str, Any]) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    draft = file.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        draft.write_text(json.dumps(record, indent=2, default=str) + "\n", encoding="ascii")
        when_free(lambda: os.replace(draft, file))
    except BaseException:
        with suppress(OSError):
            draft.unlink()
        raise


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
