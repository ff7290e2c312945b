"""A program that uses only cuda:1, from a thread that starts its work when the main one has ended.
It ends with a loader in mid-epoch."""

import threading

import torch
from support.cuda import Moves, contexts

from robustload import DataLoader

unfinished = []


def collate(samples):
    return torch.tensor(samples), Moves(torch.ones(2))


def count(**options):
    return len(list(DataLoader(range(8), 2, collate_fn=collate, **options)))


def train():
    threading.main_thread().join()
    counts = [
        count(num_workers=workers, device="cuda:1", pin_memory=pin)
        for workers in (0, 1)
        for pin in (False, True)
    ]
    torch.cuda.set_device(1)
    print("batches:", [*counts, count(num_workers=1, pin_memory=True)])
    print("contexts:", contexts())
    unfinished.append(iter(DataLoader(range(99), num_workers=1, device="cuda")))
    next(unfinished[0])
    print("threads of the user's operations:", torch.get_num_threads())


if __name__ == "__main__":
    torch.multiprocessing.set_start_method("fork")
    torch.set_num_threads(3)
    threading.Thread(target=train).start()
