"""Refuse a set of masks in which a value, or a class, does not mean the same throughout."""

from robustload._faults.types import LabelError
from robustload._labels.arrays import in_order
from robustload._labels.mask import Mask
from robustload._labels.summary import Summary

Colour = tuple[int, ...]


def require_one_meaning(summary: Summary) -> None:
    """Raise an error that names two masks and the choices, if the masks are not stored alike."""
    styles = {style: _name(file) for style, file in summary.styles.items()}
    if problem := _about_colours(summary, styles) or _about_white(summary, styles):
        raise LabelError(f"the masks are not stored alike: {problem}")


def _about_colours(summary: Summary, styles: dict[str, str]) -> str:
    entries = sorted((*_entry(key), _name(file)) for key, file in summary.palette.items())
    indices = {index for index, _, _ in entries}
    plain = summary.values.keys() - indices

    def by_colour() -> str:
        others = in_order(value if isinstance(value, tuple) else (value,) * 3 for value in plain)
        colours = list(dict.fromkeys([*(colour for _, colour, _ in entries), *others]))
        spec = f"labels={Mask(colours)!r}" if len(colours) <= 256 else "them in a Mask"
        return f"Save them alike or, if the colours are the classes, pass {spec}."

    first: dict[int, tuple[Colour, str]] = {}
    for index, colour, file in entries:
        earlier, other = first.setdefault(index, (colour, file))
        if earlier != colour:
            void = 255 if 255 in indices and 254 not in indices else None
            spec = Mask(max(indices - {void}, default=0) + 1, ignore_index=void)
            return (
                f"index {index} is {earlier} in {other} and {colour} in {file}. {by_colour()} "
                f"If the indices are, pass labels={spec!r}."
            )
        if len(set(colour)) == 1 and colour[0] in plain and colour[0]:
            other = styles.get("plain", "another")
            return f"{file} has index {index} for the grey {colour[0]} of {other}. {by_colour()}"
    if "colours" in styles and (other := styles.get("palette") or styles.get("ids", "")):
        choice = by_colour() if "palette" in styles else "Save them alike."
        return f"{styles['colours']} holds colours, and {other} holds ids. {choice}"
    return ""


def _about_white(summary: Summary, styles: dict[str, str]) -> str:
    """White is the void beside ids only if some mask has both."""
    if not {"ids", "white"} <= styles.keys() or "other" in styles:
        return ""
    white = int(summary.high)
    problem = f"{styles['ids']} holds ids, and {styles['white']} holds 0 and {white}."
    if summary.values.keys() <= {0, 1, white}:
        merged = Mask({0: 0, 1: 1, white: 1})
        problem += f" If 1 and {white} both mark the object, pass labels={merged!r}."
    else:
        problem += " Save them alike."
    if not summary.lossy:
        void = Mask(max(summary.values.keys() - {white}) + 1, ignore_index=white)
        problem += f" If {white} marks pixels to leave out, pass labels={void!r}."
    return problem


def _entry(key: str) -> tuple[int, Colour]:
    index, *colour = map(int, key.split())
    return index, tuple(colour)


def _name(file: str) -> str:
    return repr(file) if file else "one mask"
