"""The one piece of advice for a loader. None needs the program edited, or names a given flag."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from robustload import _platform
from robustload._faults import advice
from robustload._faults.totals import KEEPS_UP, Totals
from robustload._run.notes import Note

_SHORT_WAIT = 1.0
"""Seconds of waiting, in all, that are not worth any change."""
_BAD_IMAGES = ("truncated", "damaged", "not-an-image", "unsupported")
_OF_THE_MACHINE = ("missing", "permission", "storage")
_FLAGS = {
    "hang": ("sample_timeout", "If these samples are only slow, raise `--sample-timeout`."),
    "killed": ("max_worker_memory", "`--max-worker-memory` replaces a worker before it is killed."),
}


def suggestion(
    totals: Totals, ranks: int, notes: Sequence[Note], options: Mapping[str, Any]
) -> str | None:
    """`notes` are the loader's. Bad data comes before speed."""
    if (loader := next((note for note in notes if note.kind == "loader"), None)) is None:
        return None
    bad = [
        note
        for note in notes
        if note.action in ("replaced", "skipped") or (note.action == "repaired" and _is_bad(note))
    ]
    if described := [note for note in bad if note.text]:
        return _about_data(described, loader.path, options)
    anew = any(note.kind == "made anew" for note in notes)
    return _about_speed(totals, ranks, int(loader.number), anew, options) if ranks else None


def _is_bad(note: Note) -> bool:
    return note.path is not None and note.cause in _BAD_IMAGES


def _about_data(faults: Sequence[Note], root: str | None, options: Mapping[str, Any]) -> str:
    cause = Counter(note.cause for note in faults).most_common(1)[0][0]
    folders = [os.path.dirname(note.path or "") for note in faults if _is_bad(note)]
    if folders:
        folder = folders[0]
        with suppress(OSError, ValueError):  # the files may be on several drives
            folder = os.path.commonpath(folders)
            folder = root if root and os.path.commonpath([root, folder]) == root else folder
            folder = "." if folder == os.getcwd() else folder.removeprefix(os.getcwd() + os.sep)
        scan = f"robustload scan {_platform.quote(folder)}"
        return f"Replace or remove the bad files. To find them all: {scan}"
    if cause in _FLAGS and _FLAGS[cause][0] not in options:
        return _FLAGS[cause][1]
    if cause in _OF_THE_MACHINE:
        return advice.for_cause(cause)
    what = "Correct the labels of" if cause == "label" else "Mend"
    return f"{what} these samples, or take them out of the data."


def _about_speed(
    totals: Totals, ranks: int, workers: int, anew: bool, options: Mapping[str, Any]
) -> str:
    """`anew` says that the program makes the loader again and again."""
    if totals.wait_share < KEEPS_UP:
        return "The loader keeps up. For a faster run, look at the model's step."
    if totals.waited < _SHORT_WAIT * ranks:
        return "The wait is too short to be worth any change."
    if workers and totals.start_seconds > totals.waited / 2:
        return (
            "Most of the wait is for the workers to start. If the program has an option for fewer "
            "or for persistent workers, try it."
        )
    one_epoch = totals.epochs <= ranks
    if not (cache := options.get("cache")):
        flag = "--cache DIR" if anew or one_epoch else "--cache"
        gain = "spares later runs the decoding" if one_epoch else "decodes each only once"
        return f"If the samples are images, `{flag}` {gain}, with the same batches."
    if totals.cache_full > (totals.cache_hits + totals.cache_misses) / 10:
        how = "" if "cache_bytes" in options else " with `--cache-bytes`"
        return f"The cache had no room for {totals.cache_full:,} of the reads. Enlarge it{how}."
    if anew and cache is True and totals.cache_misses:
        return "The program makes this loader anew each time, so give the cache a directory."
    if one_epoch and totals.cache_misses > totals.cache_hits:
        return "The cache was still filling, so a second epoch would wait less."
    if workers * ranks < (cores := _platform.cores()):
        return f"If the program has an option for workers, try {max(cores // ranks, workers + 1)}."
    return "Every core has a worker. `robustload profile` shows where a sample's time goes."
