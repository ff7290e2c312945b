import json
from pathlib import Path

import pytest
from support import loader as support

pytestmark = pytest.mark.slow


@pytest.mark.timeout(3600)
def test_every_good_sample_arrives_once_through_random_faults(tmp_path, request):
    long = request.config.getoption("--long-soak")
    samples, faults = (1_000_000, 1000) if long else (30_000, 40)
    (tmp_path / "quarantine").mkdir()
    script = Path(__file__).with_name("soak.py")
    before = support.with_small_disk(tmp_path / "quarantine", "2m")
    seed = request.config.getoption("--soak-seed")
    out, err = support.start_python(
        script, tmp_path, samples, faults, seed, before=before
    ).communicate()
    assert out, err[-4000:]
    print(out)
    done = json.loads(out)
    assert done["samples"] >= samples
    assert sum(done["faults"].values()) >= faults
