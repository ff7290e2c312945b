"""Each command once, as a user runs it: with names beyond ASCII, and output that is not UTF-8."""

import json

import pytest
from support import cli, system
from support.photos import Photos

import robustload

pytestmark = pytest.mark.skipif(system.LINUX, reason="tests/cli does all this and more on Linux")


def command(*words):
    options = {"env": {"PYTHONIOENCODING": "cp850"}, "encoding": "cp850"}
    program = system.start_python("-m", "robustload", *words, **options)
    out, err = program.communicate()
    assert "Traceback" not in err, err
    return cli.Ran(program.returncode, out, err)


def test_a_damaged_file_is_scanned_reported_replayed_and_released(tmp_path):
    data, quarantine, page = tmp_path / "Données", tmp_path / "q", tmp_path / "Ж.html"
    cli.write(cli.clean_tree(data), {"a/é Ж.bmp": cli.cut(cli.encoded(cli.pixels(9), "BMP"))})
    scan = command("scan", data, "--quarantine-dir", quarantine, "--workers", 1, "--html", page)
    assert scan.status == 1 and "é \\u0416.bmp" in scan.out
    assert "é Ж.bmp" in page.read_text(encoding="utf-8")
    report = json.loads(command("report", quarantine, "--json").out)
    assert [finding["path"] for finding in report["findings"]] == [str(data / "a" / "é Ж.bmp")]
    replay = command("replay", *(quarantine / "entries").iterdir())
    assert replay.status == 1 and "refuses" in replay.out
    assert "Released 1 file." in command("release", quarantine, data).out


UNGUARDED = """
import sys, torch
from support.photos import Photos

print("began")
dataset = Photos(f"{sys.argv[1]}/{number}.png" for number in range(4))
indices = lambda samples: [index for _, index in samples]
loader = torch.utils.data.DataLoader(dataset, 4, num_workers=1, collate_fn=indices)
print(list(loader), list(loader))
sys.exit(7)
"""


def test_a_script_without_a_guard_is_run_once_protected_and_cached(tmp_path):
    data = cli.write(tmp_path / "Données", {f"{n}.png": cli.pixels(n) for n in range(4)})
    cli.write(tmp_path, {"train.py": UNGUARDED, "Données/2.png": b"no image"})
    ran = command("run", "--cache", tmp_path / "Ж", tmp_path / "train.py", data)
    assert (ran.status, ran.out) == (7, "began\n[[0, 1, 3]] [[0, 1, 3]]\n"), ran.err
    assert "robustload run: 2 skipped." in ran.err
    loader = robustload.DataLoader(Photos([data / "0.png", data / "3.png"]), cache=tmp_path / "Ж")
    assert [image[0].tolist() for image, _ in loader] == [cli.pixels(n).tolist() for n in (0, 3)]
    assert loader.stats.cache_hits == 2


def test_a_scan_from_python_finds_the_bad_sample(tmp_path):
    cli.write(tmp_path, {"Ж.png": cli.pixels(0), "é.png": cli.cut(cli.encoded(cli.pixels(1)))})
    result = robustload.scan(Photos([tmp_path / "Ж.png", tmp_path / "é.png"]), workers=1)
    assert list(result.bad_indices) == [1]


def test_a_profile_is_json_whatever_the_dataset_prints(tmp_path, monkeypatch):
    (tmp_path / "talkative.py").write_text("def rows(): print('made'); return list(range(64))")
    monkeypatch.chdir(tmp_path)
    ran = command("profile", "talkative:rows", "--seconds", 25, "--json")
    assert ran.status == 0 and "made" in ran.err
    assert json.loads(ran.out)["samples_timed"] > 0


def test_doctor_finds_the_decoders_and_the_limits():
    doctor = command("doctor")
    assert "PROBLEM" not in doctor.out and doctor.status == 0, doctor.out
    assert "reads JPEG" in doctor.out
    assert ("paging file" in doctor.out) == system.WINDOWS


def test_the_demo_trains_through_its_damaged_files(tmp_path, monkeypatch):
    monkeypatch.setattr("robustload._cli.demo._EPOCHS", 1)
    monkeypatch.syspath_prepend(tmp_path)  # so that what the demo adds to sys.path is undone
    demo = cli.run("demo", tmp_path / "my démo")
    assert demo.status == 0 and "Epoch 1: 480 samples" in demo.out, demo.out
    assert "Quarantined, and replaced" in demo.out
    assert demo.out.rstrip().endswith('quarantine"' if system.WINDOWS else "quarantine'")


def test_a_reader_that_leaves_early_gets_no_traceback(tmp_path):
    (tmp_path / "entries").mkdir()
    with system.start_python("-m", "robustload", "report", tmp_path) as program:
        program.stdout.close()
        assert (program.stderr.read(), program.wait()) == ("", 141)
