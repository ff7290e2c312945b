"""`scan --ray` on a local cluster, in a process of its own that reaches nothing but loopback."""

import json
from importlib.util import find_spec

import pytest
from support import frameworks as frameworks_support
from support.cli import bad_checksum, clean_tree, cut, encoded, pixels, run, write

pytestmark = pytest.mark.slow

DRIVER = """
import json, os, ray
from support.cli import run

asked = {"RAY_ADDRESS": os.environ.pop("RAY_ADDRESS")}
os.environ["RAY_TMPDIR"] = os.getcwd()  # where no cluster has left its address
assert "no Ray cluster" in run("scan", "data", "--ray").err
del os.environ["RAY_TMPDIR"]
os.environ.update(asked)
files = run("scan", "data", "--ray", "--json", "--quarantine-dir", "q").json
assert not ray.is_initialized()
ray.init(num_cpus=1, include_dashboard=False, object_store_memory=2**27)
assert ray.util.get_node_ip_address() == "127.0.0.1"
samples = run("scan", "support.cli:Troubled", "--ray", "--json").json
assert ray.is_initialized()
with open("scans.json", "w") as file:
    json.dump([files, samples], file)
"""


def gist(document):
    return [(f["cause"], f["path"], f["message"].split("\n")[0]) for f in document["findings"]]


@pytest.mark.skipif(find_spec("ray") is None, reason="ray is not installed")
def test_a_scan_on_ray_finds_the_same_and_a_crash_costs_one_file(tmp_path):
    faults = {"a/sum.png": bad_checksum(encoded(pixels(20))), "b/cut.png": cut(encoded(pixels(21)))}
    data = write(clean_tree(tmp_path / "data", 10), faults)
    status, output = frameworks_support.run(tmp_path, "-c", DRIVER)
    assert status == 0, output
    files, samples = json.loads((tmp_path / "scans.json").read_text())

    local = run("scan", data, "--json").json
    assert gist(files) == gist(local) and files["tallies"] == local["tallies"]
    assert files["tallies"]["formats"] == {"PNG": 11} and any((tmp_path / "q/entries").iterdir())
    assert gist(samples) == gist(run("scan", "support.cli:Troubled", "--json").json)
    assert ("crash", None, "sample 21: the worker died of SIGSEGV") in gist(samples)
    assert samples["counts"]["samples"] == 40
