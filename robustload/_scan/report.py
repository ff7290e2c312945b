"""Turn a quarantine directory into `Findings`, by cause and by class, and change nothing there."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from robustload._faults import store
from robustload._faults.quarantine import Entry, Quarantine
from robustload._faults.totals import Totals, odd_ranks, read_ranks
from robustload._scan import causes
from robustload._scan.findings import Finding, Findings, count_of
from robustload._scan.paths import common_folder
from robustload._scan.stored import LostSample, read_crash, read_samples, user_line

_LOST = ("replaced", "skipped", "raised")
_SAMPLE_FIELDS = ("key", "kind", "cause", "action", "message", "candidates", "label", "report")


def read_quarantine(quarantine: Quarantine) -> Findings:
    findings = Findings("report", str(quarantine.directory))
    counts = findings.counts = dict.fromkeys(("entries", "lost", "kept_out", "rescued"), 0)
    entries = list(quarantine.entries(findings.pass_over))
    lost: list[Entry | LostSample] = [
        *_add_entries(findings, entries),
        *_add_samples(quarantine, findings),
    ]
    _count_losses(findings, lost)
    recorded = {entry.path for _, entry in entries}
    _read_crashes(quarantine, findings, recorded)
    _read_job(quarantine, findings)
    folders = [os.path.dirname(path) for path in recorded if os.path.isabs(path)]
    findings.root = os.path.dirname(common_folder(folders))
    fileless = f"{count_of(counts['samples'], 'sample')} lost with no file to blame, "
    findings.summary = (
        f"{count_of(counts['lost'], 'file')} lost ({counts['kept_out']:,} kept out of later runs), "
        + (fileless if findings.samples else "")
        + f"{counts['rescued']:,} rescued, {count_of(counts['crashes'], 'crash report')}"
        + (f"; paths are below {findings.root}" if len(findings.root) > 1 else "")
    )
    return findings


def _add_entries(findings: Findings, entries: list[tuple[Path, Entry]]) -> Iterator[Entry]:
    """Yields those of the lost files."""
    findings.counts["entries"] = len(entries)
    for file, entry in entries:
        if entry.is_outdated():
            findings.add("mended", entry.path, entry.message, label=entry.label)
            continue
        is_lost = entry.keep_out or entry.action in _LOST
        cause, message = _explain(entry, file, is_lost)
        message = causes.without_name(message, entry.path)
        findings.items.append(Finding(cause, entry.path, message, entry.label))
        findings.counts["lost" if is_lost else "rescued"] += 1
        findings.counts["kept_out"] += entry.keep_out
        if entry.crashed_in:
            findings.deadly[entry.path] = set(entry.crashed_in)
        if is_lost:
            yield entry


def _add_samples(quarantine: Quarantine, findings: Findings) -> Iterator[LostSample]:
    """Yields the lost samples for which no file can be blamed."""
    for file, sample in read_samples(quarantine, findings.pass_over):
        cause, message = _explain(sample, file, lost=True)
        if unnamed := [path for path in sample.candidates if repr(path) not in message]:
            message += f"\nAmong the sample's files are {', '.join(map(repr, unnamed))}."
        row = sample.index if sample.key is None and type(sample.index) is int else None
        findings.items.append(Finding(cause, None, f"{sample.name}: {message}", sample.label, row))
        facts = {name: getattr(sample, name) for name in _SAMPLE_FIELDS}
        where = {"name": sample.name, "dataset": sample.dataset, "index": sample.index}
        findings.samples.append(where | facts | {"record": str(file)})
        yield sample
    findings.counts["samples"] = len(findings.samples)


def _explain(record: Entry | LostSample, file: Path, lost: bool) -> tuple[causes.Cause, str]:
    cause = causes.of_fault(record.kind, str(record.cause), lost=lost)
    message, line = record.message, user_line(record.traceback, file)
    return cause, f"{message}\nat {line}" if line else message


def _count_losses(findings: Findings, lost: Sequence[Entry | LostSample]) -> None:
    by_class, totals = Counter[str](), dict[str, int]()
    for record in lost:
        if record.label is not None:
            by_class[record.label] += 1
            totals[record.label] = max(totals.get(record.label, 0), record.label_total or 0)
    findings.count_losses(by_class, {label: total for label, total in totals.items() if total})


def _read_job(quarantine: Quarantine, findings: Findings) -> None:
    """Sums up the ranks of the job that wrote last, and points at any that stands out."""
    records = list(read_ranks(quarantine.directory / "ranks", findings.pass_over))
    if not records:
        return
    last = max(records, key=lambda record: record.time)
    job = {one.rank: one for one in records if (one.job, one.ranks) == (last.job, last.ranks)}
    hosts = count_of(len({record.host for record in job.values()}), "host")
    findings.job = [f"The latest job: {count_of(last.ranks, 'rank')} on {hosts}, until {last.time}"]
    if len(job) < last.ranks:
        findings.job.append(f"  Only {len(job):,} of its ranks have written to this directory.")
    parts = defaultdict[str, list[tuple[int, Totals]]](list)
    for rank, record in sorted(job.items()):
        for name, totals in record.loaders.items():
            parts[name].append((rank, totals))
            where = {"rank": rank, "host": record.host, "loader": name}
            findings.ranks.append(where | asdict(totals))
    for name, ranks in parts.items():
        words = Totals.sum_of(totals for _, totals in ranks).in_words(len(ranks))
        findings.job += [f"  Loader {name}", *(f"    {line}" for line in words)]
        for odd in odd_ranks(ranks):
            cause = "slow-rank" if odd.trouble == "slow" else "losing-rank"
            findings.add(cause, None, f"{odd.message}\nOn {job[odd.rank].host}, with {name}.")


def _read_crashes(quarantine: Quarantine, findings: Findings, recorded: set[str]) -> None:
    """The deaths that one sample causes, in its batch and again alone, are shown as one."""
    crashes: dict[tuple[object, ...], dict[str, Any]] = {}
    for file in store.record_files(quarantine.directory / "crashes"):
        try:
            record = read_crash(file)
        except store.UnreadableRecord as error:
            findings.pass_over(file, str(error))
            continue
        key = record["path"] or repr(record["index"]), record["signal"], record["kind"]
        earlier = crashes.get(key, {"count": 0, "decoder": None})
        crash = _describe(record, file) if record["decoder"] or not earlier["decoder"] else earlier
        crashes[key] = {**crash, "count": earlier["count"] + 1}
    findings.crashes = sorted(crashes.values(), key=lambda crash: -crash["count"])
    findings.counts["crashes"] = sum(crash["count"] for crash in findings.crashes)
    died = {repr(one["index"]) for one in findings.samples if one["kind"] in ("crash", "hang")}
    for crash in findings.crashes:
        if not (crash["path"] in recorded if crash["path"] else repr(crash["index"]) in died):
            findings.items.append(_without_entry(crash))


def _describe(record: dict[str, Any], file: Path) -> dict[str, Any]:
    names = ("path", "index", "kind", "signal", "decoder", "action", "message", "cause")
    return {
        **{name: record[name] for name in names},
        "user_line": user_line(record["traceback"], file),
        "report": str(file),
    }


def _without_entry(crash: dict[str, Any]) -> Finding:
    """A death that was survived, or whose file is unknown or has been released."""
    index = "" if crash["index"] is None else f"sample {crash['index']}: "
    cause = causes.of_fault(crash["kind"], crash["cause"], lost=True)
    if crash["action"] not in (*_LOST, "rescued"):
        cause = replace(cause, severity="warning", title=f"{cause.title}, and nothing was lost")
    elif crash["path"] is not None:
        cause = causes.CAUSES["released"]
    return Finding(cause, crash["path"], index + crash["message"])
