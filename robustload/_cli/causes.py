"""The kinds of trouble that the commands tell apart, each with its weight and its fix."""

import re
from dataclasses import dataclass
from typing import Literal

from robustload._faults import policy

Severity = Literal["error", "warning", "note"]
"""An error costs samples. A warning may change what the model sees. A note does neither."""
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "note")


@dataclass(frozen=True)
class Cause:
    name: str
    severity: Severity
    title: str
    fix: str


_AGAIN = "Copy, download or export these files again."
_OUR_READER = "Read with robustload.read_image or open_image."
_OWN_RANGE = "Pass value_range=(low, high) to the reader, the same for the whole dataset."

_FIXED: tuple[tuple[str, Severity, str, str], ...] = (
    ("truncated", "error", "Truncated", f"{_AGAIN} allow_truncated=True fills in what is lost."),
    ("damaged", "error", "Damaged", _AGAIN),
    ("not-an-image", "error", "Not an image", f"{_AGAIN} Or take them out of the dataset."),
    ("unsupported", "error", "Refused by the reader", "Do what the message says, or convert them."),
    ("missing", "error", "Missing", policy.advice("error", "No such file")),
    ("inaccessible", "error", "Cannot be opened", "Check their permissions, links and storage."),
    ("crash", "error", "Crashes its worker, and cannot be read", _AGAIN),
    ("hang", "error", "Hangs its worker", f"{_AGAIN} If they are only slow, raise --timeout."),
    ("label", "error", "Bad label", "Correct the label or the annotation that the message names."),
    ("stopped", "error", "Loading stops", "Mend the files or the code that the message names."),
    (
        "decoder-crash",
        "warning",
        "Crashes or hangs a decoder",
        f"{_OUR_READER} robustload.DataLoader survives these; torch's loader does not.",
    ),
    ("misread", "warning", "Read wrongly, in silence, by a stock reader", _OUR_READER),
    ("refused", "warning", "Sound, but refused by a stock reader", _OUR_READER),
    ("low-bits", "warning", "12-bit data in a 16-bit container", _OWN_RANGE),
    ("no-range", "warning", "Float or signed values outside 0 to 1", _OWN_RANGE),
    ("unpaired", "warning", "Without a partner", "Add or rename the partner, or remove the file."),
    ("repaired", "warning", "Repaired on loading", "Check that the repair is what you want."),
    ("empty-class", "warning", "Class without a usable image", "Fill or remove the folder."),
    ("shapes", "warning", "Samples differ in shape or type", policy.advice("shape", "")),
    ("generator", "warning", "The dataset holds a random generator", "Seed it in each worker."),
    (
        "passing",
        "warning",
        "Failed once, and then loaded",
        "No sample is lost. If it recurs, check the storage and the memory: `robustload doctor`.",
    ),
    ("kept-out", "warning", "Kept out of training", "See `robustload report` and `release`."),
    ("passed-over", "warning", "Unreadable record, passed over", "Upgrade, or delete the record."),
    (
        "rotated",
        "note",
        "Stored rotated or mirrored (EXIF)",
        "Pass apply_exif_orientation=True. The mask and box datasets do so themselves.",
    ),
    ("extension", "note", "Wrong extension", "Harmless: robustload goes by the content."),
    ("duplicate", "note", "Exact duplicate", "Keep one, and never in two classes or two splits."),
    ("dark", "note", "Uses only the low 12 of 16 bits, unlike the rest", "Check their source."),
    ("left-out", "note", "Not part of the dataset", "Nothing to do, unless they should be."),
    ("notice", "note", "Said by the dataset as it opened", "Check that it is what you want."),
    ("released", "note", "Crashed a worker, and is not in quarantine", "It is tried afresh."),
    ("mended", "note", "Changed since the fault", "Nothing to do: they load again by themselves."),
)
CAUSES = {row[0]: Cause(*row) for row in _FIXED}

_PREAMBLE = re.compile(r"""\A.*?cannot read (?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"): """, re.S)


def of_refusal(message: str) -> tuple[str, str]:
    """The cause's name for a `DecodeError`'s message, and that message without the file's name."""
    problem = _PREAMBLE.sub("", message, count=1)
    if found := re.match(r"this \S+ is (truncated|damaged)", problem):
        return found[1], problem
    foreign = re.match(r"it (is|starts) (?!u?int\d|float\d)", problem)
    return "not-an-image" if foreign else "unsupported", problem


def of_fault(kind: str, message: str, *, lost: bool) -> tuple[Cause, str]:
    """The cause of a loader's fault, and its message without what the cause already says."""
    fix, severity = policy.advice(kind, message), SEVERITIES[not lost]
    fate = "" if lost else ", and the sample was rescued"
    if kind in ("crash", "hang"):
        how = re.search(r"the worker (died of \w+|exited with code \d+)", message)
        what = how[1] if how and kind == "crash" else "hung" if kind == "hang" else "died"
        return Cause(kind, severity, f"The worker {what}{fate}", fix), message
    if kind in ("label", "shape"):
        title = "Bad label" if kind == "label" else "Shape unlike the other samples'"
        return Cause(kind, severity, title, fix), message
    if lost and "DecodeError: cannot read" in message:
        name, problem = of_refusal(message)
        return CAUSES[name], problem
    if lost and "FileNotFoundError" in message:
        return CAUSES["missing"], message
    raised = re.match(r"\w+(?=:|$)", message)
    title = f"Raised {raised[0]}" if raised else "Failed to load"
    return Cause("exception", severity, title + fate, fix), message
