"""`robustload profile` on planted causes. They are sleeps, so a busy machine hides none."""

import json
import multiprocessing
import subprocess
import sys
import tempfile
from pathlib import Path

import cv2
import numpy as np
import pytest
import torchvision
from PIL import Image
from support import planted
from support.cli import pixels, run, snapshot, write

import robustload
from robustload._profile import bench, stacks
from robustload._profile.split import split_time
from robustload._profile.target import Target

pytestmark = [
    pytest.mark.slow,
    pytest.mark.needs("fork"),
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
]


@pytest.fixture(autouse=True)
def _short_trials(monkeypatch):
    """Each aims at 0.4 s, and the default deadline stays far off however busy the machine is."""
    monkeypatch.setattr(bench, "_SHARES", 150)
    monkeypatch.setattr(sys, "dont_write_bytecode", False)  # so that the command's is undone
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "")


def profile(name, *options):
    ran = run("profile", f"support.planted:{name}", "--json", *options)
    assert ran.status == 0, ran.err
    return ran.json


def causes(result):
    return {one["cause"]: one["message"] for one in result["verdict"]}


def best(result):
    return result["trials"][result["best"]]


def parts(result):
    return {(part["kind"], part["name"]): part["seconds"] for part in result["parts"]}


def pasted(code):
    namespace = {}
    exec(code, namespace)
    return namespace["loader"]


def photos(folder, count):
    write(Path(folder), {f"{number}.png": pixels(number) for number in range(count)})


def test_slow_storage_is_named_and_the_cache_is_recommended():
    photos("far", 4)
    result = profile("slow_storage", "--step", 0.01)
    assert "cache spares" in causes(result)["reading"]
    assert not {"decoding", "transform", "collation"} & causes(result).keys()
    assert best(result)["cache"] and pasted(result["code"]).cache is True


READERS = {
    "pillow": lambda path: np.array(Image.open(path)),
    "opencv": lambda path: cv2.imread(path),
    "torchvision": torchvision.io.decode_image,
    "robustload": robustload.read_image,
}


@pytest.mark.parametrize("reader", READERS)
def test_decoding_is_known_under_each_reader(reader, monkeypatch):
    write(Path("near"), {"0.png": pixels(0, (800, 800, 3), top=15)})
    monkeypatch.setattr(planted.Decoded, "read", READERS[reader])
    split = split_time(bench.Bench(Target("support.planted:Decoded", 1), 60, "records"))
    assert split.seconds[stacks.DECODING] > 0.002 * split.samples


def test_one_huge_file_is_named():
    photos("near", 47)
    write(Path("near"), {"huge.png": np.zeros((1000, 1000, 3), np.uint8)})
    result = profile("huge_file")
    assert result["verdict"][0]["cause"] == "slow-sample"
    assert result["slow_sample"]["path"] == str(Path("near", "huge.png"))


def test_each_transform_has_its_own_time_and_the_slow_one_is_named():
    photos("near", 8)
    result = profile("slow_transform", "--step", 0.01)
    assert "Swirl alone" in causes(result)["transform"]
    assert parts(result)["transform", "Swirl"] > parts(result)["transform", "ripple"] > 0.003
    assert any("Compose is fused" in note for note in result["notes"])
    assert result["slow_sample"] is None


def test_a_slow_collate_fn_is_named_and_the_pasted_loader_keeps_it_and_the_sampler():
    result = profile("slow_collation", "--step", 0.025)
    assert "collation" in causes(result) and "dataset" not in causes(result)
    rows = [row for batch in pasted(result["code"]) for row in batch["rows"]]
    assert sorted(rows) == list(range(12))


def test_too_few_workers_are_raised_until_the_loader_keeps_up():
    result = profile("few_workers", "--step", 0.03)
    assert result["verdict"][0]["cause"] == "too-few-workers"
    assert pasted(result["code"]).num_workers == best(result)["num_workers"] > 1
    assert result["trials"][0]["wait_share"] > 0.1 > best(result)["wait_share"]


@pytest.mark.skipif(not planted.BLAS.info(), reason="threadpoolctl cannot limit this NumPy's BLAS")
def test_oversubscribed_threads_are_limited_by_the_pasted_code():
    result = profile("many_threads", "--step", 0.02)
    assert "threads" in causes(result)
    assert next(iter(pasted(result["code"]))).tolist() == [1, 1]


def test_a_slow_start_gets_persistent_workers():
    result = profile("slow_start")
    assert result["verdict"][0]["cause"] == "start-up"
    assert pasted(result["code"]).persistent_workers


def test_a_loader_that_keeps_up_is_left_as_it_is_and_its_directories_are_not_made(tmp_path):
    result = profile("quick_enough", "--step", 2)
    assert list(causes(result)) == ["keeps-up"] and len(result["trials"]) == 1
    assert list(tmp_path.iterdir()) == []
    loader = pasted(result["code"])
    assert (loader.cache, loader.quarantine_dir, loader.retries) == ("kept", Path("records"), 1)


def test_a_stream_gets_no_workers_that_would_repeat_it():
    result = profile("Stream", "--batch-size", 4)
    assert "ripple alone" in causes(result)["dataset"]
    assert [int(n) for batch in pasted(result["code"]) for n in batch] == list(range(40))


def test_bad_samples_are_counted_and_no_file_or_process_is_left(tmp_path, monkeypatch):
    write(tmp_path, {"mine.py": "from support.planted import Troubled\ndataset = Troubled()\n"})
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    monkeypatch.setenv("ROBUSTLOAD_QUARANTINE_DIR", str(tmp_path / "quarantine"))
    monkeypatch.delitem(sys.modules, "mine", raising=False)
    files, children = snapshot(tmp_path).keys(), set(multiprocessing.active_children())
    ran = run("profile", "mine.py:dataset", "--batch-size", 8, "--step", 9)
    assert ran.status == 1 and "loading" not in ran.out
    assert "2 of the samples tried could not be loaded" in ran.out
    assert "sample 5: KeyError" in ran.out and "sample 21: " in ran.out
    assert snapshot(tmp_path).keys() == files
    assert set(multiprocessing.active_children()) <= children
    loader = pasted(ran.out[ran.out.index("import robustload") :])
    assert (loader.batch_size, len(loader.dataset)) == (8, 64)
    del sys.modules["mine"]


@pytest.mark.parametrize(
    ("words", "problem"),
    [
        (["train.py"], "is not module:factory"),
        (["absent:make"], "No module named 'absent'"),
        (["support.planted:nothing"], "has no attribute 'nothing'"),
        (["os:getpid"], "gives a int"),
        (["support.planted:pair"], "tuple of datasets or loaders"),
        (["support.planted:empty"], "gives no batch"),
        (["support.planted:Misspelt"], "NameError: name 'indx' is not defined (at "),
        (["support.planted:Stuck", "--seconds", 1], "Raise --seconds"),
        (["support.planted:few_workers", "--batch-size", 2], "set the batch size there"),
    ],
)
def test_a_bad_target_gives_one_clear_line(words, problem):
    ran = run("profile", *words)
    assert (ran.status, ran.out) == (2, "")
    assert problem in ran.err.splitlines()[-1] and "Traceback" not in ran.err


def shape(value):
    """The keys of a JSON value, at every depth."""
    if isinstance(value, dict):
        return {f"{key}.{inner}" for key, one in value.items() for inner in {"", *shape(one)}}
    return set().union(*map(shape, value)) if isinstance(value, list) else set()


def test_the_json_has_every_field_of_format_1():
    stored = json.loads((Path(__file__).parents[1] / "fixtures/profile-format-1.json").read_text())
    result = run("profile", "support.planted:Troubled", "--json", "--step", 9).json
    assert result["format"] == stored["format"] == 1
    assert shape(stored) <= shape(result)


def test_the_help_imports_no_torch():
    code = (
        "import sys, atexit; atexit.register(lambda: print('torch' in sys.modules))\n"
        "from robustload._cli import main; main(['profile', '--help'])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).endswith("False\n")


def test_the_loader_inside_a_wrapper_is_profiled_with_its_own_settings(tmp_path):
    wrapper = """
import torch
class Prefetcher:
    def __init__(self):
        self.loader = torch.utils.data.DataLoader(range(12), 3, collate_fn=sum)
    def __iter__(self):
        return iter(self.loader)
"""
    write(tmp_path, {"wrapped.py": wrapper})
    result = run("profile", "wrapped.py:Prefetcher", "--json", "--step", 9).json
    assert (result["batches"], list(pasted(result["code"]))) == (4, [3, 12, 21, 30])


def test_the_trials_have_the_loaders_own_options(tmp_path):
    deep = """
import numpy, robustload
from PIL import Image
class Deep(list):
    def __getitem__(self, index):
        return numpy.array(Image.open(f"{index}.png").convert("RGB"))
loader = robustload.DataLoader(Deep(range(4)), 2, value_range=(0, 4095))
"""
    twelve_bits = np.arange(4096, dtype=np.uint16).reshape(64, 64)
    write(tmp_path, {"deep.py": deep} | {f"{number}.png": twelve_bits for number in range(4)})
    ran = run("profile", "deep.py:loader", "--json", "--step", 9)
    assert ran.status == 0, ran.err
    assert pasted(ran.json["code"]).value_range == (0, 4095)


def test_the_pasted_loader_collates_as_the_given_one_where_the_sampler_makes_the_batches(tmp_path):
    whole_batches = """
import torch
from torch.utils import data
sampler = data.BatchSampler(range(4), 2, drop_last=False)
pairs = torch.arange(8).reshape(4, 2)
class Rows(list):
    def __getitem__(self, indices):
        return list(pairs[indices])
loader = data.DataLoader(Rows(range(4)), None, sampler=sampler, collate_fn=data.default_collate)
"""
    write(tmp_path, {"whole_batches.py": whole_batches})
    result = run("profile", "whole_batches.py:loader", "--json", "--step", 9).json
    assert result["samples_timed"] == 4
    assert next(iter(pasted(result["code"]))).tolist() == [[0, 1], [2, 3]]
