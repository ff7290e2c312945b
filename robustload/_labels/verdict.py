"""Tell a few bad labels, which cost a sample each, from a spec that is wrong for the dataset."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace
from statistics import median

from robustload._faults.types import LabelError
from robustload._labels.advice import looks_one_based
from robustload._labels.arrays import listing
from robustload._labels.spec import Evidence, Spec, TableSpec, evidence_of
from robustload._labels.summary import Summary

_RECURRING = 3
_THROUGHOUT = 10


def verdict(
    errors: Sequence[LabelError], targets: Summary | None, final: bool
) -> LabelError | None:
    """The error that stops the run, if these errors call for it."""
    groups: dict[Hashable, list[LabelError]] = {}
    for error in errors:
        if getattr(error, "_fatal", False):
            return error
        evidence = evidence_of(error)
        groups.setdefault(evidence and evidence.spec, []).append(error)
    for group in sorted(groups.values(), key=len, reverse=True):
        found = [evidence for error in group if (evidence := evidence_of(error))]
        unknown = Counter(value for error in group for value in set(error._unknown))
        # `targets` may be another field, or values that `__getitem__` goes on to change.
        in_targets = targets and unknown and unknown.keys() <= targets.values.keys()
        listed = targets if in_targets else None
        if (times := max(unknown.values(), default=0)) >= _RECURRING:
            reason = f"the same value has come in {times} samples"
        elif found and listed and (lost := _lost_classes(found[0].spec, unknown, listed)):
            reason = f"every sample of class {listing(lost)} would be lost"
        elif len(found) >= _THROUGHOUT and 2 * sum(e.mostly_bad for e in found) > len(found):
            reason = "most labels are refused"
        elif final:
            reason = f"{len(group)} label(s) were refused"
        else:
            continue
        if found:
            return _pooled(found, listed, reason, tuple(unknown))
        error = LabelError(f"{group[0]} ({reason})")
        error._unknown = tuple(unknown)
        return error
    return None


def _lost_classes(spec: Spec, unknown: Counter[Hashable], targets: Summary) -> list[Hashable]:
    """The unknown values that are classes of the dataset rather than slips."""
    if not isinstance(spec, TableSpec):
        return []
    if looks_one_based(spec, list(targets.values)):
        return list(unknown)
    sizes = [size for value, size in targets.values.items() if spec._table.holds([value])]
    usual = max(2, min(_RECURRING, median(sizes or [0])))
    return [value for value in unknown if targets.values[value] >= usual]


def _pooled(
    found: list[Evidence], targets: Summary | None, reason: str, unknown: tuple[Hashable, ...]
) -> LabelError:
    summary = Summary()
    for part in [targets] if targets else [evidence.summary for evidence in found]:
        summary.merge(part)
    problems = Counter(evidence.problem for evidence in found)
    problem = f"{problems.most_common(1)[0][0]}; {reason}"
    return replace(found[0], problem=problem, summary=summary, unknown=unknown).error()
