"""Imported by the fork server, so that the workers that it forks find torch loaded."""

import os
from importlib import import_module

import numpy as np
import torch

from robustload import _platform

import_module("robustload._workers.worker_main")
_SERVER = os.getpid()


def _seed_afresh() -> None:
    """The server also forks the program's own processes, which would all draw the same numbers."""
    if os.getppid() == _SERVER:
        np.random.seed()
        torch.default_generator.seed()


_platform.after_each_fork(_seed_afresh)
