"""From a summary of labels to the spec that fits them. What cannot be told is an error."""

from robustload._faults.types import LabelError
from robustload._labels.advice import about_form
from robustload._labels.arrays import InvalidLabel, as_numbers, in_order, listing
from robustload._labels.binary import Binary
from robustload._labels.boxes import Boxes
from robustload._labels.classes import Classes
from robustload._labels.mask import Mask
from robustload._labels.meaning import require_one_meaning
from robustload._labels.patterns import find_blur, find_scale, layout, rescaled
from robustload._labels.spec import Spec
from robustload._labels.summary import Summary
from robustload._labels.table import parse_whole
from robustload._labels.values import Values

__all__ = ["Summary", "fitting_mask", "fitting_spec"]


def fitting_spec(summary: Summary) -> Spec:
    """The spec for these labels, or a `LabelError` that says why there is none."""
    _require_values(summary)
    if summary.form == "mask":
        continuous = "f" in summary.kinds and not rescaled(summary, find_scale(summary))
        return Values() if continuous and not find_blur(summary) else fitting_mask(summary)
    values = list(summary.values)
    numbers = set(map(parse_whole, values))
    if all(isinstance(number, int) for number in numbers):
        values = list(numbers)
    if summary.form == "boxes":
        ids = all(isinstance(v, int) and 0 < v <= 2 * len(values) for v in values)
        return Boxes(max(values) if ids else in_order(values))
    whole = all(isinstance(value, int) for value in values)
    if "U" in summary.kinds:
        return Values() if not whole and _are_numbers(values) else _classes(summary, values)
    unit = summary.low >= 0 and summary.high <= 1
    if unit and (summary.form != "scalar" or (whole and summary.kinds & {"b", "f"})):
        return Binary()
    if summary.missing > max(2, summary.count // 10):
        raise LabelError(
            f"{summary.missing} of {summary.count} labels hold NaN or infinity, beside "
            f"{listing(values)}. Decide what they stand for, and fill them in."
        )
    like_ids = summary.form == "scalar" and summary.low in (0, 1) and summary.high < 2 * len(values)
    if whole and ("f" not in summary.kinds or like_ids):
        return _classes(summary, values)
    return Values()


def fitting_mask(summary: Summary) -> Mask:
    """The `Mask` for labels that are masks, or a `LabelError` that says why there is none."""
    _require_values(summary)
    require_one_meaning(summary)
    scale = find_scale(summary) if "f" in summary.kinds else None
    whole = rescaled(summary, scale)
    blur = find_blur(whole or summary)
    if blur is not None and blur.tolerance is not None:
        return Mask(blur.levels, scale=scale, tolerance=blur.tolerance)
    # A mask of one row, column or pixel has the form of a vector or a scalar.
    if blur is not None or whole is None or summary.form not in ("mask", "vector", "scalar"):
        advice = about_form(summary) or Mask()._advise(summary)
        raise LabelError(f"no Mask fits labels that hold {listing(summary.values)}. {advice}")
    classes, ignore = layout(whole.values, mask=True)
    return Mask(classes, ignore_index=ignore, scale=scale)


def _require_values(summary: Summary) -> None:
    if not summary.values:
        raise LabelError(f"none of the {summary.count} label(s) holds a number or a name")


def _are_numbers(values: list[object]) -> bool:
    try:
        as_numbers(values)
    except InvalidLabel:
        return False
    return True


def _classes(summary: Summary, values: list[object]) -> Classes:
    if summary.complete:
        classes, ignore = layout(values, mask=False)
        return Classes(classes, ignore_index=ignore)
    if "U" in summary.kinds or summary.low < 0:
        raise LabelError(f"the labels hold too many values to list: over {len(values)}")
    return Classes(int(summary.high) + 1)
