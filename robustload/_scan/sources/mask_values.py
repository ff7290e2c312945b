"""The values in a scan's masks: the one `Mask` that fits them, and the masks that it refuses."""

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from robustload._faults.types import LabelError
from robustload._labels.inference import Summary, fitting_mask
from robustload._labels.mask import Mask
from robustload._scan.findings import Findings
from robustload._scan.listening import captured_repairs
from robustload._scan.sources.base import MOST_VALUES


class _Content(NamedTuple):
    """All that a spec's verdict on one mask depends on. Most masks share theirs with others."""

    values: tuple[Any, ...]
    has_nan: bool


class MaskValues:
    def __init__(self) -> None:
        self._all = Summary()
        self._plain = Summary()
        """Of the masks that some spec fits when each is taken alone."""
        self._presence = Counter[object]()
        self._contents: dict[str, _Content] = {}
        self._spec: Mask | None = None
        self._verdicts: dict[_Content, list[str] | LabelError] = {}

    def add(self, path: str, summary: Summary) -> None:
        self._all.merge(summary)
        if _spec_for(summary) is not None:
            self._plain.merge(summary)
        if len(self._presence) < MOST_VALUES:
            self._presence.update(summary.values.keys())
        self._contents[path] = _Content(tuple(sorted(summary.values)), summary.missing > 0)

    def tally(self, findings: Findings) -> None:
        for value, pixels in self._all.values.most_common(MOST_VALUES):
            if value in self._presence:
                findings.tallies["masks_per_value"][str(value)] = self._presence[value]
            findings.tallies["pixels_per_value"][str(value)] = pixels

    def choose_spec(self, fit: Callable[[Summary], Mask]) -> Mask:
        """The spec for the masks, less a few odd ones, such as blurred. Raises `LabelError`."""
        few_are_odd = _spec_for(self._all) is None and 2 * self._plain.count > self._all.count
        self._spec = fit(self._plain if few_are_odd else self._all)
        return self._spec

    def classes_of(self, path: str) -> list[str] | LabelError:
        """The raw values of a mask's classes, or the error with which the spec refuses the mask."""
        content = self._contents[path]
        if self._spec is not None and content not in self._verdicts:
            self._verdicts[content] = _verdict(self._spec, content)
        return self._verdicts.get(content, [])


def _spec_for(summary: Summary) -> Mask | None:
    try:
        return fitting_mask(summary)
    except LabelError:
        return None


def _verdict(spec: Mask, content: _Content) -> list[str] | LabelError:
    """Try the spec on a mask that has two pixels by two of each value."""
    pixels = np.array(content.values or [np.nan]).T[..., None, :].repeat(2, -2).repeat(2, -1)
    if content.has_nan:
        pixels = np.concatenate([pixels, np.full_like(pixels, np.nan, float)], axis=-2)
    try:
        with captured_repairs():
            ids = spec(pixels).unique().tolist()
    except LabelError as error:
        return error
    raws = spec._raw_classes()
    return [str(raws[id_]) for id_ in ids if 0 <= id_ < len(raws)]
