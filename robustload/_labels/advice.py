"""Diagnoses for labels that should be class ids. Each names a pattern and what to do about it."""

from difflib import get_close_matches
from typing import Any

from robustload._labels.arrays import in_order, listing
from robustload._labels.patterns import find_void, layout
from robustload._labels.spec import TableSpec
from robustload._labels.summary import Summary
from robustload._labels.table import parse_whole

INFER = "infer_labels(dataset) reads every label and gives the spec for all of them."
_LONGEST_SPEC = 300


def about_form(summary: Summary) -> str:
    """Advice for labels that can never be ids: one-hot, NaN or a detection target."""
    if 2 * summary.one_hot > summary.count:
        return (
            "The labels look one-hot. Take the argmax over the class axis in the dataset, "
            "or keep them as probabilities with labels=Binary()."
        )
    if summary.form == "boxes":
        return "This is a detection target, which Boxes checks. " + INFER
    if summary.missing and (not summary.values or 2 * summary.missing >= summary.count):
        return (
            "A missing label (NaN) has no class. Leave such samples out, or give them a value "
            "such as -100 and pass ignore_index=-100."
        )
    return ""


def about_ids(spec: TableSpec, summary: Summary, *, mask: bool = False) -> str:
    """Advice for whole numbers, names or colours of which the spec lacks some."""
    table = spec._table
    values = in_order(summary.values)
    unknown = [value for value in values if table.id_of(value) is None]
    if not unknown:
        return ""
    if any(isinstance(value, float) for value in unknown):
        return (
            "The targets are not class ids. Use labels=Values() for regression, "
            "or labels=Binary() for probabilities."
        )
    if table.mapping is not None:
        return _about_mapping(spec, values, unknown)
    values = in_order(set(map(parse_whole, values)))
    count = table.count
    seen = f"The labels hold {listing(values)}."
    if not all(isinstance(value, int) for value in values):
        kind = "colours" if isinstance(values[-1], tuple) else "names"
        return f"{seen} They are {kind}, so list them in id order{_use(spec, values, mask)} {INFER}"
    void = find_void(values) if table.ignore is None else table.ignore
    if count is not None and looks_one_based(spec, values):
        fixed = spec._replace(classes=range(1, count + 1), ignore_index=void)
        return f"{seen} They look 1-based, but ids start at 0. Use labels={fixed!r}."
    if count == 2 and values in ([-1, 1], [-1]) and not mask:
        return f"{seen} If the classes are -1 and 1, use labels={spec._replace(classes=[-1, 1])!r}."
    if count == 2 and len(unknown) == 1 and set(values) <= {0, unknown[0]} and unknown[0] > 2:
        advice = f"Use labels={spec._replace(classes=[0, unknown[0]])!r} for two classes."
        if mask and void == unknown[0]:
            advice += f" If {void} marks pixels to leave out, pass ignore_index={void} instead."
        return f"{seen} They look like 0 and {unknown[0]} in place of 0 and 1. {advice}"
    if unknown == [void]:
        return (
            f"{seen} If {void} means unlabelled, use labels={spec._replace(ignore_index=void)!r} "
            "and give the loss the same ignore_index."
        )
    if len(values) == count and table.ignore is None:
        return f"{seen} To number these from 0, use labels={spec._replace(classes=values)!r}."
    name = type(spec).__name__
    advice = f"To merge or ignore some, map each with {name}({{raw: id}}). {INFER}"
    return f"{seen} To keep them all as classes{_use(spec, values, mask)} {advice}"


def looks_one_based(spec: TableSpec, values: list[Any]) -> bool:
    """Whether the spec counts from 0 while the values run from 1 and reach its count."""
    table = spec._table
    if table.mapping is not None or table.first or table.count is None or table.ignore == 0:
        return False
    void = find_void(values) if table.ignore is None else table.ignore
    ids = {parse_whole(value) for value in values} - {void}
    return table.count in ids and all(id_ in range(1, table.count + 1) for id_ in ids)


def _about_mapping(spec: TableSpec, values: list[Any], unknown: list[Any]) -> str:
    table = spec._table
    mapping = table.mapping or {}
    if all(isinstance(v, int) and (v in table.ids or v == table.ignore) for v in values):
        return f"The labels look like ids already. If so, use labels={spec._for_output()!r}."
    advice = f"The labels hold {listing(values)}; the classes are {listing(mapping)}."
    names = {raw.strip().casefold(): raw for raw in mapping if isinstance(raw, str)}
    close = {
        value: names[match]
        for value in unknown[:20]
        for match in get_close_matches(str(value).strip().casefold(), names, n=1, cutoff=0.8)
    }
    if len(close) == len(unknown) and len(mapping) < _LONGEST_SPEC:
        fixed = spec._replace(classes={**mapping, **{v: mapping[raw] for v, raw in close.items()}})
        return f"{advice} If that is {listing(close.values())} misspelt, use labels={fixed!r}."
    if table.ignore is None and not table.first and unknown == [find_void(values)]:
        fixed = spec._replace(ignore_index=unknown[0])
        return f"{advice} If {unknown[0]} means unlabelled, use labels={fixed!r}."
    return f"{advice} Add what is missing to the classes, or map it with {{raw: id}}. {INFER}"


def _use(spec: TableSpec, values: list[Any], mask: bool) -> str:
    classes, ignore = layout(values, mask=mask)
    if not isinstance(classes, int) and len(classes) > _LONGEST_SPEC:
        return "."
    return f": labels={spec._replace(classes=classes, ignore_index=ignore)!r}."
