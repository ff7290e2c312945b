"""The loop that stands in for that of a `Compose`, and the steps that it knows.

Crops, flips and resizes run on a `LazyImage`. A run of steps that treat each value alone goes to
`tables`. Any other step gets a real image or tensor. Nothing is remembered about a `Compose` or
written to it, so one that is edited is followed at once.
"""

import sys
from collections.abc import Iterable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch.nn.modules import module as torch_modules

from robustload._fuse import padded_crop, tables
from robustload._fuse.finding import is_own
from robustload._fuse.lazy_image import LazyImage, is_plain, real
from robustload._fuse.route import route

_FIXED = {"Resize", "CenterCrop"}
_GEOMETRY = _FIXED | {
    "RandomCrop",
    "RandomResizedCrop",
    "RandomHorizontalFlip",
    "RandomVerticalFlip",
}
_BY_VALUE = {"ToTensor", "PILToTensor", "ToImage", "ToPureTensor"}
_BY_VALUE |= {"ToDtype", "ConvertImageDtype", "Normalize"}
_METHODS = ("__call__", "forward", "transform", "get_params", "make_params", "_compiled_call_impl")
_FUNCTIONS = {"to_tensor", "pil_to_tensor", "to_image", "to_dtype", "convert_image_dtype"}
_FUNCTIONS |= {"normalize", "pad", "crop"}
"""Those whose calls the fused route leaves out."""
_NUMBERS = {float, int, np.float32, np.float64}


def run(steps: Iterable[Any], inputs: tuple[Any, ...]) -> Any:
    if route.status is None:
        route.begin()
    if len(inputs) > 1:
        return _run_on_several(steps, inputs)
    value, waiting, settings, is_fixed = inputs[0], [], [], True
    for step in steps:
        name = _known_name(step)
        if is_fixed and name not in _FIXED:
            is_fixed = name not in _GEOMETRY  # such a step may only call `convert`
            _keep(value)
        if name in _BY_VALUE and (setting := _setting(step, name)) is not None:
            waiting.append(step)
            settings.append(setting)
            continue
        if waiting:
            value, waiting, settings = tables.apply(waiting, tuple(settings), value), [], []
        if _pads(step, name):
            value = padded_crop.apply(step, real(value))
        else:
            value = step.forward(_lazy(value)) if name in _GEOMETRY else step(real(value))
    if is_fixed:
        _keep(value)
    return tables.apply(waiting, tuple(settings), value) if waiting else real(value)


def _keep(value: Any) -> None:
    if type(value) is LazyImage:
        value.keep()


def _run_on_several(steps: Iterable[Any], inputs: Any) -> Any:
    """As v2 takes an image and its target. What a step does to one may depend on the others."""
    for step in steps:
        name = _known_name(step)
        inputs = step(*map(_lazy if name in _GEOMETRY and not _pads(step, name) else real, inputs))
    is_lazy = type(inputs) is tuple and LazyImage in map(type, inputs)
    return tuple(map(real, inputs)) if is_lazy else inputs


def _lazy(value: Any) -> Any:
    return LazyImage(value) if is_plain(value) else value


def _pads(step: Any, name: str) -> bool:
    return name == "RandomCrop" and (step.padding is not None or step.pad_if_needed)


def _known_name(step: Any) -> str:
    """The name of a step's class, if that is torchvision's own and nothing watches the step."""
    kind: Any = type(step)
    if not (name := _name_in_torchvision(kind)) or route.is_off:
        return ""
    own = vars(step)
    hooks = torch_modules._global_forward_hooks or torch_modules._global_forward_pre_hooks
    if hooks or own.get("_forward_hooks") or own.get("_forward_pre_hooks"):
        return ""
    return name if own.keys().isdisjoint(_METHODS) else ""


@cache
def _name_in_torchvision(kind: type) -> str:
    """Empty also if the program has replaced code that such steps run."""
    if not kind.__module__.startswith("torchvision.transforms."):
        return ""
    owners = [one for one in kind.__mro__ if one not in (torch.nn.Module, object)]
    code = [vars(owner).get(name) for owner in owners for name in _METHODS]
    for module in ("torchvision.transforms.functional", "torchvision.transforms.v2.functional"):
        code += [getattr(sys.modules.get(module), name, None) for name in _FUNCTIONS]
    own = all(is_own(getattr(one, "__func__", one), "torchvision") for one in filter(None, code))
    return kind.__name__ if own else ""


def _setting(step: Any, name: str) -> object:
    """All that tells what a step does to a value, or `None` if it may do more than that."""
    if name == "Normalize":
        mean, std = _numbers(step.mean), _numbers(step.std)
        return (type(step), mean, std, bool(step.inplace)) if mean and std else None
    if name in ("ToDtype", "ConvertImageDtype"):
        plain = type(step.dtype) is torch.dtype
        return (type(step), step.dtype, name == "ToDtype" and bool(step.scale)) if plain else None
    return type(step)


def _numbers(values: Any) -> tuple[float, ...] | None:
    """One for all channels, or one for each."""
    if type(values) is np.ndarray or (type(values) is torch.Tensor and not values.requires_grad):
        values = values.tolist()
    if type(values) not in (list, tuple):
        values = (values,)
    return tuple(values) if _NUMBERS.issuperset(map(type, values)) else None
