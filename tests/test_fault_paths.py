"""How much of the package a reader must open to follow one fault. `pytest -s` lists the files.

A file counts if the fault runs a function of it that a clean epoch does not, in any process.
"""

import ctypes
import inspect
import sys
import time
from pathlib import Path

import pytest
import torch

import robustload

PACKAGE = Path(robustload.__file__).parent


class Files:
    def __init__(self, folder, fault):
        self.paths, self.fault = [folder / str(index) for index in range(64)], fault
        for path in self.paths:
            path.write_text("x")

    def __len__(self):
        return len(self.paths)

    def sample_path(self, index):
        return str(self.paths[index])

    def __getitem__(self, index):
        if index == 21:
            self.fault()
        return torch.zeros(3), index % 2


def functions_run(folder, fault):
    folder.mkdir()
    trace, seen = folder / "trace", set()

    def note(frame, event, _):
        if event == "call" and (code := frame.f_code) not in seen:
            seen.add(code)
            if code.co_filename.startswith(str(PACKAGE)) and code.co_flags & inspect.CO_OPTIMIZED:
                with trace.open("a") as file:  # forked workers add to it too
                    print(Path(code.co_filename).relative_to(PACKAGE), code.co_qualname, file=file)

    options = {"multiprocessing_context": "fork", "quarantine_dir": folder / "quarantine"}
    loader = robustload.DataLoader(Files(folder, fault), 4, True, num_workers=1, **options)
    sys.setprofile(note)
    try:
        list(loader)
    finally:
        sys.setprofile(None)
    return set(trace.read_text().splitlines()), loader.fault_counts


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    """A slow sample gives the supervisor and the memory watch their turns."""
    folder = tmp_path_factory.mktemp("clean") / "data"
    return functions_run(folder, lambda: time.sleep(2.5))[0]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the trace follows workers through fork")
@pytest.mark.parametrize(
    ("fault", "most"),
    [(lambda: int("x"), 20), (lambda: ctypes.string_at(0), 31)],
    ids=["exception", "segfault"],
)
def test_a_fault_runs_through_few_files(fault, most, clean, tmp_path):
    (first, counts), (second, _) = (functions_run(tmp_path / name, fault) for name in "ab")
    files = sorted({line.split()[0] for line in (first & second) - clean})
    print(len(files), *files, sep="\n")
    assert counts == {"replaced": 1}
    assert "_faults/outcome.py" in files
    assert len(files) <= most
