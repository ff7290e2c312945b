"""The words that `robustload run` ends with: each loader's figures, its bad files, and advice."""

import os
import signal
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from robustload._faults.totals import Totals, odd_ranks, read_ranks
from robustload._run import CALLER
from robustload._run.notes import Note, Notes, same_as_torch
from robustload._run.suggestions import suggestion

_GRAVEST_FIRST = ("raised", "replaced", "skipped", "repaired", "rescued", "retried")
_FILES = 10
_LOADERS = 12
_CRASHES = ("SIGSEGV", "SIGBUS", "SIGABRT", "SIGILL", "SIGFPE")


def lines(folder: str, options: Mapping[str, Any], status: int) -> Iterator[str]:
    """`options` are those in force, and `status` is the program's."""
    notes, parts = Notes(folder).read(), defaultdict[str, list[tuple[int, Totals]]](list)
    for record in read_ranks(Path(folder), lambda *_: None):
        for name, totals in record.loaders.items():
            parts[name].append((record.rank, totals))
    of_loader = defaultdict[str | None, list[Note]](list)
    for note in notes:
        if note.kind not in ("death", "left alone"):
            of_loader[note.loader].append(note)
    names = list(dict.fromkeys([*parts, *filter(None, of_loader)]))
    counts = Counter(note.action for note in notes if note.kind == "fault")
    said = ", ".join(f"{counts[action]:,} {action}" for action in _GRAVEST_FIRST if counts[action])
    quiet = "no faults in loading" if status else "no faults"
    yield f"{CALLER}: {said or (quiet if names else 'no DataLoader was protected')}."
    yield from _faults(of_loader[None])  # of a RobustDataset
    death = list(_death(notes, options, status)) if status else []
    advise = not (death or counts["raised"])  # these come with their own advice
    if len(names) > _LOADERS:
        names.sort(key=lambda name: not any(note.text for note in of_loader[name]))
    for name in names[:_LOADERS]:
        yield f"Loader {name}"
        yield from _loader(parts[name], of_loader[name], options, advise)
    if len(names) > _LOADERS:
        yield f"And {len(names) - _LOADERS:,} more loaders."
    for name in sorted({note.loader or "" for note in notes if note.kind == "left alone"}):
        yield f"Not protected: {name} has its own iterator."
    if any(counts[action] for action in _GRAVEST_FIRST[:3]):
        yield from _records(options.get("quarantine_dir"))
    yield from death


def _loader(
    parts: Sequence[tuple[int, Totals]],
    notes: Sequence[Note],
    options: Mapping[str, Any],
    advise: bool,
) -> Iterator[str]:
    totals, ranks = Totals.sum_of(one for _, one in parts), {rank for rank, _ in parts}
    if parts:
        yield from (f"  {line}" for line in totals.in_words(len(ranks)))
    yield from (f"  {one.message}" for one in odd_ranks(parts))
    yield from _faults(notes)
    yield from _checked(notes)
    if advise and (words := suggestion(totals, len(ranks), notes, options)):
        yield f"  Advice: {words}"


def _faults(notes: Sequence[Note]) -> Iterator[str]:
    """Each file or sample once, with the gravest thing that happened to it."""
    faults = [note for note in notes if note.kind == "fault"]
    times, described = Counter(note.key for note in faults), dict[str, Note]()
    for note in sorted(faults, key=lambda note: (_GRAVEST_FIRST.index(note.action), note.key)):
        if note.text:
            described.setdefault(note.key, note)
    for key, note in list(described.items())[:_FILES]:
        yield f"  {note.text}" + f" ({times[key]:,} times)" * (times[key] > 1)
    if (more := len(times) - min(len(described), _FILES)) > 0:
        yield f"  And {more:,} more."


def _checked(notes: Sequence[Note]) -> Iterator[str]:
    verdicts = dict.fromkeys(note.text for note in notes if note.kind == "not same")
    yield from (f"  Check: {verdict}" for verdict in verdicts)
    same = {note.key: int(note.number) for note in notes if note.kind == "same"}
    if not verdicts and (count := min(same.values(), default=0)):
        yield f"  Check: {same_as_torch(count)}"


def _records(directory: str | None) -> Iterator[str]:
    if directory is None:
        yield "To keep a record of every lost sample, pass --quarantine-dir."
    elif os.path.isdir(directory):
        yield f"For the whole list, run `robustload report` on {directory!r}."


def _death(notes: Sequence[Note], options: Mapping[str, Any], status: int) -> Iterator[str]:
    """Of the process that died first: the other ranks die for want of that one."""
    if deaths := [note for note in notes if note.kind == "death"]:
        yield from min(deaths, key=lambda note: note.number).text.split("\n")
    name = next((one.name for one in signal.Signals if one == -status), None)
    in_main = any(note.kind == "loader" and not note.number for note in notes)
    if name in _CRASHES and in_main and not options.get("isolate"):
        yield (
            f"The program died of {name}, and has a loader without workers. If a sample crashed "
            "it, `--isolate` survives that and names the file."
        )
