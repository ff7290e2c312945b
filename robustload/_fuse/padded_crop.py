"""`RandomCrop` with a constant padding, as one paste. On small images, making the padded image and
the calls around it take longer than all the other steps together."""

from typing import Any

from PIL import Image, ImageOps

from robustload._fuse.lazy_image import LazyImage, is_plain
from robustload._fuse.route import route


def apply(step: Any, image: Any) -> Any:
    """What a v1 or v2 `RandomCrop` that pads gives for a real image."""
    is_v2 = "_fill" in vars(step)
    if not (_is_usual(step, is_v2) and type(image) is Image.Image and is_plain(image)):
        return step(image)
    (width, height), (new_height, new_width) = image.size, step.size
    pad = step.padding[0] if is_v2 else step.padding
    padded_size = width + 2 * pad, height + 2 * pad
    fits = 0 < new_width <= padded_size[0] and 0 < new_height <= padded_size[1]
    limit = Image.MAX_IMAGE_PIXELS or new_width * new_height
    if not fits or new_width * new_height > limit or image.palette or "transparency" in image.info:
        return step(image)
    if is_v2:
        drawn = step.make_params([image])
        top, left = drawn["top"], drawn["left"]
    else:
        (padded := LazyImage(image))._size = padded_size
        top, left, _, _ = step.get_params(padded, step.size)
    fill = (step.fill,) * 3 if image.mode == "RGB" else step.fill
    core = Image.core.fill(image.mode, (new_width, new_height), fill)  # type: ignore[attr-defined]
    core.paste(image.im, (pad - left, pad - top, pad - left + width, pad - top + height))
    out = Image.Image()._new(core)
    box = left, top, left + new_width, top + new_height
    return route.checked("padding", out, lambda: ImageOps.expand(image, pad, fill).crop(box))


def _is_usual(step: Any, is_v2: bool) -> bool:
    """The same positive padding on all sides, in one level of grey."""
    padding = step.padding
    if is_v2:  # it has a number for each side, and its own copy of the fill
        if not (padding and padding == padding[:1] * 4 and step._fill == {"others": step.fill}):
            return False
        padding = padding[0]
    whole = type(padding) is type(step.fill) is type(step.size[0]) is type(step.size[-1]) is int
    return whole and padding > 0 and 0 <= step.fill < 256 and step.padding_mode == "constant"
