"""Find NaN and infinity in a sample."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from robustload import _tree


def field_that_is_not(sample: Any) -> str | None:
    """The name of the first field that is not finite."""
    fields = (field for field, leaf in _tree.leaves(sample, Mapping) if not _is_finite(leaf))
    return next(map(_tree.name, fields), None)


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
