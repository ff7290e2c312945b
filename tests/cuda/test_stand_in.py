"""Runs the other files of this folder on the CUDA stand-in, in processes of their own."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
# The frameworks come last, since a process that has imported them forks slowly.
FILES = [HERE / f"inside_{name}.py" for name in ("thread", "streams", "batches")]


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """Runs Python on the stand-in, and returns the lines that it prints."""
    stand_in = runpy.run_path(str(HERE / "stand_in.py"))
    if reason := stand_in["obstacle"]():
        pytest.skip(reason)
    environment = stand_in["build"](tmp_path_factory.mktemp("stand-in"))

    def run(*arguments):
        done = subprocess.run(
            [sys.executable, *arguments], env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.splitlines()

    return run


def test_the_promises_hold_on_torchs_cuda_allocators_and_streams(python):
    lines = python("-m", "pytest", "-xq", "-p", "no:cacheprovider", "--timeout=120", *FILES)
    if skipped := [line for line in lines if line.startswith("SKIPPED")]:
        pytest.skip(f"the rest passed; install the frameworks extra for {'; '.join(skipped)}")


def test_a_thread_that_outlives_the_main_one_trains_on_one_gpu_and_leaves_the_other_alone(python):
    assert python(HERE / "second_gpu.py") == [
        "batches: [4, 4, 4, 4, 4]",
        "contexts: [1]",
        "threads of the user's operations: 3",
    ]
