"""The reader of stored faults, in format 1: entries, samples, crash reports and their stacks.

A record may be damaged, or come from another machine. Format 1 has the exception's class and a
worker's signal only as part of the message, and the first release stored no cause code either. So
this module, and no other, takes robustload's own messages apart.
"""

import linecache
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from robustload._faults import classify, crash_report, quarantine, store
from robustload._faults.quarantine import Entry, Quarantine
from robustload._faults.types import Fault

_DUMPED = re.compile(r'^\s*File "(.+)", line (\d+) in (.+)$', re.M)
_RAISED = re.compile(r'^\s*File "(.+)", line (\d+), in (.+)$', re.M)
_LIBRARY = re.compile(r"/lib(64)?/python3|/Lib/|-packages/|^<|/robustload/(_|integrations)")
_TEXT_FIELDS = ("path", "signal", "traceback", "message", "kind", "decoder", "action")
_SAMPLE_TYPES: dict[str, Any] = {
    **dict.fromkeys(("dataset", "kind", "cause", "action", "message"), str),
    **dict.fromkeys(("key", "label", "report", "traceback"), str | None),
    "candidates": list,
    "label_total": int | None,
}
_ENDING = re.compile(r"the worker (died of (?:an? [^(\n]+(?= \(0x)|\w+)|exited with code \w+)")
_ESCAPE = re.compile(r"\\(?:x([89a-f][0-9a-f])|u([0-9a-f]{4})|U(000[0-9a-f]{5}))")
"""How faulthandler writes a letter beyond ASCII."""
_REFUSAL = re.compile(r"""DecodeError: cannot read (?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"): """)


class Details(NamedTuple):
    """One fault, with the parts of its message told apart."""

    kind: str
    cause: str
    message: str
    problem: str
    """The message without the name of a refused file."""
    exception: str | None
    """The name of the exception's class."""
    ending: str | None
    """How a worker ended: `died of SIGSEGV` or `exited with code 3`."""


class LostSample(NamedTuple):
    """A record in `samples/`: a sample that was lost, and for which no file can be blamed."""

    dataset: str
    """The name of the dataset's class."""
    position: Any
    """The record's `index`."""
    key: str | None
    """In a stream, what tells the sample from all others."""
    kind: str
    cause: str
    action: str
    message: str
    candidates: list[str]
    label: str | None
    label_total: int | None
    report: str | None
    traceback: str | None

    @property
    def name(self) -> str:
        if self.key is not None:
            return f"{self.dataset} ({self.key})"
        which = "a batch" if self.position is None else f"sample {self.position!r}"
        return f"{which} of {self.dataset}"


def read_samples(
    directory: Quarantine, passed_over: Callable[[Path, str], object]
) -> Iterator[tuple[Path, LostSample]]:
    for file in directory.sample_files():
        try:
            yield file, _read_sample(file)
        except store.UnreadableRecord as error:
            passed_over(file, str(error))


def _read_sample(file: Path) -> LostSample:
    record = store.read_record(file, quarantine.FORMAT)
    record["position"] = record.get("index")
    for name, kind in _SAMPLE_TYPES.items():
        if not isinstance(record.setdefault(name, None), kind):
            raise store.UnreadableRecord(f"its field {name} is missing, or has the wrong type")
    sample = LostSample(*(record[name] for name in LostSample._fields))
    if not all(isinstance(path, str) and "\0" not in path for path in sample.candidates):
        raise store.UnreadableRecord("its candidates are not all paths")
    return sample


def details_of_entry(entry: Entry | LostSample) -> Details:
    return _details(entry.kind, entry.cause, entry.message)


def details_of_crash(record: dict[str, Any]) -> Details:
    return _details(record["kind"] or "crash", record.get("cause"), record["message"])


def details_of_fault(fault: Fault) -> Details:
    """A `Fault` has the message that its entry gets."""
    return _details(fault.kind, fault.cause, fault.message)


def _details(kind: str, cause: object, message: str) -> Details:
    refusal = _REFUSAL.search(message)
    problem = message[refusal.end() :] if refusal else message
    if not isinstance(cause, str):
        cause = _cause_of_refusal(problem) if refusal else _cause_of_error(kind, message)
    exception = re.match(r"\w+(?=:|$)", message)
    ending = _ENDING.search(message)
    return Details(kind, cause, message, problem, exception and exception[0], ending and ending[1])


def _cause_of_refusal(problem: str) -> str:
    if found := re.match(r"this \S+ is (truncated|damaged)", problem):
        return found[1]
    foreign = re.match(r"it (is|starts) (?!u?int\d|float\d)", problem)
    return "not-an-image" if foreign else "unsupported"


def _cause_of_error(kind: str, message: str) -> str:
    if kind != "error":
        return "killed" if "SIGKILL" in message else kind
    return "missing" if "FileNotFoundError" in message else "exception"


def read_crash(file: Path) -> dict[str, Any]:
    """A crash report in which each of the text fields is there, as text or as `None`."""
    record = store.read_record(file, crash_report.FORMAT)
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
