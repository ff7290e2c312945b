"""Programs that know nothing of robustload, under `robustload run`.

Some need the `frameworks` or the `programs` extra, and are skipped without it.
"""

import json
import re
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import cli
from support.frameworks import offline, run, run_unedited, torchrun
from support.loader import records

import robustload

SCRIPTS = Path(__file__).parent / "scripts"
RUN = ("-m", "robustload", "run")
pytestmark = pytest.mark.slow


def needs(package):
    return pytest.mark.skipif(not find_spec(package), reason=f"{package} is not installed")


@pytest.mark.parametrize(
    "program",
    [
        "subclass",
        *(
            pytest.param(one, marks=needs(one))
            for one in ("timm", "monai", "lightning", "transformers")
        ),
    ],
)
def test_a_program_trains_on_every_good_picture(program, tmp_path):
    run_unedited(tmp_path, SCRIPTS / f"train_{program}.py")


def photos(folder, count):
    cli.write(folder, {f"{n:02}.jpg": cli.pixels(n, (32, 32, 3)) for n in range(count)})


def cut_off(file):
    file.write_bytes(file.read_bytes()[:1000])


def by_loader(output):
    """The summary's lines under each loader's name."""
    parts = re.findall(r"^Loader (.*)\n((?:  .*\n)*)", output, re.M)
    return {re.sub(r".*[/\\]", "", name): lines for name, lines in parts}


class TestErrorsThatTheProgramSwallows:
    script = SCRIPTS / "swallow_errors.py"
    ways = ("Neighbour", "OrNone", "AnotherPartner", "Tolerant")

    @pytest.fixture(autouse=True)
    def _data(self, tmp_path):
        for folder in (tmp_path / f"{way}{workers}" for way in self.ways for workers in (0, 1)):
            photos(folder, 12)
            cut_off(folder / "03.jpg")
            if "Tolerant" not in folder.name:
                (folder / "04.jpg").write_text("<html>Not found</html>")

    def test_the_batches_stay_the_programs_and_each_file_is_named_once(self, tmp_path):
        assert run(tmp_path, self.script)[0] == 0
        plain = (tmp_path / "results.json").read_text()
        status, output = run(tmp_path, *RUN, "--quarantine-dir", "q", self.script)
        assert (status, (tmp_path / "results.json").read_text()) == (0, plain), output

        bad = {str(file): "truncated" for file in tmp_path.glob("*/03.jpg")}
        bad |= {str(file): "not-an-image" for file in tmp_path.glob("[NOA]*/04.jpg")}
        assert {one["path"]: one["cause"] for one in records(tmp_path / "q", "entries")} == bad
        log, summary = output.split("robustload run: ")
        for path in bad:
            name = repr(str(Path(path).relative_to(tmp_path)))
            assert len(re.findall(rf"^robustload: sample \d+ \({re.escape(name)}", log, re.M)) == 1
            assert summary.count(f"({name})") == 1
        assert summary.count("Used 40 samples and lost 8, in 4 epochs") == 3
        assert log.count("used 10 of 12 samples") == 3 * 4
        assert "--quarantine-dir" not in output

    def test_on_error_raise_stops_each_way_and_names_the_file(self, tmp_path):
        run(tmp_path, *RUN, "--on-error", "raise", self.script)
        results = json.loads((tmp_path / "results.json").read_text())
        assert len(results) == 8
        assert all(re.search(rf"{name}.0[34].jpg", str(end)) for name, end in results.items())


def test_two_ranks_finish_with_damage_in_training_and_in_a_validation_loader_of_one(tmp_path):
    for split, count in (("train", 16), ("val", 4)):
        photos(tmp_path / split / "cat", count)
        photos(tmp_path / split / "dog", count + (split == "val"))
    for file in ("train/cat/05.jpg", "val/cat/02.jpg", "val/dog/04.jpg"):  # the last is left over
        cut_off(tmp_path / file)
    script = SCRIPTS / "train_like_imagenet.py"
    status, output = run(tmp_path, *RUN, "--quarantine-dir", "q", *torchrun(2), script)
    assert (status, output.count("finished")) == (0, 2), output

    loaders = by_loader(output)
    line = {
        name: 1 + next(n for n, text in enumerate(script.read_text().split("\n")) if start in text)
        for name, start in (
            ("train", "train_loader ="),
            ("val", "val_loader ="),
            ("rest", "rest ="),
        )
    }
    train = loaders.pop(f"{script.name}:{line['train']} (ImageFolder of 32, shuffled)")
    val = loaders.pop(f"{script.name}:{line['val']} (ImageFolder of 9)")
    rest = loaders.pop(f"{script.name}:{line['rest']} (Subset of 1)")
    assert not loaders
    assert "Used 62 samples and lost 2, in 2 epochs on 2 ranks" in train
    assert "Used 14 samples and lost 2, in 2 epochs on 2 ranks" in val
    assert "Used 0 samples and lost 4, in 2 epochs on 2 ranks" in rest
    assert [one.count(".jpg'") for one in (train, val, rest)] == [1, 1, 1]
    assert "robustload scan train\n" in train
    report = cli.run("report", tmp_path / "q").out
    assert "2 ranks on 1 host" in report and "Used 62 samples and lost 2" in report


def test_plankton_trains_on_the_true_pictures_and_twelve_bits_get_the_flag_to_paste(tmp_path):
    levels = np.linspace(0, 255, 64).reshape(8, 8).round()
    for name, scale in (("full", 257), ("twelve", 4095 / 255)):
        deep = (levels * scale).round().astype(np.uint16)
        cli.write(tmp_path / name, {f"{n}.png": deep for n in range(12)})
        (tmp_path / name / "7.png").write_bytes(b"")
        (tmp_path / name / "train.csv").write_text("".join(f"{n}.png,{n % 2}\n" for n in range(12)))
    script = SCRIPTS / "train_plankton.py"
    status, output = run(tmp_path, *RUN, script, "full", "twelve")
    assert status == 1 and "value_range=" not in output
    flag = re.search(r"`(--value-range [^`]*)`", output)[1]
    assert run(tmp_path, *RUN, *flag.split(), script, "twelve")[0] == 0
    for name in ("full", "twelve"):
        seen = np.load(tmp_path / name / "seen.npy")
        assert seen.shape == (12, 8, 8, 3) and (seen == levels[..., None]).all()


@needs("ultralytics")
def test_ultralytics_trains_and_validates_past_a_file_that_its_own_check_passes(tmp_path):
    for kind in ("images", "labels"):
        (tmp_path / kind).mkdir()
    for number in range(16):
        pixels = np.random.default_rng(number).integers(0, 256, (32, 32, 3), np.uint8)
        Image.fromarray(pixels).save(tmp_path / f"images/{number}.bmp")
        (tmp_path / f"labels/{number}.txt").write_text("0 0.5 0.5 0.5 0.5\n")
    cut_off(damaged := tmp_path / "images/7.bmp")
    (tmp_path / "data.yaml").write_text(f"path: {tmp_path}\ntrain: images\nval: images\nnames: [a]")
    settings = Path(offline(tmp_path)["YOLO_CONFIG_DIR"]) / "Ultralytics"
    settings.mkdir()
    (settings / "Arial.ttf").touch()  # or it would be downloaded

    script = SCRIPTS / "train_ultralytics.py"
    status, output = run(tmp_path, "-m", "robustload", "run", "--quarantine-dir", "q", script)
    assert (status, "2 epochs completed" in output) == (0, True), output
    assert {entry["path"] for entry in records(tmp_path / "q", "entries")} == {str(damaged)}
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


@needs("albumentations")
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
