import json
import os
import shutil
import signal
import sys
import threading

import numpy as np
import pytest
import torch
from PIL import Image
from support.cli import (
    bad_checksum,
    clean_tree,
    cut,
    encoded,
    paste,
    pixels,
    run,
    sabotage,
    segfault,
    snapshot,
    turned,
    write,
)

import robustload
from robustload._cli import main
from robustload._images import decoders
from robustload._images.formats import png

pytestmark = pytest.mark.slow


def test_a_clean_tree_has_no_findings_and_code_that_loads_it(data):
    ran = run("scan", data, "--json")
    document = ran.json
    assert (ran.status, document["format"], document["findings"]) == (0, 1, [])
    assert document["tallies"] == {
        "classes": {"a": 3, "b": 3},
        "formats": {"PNG": 6},
        "depths": {"8-bit": 6},
        "channels": {"RGB": 6},
        "sizes": {"32×24": 6},
    }
    assert document["labels"] == repr(robustload.ImageFolder(data).labels)
    images, labels = paste(document["code"])
    assert images.shape == (6, 3, 24, 32) and sorted(labels.tolist()) == [0, 0, 0, 1, 1, 1]


def test_each_fault_is_found_under_its_cause_and_the_data_is_untouched(data, tmp_path):
    photo = pixels(9, (64, 96, 3))
    write(
        data,
        {
            "a/cut.jpg": cut(encoded(photo, "JPEG")),
            "a/half.jpg": cut(encoded(photo, "JPEG")) + b"\xff\xd9",
            "a/page.jpg": "<html>Not found</html>",
            "a/empty.png": b"",
            "a/no-end.jpg": encoded(photo, "JPEG")[:-2],
            "a/really-png.jpg": pixels(10),
            "b/copy.png": pixels(0),
            "b/sideways.jpg": turned(photo),
            "b/deep.png": pixels(11, (24, 32), np.uint16),
            "b/palette.png": encoded(Image.fromarray(photo).quantize(16)),
            "b/._0.png": b"\x00\x05\x16\x07",
            "b/notes.txt": "hello",
            "c/only.png": "text",
        },
    )
    before = snapshot(data)
    ran = run("scan", data, "--json", "--quarantine-dir", "q", "--html", "page.html")
    found = ran.found(data)
    assert {*found.pop("truncated"), *found.pop("damaged", ())} == {"a/cut.jpg", "a/half.jpg"}
    assert {cause: set(files) for cause, files in found.items()} == {
        "not-an-image": {"a/page.jpg", "a/empty.png", "c/only.png"},
        "misread": {"a/half.jpg", "b/deep.png", "b/palette.png"},
        "refused": {"a/no-end.jpg"},
        "extension": {"a/really-png.jpg"},
        "duplicate": {"b/copy.png"},
        "rotated": {"b/sideways.jpg"},
        "left-out": {"b/notes.txt"},
        "empty-class": {"c"},
    }
    assert "Pillow clips 16-bit" in found["misread"]["b/deep.png"]
    assert "torchvision gives the palette's indices" in found["misread"]["b/palette.png"]
    assert "a/0.png, which has another label" in found["duplicate"]["b/copy.png"]
    assert ran.json["losses"] == [
        {"label": "c", "lost": 1, "total": 1},
        {"label": "a", "lost": 4, "total": 9},
    ]
    assert ran.status == 1 and snapshot(data) == before


def test_a_scan_agrees_with_the_manifest_of_the_real_images(shared_data):
    root = shared_data / "images"
    manifest = [json.loads(line) for line in (root / "manifest.jsonl").read_text().splitlines()]
    document = run("scan", root, "--json").json
    lost = {f["path"] for f in document["findings"] if f["severity"] == "error"}
    assert document["counts"]["files"] == len(manifest)
    for row in manifest:
        if row["expect"] != "either":
            assert (str(root / row["file"]) in lost) == (row["expect"] == "refuse"), row["file"]
    assert run("scan", root, "--json", "--thorough").json["findings"] == document["findings"]


def test_a_scan_loses_the_very_jpegs_that_read_image_refuses(tmp_path):
    random, files = np.random.default_rng(0), {}
    for number in range(120):
        data = encoded(pixels(number, (96, 128, 3), top=60), "JPEG", progressive=number % 2)
        at = random.integers(700, len(data) - 2)
        middle = [b"", bytes(600), random.bytes(3), b"\xff\xd9"][number // 2 % 4]
        files[f"{number}.jpg"] = data[:at] + middle + data[at + random.integers(1, 40) :]
    root, refused = write(tmp_path / "data", files), set()
    for file in root.iterdir():
        try:
            robustload.read_image(file)
        except robustload.DecodeError:
            refused.add(str(file))
    findings = run("scan", root, "--json").json["findings"]
    assert {f["path"] for f in findings if f["severity"] == "error"} == refused
    assert 0 < len(refused) < len(files)


def test_a_verdict_reaches_all_alike_files_and_never_hides_an_irregular_one(tmp_path):
    files = {f"{n:02}.png": pixels(n, (24, 32), np.uint16) for n in range(30)}
    files |= {f"s{n:02}.png": pixels(n) for n in range(30)}
    files["z.png"] = bad_checksum(encoded(pixels(50)))
    root = write(tmp_path / "data", files)
    found = run("scan", root, "--json", "--workers", 1).found(root)
    assert set(found.pop("misread")) == {f"{n:02}.png" for n in range(30)}
    assert found and all(set(names) == {"z.png"} for names in found.values())


@pytest.mark.parametrize(
    ("image", "suffix", "cause", "value_range"),
    [
        (lambda n: pixels(n, (24, 32), np.uint16, 4095), "png", "low-bits", [0, 4095]),
        (lambda n: np.float32([[-2, n], [6, 0]]), "tiff", "no-range", [-2, 6]),
    ],
)
def test_the_code_has_the_value_range_that_the_data_needs(
    tmp_path, image, suffix, cause, value_range
):
    files = {f"a/{n}.{suffix}": encoded(image(n), suffix) for n in range(3)}
    root = write(tmp_path / "data", files)
    ran = run("scan", root, "--json")
    assert set(ran.found(root)[cause]) == set(files) and ran.json["value_range"] == value_range
    images, _ = paste(ran.json["code"])
    assert images.min() < 0.02 and images.max() > 0.98


def test_the_range_of_one_deep_image_goes_to_the_dataset_which_spares_the_others(data):
    write(data, {"a/deep.png": pixels(0, (24, 32), np.uint16, 4095)})
    ran = run("scan", data, "--json")
    assert list(ran.found(data)["low-bits"]) == ["a/deep.png"]
    assert "value_range=(0, 4095)" in ran.json["code"] and "loader=" not in ran.json["code"]


def test_a_progress_bar_shows_on_a_terminal_only(data, monkeypatch, capsys):
    assert run("scan", data).err == ""
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    main(["scan", str(data)])
    assert "0/6" in capsys.readouterr().err


def test_fail_on_sets_what_counts_as_a_problem(data):
    write(data, {"a/deep.png": pixels(0, (24, 32), np.uint16)})
    words = "scan", data, "--quarantine-dir", "q"
    assert [run(*words).status, run(*words, "--fail-on", "error").status] == [1, 0]


@pytest.fixture
def unsteady(monkeypatch):
    """The first PNG decoder crashes on a width of 5; both crash on 6; the first hangs on 7."""
    from robustload._images.decoders import with_imagecodecs, with_pillow

    sabotage(monkeypatch, with_imagecodecs, "decode_png", {5: "crash", 6: "crash", 7: "hang"})
    sabotage(monkeypatch, with_pillow, "decode_png", {6: "crash"})
    decoders.load.cache_clear()
    yield
    decoders.load.cache_clear()


def test_a_crash_or_a_hang_costs_one_file_and_training_need_not_meet_it(data, unsteady):
    write(data, {f"a/w{width}.png": pixels(width, (4, width, 3)) for width in (5, 6, 7)})
    ran = run("scan", data, "--json", "--timeout", 1, "--quarantine-dir", "q")
    found = ran.found(data)
    assert set(found) == {"crash", "decoder-crash"} and set(found["crash"]) == {"a/w6.png"}
    assert "SIGSEGV in imagecodecs" in found["decoder-crash"]["a/w5.png"]
    assert "hung for 1 s in imagecodecs" in found["decoder-crash"]["a/w7.png"]
    assert ran.json["tallies"]["formats"] == {"PNG": 8}

    reports = sorted(os.listdir("q/crashes"))
    loader = robustload.DataLoader(
        robustload.ImageFolder(data), collate_fn=list, num_workers=1, quarantine_dir="q"
    )
    assert len(list(loader)) == 9 and sorted(os.listdir("q/crashes")) == reports
    counts = run("report", "q", "--json").json["counts"]
    assert (counts["kept_out"], counts["rescued"]) == (1, 2)


@pytest.mark.parametrize("count", [1, 2, 3, 8])
def test_a_folder_in_which_every_file_ends_its_worker_is_gone_through(tmp_path, monkeypatch, count):
    root = clean_tree(tmp_path / "data", count)
    monkeypatch.setattr(png, "_read_colors", lambda *arguments: segfault())
    for file in root.rglob("*.png"):
        Image.open(file).quantize(4).save(file)
    ran = run("scan", root, "--json", "--workers", 2)
    assert len(ran.found(root)["crash"]) == ran.json["counts"]["read"] == count
    assert ran.json["complete"] and ran.status == 1


def test_links_pipes_closed_folders_and_odd_names_are_survived(data, monkeypatch):
    (data / "a" / "loop").symlink_to(data)
    (data / "a" / "self").symlink_to("self")
    (data / "a" / "dangling.png").symlink_to("nowhere")
    os.mkfifo(data / "b" / "pipe.png")
    odd = os.fsdecode(b"b/caf\xe9\x1b[2J\n.png")
    write(data, {odd: "text", "b/closed/x.png": pixels(20)})
    scandir = os.scandir

    def refusing(path):  # root may list any folder
        if str(path).endswith("closed"):
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", refusing)
    ran = run("scan", data, "--json", "--quarantine-dir", "q")
    assert {cause: set(files) for cause, files in ran.found(data).items()} == {
        "left-out": {"a/loop", "a/self"},
        "missing": {"a/dangling.png"},
        "inaccessible": {"b/pipe.png", "b/closed"},
        "not-an-image": {odd},
    }
    for text in (run("scan", data, "--quarantine-dir", "q").out, run("report", "q").out):
        assert r"b/caf\xe9\x1b[2J\n.png" in text and "\x1b" not in text


def test_ctrl_c_keeps_the_findings_and_the_next_scan_goes_on(tmp_path, monkeypatch, unsteady):
    files = {"0.png": "text", **{f"{n}.png": pixels(n) for n in range(1, 9)}}
    root = write(tmp_path / "data", {**files, "9.png": pixels(0, (4, 7, 3))})
    done = threading.Event()

    def press():
        while not done.wait(0.05):
            if any(len(f.read_bytes().splitlines()) > 2 for f in tmp_path.glob("q/scans/*.jsonl")):
                return signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return None

    threading.Thread(target=press).start()
    try:
        ran = run("scan", root, "--json", "--workers", 1, "--quarantine-dir", "q")
    finally:
        done.set()
    assert (ran.status, ran.json["complete"]) == (130, False)
    assert list(ran.found(root)["not-an-image"]) == ["0.png"]
    (root / "9.png").unlink()
    again = run("scan", root, "--json", "--quarantine-dir", "q").json
    assert again["counts"]["unchanged"] >= ran.json["counts"]["read"] > 0


def test_a_rescan_reads_only_what_changed_and_finds_the_same(data):
    write(data, {"a/cut.png": cut(encoded(pixels(7))), "b/copy.png": pixels(1)})
    words = "scan", data, "--json", "--quarantine-dir", "q"
    first, second = run(*words).json, run(*words).json
    assert (first.pop("counts")["read"], second.pop("counts")["read"]) == (8, 0)
    assert first == second and len(os.listdir("q/entries")) == 1

    write(data, {"a/cut.png": pixels(7), "a/new.png": pixels(8)})
    (data / "b" / "copy.png").unlink()
    third = run(*words).json
    assert (third["counts"]["read"], third["findings"], os.listdir("q/entries")) == (2, [], [])
    assert run(*words, "--fresh").json["counts"]["read"] == 8


def test_damaged_and_newer_records_are_named_and_passed_over(data, tmp_path):
    words = "scan", data, "--json", "--quarantine-dir", "q"
    run(*words)
    (cache,) = tmp_path.glob("q/scans/*")
    cache.write_bytes(cache.read_bytes().replace(b'"width": 32', b'"width": 31', 1))
    write(tmp_path, {"q/entries/torn.json": '{"form', "q/entries/new.json": '{"format": 99}'})
    ran = run(*words)
    assert set(ran.found(tmp_path)["passed-over"]) == {
        f"q/scans/{cache.name}",
        "q/entries/torn.json",
        "q/entries/new.json",
    }
    assert ran.json["counts"]["read"] == 1 and ran.json["tallies"]["sizes"] == {"32×24": 6}


def test_a_quarantine_that_cannot_be_written_costs_a_warning(data, tmp_path):
    write(tmp_path, {"q": "a file", "data/a/bad.png": "text"})
    ran = run("scan", data, "--json", "--quarantine-dir", "q")
    assert list(ran.found(data)["not-an-image"]) == ["a/bad.png"]
    assert ran.err.count("cannot write to") == 1


def test_one_file_and_a_flat_folder_end_with_a_call_that_reads(tmp_path):
    root = write(tmp_path / "flat", {"x.jpg": turned(pixels(0))})
    for path in (root, root / "x.jpg"):
        namespace = {}
        exec(run("scan", path, "--json").json["code"], namespace)
        assert namespace["image"].shape == torch.Size([3, 32, 24])


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["nowhere"], "no folder or file nowhere"),
        (["empty"], "no file with an image's extension"),
        (["data", "--quarantine-dir", "data/q"], "inside the data"),
        (["data", "--quarantine-dir", "link/q"], "inside the data"),
        (["data", "--html", "data/a/page.html"], "inside the data"),
        (["data", "--html", "kept.png"], "would replace"),
        (["data", "--html", "nowhere/page.html"], "cannot write"),
        (["data", "--masks", "nowhere"], "no folder nowhere"),
        (["data", "--root", "data"], "goes with a table"),
        (["data", "--workers", "0"], "whole number"),
        (["data", "--timeout", "nan"], "above 0"),
    ],
)
def test_bad_usage_is_refused_before_anything_is_written(data, tmp_path, words, complaint):
    (tmp_path / "empty").mkdir()
    (tmp_path / "link").symlink_to(data)
    shutil.copy(data / "a" / "0.png", "kept.png")
    before = snapshot(tmp_path)
    ran = run("scan", *words)
    assert ran.status == 2 and complaint in ran.err and snapshot(tmp_path) == before
