import multiprocessing
import os
import time

import pytest
import torch
from support.workers import NEW_PROCESS

from robustload import DataLoader

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("size", [24_000, 300_000])
@pytest.mark.parametrize("kind", ["tensors", "bytes"])
def test_prefetch_factor_batches_load_ahead_whatever_their_size(size, kind, tmp_path):
    class Rows:
        def __len__(self):
            return 100

        def __getitem__(self, index):
            (tmp_path / str(index)).touch()
            part = torch.zeros(size // 4, dtype=torch.uint8)
            return [part.clone() for _ in range(4)] if kind == "tensors" else bytes(size)

    context = "fork" if "fork" in multiprocessing.get_all_start_methods() else NEW_PROCESS
    arguments = {"num_workers": 1, "prefetch_factor": 32, "multiprocessing_context": context}
    batches = iter(DataLoader(Rows(), None, persistent_workers=True, **arguments))
    for expected in (32, 33):
        end = time.monotonic() + 60
        while len(os.listdir(tmp_path)) < expected and time.monotonic() < end:
            time.sleep(0.01)
        time.sleep(0.05)
        assert len(os.listdir(tmp_path)) == expected
        next(batches)
