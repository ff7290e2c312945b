"""`robustload report`: a quarantine directory by cause and by class. It changes nothing there."""

import argparse
import os
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from robustload._cli import causes, options, output
from robustload._cli.crashes import read_crash, user_line
from robustload._cli.outcome import Finding, Outcome, count_of
from robustload._faults import store
from robustload._faults.quarantine import Quarantine

_LOST = ("replaced", "skipped", "raised")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "directory",
        metavar="DIR",
        nargs="?",
        help=f"the quarantine directory (default: ${options.VARIABLE})",
    )
    output.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    quarantine = options.existing_quarantine(args.directory)
    output.check(args)
    outcome = Outcome("report", str(quarantine.directory))
    recorded = _read_entries(quarantine, outcome)
    _read_crashes(quarantine, outcome, recorded)
    folders = [os.path.dirname(path) for path in recorded if os.path.isabs(path)]
    outcome.root = os.path.dirname(os.path.commonpath(folders)) if folders else ""
    counts = outcome.counts
    outcome.summary = (
        f"{count_of(counts['lost'], 'file')} lost ({counts['kept_out']:,} kept out of later runs), "
        f"{counts['rescued']:,} rescued, {count_of(counts['crashes'], 'crash report')}"
        + (f"; paths are below {outcome.root}" if len(outcome.root) > 1 else "")
    )
    output.deliver(outcome, args)
    return outcome.status()


def _read_entries(quarantine: Quarantine, outcome: Outcome) -> set[str]:
    """Returns the paths that have an entry."""
    counts = outcome.counts = dict.fromkeys(("entries", "lost", "kept_out", "rescued"), 0)
    lost_by_class, totals, paths = Counter[str](), dict[str, int](), set[str]()
    for file, entry in quarantine.entries(lambda f, why: outcome.add("passed-over", str(f), why)):
        counts["entries"] += 1
        paths.add(entry.path)
        if entry.is_outdated():
            outcome.add("mended", entry.path, entry.message, entry.label)
            continue
        lost = entry.keep_out or entry.action in _LOST
        cause, message = causes.of_fault(entry.kind, entry.message, lost=lost)
        if cause.name == "exception" and (line := user_line(entry.traceback, file)):
            message += f"\nat {line}"
        outcome.findings.append(Finding(cause, entry.path, message, entry.label))
        counts["lost" if lost else "rescued"] += 1
        counts["kept_out"] += entry.keep_out
        if entry.crashed_in:
            outcome.deadly[entry.path] = set(entry.crashed_in)
        if lost and entry.label is not None:
            lost_by_class[entry.label] += 1
            totals[entry.label] = max(totals.get(entry.label, 0), entry.label_total or 0)
    outcome.count_losses(lost_by_class, {label: total for label, total in totals.items() if total})
    return paths


def _read_crashes(quarantine: Quarantine, outcome: Outcome, recorded: set[str]) -> None:
    """The deaths that one sample causes, in its batch and again alone, are shown as one."""
    crashes: dict[tuple[object, ...], dict[str, Any]] = {}
    for file in store.record_files(quarantine.directory / "crashes"):
        try:
            record = read_crash(file)
        except store.UnreadableRecord as error:
            outcome.add("passed-over", str(file), str(error))
            continue
        key = record["path"] or repr(record.get("index")), record["signal"], record["kind"]
        earlier = crashes.get(key, {"count": 0, "decoder": None})
        crash = _describe(record, file) if record["decoder"] or not earlier["decoder"] else earlier
        crashes[key] = {**crash, "count": earlier["count"] + 1}
    outcome.crashes = sorted(crashes.values(), key=lambda crash: -crash["count"])
    outcome.counts["crashes"] = sum(crash["count"] for crash in outcome.crashes)
    for crash in outcome.crashes:
        if crash["path"] not in recorded:
            outcome.findings.append(_without_entry(crash))


def _describe(record: dict[str, Any], file: Path) -> dict[str, Any]:
    names = ("path", "index", "kind", "signal", "decoder", "action", "message")
    return {
        **{name: record.get(name) for name in names},
        "user_line": user_line(record["traceback"], file),
        "report": str(file),
    }


def _without_entry(crash: dict[str, Any]) -> Finding:
    """A death that was survived, or whose file is unknown or has been released."""
    index = "" if crash["index"] is None else f"sample {crash['index']}: "
    cause, _ = causes.of_fault(crash["kind"] or "crash", crash["message"], lost=True)
    if crash["action"] not in (*_LOST, "rescued"):
        cause = replace(cause, severity="warning", title=f"{cause.title}, and nothing was lost")
    elif crash["path"] is not None:
        cause = causes.CAUSES["released"]
    return Finding(cause, crash["path"], index + crash["message"])
