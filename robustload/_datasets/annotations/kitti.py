"""KITTI: a line for each object, with its class, three numbers, and its corners in pixels."""

from robustload._datasets.annotations.documents import finite, rows
from robustload._datasets.annotations.geometry import Box
from robustload._datasets.annotations.model import BadBox, Parsed
from robustload._faults.types import LabelError
from robustload._tables import TextDecoder, fold, label_error, number, tidy

# The 2-D fields alone, all fields, and all fields with a score.
_NUMBERS = (7, 14, 15)


def looks_like(fields: list[str]) -> bool:
    """Whether a line is KITTI's rather than YOLO's, whose class is a number and values small."""
    if number(fields[0]) is None:
        return True
    return len(fields) - 1 in _NUMBERS and all((number(text) or 0) > 2 for text in fields[6:8])


def parse(path: str, decode: TextDecoder) -> Parsed:
    boxes, bad = [], []
    for line, fields in rows(decode.read(path)):
        where = f"{path}, line {line}"
        words = 1  # A class name may have spaces in it.
        while words < len(fields) and number(fields[words]) is None:
            words += 1
        name, numbers = tidy(" ".join(fields[:words])).strip('"'), fields[words:]
        if fold(name) == "dontcare":
            continue
        try:
            if len(numbers) not in _NUMBERS:
                raise label_error(
                    f"{where}: a KITTI line has a class name and 14 numbers, but this one has "
                    f"{name[:40]!r} and {len(numbers)} more field(s)."
                )
            boxes.append(Box(name, [finite(text, where) for text in numbers[3:7]], line))
        except LabelError as error:
            bad.append(BadBox(str(error), " ".join(fields)))
    return Parsed(boxes, bad=bad)
