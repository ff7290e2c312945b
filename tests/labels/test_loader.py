"""Specs as users meet them: through `DataLoader`, `RobustDataset` and `infer_labels`."""

import os
import threading
import time

import numpy as np
import pytest
import torch
from PIL import Image
from support.labels import Listed, blobs, offered, refusal, through_jpeg
from torch.utils.data import IterableDataset, Subset

from robustload import (
    Binary,
    Boxes,
    Classes,
    DataLoader,
    Mask,
    RobustDataset,
    infer_labels,
)


class MaskFiles:
    def __init__(self, folder, masks):
        self.paths = [folder / f"mask{number}.png" for number in range(len(masks))]
        for path, mask in zip(self.paths, masks, strict=True):
            Image.fromarray(mask).save(path)

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        with Image.open(self.paths[index]) as image:
            return index, np.array(image)


def ours(dataset, **options):
    return DataLoader(dataset, batch_size=4, **options)


def ours_with_workers(dataset, **options):
    return DataLoader(dataset, batch_size=4, num_workers=2, **options)


def wrapped(dataset, **options):
    return torch.utils.data.DataLoader(RobustDataset(dataset, **options), batch_size=4)


every_way = pytest.mark.parametrize("load", [ours, ours_with_workers, wrapped])


def labels_of(loader):
    return torch.cat([labels for _, labels in loader])


@every_way
def test_mapped_labels_arrive_as_int64(load):
    labels = labels_of(load(Listed(["b", "a", np.str_("b")] * 3), labels=Classes(["a", "b"])))
    assert (labels.dtype, labels.tolist()) == (torch.int64, [1, 0, 1] * 3)


@pytest.mark.slow
@every_way
def test_one_bad_label_is_one_bad_sample(load):
    raw = [0, 1, 2] * 8
    raw[5] = 77
    faults = []
    labels = labels_of(load(Listed(raw), labels=Classes(3), on_fault=faults.append))
    assert (labels.max(), len(labels) >= 23) == (2, True)
    assert [(fault.index, fault.kind) for fault in faults] == [(5, "label")]
    assert "77" in faults[0].message


@pytest.mark.slow
@every_way
def test_1_based_labels_stop_the_run_early_with_the_spec_that_loads_them(load):
    dataset = Listed([1, 2, 3] * 400)
    error = refusal(list, load(dataset, labels=Classes(3), max_bad=None))
    assert "1-based" in str(error)
    assert labels_of(load(dataset, labels=offered(error))).tolist() == [0, 1, 2] * 400


@pytest.mark.slow
@every_way
def test_a_label_fault_names_its_file_and_never_keeps_it_out_of_a_later_run(load, tmp_path):
    dataset = MaskFiles(tmp_path, [blobs([0, 255], seed) for seed in range(12)])
    quarantine = tmp_path / "quarantine"
    error = refusal(list, load(dataset, labels=Mask(2), quarantine_dir=quarantine))
    assert ".png" in str(error)
    assert "0, 255" in str(error)
    faults = []
    later = load(dataset, labels=offered(error), quarantine_dir=quarantine, on_fault=faults.append)
    assert np.array_equal(labels_of(later), [mask // 255 for _, mask in dataset])
    assert faults == []


def test_a_recorded_label_fault_does_not_keep_the_file_out_under_another_spec(tmp_path):
    dataset = MaskFiles(tmp_path, [blobs([0, 1])] * 7 + [blobs([0, 255])])
    quarantine = tmp_path / "quarantine"
    assert len(labels_of(ours(dataset, labels=Mask(2), quarantine_dir=quarantine))) == 7
    assert len(list(quarantine.glob("entries/*.json"))) == 1
    later = ours(dataset, labels=Mask(2, ignore_index=255), quarantine_dir=quarantine)
    assert len(labels_of(later)) == 8


@pytest.mark.parametrize("load", [ours, ours_with_workers])
def test_in_raise_mode_the_first_error_names_the_file_and_the_spec(load, tmp_path):
    dataset = MaskFiles(tmp_path, [blobs([0, 38])] * 4)
    error = refusal(list, load(dataset, labels=Mask(2), on_error="raise"))
    assert "mask0.png" in str(error)
    assert offered(error) == Mask([0, 38])


@every_way
def test_a_spec_that_cannot_apply_stops_the_run_and_loses_no_sample(load):
    faults = []
    loader = load(Listed([0] * 40), labels={"y": Classes()}, on_fault=faults.append)
    assert "'y'" in str(refusal(list, loader))
    assert {fault.action for fault in faults} <= {"raised"}


@every_way
def test_snapped_masks_are_counted_as_repairs_and_cost_no_budget(load):
    masks = [blobs([0, 255], seed) for seed in range(8)]
    dataset, faults = Listed([through_jpeg(mask) for mask in masks]), []
    loader = load(dataset, labels=infer_labels(dataset), max_bad=0, on_fault=faults.append)
    assert np.array_equal(labels_of(loader), np.array(masks) // 255)
    assert sorted((f.index, f.action) for f in faults) == [(n, "repaired") for n in range(8)]


@every_way
def test_bool_and_float_targets_give_float32_in_every_batch(load):
    raw = [np.array([1.0, 0.0])] * 6 + [np.array([True, False])] * 6
    assert {labels.dtype for _, labels in load(Listed(raw), labels=Binary())} == {torch.float32}


@pytest.mark.parametrize("load", [ours, ours_with_workers])
def test_uint16_labels_become_int64_and_uint16_images_stay(load):
    image = np.full((2, 2), 60000, np.uint16)
    mask = np.array([[0, 1], [2, 300]], ">u2")[::-1]
    [(images, masks)] = load([(image, mask)] * 4, labels=Mask(301))
    assert (images.dtype, images[0].tolist()) == (torch.uint16, image.tolist())
    assert (masks.dtype, masks[0].tolist()) == (torch.int64, mask.tolist())


def test_a_wrapper_and_its_loader_with_one_spec_map_once():
    swap = Classes([1, 0])
    dataset = Subset(RobustDataset(Listed([0, 0, 1]), labels=swap), range(3))
    assert labels_of(ours(dataset, labels=swap)).tolist() == [1, 1, 0]


@pytest.mark.slow
def test_specs_reach_spawned_workers():
    dataset = Listed([{"boxes": [[0, 0, 2, 2], [1, 1, 1, 1]], "labels": ["b", "a"]}])
    options = {"num_workers": 1, "multiprocessing_context": "spawn", "collate_fn": list}
    loader = ours(dataset, labels=Boxes(["a", "b"]), **options)
    [[(_, target)]] = loader
    assert target["labels"].tolist() == [2]
    assert [fault.action for fault in loader.faults] == ["repaired"]


class ProcessIds(Listed):
    def __getitem__(self, index):
        return index, f"process {os.getpid()}"


def test_inference_runs_in_workers_and_leaves_the_random_state_alone():
    state = torch.get_rng_state()
    names = infer_labels(ProcessIds(range(64)), num_workers=2)._raw_classes()
    assert len(names) == 2
    assert f"process {os.getpid()}" not in names
    assert torch.equal(state, torch.get_rng_state())


class Slow(Listed):
    def __getitem__(self, index):
        time.sleep(1.1 * (index == 0))
        return super().__getitem__(index)


@pytest.mark.slow
def test_slow_inference_shows_its_progress_and_leaves_no_thread(capsys):
    threads = set(threading.enumerate())
    infer_labels(Slow([0, 1] * 16))
    assert "16/32" in capsys.readouterr().err
    assert set(threading.enumerate()) <= threads


@pytest.mark.slow
def test_inference_reads_every_label():
    assert infer_labels(Listed([0, 1] * 500 + [2])) == Classes(3)


def test_inference_passes_over_a_broken_file_and_says_so(tmp_path, caplog):
    dataset = MaskFiles(tmp_path, [blobs([0, 255])] * 6)
    dataset.paths[2].write_bytes(b"")
    assert infer_labels(dataset) == Mask([0, 255])
    assert "mask2.png" in caplog.text


def test_inference_says_how_many_labels_it_left_out(caplog):
    assert infer_labels(Listed([0, 1, 2] * 9 + [None])) == Classes(3)
    assert "1 of 28 labels" in caplog.text


class Stream(IterableDataset):
    def __iter__(self):
        return ({"x": 0, "y": number % 3} for number in range(40))


def test_inference_reads_a_stream_by_key():
    assert "['x', 'y']" in str(refusal(infer_labels, Stream()))
    assert infer_labels(Stream(), key="y") == Classes(3)
