"""`ImageFolder` against torchvision's."""

import copy
import gc
import pickle
import random
import sys

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from support.rescue import noise

from robustload import DataLoader, ImageFolder, LabelError

CLEAN = [
    *("b/2.png", "b/10.png", "b/z.jpg", "b/a/1.png", "b/a b/1.PNG", "b/a/c/1.bmp"),
    *("B c/é.png", "a/1.webp", "a/.hidden.png", "a-1/x.tif"),
]


def _tree(root, names):
    for seed, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(noise(12, 16, 3, seed=seed)).save(root / name)
    return root


def test_a_clean_tree_gives_torchvisions_samples_order_and_classes(tmp_path):
    (_tree(tmp_path, CLEAN) / "b" / "notes.txt").touch()
    (tmp_path / "linked").symlink_to(tmp_path / "a")
    arguments = (tmp_path, torchvision.transforms.ToTensor(), lambda target: target + 1)
    ours, theirs = ImageFolder(*arguments), torchvision.datasets.ImageFolder(*arguments)
    for name in ("samples", "imgs", "targets", "classes", "class_to_idx", "root"):
        assert getattr(ours, name) == getattr(theirs, name)
    torch.testing.assert_close(list(ours), list(theirs), rtol=0, atol=0)
    assert isinstance(ours, torchvision.datasets.ImageFolder)
    assert ours.sample_path(-1) == theirs.samples[-1][0]
    assert repr(ours) == repr(theirs)


@pytest.mark.parametrize("is_valid_file", [None, lambda path: path.endswith(".jpg")])
def test_litter_is_neither_a_sample_nor_a_class(is_valid_file, tmp_path):
    litter = ["cat/._1.jpg", "__MACOSX/cat/._1.jpg", ".ipynb_checkpoints/1.jpg"]
    _tree(tmp_path, ["cat/1.jpg", "cat/.ipynb_checkpoints/1-checkpoint.jpg", *litter])
    (tmp_path / "cat" / ".DS_Store").touch()
    folder = ImageFolder(tmp_path, is_valid_file=is_valid_file)
    assert (folder.classes, folder.samples) == (["cat"], [(str(tmp_path / "cat/1.jpg"), 0)])


@pytest.mark.slow
def test_more_formats_are_read_in_any_letter_case_and_16_bits_are_scaled(tmp_path):
    _tree(tmp_path, ["a/1.GIF", "a/2.Jp2", "a/3.avif", "a/4.JFIF"])
    Image.fromarray(deep := noise(12, 16, dtype=np.uint16)).save(tmp_path / "a/5.png")
    images = [np.asarray(image) for image, _ in ImageFolder(tmp_path)]
    assert [image.shape for image in images] == [(12, 16, 3)] * 5
    assert np.array_equal(images[-1][..., 1], np.rint(deep / 257))


def test_a_split_that_lacks_a_class_keeps_the_ids_of_the_other(tmp_path):
    _tree(tmp_path, ["ant/1.png", "cat/1.png"])
    folder = ImageFolder(tmp_path, classes=["cat", "bee", "ant"])
    assert (folder.targets, folder.classes) == ([2, 0], ["cat", "bee", "ant"])
    assert repr(folder.labels) == "Classes(['cat', 'bee', 'ant'])"


@pytest.mark.parametrize(
    ("arguments", "kind", "words"),
    [
        ({"classes": ["Cat", "empty"]}, LabelError, r"\['cat'\].*\['Cat', 'empty'\]"),
        ({"classes": ["cat", "cat", "empty"]}, ValueError, "twice"),
        ({"classes": {"cat": 1, "empty": 0}}, TypeError, "id order"),
        ({"size": 4, "loader": Image.open}, TypeError, "takes no size"),
        ({}, FileNotFoundError, "classes empty.*allow_empty"),
    ],
)
def test_a_mistake_is_named_at_once(arguments, kind, words, tmp_path):
    (_tree(tmp_path, ["cat/1.png"]) / "empty").mkdir()
    with pytest.raises(kind, match=words):
        ImageFolder(tmp_path, **arguments)


def test_empty_classes_can_be_allowed_but_no_classes_cannot(tmp_path):
    with pytest.raises(FileNotFoundError, match="class folder"):
        ImageFolder(_tree(tmp_path, ["1.png"]))
    (tmp_path / "empty").mkdir()
    folder = ImageFolder(tmp_path, allow_empty=True)
    assert (len(folder), folder.classes) == (0, ["empty"])


def test_size_resizes_while_decoding(tmp_path):
    assert ImageFolder(_tree(tmp_path, ["a/1.jpg"]), size=6)[0][0].size == (8, 6)


@pytest.mark.parametrize(
    "change",
    [
        lambda folder: random.Random(0).shuffle(folder.imgs),
        lambda folder: folder.samples.sort(key=lambda sample: sample[0][::-1]),
        lambda folder: folder.samples.extend(folder.samples[:2]),
        lambda folder: folder.samples.remove(folder.samples[3]),
        lambda folder: setattr(folder, "samples", folder.samples[::-2] + folder.samples),
        lambda folder: setattr(folder, "samples", [s for s in folder.samples * 2 if s[1]]),
        lambda folder: copy.copy(folder.samples).clear(),
    ],
)
def test_samples_can_be_edited_like_a_list(change, tmp_path):
    _tree(tmp_path, CLEAN)
    ours, theirs = ImageFolder(tmp_path), torchvision.datasets.ImageFolder(tmp_path)
    change(ours)
    change(theirs)
    ours = pickle.loads(pickle.dumps(ours))
    assert ours.samples == theirs.samples
    assert [(im.tobytes(), y) for im, y in ours] == [(im.tobytes(), y) for im, y in theirs]


@pytest.mark.slow
def test_no_python_object_is_kept_for_each_file(tmp_path):
    (tmp_path / "a").mkdir()
    for number in range(3000):
        (tmp_path / "a" / f"{number}.png").touch()
    ImageFolder(tmp_path)
    gc.collect()
    before = sys.getallocatedblocks()
    folder = ImageFolder(tmp_path)
    assert len(folder.samples) == len(folder.targets) == 3000
    gc.collect()
    assert sys.getallocatedblocks() - before < 500


def test_the_loader_checks_the_labels_and_names_a_bad_file(tmp_path):
    (_tree(tmp_path, CLEAN) / "b" / "z.jpg").write_text("<html></html>")
    folder = ImageFolder(tmp_path, torchvision.transforms.PILToTensor())
    loader = DataLoader(folder, batch_size=4, labels=folder.labels, on_error="skip")
    targets = torch.cat([targets for _, targets in loader]).tolist()
    assert targets == [target for path, target in folder.samples if not path.endswith("z.jpg")]
    assert [fault.path for fault in loader.faults] == [str(tmp_path / "b" / "z.jpg")]


def test_a_bad_size_is_refused_when_the_dataset_is_made(tmp_path):
    with pytest.raises(ValueError, match="size must be"):
        ImageFolder(_tree(tmp_path, ["a/1.png"]), size=0)
