import multiprocessing
import os
import runpy
import signal
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

_LIKE_MACOS = Path(__file__).parent / "platform" / "like_macos"


def pytest_addoption(parser):
    parser.addoption("--long-soak", action="store_true", help="a million samples, 1000 faults")
    parser.addoption("--soak-seed", type=int, default=0)
    parser.addoption("--model-cases", type=int, default=15, help="random programs to compare")
    parser.addoption("--like-macos", action="store_true", help="on Linux, do without its extras")
    parser.addoption(
        "--start-method",
        choices=multiprocessing.get_all_start_methods(),
        help="default: fork on Linux, which is quickest, and spawn elsewhere",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "needs(*abilities): see support/system.py for the names")
    # A shell's background job ignores Ctrl-C, and the programs that tests start would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    method = "fork" if sys.platform == "linux" else "spawn"
    if config.getoption("--like-macos"):
        method = "spawn"
        if "ROBUSTLOAD_TEST_LIKE_MACOS" not in os.environ:  # else it came with the interpreter
            os.environ["PYTHONPATH"] = str(_LIKE_MACOS)
            runpy.run_path(str(_LIKE_MACOS / "sitecustomize.py"))
    multiprocessing.set_start_method(config.getoption("--start-method") or method, force=True)


def pytest_collection_modifyitems(items):
    from support.system import lacks  # only now, after `--like-macos` has had its effect

    for item in items:
        for mark in item.iter_markers("needs"):
            for reason in filter(None, map(lacks, mark.args)):
                item.add_marker(pytest.mark.skip(reason=reason))


def pytest_generate_tests(metafunc):
    if "model_seed" in metafunc.fixturenames:
        rare = {1011, 1112, 2303, 2938}  # kinds of case that few seeds draw
        seeds = rare.union(range(metafunc.config.getoption("--model-cases")))
        metafunc.parametrize("model_seed", sorted(seeds))


@pytest.fixture(scope="session")
def shared_data():
    """The folder of real images and annotations that lies beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip(f"the real-data folder {folder} is absent")
    return folder


@pytest.fixture(autouse=True)
def _no_inherited_quarantine(monkeypatch):
    monkeypatch.delenv("ROBUSTLOAD_QUARANTINE_DIR", raising=False)
