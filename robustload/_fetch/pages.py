"""Ordinary memory for a large batch, on huge pages where Linux gives them on request.

Most of the time of stacking into fresh memory goes to its page faults, and huge pages have a
five-hundredth as many. numpy asks for them in the same way, and from the same size.
"""

import ctypes
import mmap

import torch

LARGE = 1 << 22
_HUGE_PAGES = getattr(mmap, "MADV_HUGEPAGE", None)
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def empty(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    if _HUGE_PAGES is not None:
        skipped = -tensor.data_ptr() % mmap.PAGESIZE
        _madvise(tensor.data_ptr() + skipped, tensor.nbytes - skipped, _HUGE_PAGES)
    return tensor
