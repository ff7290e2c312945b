"""`robustload.scan`, and the promise of its code: a whole epoch, less exactly the errors."""

import _thread
import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import tifffile
import torch
import torchvision
from PIL import Image, ImageFilter
from support.cli import Files, Troubled, cut, encoded, pixels, run, turned, write
from support.projects import by_cause, jpeg, keeps_its_promise, mask, run_epochs, voc

import robustload

pytestmark = pytest.mark.slow

BROKEN = cut(encoded(pixels(99)))


@pytest.fixture
def frame(tmp_path):
    """Its rows 0, 3, 5, 6 and 8 are bad, and its index repeats."""
    write(tmp_path, {f"images/{n}.png": pixels(n) for n in range(7)} | {"images/cut.png": BROKEN})
    names = [None, "0.png", "1.png", "cut.png", "2.png", "gone.png", "3.png", "1.png", "cut.png"]
    names += ["4.png", "5.png", "6.png"]
    labels = ["a", "a", "b", "b", "a", "b", None, "a", "b", "b", "a", "b"]
    return pd.DataFrame({"file": names, "label": labels}, index=[7, 8, 9] * 4)


def test_a_frame_s_bad_rows_are_dropped_in_one_line(frame):
    result = robustload.scan(frame, root="images")
    assert result.bad_indices == [0, 3, 5, 6, 8]
    (twice,) = (finding for finding in result.findings if finding.twin)
    assert (twice.row, twice.twin_row, twice.severity) == (7, 2, "warning")
    assert twice.twin == twice.path == os.path.abspath("images/1.png")
    keeps_its_promise(result, lost=5, frame=frame)
    assert robustload.scan(frame.iloc[result.good_indices], root="images").bad_indices == []
    assert list(pd.DataFrame(result.findings)["cause"]) == [f.cause for f in result.findings]


def test_frames_and_tables_are_splits_with_the_same_class_ids(frame, tmp_path):
    val = pd.DataFrame({"file": ["0.png", "x.png", "cut.png"], "label": ["b", "c", "c"]})
    write(tmp_path, {"images/x.png": pixels(50)})
    frames = {"val": val, "train": frame}
    for name, table in frames.items():
        table.dropna(subset="file").to_csv(f"{name}.csv", index=False)
    for source, lost in ((frames, 6), (["val.csv", "train.csv"], 5)):
        result = robustload.scan(source, root="images")
        (leak,) = (finding for finding in result.findings if finding.cause == "leak")
        assert (leak.split, leak.row, leak.twin_split) == ("val", 0, "train")
        loaders = keeps_its_promise(result, lost=lost, frames=frames)
        assert [loader.dataset.classes for loader in loaders] == [["a", "b", "c"]] * 2


def test_a_column_of_splits_shows_leaks_on_the_rows_outside_training(tmp_path):
    write(tmp_path, {f"{n}.png": pixels(n) for n in range(3)} | {"copy.png": pixels(0)})
    files, splits = ["copy.png", "0.png", "1.png", "2.png", "1.png"], ["val", "train", "train"]
    frame = pd.DataFrame({"file": files, "label": "a", "Split": [*splits, "val", "test"]})
    leaks = [finding for finding in robustload.scan(frame).findings if finding.cause == "leak"]
    assert sorted((leak.row, leak.twin_row) for leak in leaks) == [(0, 1), (4, 2)]
    assert all(leak.message.endswith("(in train)") for leak in leaks)


def test_a_table_s_options_reach_the_code(tmp_path):
    text = "file,tags\n0.png,łoś|żubr\n1.png,łoś\ncut.png,żubr\n2.png,żubr"
    write(tmp_path, {f"{n}.png": pixels(n) for n in range(3)} | {"cut.png": BROKEN})
    write(tmp_path, {"t.csv": text.encode("cp1250")})
    document = run("scan", "t.csv", "--encoding", "cp1250", "--label-separator", "|", "--json").json
    assert document["tallies"]["classes"] == {"żubr": 3, "łoś": 2}
    (loader,), lost = run_epochs(document["code"])
    assert lost == [2] and loader.dataset.classes == ["łoś", "żubr"]


def test_the_function_gives_what_the_command_gives(data, tmp_path):
    write(data, {"b/cut.png": BROKEN, "b/copy.png": pixels(1)})
    state = torch.get_rng_state()
    result = robustload.scan(data, html=tmp_path / "page.html")
    assert [vars(f) for f in result.findings] == run("scan", data, "--json").json["findings"]
    assert repr(result) + "\n" == run("scan", data).out and (tmp_path / "page.html").exists()
    (index,) = result.bad_indices
    assert robustload.ImageFolder(data).sample_path(index) == str(data / "b" / "cut.png")
    assert torch.equal(state, torch.get_rng_state())
    with pytest.raises(ValueError, match="inside the data"):
        result.to_html(data / "page.html")
    assert not (data / "page.html").exists()


@pytest.mark.parametrize(
    ("source", "options", "error", "complaint"),
    [
        ("nowhere", {}, ValueError, "no folder or file"),
        (5, {}, ValueError, "not a int"),
        ("data", {"workers": 0}, ValueError, "workers=0"),
        ("data", {"quarantine_dir": "data/q"}, ValueError, "inside the data"),
        ("data", {"mask": "data"}, TypeError, "mask"),
    ],
)
def test_a_call_that_cannot_work_says_why(data, source, options, error, complaint):
    with pytest.raises(error, match=complaint):
        robustload.scan(source, **options)


def test_an_unknown_option_is_refused_with_the_known_ones():
    with pytest.raises(TypeError, match=r"scan has no option 'worker'.* workers,"):
        robustload.scan(".", worker=1)


def test_the_text_tells_apart_the_samples_of_two_datasets():
    class Failing(torch.utils.data.TensorDataset):
        def __getitem__(self, index):
            return torch.zeros(1), int(1 / index)

    text = repr(robustload.scan({s: Failing(torch.zeros(3)) for s in ("train", "val")}, workers=1))
    assert "  train: sample 0: " in text and "  val: sample 0: " in text


def test_ctrl_c_reaches_the_caller():
    class Pressed(list):
        def __len__(self):
            _thread.interrupt_main()
            return 5

    with pytest.raises(KeyboardInterrupt):
        robustload.scan(Pressed())


def test_the_code_has_room_for_many_bad_files(tmp_path):
    files = {f"{'ab'[n % 2]}/{n}.png": BROKEN if n % 14 == 0 else pixels(n) for n in range(166)}
    result = robustload.scan(write(tmp_path / "data", files))
    keeps_its_promise(result, lost=12, workers=2)


def test_the_code_keeps_its_quarantine_out_of_the_data(data, monkeypatch):
    monkeypatch.chdir(write(data, {"a/cut.png": BROKEN}))
    keeps_its_promise(robustload.scan("."), lost=1)
    assert sorted(os.listdir(data)) == ["a", "b"]


def test_the_code_passes_over_pipes_and_links_back_to_the_root(data):
    (data / "a" / "loop").symlink_to(data)
    (data / "a" / "dangling.png").symlink_to("nowhere")
    os.mkfifo(data / "b" / "pipe.png")
    (loader,) = keeps_its_promise(robustload.scan(data), lost=1)
    assert len(loader.dataset) == 7


def floats(*values):
    return encoded(np.resize(np.float32(values), (24, 32)), "TIFF")


@pytest.mark.parametrize("kind", ["folder", "flat", "table", "masks", "boxes"])
@pytest.mark.parametrize("plain", ["png", "tiff"])
def test_floats_among_other_images_get_their_range_and_the_others_do_not(tmp_path, kind, plain):
    images = {f"{n}.tiff": floats(-20, n, 80) for n in range(3)}
    images |= {"infinite.tiff": floats(0, np.inf), "nan.tiff": floats(0, np.nan), "cut.png": BROKEN}
    images[f"plain.{plain}"] = encoded(np.full((24, 32, 3), 51, np.uint8), plain)
    stems = [name.partition(".")[0] for name in images]
    write(tmp_path / "data/a", images)
    write(tmp_path, {f"masks/{stem}.png": mask((32, 24)) for stem in stems})
    write(tmp_path, {f"boxes/{stem}.xml": voc(stem, (32, 24), "cat") for stem in stems})
    write(tmp_path, {"t.csv": "file,y\n" + "".join(f"{name},x\n" for name in sorted(images))})
    source, options = {
        "folder": ("data", {}),
        "flat": ("data/a", {}),
        "table": ("t.csv", {"root": "data/a"}),
        "masks": ("data/a", {"masks": "masks"}),
        "boxes": ("data/a", {"annotations": "boxes"}),
    }[kind]
    (loader,) = keeps_its_promise(robustload.scan(source, workers=1, **options), lost=2)
    first, last = loader.dataset[0][0], loader.dataset[6][0]
    assert first[0, 0, :3].tolist() == pytest.approx([0, 0.2, 1])
    assert last.unique().tolist() == pytest.approx([0.2])


@pytest.mark.parametrize(("banded", "channels", "lost"), [(1, 3, 1), (9, 5, 6)])
def test_bands_are_kept_where_most_images_have_them(data, banded, channels, lost):
    for number in range(banded):
        options = {"photometric": "minisblack", "planarconfig": "contig"}
        path = data / "ab"[number % 2] / f"{number}.tif"
        tifffile.imwrite(path, pixels(number, (24, 32, 5)), **options)
    (loader,) = keeps_its_promise(robustload.scan(data), lost=lost)
    assert next(iter(loader))[0].shape[1] == channels


def test_the_code_loses_the_masks_that_are_errors_and_stretches_none(tmp_path):
    files = {f"images/{n}.jpg": jpeg(n, (64 + 8 * n, 48)) for n in range(8)}
    files |= {f"masks/{n}.png": mask((64 + 8 * n, 48), 255) for n in range(8)}
    files |= {
        "masks/1.png": mask((100, 30), 255),
        "masks/2.png": mask((48, 80), 255),
        "masks/3.png": mask((176, 96), 255),
        "masks/4.png": encoded(
            Image.fromarray(mask((96, 48), 255)).filter(ImageFilter.GaussianBlur(4))
        ),
        "images/as stored.jpg": turned(pixels(0)),
        "masks/as stored.png": mask((32, 24), 255),
        "images/lone.jpg": "damaged, and in no sample",
    }
    result = robustload.scan(write(tmp_path / "data", files))
    assert by_cause(result, tmp_path / "data")["label"] == {f"masks/{n}.png" for n in (1, 2, 4)}
    (loader,) = keeps_its_promise(result, lost=3)
    assert next(iter(loader))[1].unique().tolist() == [0, 1]


def test_the_code_loses_the_annotations_that_are_errors(tmp_path):
    files = {f"images/{n}.jpg": jpeg(n) for n in range(6)}
    files |= {f"labels/{n}.xml": voc(n, (64, 48), "cat") for n in range(6)}
    files |= {
        "labels/1.xml": voc(1, (64, 48), "cat", (30, 4, 8, 24)),
        "labels/2.xml": voc(2, (64, 20), "cat"),
        "labels/3.xml": "<annotation><object>",
        "labels/4.xml": voc(4, (64, 48), "cat", (8, 4, 90, 24)),
    }
    result = robustload.scan(write(tmp_path / "data", files))
    assert result.bad_indices == [1, 2, 3]
    keeps_its_promise(result, lost=3)


def test_a_dataset_s_code_loses_what_raises_or_crashes_and_no_odd_shape():
    result = robustload.scan(dataset := Troubled())
    assert result.bad_indices == [5, 21]
    keeps_its_promise(result, lost=2, workers=1, dataset=dataset)


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


@pytest.mark.parametrize("wrap", [list, Stream])
def test_a_dataset_s_bad_labels_have_their_rows(wrap):
    bad = (3, 17, 18, 30)
    dataset = wrap([(torch.zeros(2), np.nan if n in bad else float(n % 3)) for n in range(60)])
    result = robustload.scan(dataset)
    assert result.bad_indices == list(bad)
    keeps_its_promise(result, lost=4, dataset=dataset)


def test_a_damaged_file_is_no_error_where_the_dataset_s_own_reader_takes_it(data):
    hole = cut(encoded(pixels(9, (64, 96, 3)), "JPEG")) + b"\xff\xd9"
    dataset = torchvision.datasets.ImageFolder(write(data, {"a/hole.jpg": hole, "b/x.png": BROKEN}))
    result = robustload.scan(dataset)
    grave = {
        os.path.basename(f.path): f.severity for f in result.findings if f.cause == "truncated"
    }
    assert grave == {"x.png": "error", "hole.jpg": "warning"}
    keeps_its_promise(result, lost=1, dataset=dataset)


def test_a_file_that_training_has_kept_out_counts_as_lost(data):
    write(data, {"a/deadly.png": pixels(9)})
    list(robustload.DataLoader(Files(data), num_workers=1, quarantine_dir="q"))
    keeps_its_promise(robustload.scan(data, quarantine_dir="q"), lost=1)


@pytest.mark.parametrize(
    ("file", "more"),
    [("src/data.py", {}), ("src/my-data.py", {}), ("pack/sets.py", {"pack/__init__.py": ""})],
)
def test_the_code_imports_a_factory_from_its_file(tmp_path, monkeypatch, data, file, more):
    source = "from . import *\n" * bool(more) + "def make():\n    return [(0.5, 1), (1.5, 0)]"
    write(tmp_path, {file: source, **more})
    path, modules = list(sys.path), dict(sys.modules)

    def forget():
        sys.path[:] = path
        for name in {"data", "my-data", "pack", "pack.sets"} - set(modules):
            sys.modules.pop(name, None)

    code = run("scan", f"{file}:make", "--json").json["code"]
    forget()
    monkeypatch.chdir(data)
    assert len(run_epochs(code)[0][0].dataset) == 2
    forget()


def test_a_scan_works_with_spawned_workers_and_a_console_that_is_not_utf_8(data, tmp_path):
    write(data, {"猫/cut.png": BROKEN, "猫/0.png": pixels(0)})
    script = (
        "import multiprocessing, sys; from robustload._cli import main\n"
        "multiprocessing.set_start_method('spawn'); sys.exit(main())"
    )
    command = [sys.executable, "-c", script, "scan", "data", "--workers", "1"]
    done = subprocess.run(
        command, capture_output=True, env={**os.environ, "PYTHONIOENCODING": "cp437"}
    )
    assert (done.returncode, done.stderr) == (1, b"") and rb"\u732b" in done.stdout
    assert run_epochs(done.stdout.decode("cp437").partition("To load it:")[2])[1] == [7]


def test_masks_saved_as_jpeg_get_the_spec_that_the_dataset_finds(tmp_path):
    stored = np.zeros((48, 64), np.uint8)
    stored[:, 29:] = 255
    write(tmp_path, {f"data/images/{n}.jpg": jpeg(n) for n in range(3)})
    write(
        tmp_path, {f"data/masks/{n}-x.jpg": encoded(stored, "JPEG", quality=90) for n in range(3)}
    )
    spec = robustload.SegmentationFolder("data/images", "data/masks").labels
    (loader,) = keeps_its_promise(robustload.scan("data"), lost=0)
    assert loader.dataset.labels == spec and loader.dataset.classes == [0, 255]
