"""Which route this process takes through a `Compose`, and the checks that can end the fused one."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from robustload._faults import classify, trace
from robustload._fuse import machine_code, proof
from robustload._fuse.pixels import Kernel

_T = TypeVar("_T")
_NOTHING_KNOWN = "Compose runs as it is: so far it has had no step or input that can be fused."


class Route:
    def __init__(self) -> None:
        self.kernel: Kernel | None = None
        self.description = ""
        """A sentence on the route, once it is chosen."""
        self.status: str | None = None
        """The same, once a `Compose` has run."""
        self.is_off = False
        self._uses: dict[object, int] = {}

    def start(self, may_compile: bool) -> None:
        """Choose the route. Workers do not compile, since that would look like a slow sample."""
        if self.description:
            return
        try:
            self.kernel = proof.proven(machine_code.load(may_compile))
            self.description = "Compose is fused, with the compiled kernel."
        except Exception as error:
            why = error if isinstance(error, machine_code.NoKernel) else classify.describe(error)
            self.description = f"Compose is fused without the kernel, so Pillow resizes: {why}."

    def begin(self) -> None:
        """Call before the first `Compose` runs."""
        self.start(may_compile=False)
        self.status = _NOTHING_KNOWN

    def checked(self, kind: object, fused: _T, ordinary: Callable[[], _T]) -> _T:
        """Gives `fused`, but compares the 1st, 16th, 256th, ... result of each kind with what the
        ordinary code gives. After a difference, only the ordinary code runs."""
        count = self._uses[kind] = self._uses.get(kind, 0) + 1
        if count.bit_count() > 1 or count.bit_length() % 4 != 1:
            return fused
        if _contents(fused) == _contents(expected := ordinary()):
            self.status = self.status if self.is_off else self.description
            return fused
        self.is_off = True
        self.status = "Compose runs as it is: a fused sample differed from the ordinary one."
        trace.warn_once("fuse", f"robustload: {self.status} Pass fuse=False, and report this.")
        return expected


def _contents(value: Any) -> tuple[object, ...]:
    if not isinstance(value, torch.Tensor):
        return value.mode, value.size, value.info.keys(), value.tobytes()
    flat = value.as_subclass(torch.Tensor).contiguous().view(-1).clone().view(torch.uint8)
    return type(value), value.dtype, value.shape, value.stride(), flat.numpy().tobytes()


route = Route()
