"""Runs the `inside_*.py` files in processes of their own. `pytest FILE` runs one directly."""

import sys
from importlib.metadata import distributions
from pathlib import Path

import pytest
from support.frameworks import run

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
# fastai patches torch as it is imported, so it is kept from the trainers.
TRAINERS = ["accelerate", "transformers", "lightning"]
LOADERS = ["datasets", "webdataset", "timm", "fastai"]
JOBS = {
    "trainers": (1, [*TRAINERS, "evaluation"]),
    "two ranks": (2, ["torchrun", *TRAINERS, "evaluation"]),
    "three ranks under run": (3, ["evaluation"]),
    "datasets and loaders": (1, [*LOADERS, "docs"]),
    "drawn pipelines": (1, ["differential"]),
    "ray": (1, ["ray"]),
}
NEEDS = {
    "torchrun": [],
    "transformers": ["transformers", "accelerate"],
    "evaluation": TRAINERS,
    "docs": TRAINERS + LOADERS,
    "differential": ["datasets", "webdataset"],
}


@pytest.mark.parametrize("job", JOBS)
def test_the_promises_hold_under_the_real_frameworks(job, tmp_path):
    ranks, names = JOBS[job]
    installed = {one.name for one in distributions()}
    found = {name: installed.issuperset(NEEDS.get(name, [name])) for name in names}
    if files := [HERE / f"inside_{name}.py" for name in found if found[name]]:
        options = ["-x", "-q", "-p", "no:cacheprovider", "--disable-warnings", "--show-capture=no"]
        under = [sys.executable, "-m", "robustload", "run"] if "under run" in job else []
        options += ["-k", "gather or in_its_place"] if under else []
        status, output = run(tmp_path, "-m", "pytest", *options, *files, ranks=ranks, under=under)
        assert status == 0, output
    if absent := [name for name in found if not found[name]]:
        pytest.skip(f"not run for {', '.join(absent)}: install the frameworks extra")


def test_a_rank_that_spends_its_budget_ends_the_job(tmp_path):
    status, output = run(tmp_path, HERE / "spent_budget.py", ranks=2)
    assert status == 1, output
    assert "max_bad=1 allows 1" in output
    assert "epoch finished" not in output
