"""The import swap alone, with real readers and real crashes."""

import json
import os
import signal

import numpy as np
import pytest
import torch
import torchvision
from support.rescue import (
    READS,
    Files,
    noise,
    png_bytes,
    read_with_pillow,
    read_with_torchvision,
    with_bad_checksum,
)

import robustload
from robustload._cli import main

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning")]


def _write(folder, images, damage=None):
    paths = [folder / f"{number}.png" for number in range(len(images))]
    for number, (path, pixels) in enumerate(zip(paths, images, strict=True)):
        path.write_bytes((damage or {}).get(number, bytes)(png_bytes(pixels)))
    return paths


def _pixels(loader):
    return np.concatenate([batch.numpy() for batch, _ in loader])


def _reports(quarantine):
    return [json.loads(path.read_text()) for path in quarantine.glob("crashes/*.json")]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("read", READS)
def test_a_readable_file_is_rescued_and_a_truncated_one_is_lost(read, workers, tmp_path):
    images = noise(8, 16, 16, 3)
    damage = {2: lambda png: with_bad_checksum(png, b"IHDR"), 5: lambda png: png[:300]}
    paths = _write(tmp_path, images, damage)
    loader = robustload.DataLoader(Files(paths, read), batch_size=4, num_workers=workers)
    assert np.array_equal(_pixels(loader), np.delete(images, 5, axis=0))
    assert [(fault.action, fault.path) for fault in loader.faults] == [
        ("rescued", str(paths[2])),
        ("skipped", str(paths[5])),
    ]
    assert "truncated" in loader.faults[1].message


@pytest.mark.parametrize(
    "options",
    [{"num_workers": 2}, {"isolate": True}, {"num_workers": 1, "multiprocessing_context": "spawn"}],
)
def test_a_png_that_kills_torchvision_arrives_and_kills_it_no_more(options, tmp_path):
    images = noise(8, 16, 16, 3)
    paths = _write(tmp_path, images, {3: lambda png: with_bad_checksum(png, b"IDAT")})
    quarantine, counts = tmp_path / "quarantine", []
    for _ in range(1 if "multiprocessing_context" in options else 2):
        loader = robustload.DataLoader(
            Files(paths, read_with_torchvision), batch_size=4, quarantine_dir=quarantine, **options
        )
        assert np.array_equal(_pixels(loader), images)
        assert ("rescued", str(paths[3])) in [(f.action, f.path) for f in loader.faults]
        counts.append(len(_reports(quarantine)))
    assert counts[0] == counts[-1]


@pytest.mark.parametrize("crash", [False, True])
def test_every_image_arrives_when_the_reader_fails_on_all_of_them(crash, tmp_path, monkeypatch):
    def broken(*_):
        if crash:
            os.kill(os.getpid(), signal.SIGSEGV)
        raise RuntimeError("Internal error.")

    monkeypatch.setattr(torch.ops.image, "decode_image", broken)
    images = noise(24, 8, 8, dtype=np.uint16)
    dataset = Files(_write(tmp_path, images), read_with_torchvision)
    loader = robustload.DataLoader(
        dataset, batch_size=4, num_workers=2, quarantine_dir=tmp_path / "quarantine"
    )
    assert np.array_equal(_pixels(loader)[..., 0], images)
    assert loader.fault_counts["rescued"] == len(images)
    assert len(_reports(tmp_path / "quarantine")) < len(images)


def test_rescue_can_be_switched_off(tmp_path):
    paths = _write(tmp_path, noise(8, 4, 4, 3), {2: lambda png: with_bad_checksum(png, b"IHDR")})
    loader = robustload.DataLoader(Files(paths, read_with_pillow), batch_size=4, rescue=False)
    assert len(_pixels(loader)) == 7
    assert [fault.action for fault in loader.faults] == ["skipped"]


@pytest.mark.parametrize("workers", [0, 2])
def test_torchvisions_image_folder_gives_16_bit_files_right(workers, tmp_path):
    (tmp_path / "class").mkdir()
    images = noise(6, 8, 8, dtype=np.uint16)
    _write(tmp_path / "class", images)
    folder = torchvision.datasets.ImageFolder(tmp_path, torchvision.transforms.PILToTensor())
    loader = robustload.DataLoader(folder, batch_size=2, num_workers=workers)
    assert np.array_equal(_pixels(loader)[:, 0], np.rint(images / 257))
    assert [(fault.action, fault.index) for fault in loader.faults] == [
        ("repaired", index) for index in range(6)
    ]


def _shape_with_torchvision(path):
    return torch.tensor(torchvision.io.read_image(path).shape)


def test_the_real_corpus_goes_through_torchvision_twice(shared_data, tmp_path):
    folder, quarantine = shared_data / "images", tmp_path / "quarantine"
    expect = {
        str(folder / entry["file"]): entry["expect"]
        for entry in map(json.loads, (folder / "manifest.jsonl").read_text().splitlines())
        if entry["file"].endswith((".png", ".jpg"))
    }
    dataset, crashes = Files(expect, _shape_with_torchvision), []
    for _ in range(2):
        loader = robustload.DataLoader(
            dataset, 16, True, num_workers=2, max_bad=0.1, quarantine_dir=quarantine
        )
        for _ in range(2):
            order = torch.cat([indices for _, indices in loader]).tolist()
            assert len(order) == len(dataset)
            lost = set(expect) - {dataset.paths[index] for index in order}
            assert lost == {path for path in expect if expect[path] == "refuse"}
        crashes.append(len(_reports(quarantine)))
    entries = [json.loads(path.read_text()) for path in quarantine.glob("entries/*.json")]
    assert lost <= {entry["path"] for entry in entries}
    assert crashes[0] == crashes[1]


def test_the_demo_shows_what_really_happened(tmp_path, capsys):
    threads = torch.get_num_threads()
    with torch.random.fork_rng(devices=[]):
        assert main(["demo", str(tmp_path / "a folder")]) == 0
    torch.set_num_threads(threads)
    shown = capsys.readouterr().out
    assert "It stopped after" in shown
    assert int(shown.partition("Epoch 3: 480 samples, training accuracy ")[2].split("%")[0]) > 80
    assert f"Rescued: {os.path.join('disc', '007.png')}" in shown
    assert f"another sample: {os.path.join('ring', '042.png')}" in shown
    assert all(str(report) in shown for report in tmp_path.glob("*/quarantine/crashes/*.json"))


def test_the_demo_never_writes_among_the_users_files(tmp_path, capsys):
    (tmp_path / "mine.txt").touch()
    assert main(["demo", str(tmp_path)]) == 2
    assert "is not empty" in capsys.readouterr().err
    assert os.listdir(tmp_path) == ["mine.txt"]
