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
from robustload._profile.trial import Trial
from robustload._profile.verdict import duration
from robustload._user.dataset_info import length_of

FORMAT = 1
_ORDER = ("reading", "decoding", "dataset", "transform", "collation")
_WIDTH, _FAULTS_SHOWN = 100, 3


def as_json(profile: Profile) -> dict[str, Any]:
    """docs/formats.md describes the fields."""
    slow, best = profile.slow_sample, profile.best
    return {
        "format": FORMAT,
        "target": profile.target.factory.target,
        "cores": profile.cores,
        "step": profile.training.step,
        "batches": profile.training.batches,
        "complete": profile.is_complete,
        "samples_timed": profile.split.samples,
        "parts": [
            {"kind": part.kind, "name": part.name or None, "seconds": seconds}
            for part, seconds in _parts(profile)
        ],
        "slow_sample": slow
        and {"index": key_of(slow.index), "path": slow.path, "seconds": slow.seconds},
        "trials": [_trial_as_json(profile, trial) for trial in profile.trials],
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
            yield from (title, *(line for one in messages for line in _bullet(one)), "")
    yield from (_gain(profile), "", *_code(profile).splitlines())


def _code(profile: Profile) -> str:
    target = profile.target
    return code_for(target, profile.best.settings if profile.best else target.settings)


def _parts(profile: Profile) -> list[tuple[Part, float]]:
    """Seconds a sample. Those of the dataset's own calls that take under 2% are put together."""
    split, merged = profile.split, dict[Part, float]()
    for part, seconds in split.seconds.items():
        is_minor = part.kind == "dataset" and seconds < split.total / 50
        row = Part("dataset") if is_minor else part
        merged[row] = merged.get(row, 0) + seconds / max(split.samples, 1)
    rows = [(part, seconds) for part, seconds in merged.items() if seconds]
    return sorted(rows, key=lambda row: (_ORDER.index(row[0].kind), -row[1]))


def _trial_as_json(profile: Profile, trial: Trial) -> dict[str, Any]:
    training = profile.training
    return {
        **trial.settings._asdict(),
        "samples_per_second": trial.samples_per_second,
        "first_batch_seconds": trial.first_batch,
        "epoch_seconds": training.batches and training.epoch(trial),
        "wait_share": training.wait_share(trial),
        "cache_bytes": trial.cache_size and round(trial.cache_size.needed),
    }


def _fault_as_json(fault: Fault) -> dict[str, Any]:
    index = None if fault.index is None else key_of(fault.index)
    return {"index": index, "path": fault.path, "cause": fault.cause, "message": fault.message}


def _heading(profile: Profile) -> str:
    target, step = profile.target, profile.training.step
    length, size = length_of(target.loader.dataset), target.loader.batch_size
    facts = [
        type(target.loader.dataset).__name__,
        "a stream" if target.is_stream else length and f"{length:,} samples",
        size and f"batches of {size}",
        f"{profile.cores} core{'s' * (profile.cores != 1)}",
        step and f"a step of {duration(step)}",
    ]
    return f"{target.factory.target}: {', '.join(fact for fact in facts if fact)}"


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
    training = profile.training
    rows = [["settings", "samples/s", "first batch", "epoch", "waiting", ""]]
    for trial in profile.trials:
        marks = ["given"] * (trial is profile.trials[0]) + ["best"] * (trial is profile.best)
        rate, share = trial.samples_per_second, training.wait_share(trial)
        rows.append(
            [
                ", ".join(trial.settings.changes_from(None)),
                f"{rate:,.0f}" if rate >= 10 else f"{rate:.2g}",
                duration(trial.first_batch),
                duration(training.epoch(trial)) if training.batches else "",
                "" if share is None else f"{share:.0%}",
                ", ".join(marks),
            ]
        )
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    yield "Trials"
    yield from _table([list(row) for row in zip(*columns, strict=True)])


def _table(rows: list[list[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for name, *figures in rows:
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


def _bullet(message: str) -> list[str]:
    return textwrap.TextWrapper(
        _WIDTH, "- ", "  ", break_long_words=False, break_on_hyphens=False
    ).wrap(message)


def _gain(profile: Profile) -> str:
    if (best := profile.best) is None or best is profile.trials[0]:
        return "Keep your settings:" if profile.is_complete else "Your settings, unchanged:"
    given, training = profile.trials[0], profile.training
    gain = training.epoch(given) / training.epoch(best)
    changes = ", ".join(best.settings.changes_from(given.settings))
    enough = ", and the loader keeps up" if profile.keeps_up else ""
    is_warm = best.settings.cache or best.settings.persistent_workers
    epoch = "a later epoch" if is_warm else "an epoch"
    return f"With {changes}, {epoch} is {gain:.1f} times as fast{enough}:"
