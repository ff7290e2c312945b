"""A job for two ranks, of which the second meets more bad files than it may lose."""

from pathlib import Path

import torch
from support.frameworks import RANK, Pictures, loss_of, tiny_model, write_pictures
from torch.utils.data import DistributedSampler

from robustload import DataLoader

if __name__ == "__main__":  # from Python 3.14, a worker imports this file
    torch.distributed.init_process_group("gloo")
    data = Pictures(write_pictures(Path(f"pictures-{RANK}"), corrupt=(9, 17)), segfault=None)
    sampler = DistributedSampler(data, shuffle=False)
    model = torch.nn.parallel.DistributedDataParallel(tiny_model())
    for batch in DataLoader(data, 4, sampler=sampler, num_workers=1, max_bad=1):
        loss_of(model, batch).backward()
    print("epoch finished", flush=True)
