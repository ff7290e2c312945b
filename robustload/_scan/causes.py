"""The kinds of trouble that the commands tell apart, each with its weight and its fix."""

from dataclasses import dataclass
from typing import Literal

from robustload._faults import advice
from robustload._scan.paths import USE_FACTORY

Severity = Literal["error", "warning", "note"]
"""An error costs samples. A warning may change what the model sees. A note does neither."""
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "note")


@dataclass(frozen=True)
class Cause:
    """What findings are grouped by. Two causes can share a `name` and differ in their title."""

    name: str
    severity: Severity
    title: str
    fix: str


_AGAIN = "Copy or download these files again."
_FILLS_IN = "Or have robustload.read_image(path, allow_truncated=True) fill in what is lost."
_OUR_READER = "Read with robustload.read_image or open_image."
_CRASHED = (
    "Where a line of your code is named, it called what crashed. Try the file with each decoder: "
    "`robustload replay FILE`."
)
_OWN_RANGE = "Pass value_range=(low, high) to the dataset or the reader, the same for all images."

_ERRORS = {
    "truncated": ("Truncated", f"{_AGAIN} {_FILLS_IN}"),
    "damaged": ("Damaged", _AGAIN),
    "not-an-image": ("Not an image", f"{_AGAIN} Or take them out of the dataset."),
    "unsupported": ("Refused by the reader", "Do what the message says, or convert them."),
    "missing": ("Missing", advice.for_cause("missing")),
    "inaccessible": ("Cannot be opened", "Check their permissions, links and storage."),
    "crash": ("Crashes its worker, and cannot be read", _AGAIN),
    "hang": ("Hangs its worker", f"{_AGAIN} If they are only slow, raise --timeout."),
    "label": ("Bad label", "Correct the label or the annotation that the message names."),
    "channels": ("Other channels than the rest", "Convert these, or keep them apart."),
    "kept-out": ("Kept out of training", "See `robustload report` and `release`."),
    "stopped": ("Loading stops", "Mend the files or the code that the message names."),
}
_WARNINGS = {
    "decoder-crash": (
        "Crashes or hangs a decoder",
        f"{_OUR_READER} robustload.DataLoader survives these; torch's loader does not.",
    ),
    "misread": ("Misread in silence by Pillow or torchvision", _OUR_READER),
    "refused": ("Refused by Pillow or torchvision", _OUR_READER),
    "low-bits": ("10 to 14 bits in a 16-bit container", _OWN_RANGE),
    "no-range": ("Float or signed values outside 0 to 1", _OWN_RANGE),
    "unpaired": ("Without a partner", "Add or rename the partner, or remove the file."),
    "repaired": ("Repaired on loading", "Check that the repair is what you want."),
    "empty-class": ("Class without a usable image", "Fill or remove the folder."),
    "shapes": ("Samples differ in shape or type", advice.for_cause("shape")),
    "changes": (
        "Loading a sample changes it",
        "__getitem__ or a transform edits what the dataset stores, as `boxes *= scale` does, so "
        "each epoch in one process sees other data. Copy the value before you edit it.",
    ),
    "generator": ("The dataset holds a random generator", "Seed it in each worker."),
    "passing": (
        "Failed once, and then loaded",
        "No sample is lost. If it recurs, check the storage and the memory: `robustload doctor`.",
    ),
    "leak": (
        "The same image in two splits",
        "Take the copy out of the validation or test split, or its score will be too good. "
        "--export DIR makes a project without the copies.",
    ),
    "missing-class": ("A class that a split lacks", "Split again, class by class."),
    "no-split": ("A split without images", "Correct its path, or fetch its images."),
    "pages": (
        "Pages of a TIFF are left out",
        'If the pages are channels or bands, read with page="all". Else choose one with page=.',
    ),
    "unchecked": ("Files that a scan cannot read itself", USE_FACTORY),
    "slow-rank": (
        "A slow rank",
        "The others wait for it. Compare its host's storage, cores and load with theirs.",
    ),
    "losing-rank": (
        "A rank that loses more samples",
        "Check its host's copy or mount of the data, or the shards that it alone reads.",
    ),
    "passed-over": ("Unreadable record, passed over", "Upgrade, or delete the record."),
}
_NOTES = {
    "rotated": (
        "Stored rotated or mirrored (EXIF)",
        "Give robustload's reader apply_exif_orientation=True. Its mask and box datasets do so.",
    ),
    "extension": ("Wrong extension", "Harmless: robustload goes by the content."),
    "duplicate": ("Exact duplicate", "Keep one of them."),
    "dark": ("Uses only the low 12 of 16 bits, unlike the rest", "Check their source."),
    "left-out": ("Not part of the dataset", "Nothing to do, unless they should be."),
    "notice": ("Said by the dataset as it opened", "Check that it is what you want."),
    "released": ("Crashed a worker, and is not in quarantine", "It is tried afresh."),
    "mended": ("Changed since the fault", "Nothing to do: they load again by themselves."),
}
CAUSES = {
    name: Cause(name, severity, title, fix)
    for severity, table in zip(SEVERITIES, (_ERRORS, _WARNINGS, _NOTES), strict=True)
    for name, (title, fix) in table.items()
}
OF_READERS = ("misread", "refused", "decoder-crash")
"""The causes that say how some reader fails on a file, whether or not the file is sound."""
TWO_LABELS = Cause(
    "duplicate", "warning", "One image under two labels", "Decide on its label, and keep one."
)
BROKEN_LINK = Cause(
    "missing", "error", "Broken link", "Restore or mount what these links point to, or remove them."
)
UNCHECKED_CASES = Cause("unchecked", "note", "A folder for each sample", USE_FACTORY)
UNCHECKED_MASKS = Cause(
    "unchecked", "warning", "Masks that are not checked", "Scan them with the command given."
)


def of_unreadable(cause: Cause) -> Cause:
    """A stock reader's trouble, for a file that our own reader is no cure for."""
    fix = "Replace these files: each is also listed under an error, which says what is wrong."
    return Cause(cause.name, cause.severity, f"{cause.title}; robustload refuses it", fix)


def without_loss(cause: Cause, why: str) -> Cause:
    """An error's cause as a warning, for a file whose fault costs no sample."""
    return Cause(cause.name, "warning", f"{cause.title}, but {why}", cause.fix)


_OF_A_FILE = ("truncated", "damaged", "not-an-image", "unsupported", "missing", "permission")
"""The loader's cause codes that blame a file."""
_DEATHS = {
    "crash": ("The worker died", _CRASHED),
    "hang": ("The worker hung", advice.for_cause("hang")),
    "killed": ("The worker was killed or stopped from outside", advice.for_cause("killed")),
}


def without_name(message: str, path: str | None) -> str:
    """A message from where it has named the file, for a finding that shows the file anyway."""
    return message.partition(f"{path!r}: ")[2] or message


def of_fault(kind: str, code: str, *, lost: bool) -> Cause:
    """The cause for a loader's fault, from the `kind` and the `cause` of its `Fault` or record."""
    fix, severity = advice.for_cause(code), SEVERITIES[not lost]
    fate = "" if lost else ", and the sample was rescued"
    if kind in ("crash", "hang"):
        title, fix = _DEATHS.get(code, _DEATHS[kind])
        return Cause(kind, severity, title + fate, fix)
    if kind in ("label", "shape"):
        title = "Bad label" if kind == "label" else "Shape unlike the other samples'"
        return Cause(kind, severity, title, fix)
    if lost and code in _OF_A_FILE:
        return CAUSES["inaccessible" if code == "permission" else code]
    return Cause("exception", severity, f"Raised an exception{fate}", fix)
