"""From the stored sample type to the one that was asked for.

The scale comes from the format or from `value_range`, never from the image's own values, and
nothing is clipped unless `value_range` says where.
"""

from typing import Literal, NamedTuple

import numpy as np

from robustload._faults import trace
from robustload._images import dataset_depth
from robustload._images.color import cast
from robustload._images.source import label, refusal
from robustload._images.types import Array, Decoded

_WHITE = {1: 255, 2: 65535}


class DatasetRange(NamedTuple):
    """A dataset's `value_range`. Unlike the range of one read, it leaves 8-bit images alone."""

    value_range: tuple[float, float] | None
    source: Literal["given", "decided", "unknown"]
    """The user gave it, a sample of the deep images decided it, or the sample had none."""

    def for_image(self, decoded: Decoded) -> tuple[float, float] | None:
        """The range for one image. One that the decision has not foreseen is judged alone."""
        header, decided = decoded.header, self.value_range
        if not dataset_depth.is_deep(header):
            return None
        if self.source == "given" or (self.source == "decided" and decided is None):
            return decided
        if header.kind == "u" and header.peak < 65535:
            return None
        if decided and header.kind == "u" and decoded.pixels.max() <= decided[1]:
            return decided
        facts = dataset_depth.measure(decoded.pixels, header, decoded.path)
        if decided and header.kind != "f" and max(facts.high, -facts.low) <= 2 * decided[1]:
            if header.kind == "u" or facts.low < 0 or facts.high > decided[1]:
                message = f"values outside the dataset's range, {decided}, were clipped"
                trace.repaired(message, decoded.path, kind="error", cause="clipped")
            return decided
        alone = dataset_depth.decide([facts])
        if alone.action == "stop":
            raise refusal(decoded.path, f"it is unlike the dataset's other images. {alone.problem}")
        return alone.value_range


def white_of(dtype: np.dtype[np.generic]) -> int:
    """The value of white in delivered pixels."""
    return 1 if dtype.kind == "f" else _WHITE[dtype.itemsize]


def convert(
    pixels: Array,
    decoded: Decoded,
    dtype: np.dtype[np.generic],
    value_range: tuple[float, float] | None,
) -> Array:
    """The expanded pixels of `decoded` as uint8, uint16 or floats from 0 to 1."""
    peak = decoded.peak if pixels.dtype.kind == "u" else 1
    if value_range is None:
        if pixels.dtype.kind != "u":
            _require_unit_range(pixels, decoded.path)
        return rescale(pixels, peak, dtype)
    low, high = value_range
    narrow = dtype == np.float32 and pixels.itemsize <= 2
    unit: Array = pixels.astype(np.float32 if narrow else np.float64)
    if pixels.dtype.kind == "f" and np.isnan(unit).any():
        problem = "it holds NaN; pass dtype=None to get the values as they are stored"
        raise refusal(decoded.path, problem)
    unit -= low
    unit /= high - low
    if decoded.header.transparent:
        unit[..., -1] = pixels[..., -1] / peak
    return rescale(unit.clip(0, 1, out=unit), 1, dtype)


def rescale(pixels: Array, peak: int, dtype: np.dtype[np.generic]) -> Array:
    """Values from 0 to `peak` on the full range of `dtype`, rounded."""
    white = white_of(dtype)
    if peak == white and pixels.dtype == dtype:
        return pixels
    if dtype.kind == "f":
        floats = pixels.astype(dtype)
        floats /= float(peak)  # numpy takes longer to look at an int
        return floats
    if (peak, white) == (65535, 255):
        shifted = np.minimum(pixels, 65535 - 128)
        shifted += 128
        shifted //= 257
        return shifted.astype(dtype)
    return cast(np.multiply(pixels, white, dtype=np.float64) / peak, dtype)


def _require_unit_range(pixels: Array, path: str | None) -> None:
    low, high = pixels.min(), pixels.max()
    if not 0 <= low <= high <= 1:
        holds = "NaN among its values" if np.isnan(low) else f"values from {low:g} to {high:g}"
        raise refusal(
            path,
            f"it is {pixels.dtype} with {holds}, and the format does not say what is black and "
            "white. Pass value_range=(low, high), the same for the whole dataset, or use "
            "read_image with dtype=None to get the values as they are stored",
        )


def warn_if_dark(pixels: Array, decoded: Decoded) -> None:
    """Warn if the expanded pixels of `decoded` use so few of their bits that uint8 loses them."""
    peak, path = decoded.peak, decoded.path
    if pixels.dtype.kind != "u" or peak < 65535:
        return
    pixels = pixels[..., :-1] if decoded.header.transparent else pixels
    # A bright pixel in the middle settles it without a pass over the image.
    if pixels.item(pixels.size // 2) <= peak >> 4 and 0 < (high := int(pixels.max())) <= peak >> 4:
        bits = max(high.bit_length(), 12)
        trace.warn_once(
            "low bits",
            f"robustload: {label(path)} has {peak.bit_length()} bits but uses only the low {bits} "
            f"bits (its largest value is {high}), so as uint8 it is nearly black. Pass "
            f"value_range=(0, {2**bits - 1}), or dtype=torch.float32 to keep every bit.",
        )
