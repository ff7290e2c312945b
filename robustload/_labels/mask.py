"""`Mask`: every pixel that comes out is an id, by a rule that is the same for all masks."""

import math
from typing import Any, Self

import numpy as np
import torch
from PIL import Image

from robustload._faults import trace
from robustload._labels.advice import INFER, about_form, about_ids
from robustload._labels.arrays import InvalidLabel, as_planes, is_tv_tensor, listing, plain
from robustload._labels.lookup import Lookup
from robustload._labels.patterns import Blur, find_blur, find_scale, find_void, rescaled, slack_for
from robustload._labels.spec import TableSpec
from robustload._labels.summary import Summary
from robustload._labels.table import ClassesArgument, Table

NEAREST = (
    "Resize masks with nearest neighbour (InterpolationMode.NEAREST_EXACT, "
    "Image.Resampling.NEAREST or cv2.INTER_NEAREST)"
)


class Mask(TableSpec):
    """Segmentation masks, delivered as int64 `H×W`.

    `classes` is a count, the raw values in id order (`[0, 255]`, RGB triples) or `{raw: id}`.
    Values are first multiplied by `scale` (255 undoes `ToTensor`), then snapped to the nearest
    class within `tolerance`, which counts as a repair. `ignore_index` is delivered unchanged.
    """

    __module__ = "robustload"

    def __init__(
        self,
        classes: ClassesArgument = None,
        *,
        ignore_index: int | None = None,
        scale: float | None = None,
        tolerance: float = 0,
    ) -> None:
        self._table = table = Table(classes, ignore_index)
        kinds = {type(raw) for raw in table.mapping or ()}
        if str in kinds or (tuple in kinds and len(kinds) > 1):
            raise TypeError(
                "the classes of a Mask are the values that its pixels hold: all numbers or all "
                "RGB triples. If the pixels are ids already, pass the number of classes."
            )
        if scale is not None and not 0 < scale < math.inf:
            raise ValueError(f"scale must be above 0, not {scale!r}")
        if not 0 <= tolerance < math.inf:
            raise ValueError(f"tolerance must be 0 or more, not {tolerance!r}")
        self._scale: float | None = None if scale in (None, 1) else plain(scale)
        self._tolerance: float = plain(tolerance)

    def _arguments(self) -> dict[str, Any]:
        options = {"scale": self._scale, "tolerance": self._tolerance}
        return super()._arguments() | {name: value for name, value in options.items() if value}

    def _for_output(self) -> Self:
        return self._replace(classes=self._table.count, scale=None, tolerance=0)

    def _convert(self, label: Any) -> Any:
        colours = self._table.colours
        palette = isinstance(label, Image.Image) and label.mode == "P"
        values = as_planes(label.convert("RGB") if colours and palette else label)
        if colours and values.ndim == 2:
            values = np.broadcast_to(values, (3, *values.shape))
        if values.shape[:-2] != ((3,) if colours else ()):
            raise InvalidLabel(f"the mask has {len(values)} channels that differ")
        scale = self._scale
        if values.dtype == np.bool_:
            # A 1-bit image is read as booleans, but stands for black and white.
            white = colours or (self._table.holds([255]) and not self._table.holds([1]))
            scale = 255 if white else None
        slack = slack_for((scale or 1) * (5 if values.dtype == np.float16 else 1))
        ids, snapped = Lookup(self._table, slack, scale, self._tolerance)(values)
        if snapped:
            trace.repaired(f"{snapped} pixel(s) of the mask were snapped to the nearest class")
        mask = torch.from_numpy(ids)
        return mask.as_subclass(type(label)) if is_tv_tensor(label, "Mask") else mask

    def _advise(self, summary: Summary) -> str:
        if advice := about_form(summary):
            return advice
        if summary.form != "mask":
            return "For one id to a sample, or ids in any other shape, use Classes."
        scale, whole = self._best_scale(summary)
        spec = self._replace(scale=scale)
        if blur := find_blur(whole or summary):
            return spec._about_blur(blur)
        if whole is None:
            return (
                f"The targets are not class ids, and no scale makes them whole. {NEAREST}, and do "
                "not normalise them. For soft targets use labels=Binary() or labels=Values()."
            )
        rest = about_ids(spec, whole, mask=True)
        if scale == self._scale:
            return rest
        if scale is None:
            return f"The masks need no scale. {rest or f'Use labels={spec!r}.'}"
        cause = f"they look divided by {scale}" + ", as ToTensor leaves them" * (scale == 255)
        rest = f"Multiply them back. {rest}" if rest else f"Use labels={spec!r}."
        return f"The targets are not class ids: {cause}. {rest}"

    def _best_scale(self, summary: Summary) -> tuple[float | None, Summary | None]:
        """The scale under which the values are this spec's classes, or else at least whole."""
        table = self._table
        scales: list[float | None] = [self._scale, None]
        if "f" in summary.kinds and summary.high <= 1:
            scales += [255, *([table.count - 1, table.count] if table.count else [])]
        scales.append(found := find_scale(summary) if "f" in summary.kinds else None)
        options = {s: whole for s in scales if s != 0 and (whole := rescaled(summary, s))}
        for scale, whole in options.items():
            if table.holds(whole.values):
                return scale, whole
        for scale, whole in options.items():
            if table.holds(whole.values.keys() - {find_void(whole.values)}):
                return scale, whole
        scale = None if None in options else found
        return scale, options.get(scale)

    def _about_blur(self, blur: Blur) -> str:
        levels = listing(blur.levels)
        if blur.tolerance is None:
            return (
                f"The masks look interpolated, or heavily compressed: their areas hold {levels}, "
                f"and their edges many other values. {NEAREST}, and save them as PNG."
            )
        fixed = self._replace(tolerance=blur.tolerance)
        if not self._table.holds(blur.levels):
            fixed = fixed._replace(classes=blur.levels, ignore_index=None)
        return (
            f"The masks look saved as JPEG: their values scatter around {levels}. "
            f"Use labels={fixed!r}. {INFER}"
        )
