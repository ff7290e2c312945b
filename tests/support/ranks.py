"""Run a function on real ranks, which are forked and joined by gloo."""

import datetime
import os
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist


def on_ranks(count, work):
    """What `work(rank)` returns on each."""

    def main(rank):
        torch.set_num_threads(1)
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        wait = datetime.timedelta(seconds=60)
        dist.init_process_group("gloo", f"file://{folder}/meet", wait, count, rank)
        torch.save(work(rank), Path(folder, str(rank)))
        dist.barrier()

    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(main, nprocs=count, start_method="fork")
        return [torch.load(Path(folder, str(rank)), weights_only=False) for rank in range(count)]
