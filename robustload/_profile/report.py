"""A profile as lines of text, and as JSON."""

import textwrap
from collections.abc import Iterator
from typing import Any

from robustload._faults.event import key_of, sample_name
from robustload._faults.text import one_line
from robustload._faults.types import Fault
from robustload._profile import verdict
from robustload._profile.code import code_for
from robustload._profile.result import Profile
from robustload._profile.stacks import Part
from robustload._profile.verdict import duration
from robustload._scan.findings import count_of
from robustload._user.dataset_info import length_of

FORMAT = 1
_ORDER = ("reading", "decoding", "dataset", "transform", "collation")
_FAULTS_SHOWN = 3
_BULLET = textwrap.TextWrapper(100, "- ", "  ", break_long_words=False, break_on_hyphens=False)


def as_json(profile: Profile) -> dict[str, Any]:
    """docs/formats.md describes the fields."""
    slow, best = profile.slow_sample, profile.best
    return {
        "format": FORMAT,
        "target": profile.target.name,
        "cores": profile.cores,
        "step": profile.target.step,
        "batches": profile.target.batches,
        "complete": profile.is_complete,
        "samples_timed": profile.split.samples,
        "parts": [
            {"kind": part.kind, "name": part.name or None, "seconds": seconds}
            for part, seconds in _parts(profile)
        ],
        "slow_sample": slow
        and {"index": key_of(slow.index), "path": slow.path, "seconds": slow.seconds},
        "trials": [
            {
                **trial.settings._asdict(),
                "samples_per_second": trial.samples_per_second,
                "first_batch_seconds": trial.first_batch,
                "epoch_seconds": profile.target.batches and trial.epoch,
                "wait_share": trial.wait_share,
                "cache_bytes": trial.cache_bytes,
            }
            for trial in profile.trials
        ],
        "best": best and profile.trials.index(best),
        "verdict": [cause._asdict() for cause in verdict.causes(profile)],
        "notes": list(verdict.notes(profile)),
        "lost": [_fault_as_json(fault) for fault in profile.lost],
        "recovered": [_fault_as_json(fault) for fault in profile.recovered],
        "code": _code(profile),
    }


def as_lines(profile: Profile) -> Iterator[str]:
    yield _heading(profile)
    yield from ("", *_part_table(profile), "")
    if profile.trials:
        yield from (*_trial_table(profile), "")
    yield from _faults(profile.lost, "could not be loaded; `robustload scan` finds all such")
    yield from _faults(profile.recovered, "needed a retry, a rescue or a repair")
    for title, messages in (
        ("Verdict", [cause.message for cause in verdict.causes(profile)]),
        ("Notes", list(verdict.notes(profile))),
    ):
        if messages:
            yield from (title, *(line for one in messages for line in _BULLET.wrap(one)), "")
    yield from (_gain(profile), "", *_code(profile).splitlines())


def _code(profile: Profile) -> str:
    return code_for(profile.target, (profile.best or profile.target).settings)


def _parts(profile: Profile) -> list[tuple[Part, float]]:
    """Seconds a sample. Those of the dataset's own calls that take under 2% are put together."""
    split, merged = profile.split, dict[Part, float]()
    for part, seconds in split.seconds.items():
        is_minor = part.kind == "dataset" and seconds < split.total / 50
        row = Part("dataset") if is_minor else part
        merged[row] = merged.get(row, 0) + seconds / max(split.samples, 1)
    rows = [(part, seconds) for part, seconds in merged.items() if seconds]
    return sorted(rows, key=lambda row: (_ORDER.index(row[0].kind), -row[1]))


def _fault_as_json(fault: Fault) -> dict[str, Any]:
    index = None if fault.index is None else key_of(fault.index)
    return {"index": index, "path": fault.path, "cause": fault.cause, "message": fault.message}


def _heading(profile: Profile) -> str:
    target, step = profile.target, profile.target.step
    length, size = length_of(target.loader.dataset), target.loader.batch_size
    facts = [
        type(target.loader.dataset).__name__,
        "a stream" if target.is_stream else length and f"{length:,} samples",
        size and f"batches of {size}",
        count_of(profile.cores, "core"),
        step and f"a step of {duration(step)}",
    ]
    return f"{target.name}: {', '.join(fact for fact in facts if fact)}"


def _part_table(profile: Profile) -> Iterator[str]:
    parts = _parts(profile)
    total = sum(seconds for _, seconds in parts)
    rows = [
        [": ".join(filter(None, part)), duration(seconds), f"{seconds / total:.0%}"]
        for part, seconds in parts
    ]
    yield f"A sample takes {duration(total)} (the mean of {profile.split.samples:,}, in one worker)"
    yield from _table(rows)


def _trial_table(profile: Profile) -> Iterator[str]:
    rows = [["settings", "samples/s", "first batch", "epoch", "waiting", ""]]
    for trial in profile.trials:
        marks = ["given"] * (trial is profile.trials[0]) + ["best"] * (trial is profile.best)
        rate, start = trial.samples_per_second, duration(trial.first_batch)
        speed = f"{rate:,.0f}" if rate >= 10 else f"{rate:.2g}"
        epoch = duration(trial.epoch) if profile.target.batches else ""
        waiting = "" if trial.wait_share is None else f"{trial.wait_share:.0%}"
        rows.append([trial.settings.in_words(), speed, start, epoch, waiting, ", ".join(marks)])
    yield from ("Trials", *_table(rows, headings=1))


def _table(rows: list[list[str]], headings: int = 0) -> Iterator[str]:
    """Names to the left, and figures to the right. A column with only a heading is left out."""
    columns = [column for column in zip(*rows, strict=True) if any(column[headings:])]
    widths = [max(map(len, column)) for column in columns]
    for name, *figures in zip(*columns, strict=True):
        cells = (figure.rjust(width) for figure, width in zip(figures, widths[1:], strict=True))
        yield "  ".join(["", name.ljust(widths[0]), *cells]).rstrip()


def _faults(faults: list[Fault], what: str) -> Iterator[str]:
    if not faults:
        return
    yield f"{len(faults):,} of the samples tried {what}"
    for fault in faults[:_FAULTS_SHOWN]:
        yield f"  {sample_name(fault.index, fault.path)}: {one_line(fault.message)}"
    if len(faults) > _FAULTS_SHOWN:
        yield f"  and {len(faults) - _FAULTS_SHOWN:,} more, which --json lists"
    yield ""


def _gain(profile: Profile) -> str:
    if (best := profile.best) is None or best is profile.trials[0]:
        return "Keep your settings:" if profile.is_complete else "Your settings, unchanged:"
    gain = profile.trials[0].epoch / best.epoch
    changes = best.settings.in_words(profile.target.settings)
    enough = ", and the loader keeps up" if best.keeps_up else ""
    is_warm = best.settings.cache or best.settings.persistent_workers
    epoch = "a later epoch" if is_warm else "an epoch"
    return f"With {changes}, {epoch} is {gain:.1f} times as fast{enough}:"
