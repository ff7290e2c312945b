import multiprocessing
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


# Many tests define their dataset inside a function, which only a forked worker can have.
multiprocessing.set_start_method("fork", force=True)


def pytest_addoption(parser):
    parser.addoption("--long-soak", action="store_true", help="a million samples, 1000 faults")
    parser.addoption("--soak-seed", type=int, default=0)
    parser.addoption("--model-cases", type=int, default=60, help="random programs to compare")


def pytest_generate_tests(metafunc):
    if "model_seed" in metafunc.fixturenames:
        metafunc.parametrize("model_seed", range(metafunc.config.getoption("--model-cases")))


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
