import copy
import os
import resource

import pytest
from support.cli import run, run_afresh, write

from robustload._cli import doctor


@pytest.fixture(scope="module")
def examined(tmp_path_factory):
    """A machine with few descriptors, a decoder that does not load and one that is wrong."""
    site = tmp_path_factory.mktemp("site")
    black = "import numpy\ndef decode_jpeg(*a, **k): return numpy.zeros((64, 64, 3), 'u1')"
    write(site, {"simplejpeg.py": black, "tifffile.py": "raise ImportError('broken')"})
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
        resource.setrlimit(resource.RLIMIT_NOFILE, (1000, limits[1]))
        try:
            return run_afresh("doctor", "--json")
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.slow
def test_doctor_says_what_each_decoder_really_reads(examined):
    facts = examined.json
    assert facts["format"] == 1 and {"python", "torch", "pillow"} <= set(facts["versions"])
    assert {"JPEG", "16-bit PNG", "LZW TIFF"} <= set(facts["decoders"]["imagecodecs"]["reads"])
    assert facts["decoders"]["simplejpeg"] == {"misreads": ["JPEG"]}
    assert list(facts["decoders"]["tifffile"]) == ["absent"]
    assert facts["stock_readers"]["PIL.Image.open"]["misreads"] == ["16-bit PNG"]
    assert "misreads" not in facts["stock_readers"]["torchvision.io"]
    problems = [line["text"] for line in facts["advice"] if line["problem"]]
    assert examined.status == 1 and problems[0].startswith("simplejpeg fails on a sound JPEG")
    assert any("Only 1000 files" in line["text"] for line in facts["advice"])


def test_the_text_has_the_same_facts(examined, monkeypatch):
    found = {name: examined.json[name] for name in ("decoders", "stock_readers", "unread")}
    monkeypatch.setattr("robustload._scan.readers.formats.examine", lambda: found)
    text = " ".join(run("doctor").out.split())
    for part in ("tifffile not installed", "PROBLEM: simplejpeg", "start method", "GPU", "memfd"):
        assert part in text
    assert examined.json["fuse"].startswith("Compose is fused") and examined.json["fuse"] in text


@pytest.mark.parametrize(
    ("limits", "problem", "words"),
    [
        ({"dev_shm_free": 2**26, "memfd": True}, False, "64 MB"),
        ({"dev_shm_free": 2**26, "memfd": False}, True, "--shm-size"),
        ({"cgroup_oom_kills": 3}, False, "killed for memory"),
        ({"cgroup_cores": 0.5}, False, "0.5 cores"),
        ({"open_files": 64}, True, "ulimit"),
        ({"start_method": "spawn"}, False, "picklable"),
    ],
)
def test_each_tight_limit_has_its_advice(examined, limits, problem, words):
    facts = copy.deepcopy(examined.json)
    facts["limits"].update(limits)
    assert [grave for grave, text in doctor.advise(facts) if words in text] == [problem]
