"""Read a quarantine directory's records, which may be damaged, old or from another machine.

A crash report of the first release is given its cause code here, so that no other code meets one
without. `user_line` finds the user's own code in a record's stack.
"""

import linecache
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import msgspec

from robustload._faults import classify, crash_report, first_release, quarantine, store
from robustload._faults.quarantine import Quarantine

_DUMPED = re.compile(r'^\s*File "(.+)", line (\d+) in (.+)$', re.M)
_RAISED = re.compile(r'^\s*File "(.+)", line (\d+), in (.+)$', re.M)
_LIBRARY = re.compile(r"/lib(64)?/python3|/Lib/|-packages/|^<|/robustload/(_|integrations)")
_ESCAPE = re.compile(r"\\(?:x([89a-f][0-9a-f])|u([0-9a-f]{4})|U(000[0-9a-f]{5}))")
"""How faulthandler writes a letter beyond ASCII."""


class LostSample(msgspec.Struct, kw_only=True):
    """A record in `samples/`: a sample that was lost, and for which no file can be blamed."""

    dataset: str
    """The name of the dataset's class."""
    index: Any = None
    key: str | None = None
    """In a stream, what tells the sample from all others."""
    kind: str
    cause: str
    action: str
    message: str
    candidates: list[Annotated[str, msgspec.Meta(pattern=r"^[^\0]*$")]]
    label: str | None = None
    label_total: int | None = None
    report: str | None = None
    traceback: str | None = None

    @property
    def name(self) -> str:
        if self.key is not None:
            return f"{self.dataset} ({self.key})"
        which = "a batch" if self.index is None else f"sample {self.index!r}"
        return f"{which} of {self.dataset}"


class _CrashFields(msgspec.Struct):
    """The fields of a crash report that are read. The others are for people."""

    path: str | None
    traceback: str | None
    kind: str = "crash"
    cause: str | None = None
    message: str | None = None
    signal: str | None = None
    decoder: str | None = None
    action: str | None = None
    index: Any = None


def read_samples(
    directory: Quarantine, passed_over: Callable[[Path, str], object]
) -> Iterator[tuple[Path, LostSample]]:
    for file in directory.sample_files():
        try:
            yield file, store.converted(store.read_record(file, quarantine.FORMAT), LostSample)
        except store.UnreadableRecord as error:
            passed_over(file, str(error))


def read_crash(file: Path) -> dict[str, Any]:
    """A whole crash report, in which each of the fields that are read is there."""
    record = store.read_record(file, crash_report.FORMAT)
    crash = store.converted(record, _CrashFields)
    died = f"died of {crash.signal}" if crash.signal else "ended"
    crash.message = crash.message or f"the worker {died}"
    crash.cause = crash.cause or first_release.cause_of(crash.kind, crash.message)
    return record | msgspec.structs.asdict(crash)


def user_line(stack: str | None, record: Path | None = None) -> str | None:
    """The innermost frame of the user's own code, in a traceback or in faulthandler's dump.

    Its source is quoted only if the file has not changed since `record` was written.
    """
    stack = stack or ""
    dump = crash_report.crashed_thread(stack)
    for file, line, function in _DUMPED.findall(dump) or _RAISED.findall(stack)[::-1]:
        slashed = file.replace("\\", "/")
        if "/robustload/_workers/" in slashed:
            break  # what lies further out started the worker, and did not crash it
        if not (_LIBRARY.search(slashed) or classify.is_compiled(file)):
            spelled = _ESCAPE.sub(lambda code: chr(int("".join(code.groups("")), 16)), file)
            file = spelled if os.path.isfile(spelled) else file
            source = _source(file, int(line), record)
            return f"{file}, line {line}, in {function}" + (f": {source}" if source else "")
    return None


def _source(file: str, line: int, record: Path | None) -> str:
    with suppress(OSError):
        unchanged = record is None or os.path.getmtime(file) <= record.stat().st_mtime
        if unchanged and file.endswith(".py") and os.path.isfile(file):
            return linecache.getline(file, line).strip()
    return ""
