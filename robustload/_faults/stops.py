"""The exception that stops a run, and its words."""

from collections import Counter
from collections.abc import Collection

from robustload._faults import advice
from robustload._faults.event import Incident
from robustload._faults.outcome import Reason, Standing
from robustload._faults.rules import Rules
from robustload._faults.text import one_line, shown
from robustload._faults.types import LoadError

_WHY: dict[Reason, str] = {
    "random bug": (
        "The same random draws make other samples fail too, and other draws avoid it, so it is a "
        "bug on a random branch of the code, such as an augmentation."
    ),
    "all fail": (
        "Every sample that was tried fails, so the cause is in the code or the set-up rather than "
        "in one file. Nothing was quarantined."
    ),
    "dead generator": (
        "A generator cannot go on after an exception, and a restart met the same fault. "
        "Catch it inside __iter__ and yield None, and the sample is counted and skipped."
    ),
    "cut short": "The stream ended straight after this fault, so the rest of it may be missing.",
    "endless": "The stream gives one bad sample after another.",
    "paired": (
        "That step cannot keep a lost row's place, so later rows would get other partners or "
        "places. Mend the sample, or take that step before any filter, from sound files."
    ),
    "no copy": (
        "The function takes a whole batch, which it may have edited, and the batch holds objects "
        "that cannot be copied for another try. Mend the sample, or map without batched=True."
    ),
    "not repeatable": (
        "Its batch would have to be loaded again, and the dataset gives another result each time "
        "that a sample is loaded: it may edit its data in place. Have it work on a copy."
    ),
    "no substitute": "No good sample of the same pass was at hand to take its place.",
    "nothing loads": "Apart from it, no sample could be loaded.",
}


def error_for(
    incident: Incident,
    reason: Reason,
    standing: Standing,
    rules: Rules,
    lost: Collection[Incident],
    report: str | None,
    label: str | None,
) -> BaseException:
    """`lost` are the epoch's losses, and `label` is the class of the sample that stops it."""
    if reason == "budget":
        return _over_budget(incident, standing, rules, lost)
    why = f"{incident.detail} {_why(incident, reason, standing, rules, label)}".strip()
    if (error := incident.error) is not None:
        if (files := incident.blame.candidates) and error.error is not None:
            why = f"Among its files are {', '.join(map(repr, files))}. {why}"
        if error.error is not None:  # the exception itself, whose own message comes first
            return error.rebuild(shown(f"robustload: in {incident.sample}. {why}".rstrip()))
        why = why.removeprefix(incident.message)
        return error.rebuild(shown(f"robustload: in {incident.sample}: {incident.message}\n{why}"))
    lines = [
        f"robustload: {incident.sample}: {incident.message}",
        why not in incident.message and why,
        report and f"Crash report: {report}",
        reason not in ("needs argument", "diverged", "state lost", "order")
        and _fix(incident, rules),
    ]
    return LoadError(shown("\n".join(line for line in lines if isinstance(line, str))))


def _fix(incident: Incident, rules: Rules) -> str:
    system = advice.for_system_error(incident.message)
    return system or advice.for_cause(incident.cause, rules.caller)


def _why(
    incident: Incident, reason: Reason, standing: Standing, rules: Rules, label: str | None
) -> str:
    if reason == "order":
        skip = advice.option("on_error", rules.caller, "skip")
        if rules.caller == "RobustDataset":
            skip = 'robustload.DataLoader(on_error="skip")'
        rows = (
            "with a name in each sample"
            if rules.stream
            else "and put each output in its sample's row with loader.gather(outputs)"
        )
        rows += f". {advice.option('on_error', rules.caller, 'replace')} repeats another sample"
        if rules.purpose == "rows":
            rows = "to leave it out of `evaluate`, and to have NaN in its row of `predict`"
        return (
            "This pass is in a fixed order and is no part of training, so going on would file an "
            f"output under another sample, or change a score. Mend the sample, or use {skip} "
            f"{rows}."
        )
    if reason == "shift":
        return (
            "Going on without the sample may therefore change good ones. Mend it or, if its loss "
            f"does no harm there, use {advice.option('on_error', rules.caller, 'skip')}."
        )
    if reason == "uneven":
        return (
            "This rank would take fewer steps than the others, which would wait for it. Mend the "
            f"shard, or use {advice.option('equal_steps', 'DataLoader', True)}. To evaluate on "
            f"every sample, use {advice.option('equal_steps', 'DataLoader', 'pad')}."
        )
    if reason == "class":
        return (
            f"{standing.class_lost} of the {standing.class_size} samples of class {label!r} are "
            "lost, so the model would hardly see that class. Mend them or, to go on without them, "
            f"use {advice.option('max_bad', rules.caller, None)}."
        )
    if reason != "outage":
        return _WHY.get(reason, "")
    if incident.cause == "missing" and not standing.proven:
        return f"Every sample that was tried is missing. {_fix(incident, rules)}"
    down = incident.cause in ("storage", "missing")
    what = ": the storage seems to be down." if down else f". {_fix(incident, rules)}"
    return f"Other samples fail too, and went on failing{what} Nothing was quarantined."


def _over_budget(
    last: Incident, standing: Standing, rules: Rules, lost: Collection[Incident]
) -> BaseException:
    groups = [one.error.name if one.error is not None else one.public_kind for one in lost]
    group, count = Counter(groups).most_common(1)[0]
    example = list(lost)[groups.index(group)]
    budget = f"{'--max-bad ' if advice.is_command(rules.caller) else 'max_bad='}{rules.max_bad!r}"
    text = shown(
        f"robustload: {standing.lost} samples are lost, and {budget} allows "
        f"{standing.allowance(rules):g}; the last is {last.sample}. "
        f"The commonest cause ({count} of them) is as in {example.sample}: "
        f"{one_line(example.message)}\n{advice.for_cause(example.cause, rules.caller)} "
        f"To go on without these samples, increase {advice.option('max_bad', rules.caller)}."
    )
    return last.error.rebuild(text) if count == len(lost) and last.error else LoadError(text)
