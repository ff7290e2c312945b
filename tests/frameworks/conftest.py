import pytest
import torch
from support.frameworks import RANK, RANKS, Pictures, from_all_ranks, write_pictures

from robustload._faults import trace


@pytest.fixture(scope="session")
def process_group():
    if RANKS > 1 and not torch.distributed.is_initialized():
        torch.distributed.init_process_group("gloo")


@pytest.fixture
def folder(process_group, tmp_path):
    """One folder for all ranks."""
    return from_all_ranks(tmp_path)[0]


@pytest.fixture
def paths(folder):
    return from_all_ranks(None if RANK else write_pictures(folder / "pictures"))[0]


@pytest.fixture
def faulty(paths):
    """One sample ends its process with a segfault, and one file is corrupt."""
    return Pictures(paths)


@pytest.fixture
def clean(folder):
    paths = None if RANK else write_pictures(folder / "clean", corrupt=())
    return Pictures(from_all_ranks(paths)[0], segfault=None)


@pytest.fixture
def stripped(monkeypatch, recwarn):
    """Gives this test's warnings about a stripped loader."""
    monkeypatch.setattr(trace, "_warned", set())
    return lambda: [str(one.message) for one in recwarn if "plain torch" in str(one.message)]
