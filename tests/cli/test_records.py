"""`report`, `release` and `replay`, on what a real training run leaves behind."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.cli import Files, clean_tree, cut, encoded, pixels, run, run_afresh, snapshot, write

import robustload
from robustload._scan.readers import trial

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    broken = cut(encoded(pixels(0)))
    faults = {"b/cut1.png": broken, "b/cut2.png": broken, "b/odd.png": pixels(1)}
    data = write(clean_tree(folder / "data", 12), {**faults, "a/deadly.png": pixels(2)})
    options = {"num_workers": 1, "max_bad": None, "quarantine_dir": folder / "q"}
    assert len(list(robustload.DataLoader(Files(data), batch_size=4, **options))) == 4
    return folder


@pytest.fixture
def quarantine(trained, tmp_path):
    return shutil.copytree(trained / "q", tmp_path / "q")


def test_a_report_gives_causes_crashes_and_losses_per_class(trained):
    before = snapshot(trained)
    ran = run("report", trained / "q", "--json")
    document = ran.json
    assert (ran.status, document["format"]) == (1, 1)
    causes = [(cause["name"], cause["count"]) for cause in document["causes"]]
    assert causes == [("truncated", 2), ("exception", 1), ("crash", 1)]
    assert document["losses"] == [
        {"label": "b", "lost": 3, "total": 9},
        {"label": "a", "lost": 1, "total": 7},
    ]
    (crash,) = document["crashes"]
    assert (crash["signal"], crash["path"]) == ("SIGSEGV", str(trained / "data/a/deadly.png"))
    assert os.path.join("support", "cli.py") in crash["user_line"]
    assert crash["user_line"].endswith("in __getitem__: ctypes.string_at(0)")
    assert "raise ZeroDivisionError" in ran.found(trained)["exception"]["data/b/odd.png"]
    text = run("report", trained / "q").out
    for part in ("ERROR: Truncated (2)", "Fix: Copy", "ctypes.string_at(0)", "b: 3 of 9 (33.3%)"):
        assert part in text
    assert snapshot(trained) == before


def test_a_scan_names_a_sound_file_that_training_has_kept_out(trained, quarantine):
    ran = run("scan", trained / "data", "--json", "--quarantine-dir", quarantine)
    assert list(ran.found(trained)["kept-out"]) == ["data/a/deadly.png"]


def test_a_mended_file_is_no_loss(data):
    write(data, {"a/bad.png": "text"})
    run("scan", data, "--quarantine-dir", "q")
    write(data, {"a/bad.png": pixels(9)})
    ran = run("report", "q", "--json")
    assert (ran.status, ran.json["losses"], list(ran.found(data))) == (0, [], ["mended"])


def test_unreadable_records_are_named_and_the_rest_is_reported(quarantine):
    bad = {
        "entries/torn.json": "{",
        "entries/newer.json": '{"format": 2}',
        "crashes/list.json": "[]",
        "crashes/typed.json": '{"format": 1, "path": 5, "traceback": ""}',
    }
    ran = run("report", write(quarantine, bad), "--json")
    assert set(ran.found(quarantine)["passed-over"]) == set(bad) and ran.json["counts"]["lost"] == 4
    released = run("release", quarantine)
    assert "torn.json" in released.err
    assert sorted(os.listdir(quarantine / "entries")) == ["newer.json", "torn.json"]


def test_a_directory_that_is_no_quarantine_is_bad_usage(data, tmp_path, monkeypatch):
    (tmp_path / "empty").mkdir()
    assert "does not exist" in run("report", "nowhere").err
    assert [run("report", *words).status for words in ([data], [], ["empty"])] == [2, 2, 0]
    monkeypatch.setenv("ROBUSTLOAD_QUARANTINE_DIR", "empty")
    assert run("report").status == 0


def test_release_takes_out_what_is_named_and_no_more(trained, quarantine, tmp_path):
    def left():
        return run("report", quarantine, "--json").json["counts"]["entries"]

    before = snapshot(trained)
    (tmp_path / "link").symlink_to(trained / "data")
    assert "Would release 4 files" in run("release", quarantine, "--dry-run").out
    assert run("release", quarantine, "").status == 2
    assert run("release", quarantine, trained / "data/b/cut").status == 1 and left() == 4
    assert run("release", quarantine, "link/b/cut1.png").status == 0 and left() == 3
    assert run("release", quarantine, trained / "data/b").status == 0 and left() == 1
    assert run("release", quarantine).status == 0 and left() == 0
    assert run("report", quarantine).status == 0 and snapshot(trained) == before


def test_help_report_and_a_rescan_do_not_import_torch(data):
    run("scan", data, "--quarantine-dir", "q")
    for words in (["--help"], ["report", "q"], ["scan", "data", "--quarantine-dir", "q"]):
        command = [sys.executable, "-X", "importtime", "-m", "robustload", *words]
        done = subprocess.run(command, capture_output=True, text=True, check=True)
        modules = {line.rpartition("| ")[2].strip() for line in done.stderr.splitlines()}
        assert "robustload._scan.terminal" in modules and "torch" not in modules


def test_replay_says_which_readers_crash_refuse_and_read(tmp_path, monkeypatch):
    write(
        tmp_path,
        {
            "x.bmp": encoded(pixels(0), "BMP"),
            "r.json": json.dumps({"format": 1, "path": str(tmp_path / "x.bmp")}),
            "site/cv2.py": "import ctypes\ndef imread(path): ctypes.string_at(0)",
            "site/imageio/__init__.py": "",
            "site/imageio/v3.py": "def imread(path, index): raise OSError('not today')\n"
            "def imopen(*given, **named): import no_plugin",
        },
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
    ran = run_afresh("replay", "r.json")
    results = dict(line.split()[:2] for line in ran.out.splitlines() if line.startswith("  "))
    assert results == {
        "PIL.Image.open": "reads",
        "cv2.imread": "crashes",
        "imageio.imread": "refuses",
        "imagecodecs": "reads",
        "pillow": "reads",
        "imageio": "absent",
    }
    assert ran.status == 1 and "SIGSEGV" in ran.out and "away from cv2.imread" in ran.out


def test_a_trial_goes_on_after_a_file_that_hangs(tmp_path):
    os.mkfifo("pipe.png")
    write(tmp_path, {"x.png": pixels(0), "cut.png": cut(encoded(pixels(0)))})
    verdicts = trial.try_all({"pillow": ["pipe.png", "x.png", "cut.png"]}, 1)["pillow"]
    assert [verdict.result for verdict in verdicts] == ["hangs", "reads", "refuses"]


@pytest.mark.parametrize(
    ("record", "complaint"),
    [
        ('{"format": 1, "path": null}', "blames no file"),
        ('{"format": 1, "path": "/gone/x.png"}', "there is no file /gone/x.png"),
        ('{"format": 7}', "upgrade"),
        ("{", "damaged"),
    ],
)
def test_a_report_that_cannot_be_replayed_says_why(tmp_path, record, complaint):
    ran = run("replay", write(tmp_path, {"r.json": record}) / "r.json")
    assert ran.status == 2 and complaint in ran.err


def test_a_scan_s_entries_have_a_cause_and_older_ones_are_given_the_same(data, tmp_path):
    write(data, {"a/cut.png": cut(encoded(pixels(0))), "a/page.png": "<html>"})
    run("scan", data, "--quarantine-dir", "q")
    entries = {file: json.loads(file.read_text()) for file in tmp_path.glob("q/entries/*")}
    assert sorted((entry.pop("cause"), entry.pop("scanned")) for entry in entries.values()) == [
        ("not-an-image", True),
        ("truncated", True),
    ]
    with_codes = run("report", "q", "--json").json
    for file, entry in entries.items():
        file.write_text(json.dumps(entry))
    assert run("report", "q", "--json").json == with_codes


def test_a_report_goes_by_an_entry_s_cause_and_not_by_its_words(data, tmp_path):
    run("scan", write(data, {"a/page.png": "<html>"}), "--quarantine-dir", "q")
    (file,) = tmp_path.glob("q/entries/*")
    file.write_text(json.dumps({**json.loads(file.read_text()), "message": "Other words."}))
    assert run("report", "q", "--json").found(data) == {
        "not-an-image": {"a/page.png": "Other words."}
    }


def test_a_backup_that_is_restored_with_its_times_is_read_again(data):
    sound = encoded(pixels(9))
    file = write(data, {"a/x.png": bytes(len(sound))}) / "a" / "x.png"
    assert run("scan", data, "--quarantine-dir", "q").status == 1
    times = file.stat()
    file.write_bytes(sound)
    os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert run("scan", data, "--quarantine-dir", "q").status == 0 and not os.listdir("q/entries")


def test_an_entry_of_format_1_with_a_cause_and_a_digest_is_held_to_its_file_s_bytes(tmp_path):
    fixture = Path(__file__).parents[1] / "fixtures" / "entry-format-1-digest.json"
    entry = json.loads(fixture.read_text()) | {"path": str(tmp_path / "2.png")}
    entry["mtime_ns"] -= entry["mtime_ns"] % 10**9  # which every file system can store
    for text, cause in {"<html>Not found</html>": "not-an-image", "x" * 22: "mended"}.items():
        write(tmp_path, {"2.png": text, "q/entries/e.json": json.dumps(entry)})
        os.utime("2.png", ns=(entry["mtime_ns"],) * 2)
        assert list(run("report", "q", "--json").found(tmp_path)) == [cause]
