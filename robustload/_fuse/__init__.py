"""Runs a torchvision `Compose` by a faster route, in workers, with the same bits.

| module | job |
| --- | --- |
| `finding` | Whether a dataset has a `Compose`. |
| `compose` | The loop that stands in for that of `Compose`, and the steps that it knows. |
| `lazy_image` | An image that notes crops, flips and a resize, and then does them in one pass. |
| `padded_crop` | `RandomCrop` with padding, without the padded image. |
| `tables` | Conversion to a tensor and normalisation, as a table of 256 values a channel. |
| `kernel`, `machine_code`, `pixels` | The loops over pixels, their compilation and their calls. |
| `proof` | The kernel against the installed Pillow, before it is used. |
| `route` | Which route this process takes, and the checks of real samples. |

A program that has no `Compose` imports only this module and `finding`.
"""

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

from robustload._cache import deferred
from robustload._fuse.finding import V1, V2, has_compose, is_own
from robustload._import_hook import ImportHook


def prepare(dataset: object) -> str | None:
    """In the main process, before workers start: compile, load and prove the kernel, if there is a
    `Compose` to use it, and then describe the route. Forked workers inherit the kernel, and others
    find it compiled."""
    if not has_compose(dataset):
        return None
    from robustload._fuse import compose  # noqa: F401

    return describe()


def describe() -> str:
    """The route that a `Compose` takes on this machine. This compiles the kernel if need be."""
    from robustload._fuse.route import route

    route.start(may_compile=True)
    return route.description


def status() -> str | None:
    """The route that this worker takes, or `None` if no `Compose` has run here."""
    module = sys.modules.get(f"{__name__}.route")
    status: str | None = getattr(getattr(module, "route", None), "status", None)
    return status


def activate() -> None:
    """In a worker: fuse every `Compose` from now on, also if torchvision is imported later."""
    _hook.install()
    _patch()


def _patch() -> None:
    """A method that the program has replaced stays."""
    for module, method in ((V1, "__call__"), (V2, "forward")):
        compose: Any = getattr(sys.modules.get(module), "Compose", None)
        if compose is not None and is_own(original := getattr(compose, method), "torchvision"):
            setattr(compose, method, _fused(original, many=module == V2))
            deferred.switch_on()


def _fused(original: Callable[..., Any], many: bool) -> Callable[..., Any]:
    from torch.compiler import is_compiling

    run: Any = None

    @wraps(original)
    def fused(self: Any, *inputs: Any, **named: Any) -> Any:
        nonlocal run
        usual = (inputs and self.transforms) if many else len(inputs) == 1
        if named or not usual or is_compiling():
            return original(self, *inputs, **named)
        if run is None:
            from robustload._fuse.compose import run
        return run(self.transforms, inputs)

    return fused


_hook = ImportHook(_patch, (V1, V2))
