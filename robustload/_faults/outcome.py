"""What follows from a fault: `outcome(incident, standing, rules)`. Pure.

Nothing else decides what takes a lost sample's place, what a fault is counted as, what is stored
or kept out, or that a run stops.
"""

import math
from typing import Literal, NamedTuple

from robustload._faults.event import Incident, Obstacle
from robustload._faults.rules import Form, Rules
from robustload._faults.types import Action, Cause, Kind

_RAISES_TO_JUDGE = 20
_UNLUCKY_SHARE = 0.05
"""Random draws that no sample gets through are bad luck up to this share, and else a bug."""
_NOT_THE_FILES: frozenset[Cause] = frozenset({"storage", "memory", "descriptors"})

Reason = (
    Obstacle
    | Literal["on_error", "order", "budget", "spec", "class", "nothing loads", "shift", "uneven"]
)
"""Why a run stops."""
Treatment = Literal["replace", "skip", "stop"]


class Standing(NamedTuple):
    """How the epoch stands, with this incident counted."""

    form: Form | None = None
    proven: bool = True
    """Some sample has loaded."""
    lost: int = 0
    """Distinct samples."""
    seen: int = 0
    samples: int | None = None
    """How many distinct samples the epoch can meet, where that is known."""
    class_lost: int = 0
    class_size: int | None = None
    at_line: int = 0
    """Samples that were retried after draws that fail at this line whatever the sample."""
    spec_wrong: bool = False
    """The label errors so far point at the spec."""

    def allowance(self, rules: Rules) -> float:
        return allowance(rules.max_bad, self.samples or self.seen, so_far=self.samples is None)


class Outcome(NamedTuple):
    action: Action
    stop: Reason | None = None
    counted: bool = True
    logged: bool = True
    record: Literal["file", "sample"] | None = None
    """A record in the quarantine directory: an entry for the file, or else one for the sample."""
    keep_out: bool = False
    """The file is not read again until it changes."""
    remember: bool = False
    """Nor is the index tried again until then."""


def outcome(incident: Incident, standing: Standing, rules: Rules) -> Outcome:
    stop, result, blame = _stop(incident, standing, rules), incident.result, incident.blame
    action = _action(incident) if stop is None else "raised"
    # Where the code, the spec or the set-up may be what is wrong, nothing is put on record.
    doubtful = stop is not None and (
        stop in ("spec", "random bug")
        or incident.obstacle is not None
        or incident.key is not None
        or incident.cause == "label"
        or not (standing.proven or incident.exits)
    )
    banned = result in ("rescued", "judged") and bool(incident.exits) and blame.path is not None
    if incident.risk == "shift":  # the loss itself is reported apart from this
        return Outcome(action, stop, counted=False)
    unread = result in ("handled", "tolerated") and blame.path is not None
    if doubtful or not (result in ("lost", "judged") or banned or unread):
        # A warning of its own covers a cast, and a worker that was replaced for its size.
        quiet = incident.cause == "dtype" or (incident.cause == "memory" and incident.index is None)
        return Outcome(action, stop, result != "judged", not quiet)
    of_file = blame.path is not None and incident.cause not in _NOT_THE_FILES
    return Outcome(
        action,
        stop,
        counted=result != "judged",
        record="file" if of_file else "sample",
        keep_out=of_file and blame.bad_bytes and blame.state is not None,
        remember=blame.every_time,
    )


def _action(incident: Incident) -> Action:
    match incident.result:
        case "retried" | "rescued" | "repaired":
            return incident.result
        case "tolerated":
            return "repaired"
    return "replaced" if incident.substitute else "skipped"


def _stop(incident: Incident, standing: Standing, rules: Rules) -> Reason | None:
    if incident.obstacle is not None:
        return incident.obstacle
    if incident.risk == "shift":
        return "shift" if rules.on_error == "auto" else "on_error" if rules.strict else None
    if incident.result in ("handled", "tolerated"):
        return "on_error" if rules.strict and incident.blame.path is not None else None
    if not incident.is_loss:
        often = standing.at_line >= max(_RAISES_TO_JUDGE, _UNLUCKY_SHARE * standing.seen)
        return "random bug" if incident.any_sample and often else None
    if rules.strict:
        return "on_error"
    if standing.spec_wrong:
        return "spec"
    if treatment(rules, standing.form) == "stop":
        return "order"
    if standing.lost > standing.allowance(rules):
        return "budget"
    if incident.risk == "uneven":
        return "uneven"
    # One file says nothing about a class, of which some datasets have one for each sample.
    most = standing.class_size and 2 * standing.class_lost > max(standing.class_size, 2)
    return "class" if most and rules.max_bad is not None else None


def treatment(rules: Rules, form: Form | None) -> Treatment:
    """What is done about a lost sample. `form` is `None` where no sample has loaded."""
    if rules.on_error != "auto":
        return "stop" if rules.on_error == "raise" else rules.on_error
    if not rules.fixed:
        return "replace"  # nobody counts on a position
    if form == "named" and rules.purpose != "rows":
        return rules.formerly or "skip"  # each output still carries its name
    # A repeat shifts no row, and keeps `len(loader)` and `len(dataset)` true as divisors.
    in_training = rules.purpose is None and rules.trains and form in ("labelled", None)
    if in_training or rules.purpose == "validation":
        return rules.formerly or "replace"
    return "stop"


def needs_form(rules: Rules) -> bool:
    """Whether `treatment` depends on what the samples are."""
    return rules.on_error == "auto" and rules.fixed


def repeats(rules: Rules, form: Form | None, *, whole: bool) -> bool:
    """Whether a copy of a good sample fills a lost one's place. Otherwise the batch closes up.
    `whole` says that the batch has no good sample."""
    if (treated := treatment(rules, form)) == "stop":
        return False
    if rules.stream:  # closing up takes the next sample, which is as good as any substitute
        return rules.keep != "nothing" or (treated == "replace" and rules.fixed)
    return treated == "replace" or rules.keep == "rows" or (rules.keep == "steps" and whole)


def may_repeat(rules: Rules) -> bool:
    """Whether a good sample may come to be needed in a lost one's place."""
    return any(repeats(rules, form, whole=True) for form in ("labelled", "named"))


def allowance(max_bad: float | None, samples: int, *, so_far: bool = False) -> float:
    """How many distinct samples may be lost, of `samples` in all or of those seen `so_far`."""
    if max_bad is None:
        return math.inf
    if isinstance(max_bad, int) or max_bad == 0:
        return max_bad
    share = math.floor(max_bad * samples + 1e-9)
    if so_far:
        return max(share, 10)
    return max(min(max(share, min(10, math.ceil(samples / 4))), samples - 1), min(samples, 1))


def at_end(lost: int, delivered: int, rules: Rules) -> Reason | None:
    """An epoch that has lost every sample stops the run, unless it validates on just one."""
    excused = rules.strict or rules.independent or (lost == 1 and rules.fixed and rules.trains)
    return "nothing loads" if lost and not delivered and not excused else None


def stays_out(kind: Kind, hung_for: float | None, rules: Rules) -> bool:
    """Whether what was kept out stays out under these rules. A stream's files are never refused,
    since that would end its generator. Under `on_error="raise"` an undecodable file is tried again
    for the sake of its own exception, and a file that timed out is under a longer timeout."""
    longer = hung_for is not None and (rules.timeout is None or rules.timeout > hung_for)
    return not (rules.stream or longer or (rules.strict and kind == "error"))
