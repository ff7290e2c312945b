"""What a dead worker leaves: reports and stacks, which may be damaged or from another machine."""

import linecache
import os
import re
import resource
from contextlib import suppress
from pathlib import Path
from typing import Any

from robustload._faults import report, store

_DUMPED = re.compile(r'^\s*File "(.+)", line (\d+) in (.+)$', re.M)
_RAISED = re.compile(r'^\s*File "(.+)", line (\d+), in (.+)$', re.M)
_LIBRARY = re.compile(r"/lib(64)?/python3|-packages/|^<|/robustload/(_|integrations)")
_TEXT_FIELDS = ("path", "signal", "traceback", "message", "kind", "decoder", "action")


def read_crash(file: Path) -> dict[str, Any]:
    """A crash report in which each of the text fields is there, as text or as `None`."""
    record = store.read_record(file, report.FORMAT)
    if "traceback" not in record or "path" not in record:
        raise store.UnreadableRecord("it lacks some of a crash report's fields")
    if not all(isinstance(record.setdefault(name, None), str | None) for name in _TEXT_FIELDS):
        raise store.UnreadableRecord("one of its fields has the wrong type")
    died = f"died of {record['signal']}" if record["signal"] else "ended"
    record["message"] = record["message"] or f"the worker {died}"
    return record


def user_line(stack: str | None, record: Path | None = None) -> str | None:
    """The innermost frame of the user's own code, in a traceback or in faulthandler's dump.

    Its source is quoted only if the file has not changed since `record` was written.
    """
    stack = stack or ""
    dump = report.crashed_thread(stack)
    for file, line, function in _DUMPED.findall(dump) or _RAISED.findall(stack)[::-1]:
        if "/robustload/_workers/" in file:
            break  # what lies further out started the worker, and did not crash it
        if not _LIBRARY.search(file):
            source = _source(file, int(line), record)
            return f"{file}, line {line}, in {function}" + (f": {source}" if source else "")
    return None


def _source(file: str, line: int, record: Path | None) -> str:
    with suppress(OSError):
        unchanged = record is None or os.path.getmtime(file) <= record.stat().st_mtime
        if unchanged and file.endswith(".py") and os.path.isfile(file):
            return linecache.getline(file, line).strip()
    return ""


def no_core_dumps(_: object = None) -> None:
    """A core would land in the working directory, which may be the data's."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))
