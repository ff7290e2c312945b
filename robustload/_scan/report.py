"""Turn a quarantine directory into `Findings`, by cause and by class, and change nothing there."""

import os
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from robustload._faults import store
from robustload._faults.quarantine import Quarantine
from robustload._scan import causes, stored
from robustload._scan.findings import Finding, Findings, count_of
from robustload._scan.paths import common_folder
from robustload._scan.stored import read_crash, user_line

_LOST = ("replaced", "skipped", "raised")


def read_quarantine(quarantine: Quarantine) -> Findings:
    findings = Findings("report", str(quarantine.directory))
    recorded = _read_entries(quarantine, findings)
    _read_crashes(quarantine, findings, recorded)
    folders = [os.path.dirname(path) for path in recorded if os.path.isabs(path)]
    findings.root = os.path.dirname(common_folder(folders))
    counts = findings.counts
    findings.summary = (
        f"{count_of(counts['lost'], 'file')} lost ({counts['kept_out']:,} kept out of later runs), "
        f"{counts['rescued']:,} rescued, {count_of(counts['crashes'], 'crash report')}"
        + (f"; paths are below {findings.root}" if len(findings.root) > 1 else "")
    )
    return findings


def _read_entries(quarantine: Quarantine, findings: Findings) -> set[str]:
    """Returns the paths that have an entry."""
    counts = findings.counts = dict.fromkeys(("entries", "lost", "kept_out", "rescued"), 0)
    lost_by_class, totals, paths = Counter[str](), dict[str, int](), set[str]()
    for file, entry in quarantine.entries(lambda f, why: findings.add("passed-over", str(f), why)):
        counts["entries"] += 1
        paths.add(entry.path)
        if entry.is_outdated():
            findings.add("mended", entry.path, entry.message, entry.label)
            continue
        lost = entry.keep_out or entry.action in _LOST
        cause, message = causes.of_fault(stored.details_of_entry(entry), lost=lost)
        if line := user_line(entry.traceback, file):
            message += f"\nat {line}"
        findings.items.append(Finding(cause, entry.path, message, entry.label))
        counts["lost" if lost else "rescued"] += 1
        counts["kept_out"] += entry.keep_out
        if entry.crashed_in:
            findings.deadly[entry.path] = set(entry.crashed_in)
        if lost and entry.label is not None:
            lost_by_class[entry.label] += 1
            totals[entry.label] = max(totals.get(entry.label, 0), entry.label_total or 0)
    findings.count_losses(lost_by_class, {label: total for label, total in totals.items() if total})
    return paths


def _read_crashes(quarantine: Quarantine, findings: Findings, recorded: set[str]) -> None:
    """The deaths that one sample causes, in its batch and again alone, are shown as one."""
    crashes: dict[tuple[object, ...], dict[str, Any]] = {}
    for file in store.record_files(quarantine.directory / "crashes"):
        try:
            record = read_crash(file)
        except store.UnreadableRecord as error:
            findings.add("passed-over", str(file), str(error))
            continue
        key = record["path"] or repr(record.get("index")), record["signal"], record["kind"]
        earlier = crashes.get(key, {"count": 0, "decoder": None})
        crash = _describe(record, file) if record["decoder"] or not earlier["decoder"] else earlier
        crashes[key] = {**crash, "count": earlier["count"] + 1}
    findings.crashes = sorted(crashes.values(), key=lambda crash: -crash["count"])
    findings.counts["crashes"] = sum(crash["count"] for crash in findings.crashes)
    for crash in findings.crashes:
        if crash["path"] not in recorded:
            findings.items.append(_without_entry(crash))


def _describe(record: dict[str, Any], file: Path) -> dict[str, Any]:
    names = ("path", "index", "kind", "signal", "decoder", "action", "message", "cause")
    return {
        **{name: record.get(name) for name in names},
        "user_line": user_line(record["traceback"], file),
        "report": str(file),
    }


def _without_entry(crash: dict[str, Any]) -> Finding:
    """A death that was survived, or whose file is unknown or has been released."""
    index = "" if crash["index"] is None else f"sample {crash['index']}: "
    cause, _ = causes.of_fault(stored.details_of_crash(crash), lost=True)
    if crash["action"] not in (*_LOST, "rescued"):
        cause = replace(cause, severity="warning", title=f"{cause.title}, and nothing was lost")
    elif crash["path"] is not None:
        cause = causes.CAUSES["released"]
    return Finding(cause, crash["path"], index + crash["message"])
