"""Programs that know nothing of robustload, under `robustload run`.

They are slow, and some need the `programs` extra, so pytest runs this file only when it is named.
"""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support.frameworks import offline, run, run_unedited
from support.loader import records

import robustload

SCRIPTS = Path(__file__).parent / "scripts"


@pytest.mark.parametrize("program", ["subclass", "timm", "monai", "lightning", "transformers"])
def test_a_program_trains_on_every_good_picture(program, tmp_path):
    run_unedited(tmp_path, SCRIPTS / f"train_{program}.py")


def test_ultralytics_trains_and_validates_past_a_file_that_its_own_check_passes(tmp_path):
    for kind in ("images", "labels"):
        (tmp_path / kind).mkdir()
    for number in range(16):
        pixels = np.random.default_rng(number).integers(0, 256, (32, 32, 3), np.uint8)
        Image.fromarray(pixels).save(tmp_path / f"images/{number}.bmp")
        (tmp_path / f"labels/{number}.txt").write_text("0 0.5 0.5 0.5 0.5\n")
    cut_off = tmp_path / "images/7.bmp"
    cut_off.write_bytes(cut_off.read_bytes()[:300])
    (tmp_path / "data.yaml").write_text(f"path: {tmp_path}\ntrain: images\nval: images\nnames: [a]")
    settings = Path(offline(tmp_path)["YOLO_CONFIG_DIR"]) / "Ultralytics"
    settings.mkdir()
    (settings / "Arial.ttf").touch()  # or it would be downloaded

    script = SCRIPTS / "train_ultralytics.py"
    status, output = run(tmp_path, script)
    assert (status, "7.bmp" in output) == (1, True), output
    status, output = run(tmp_path, "-m", "robustload", "run", "--quarantine-dir", "q", script)
    assert (status, "2 epochs completed" in output) == (0, True), output
    assert {entry["path"] for entry in records(tmp_path / "q", "entries")} == {str(cut_off)}
    assert "left alone" not in output


class Augmented:
    def __init__(self, name, transform):
        self.name = name
        setattr(self, name, {"train": [transform]} if name == "by_split" else transform)

    def __len__(self):
        return 8

    def __getitem__(self, index):
        held = getattr(self, self.name)
        transform = held["train"][0] if self.name == "by_split" else held
        return transform(image=np.arange(64, dtype=np.uint8).reshape(8, 8, 1))["image"]


def reseed(_):
    info = torch.utils.data.get_worker_info()
    getattr(info.dataset, info.dataset.name).set_random_seed(info.seed % 2**32)


@pytest.mark.parametrize(
    ("name", "seed", "init"),
    [
        *((name, None, None) for name in ("transform", "aug", "_tfms", "by_split")),
        ("aug", 7, None),
        ("aug", None, reseed),
    ],
)
def test_albumentations_gets_the_warning_exactly_when_workers_repeat_it(
    name, seed, init, monkeypatch, caplog
):
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")
    import albumentations

    transform = albumentations.Compose([albumentations.RandomCrop(2, 2)], seed=seed)
    data = Augmented(name, transform)
    first, second = robustload.DataLoader(data, 4, num_workers=2, worker_init_fn=init)
    warnings = [message for message in caplog.messages if "every worker has a copy" in message]
    assert len(warnings) == torch.equal(first, second) == (init is None)
    assert all(f"dataset.{name}" in message for message in warnings)
