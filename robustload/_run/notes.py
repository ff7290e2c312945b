"""What a program's processes have to tell the launcher.

Each process appends a line of JSON to a file of its own as things happen, so the notes outlive a
process that is killed.
"""

import json
import os
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from robustload._faults.event import sample_name
from robustload._faults.text import one_line, shown
from robustload._faults.types import Fault

_DESCRIBED = 1000
"""Of each action, so many different faults of a process are described. The rest are counted."""


class Note(NamedTuple):
    kind: Literal[
        "fault", "left alone", "loader", "made anew", "same", "not same", "death", "failed read"
    ]
    loader: str | None = None
    text: str = ""
    """For a fault: only the first time that it happens."""
    action: str = ""
    key: str = ""
    """What tells a note from the loader's others: a fault's file or sample, a check's process."""
    cause: str = ""
    path: str | None = None
    """A fault's file, or the root folder of a loader's dataset."""
    number: float = 0
    """Of a loader's workers, or of the batches that are the same; or else a time."""


class Notes:
    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)
        self._described: set[tuple[str | None, str, str]] = set()
        self._descriptions: Counter[str] = Counter()

    def add(self, note: Note) -> None:
        # A daemon may outlive the folder.
        with suppress(OSError), open(self.folder / f"{os.getpid()}.notes", "ab") as lines:
            lines.write(json.dumps(note).encode() + b"\n")

    def add_fault(self, fault: Fault, loader: str | None) -> None:
        action, sample = fault.action, sample_name(fault.index, fault.path)
        key = fault.path or "\0".join(fault.candidates) or sample
        note = Note("fault", loader, "", action, key)
        if self._descriptions[action] < _DESCRIBED and (loader, action, key) not in self._described:
            self._described.add((loader, action, key))
            self._descriptions[action] += 1
            path = fault.path and os.path.abspath(fault.path)
            text = f"{sample} {action}: {_gist(fault)}"
            note = note._replace(text=text, cause=fault.cause, path=path)
        self.add(note)

    def read(self) -> list[Note]:
        texts = (file.read_text("ascii") for file in sorted(self.folder.glob("*.notes")))
        return [Note(*json.loads(line)) for text in texts for line in text.split("\n")[:-1]]


def same_as_torch(batches: int) -> str:
    first = f"{batches:,} batches are" if batches > 1 else "batch is"
    return f"The first {first} the same as torch's, bit for bit."


def _gist(fault: Fault) -> str:
    """The message's first line, without the file's name, which is shown anyway."""
    first = fault.message.partition("\n")[0]
    first = one_line(first.partition(f"{fault.path!r}: ")[2] or first)
    if fault.cause in ("truncated", "damaged", "unsupported", "label"):  # the rest is advice
        first = first.partition(". ")[0]
    if unnamed := [path for path in fault.candidates if repr(path) not in first]:
        listed = shown(", ".join(map(repr, unnamed)))
        return f"{first.rstrip('.')}. No file is blamed; the candidates are {listed}"
    return first
