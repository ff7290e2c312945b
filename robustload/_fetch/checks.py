"""Check a sample that has loaded: its labels, and that its numbers are finite."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from robustload import _tree
from robustload._faults.event import FaultEvent
from robustload._faults.types import LabelError
from robustload._fetch.read_context import Mode, ReadContext
from robustload._fetch.sample_loader import Failed, Loaded, loss_from
from robustload._fetch.workspace import Workspace


def check(workspace: Workspace, index: Any, sample: Any) -> Loaded | Failed:
    """The sample with its labels in their final form, or the reason why it is lost."""
    config, notes = workspace.config, []
    if config.checker is not None:
        try:
            with ReadContext(workspace, Mode.PLAIN, lambda: index) as context:
                sample = config.checker.check(sample)
        except LabelError as error:
            return Failed(loss_from(workspace, index, error))
        notes = context.take_notes()
    if config.check_finite:
        for field, leaf in _tree.leaves(sample, Mapping):
            if not _is_finite(leaf):
                message = f"{_tree.name(field)} holds NaN or infinity"
                return Failed(FaultEvent(index, "non-finite", "skipped", message))
    return Loaded(sample, notes)


def _is_finite(leaf: Any) -> bool:
    if isinstance(leaf, float):
        return math.isfinite(leaf)
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind not in "fc" or bool(np.isfinite(leaf).all())
    if not isinstance(leaf, torch.Tensor) or not (leaf.is_floating_point() or leaf.is_complex()):
        return True
    values = leaf.detach()
    values = values.coalesce().values() if values.is_sparse else values
    values = values.float() if values.itemsize == 1 else values
    # A sum is several times quicker than `isfinite`, but can overflow.
    return bool(values.sum().isfinite() or values.isfinite().all())
