"""`report` and `release`, for the lost samples that have no file to blame."""

import json
import os
import shutil
from pathlib import Path

import pytest
from support.cli import Computed, Pairs, run, write
from support.loader import Faulty, Mapped

import robustload

FIXTURES = Path(__file__).parents[1] / "fixtures"


def train(dataset):
    list(robustload.DataLoader(dataset, 4, max_bad=None, quarantine_dir="q", on_error="skip"))


@pytest.fixture
def pairs(tmp_path):
    """Sample 3 reads two files, and is lost."""
    train(Pairs(tmp_path / "pairs"))
    return [str(tmp_path / "pairs" / name) for name in ("3.a", "3.b")]


def test_a_report_shows_a_lost_sample_with_its_candidates_and_its_class(pairs):
    ran = run("report", "q", "--json")
    (sample,), (finding,) = ran.json["samples"], ran.json["findings"]
    assert (ran.status, ran.json["counts"]["samples"]) == (1, 1)
    assert (sample["dataset"], sample["index"], sample["candidates"]) == ("Pairs", 3, pairs)
    assert (finding["severity"], finding["path"], finding["row"]) == ("error", None, 3)
    assert ran.json["losses"] == [{"label": "dog", "lost": 1, "total": 12}]
    text = run("report", "q").out
    assert "1 sample lost with no file to blame" in text and "sample 3 of Pairs: ValueE" in text
    assert [text.count(part) for part in (*map(repr, pairs), "sample_path(index)")] == [1, 1, 1]


def test_a_sample_that_reads_no_known_file_gets_the_hint_too():
    train(Computed())
    text = run("report", "q").out
    assert "sample 9 of Computed" in text and "sample_path(index)" in text
    assert "in __getitem__: raise KeyError" in text


CAUSES = [
    ("eio", "storage"),
    ("reset", "storage"),
    ("emfile", "descriptors"),
    ("memory", "memory"),
    ("exception", "exception"),
]


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Faulty, Mapped])
@pytest.mark.parametrize(("error", "cause"), CAUSES)
def test_a_loss_with_no_file_is_reported_whatever_its_cause(kind, error, cause):
    train(kind(24, error, (9,)))
    (sample,) = run("report", "q", "--json").json["samples"]
    assert (sample["index"], sample["cause"]) == (9, cause)
    assert len(list(robustload.DataLoader(kind(24, error), quarantine_dir="q"))) == 24


@pytest.mark.parametrize("kind", [Faulty, Mapped])
@pytest.mark.parametrize(("error", "cause"), CAUSES)
def test_a_sample_that_loads_on_a_further_try_is_not_reported_as_lost(kind, error, cause, tmp_path):
    dataset = kind(24, error, (9,), times=1, folder=tmp_path)
    loader = robustload.DataLoader(dataset, quarantine_dir="q")
    assert len(list(loader)) == 24
    assert [(fault.action, fault.cause) for fault in loader.faults] == [("retried", cause)]
    assert not os.path.exists("q")


@pytest.mark.slow
def test_release_clears_a_sample_by_a_candidate_by_its_flag_or_with_all(pairs, data):
    def left():
        counts = run("report", "q", "--json").json["counts"]
        return counts["entries"], counts["samples"]

    train(Computed())
    run("scan", write(data, {"a/bad.png": "text"}), "--quarantine-dir", "q")
    assert "Would release 1 file and 2 samples." in run("release", "q", "--dry-run").out
    assert run("release", "q", "pairs/4.a").status == 1 and left() == (1, 2)
    assert run("release", "q", "pairs/3.b").out == "sample 3 of Pairs\nReleased 1 sample.\n"
    assert run("release", "q", "--samples").status == 0 and left() == (1, 0)
    train(Computed())
    assert run("release", "q").status == 0 and left() == (0, 0)
    assert run("report", "q").status == 0


@pytest.mark.parametrize(
    "change", [{"format": 2}, {"message": None}, {"candidates": [3]}, {"label_total": "9"}]
)
def test_a_damaged_record_of_a_sample_is_named_and_kept(pairs, tmp_path, change):
    (file,) = tmp_path.glob("q/samples/*")
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    assert list(run("report", "q", "--json").found(tmp_path)) == ["passed-over"]
    assert file.name in run("release", "q").err and file.exists()


def test_samples_of_format_1_are_reported_and_new_ones_keep_every_field(pairs, tmp_path):
    (new,) = tmp_path.glob("q/samples/*")
    os.makedirs("old/samples")
    for file in FIXTURES.glob("sample-format-1*.json"):
        shutil.copy(file, "old/samples")
        assert json.loads(file.read_text()).keys() <= json.loads(new.read_text()).keys()
    assert {s["name"]: s["candidates"] for s in run("report", "old", "--json").json["samples"]} == {
        "sample 3 of Pairs": ["data/3.a", "data/3.b"],
        "Stream (rank 0, worker 0, position 5)": [],
    }
    assert "Released 1 sample" in run("release", "old", "data").out


def test_a_crash_that_has_a_sample_s_record_is_one_finding(tmp_path):
    crash = json.loads((FIXTURES / "crash-format-1.json").read_text()) | {"path": None, "index": 3}
    sample = json.loads((FIXTURES / "sample-format-1.json").read_text())
    sample |= {"kind": "crash", "cause": "crash", "message": crash["message"]}
    write(tmp_path, {"q/crashes/c.json": json.dumps(crash), "q/samples/s.json": json.dumps(sample)})
    (finding,) = run("report", "q", "--json").json["findings"]
    assert "SIGSEGV" in finding["message"] and "'data/3.a', 'data/3.b'" in finding["message"]
