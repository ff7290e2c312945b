"""The faults of all of a program's processes, for the summary that `robustload run` ends with.

Each process appends a line of JSON to a file of its own as a fault happens, so the tally outlives
a process that is killed.
"""

import json
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from robustload._faults.event import sample_name
from robustload._faults.text import one_line
from robustload._faults.types import Fault

_SHOWN = 10
_GRAVEST_FIRST = ("raised", "replaced", "skipped", "repaired", "rescued", "retried")


class TallyWriter:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._described: set[tuple[str, str]] = set()
        self._descriptions: Counter[str] = Counter()
        self._has_loader = False

    def loader(self) -> None:
        if not self._has_loader:
            self._has_loader = True
            self._write(loader=True)

    def left_alone(self, name: str) -> None:
        self._write(left_alone=name)

    def fault(self, fault: Fault) -> None:
        """Only the first few samples of each action are described."""
        action, sample = fault.action, sample_name(fault.index, fault.path)
        key = action, fault.path or (fault.candidates and fault.message) or sample
        if self._descriptions[action] > _SHOWN or key in self._described:
            self._write(action=action)
            return
        self._described.add(key)
        self._descriptions[action] += 1
        self._write(action=action, key=key[1], text=f"{sample} {action}: {one_line(fault.message)}")

    def _write(self, **record: object) -> None:
        file = os.path.join(self._folder, str(os.getpid()))
        with suppress(OSError), open(file, "a", encoding="ascii") as lines:  # a daemon may outlive
            lines.write(json.dumps(record) + "\n")  # the launcher, and so the folder


def _records(folder: str) -> Iterator[dict[str, Any]]:
    for file in sorted(Path(folder).iterdir()):
        with file.open(encoding="ascii") as lines:
            yield from (json.loads(line) for line in lines if line.endswith("\n"))


def summary(folder: str, quarantine_dir: str | None) -> list[str]:
    counts, has_loader = Counter[str](), False
    described: dict[tuple[str, str], str] = {}
    left_alone = set()
    for record in _records(folder):
        if "action" in record:
            counts[record["action"]] += 1
        if "text" in record:
            described.setdefault((record["action"], record["key"]), record["text"])
        if "left_alone" in record:
            left_alone.add(record["left_alone"])
        has_loader |= "loader" in record
    unprotected = [f"  Not protected: {name} has its own iterator." for name in sorted(left_alone)]
    if not counts:
        verdict = "no faults" if has_loader else "no DataLoader was protected"
        return [f"robustload run: {verdict}.", *unprotected]
    totals = ", ".join(f"{counts[action]} {action}" for action in _GRAVEST_FIRST if counts[action])
    gravest = sorted(described, key=lambda key: _GRAVEST_FIRST.index(key[0]))
    lines = [f"robustload run: {totals}.", *(f"  {described[key]}" for key in gravest[:_SHOWN])]
    if len(gravest) > _SHOWN:
        lines.append("  And others.")
    if quarantine_dir is None:
        lines.append("  To keep a record of every lost sample, pass --quarantine-dir.")
    elif os.path.isdir(quarantine_dir):
        lines.append(f"  For the whole list, run `robustload report` on {quarantine_dir!r}.")
    return lines + unprotected
